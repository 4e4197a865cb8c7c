#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string_view>
#include <torchloop/core/any_batch.hpp>
#include <torchloop/core/definitions.hpp>
#include <torchloop/metrics/means.hpp>
#include <torchloop/metrics/whole_set.hpp>
#include <torchloop/runtime/optimizer.hpp>

namespace torchloop { inline namespace v1 {

namespace detail {

struct RuntimeState;

struct StepState {
  RuntimeState* runtime = nullptr;
  Tally* tally = nullptr;
  bool training = false;
  /// 0 for a filler, which adds nothing.
  std::int64_t samples = 0;
  /// Where this slice starts among this process's `batch.samples` rows.
  std::int64_t first_row = 0;
  BatchInfo batch{};
  /// Whether gradients may go to the other processes while the backward pass still runs.
  bool overlap = false;
  /// In a compiled step: the state of whichever batch a plan has just run on, and where to note
  /// that the step has asked where its slice lies.
  const StepState* latest = nullptr;
  bool* depends_on_rows = nullptr;
  /// What goes before a metric's name, such as "valid/".
  std::string_view prefix{};
  /// Under `log_every_updates`, the means since the last log.
  Tally* recent = nullptr;
  /// Whether an update has several batches.
  bool accumulates = false;

  /// Whether slices or other processes have the rest of this batch.
  bool is_split() const { return samples < batch.group_samples; }
};

/// `Step::minimize` and `Step::mean`. With no weight, the slice counts by its samples.
void minimize(const StepState& step, const Optimizer& optimizer, const torch::Tensor& loss,
              const std::optional<Weight>& weight, bool retain_graph);
void mean(const StepState& step, std::string_view name, const Number& value,
          const std::optional<Weight>& weight);

/// `Step::metric`.
void metric(const StepState& step, const WholeSetMetric& metric, const torch::Tensor& output,
            const torch::Tensor& target);

}  // namespace detail

/// What a step function uses to train and to report.
class Step {
 public:
  /// False during validation and `evaluate`.
  bool training() const { return state_.training; }

  /// The samples in this batch or slice. A process that gets none of a training batch runs the
  /// step all the same, on a filler batch whose rows must not be counted. Then this is 0.
  std::int64_t samples() const { return state_.samples; }

  /// The first row of this slice in the batch. With `samples`, it picks the slice's part of state
  /// that a step carries from batch to batch. Without `micro_batch` it is 0.
  std::int64_t first_row() const;
  /// The samples of the batch that this slice is part of, on this process.
  std::int64_t batch_samples() const;

  /// Adds the gradient of `loss` to this optimizer's parameters, and to no others. The update
  /// follows once the step has returned. During evaluation it does nothing.
  void minimize(const Optimizer& optimizer, const torch::Tensor& loss,
                const BackwardOptions& options = {}) {
    detail::minimize(state_, optimizer, loss, options.weight, options.retain_graph);
  }

  /// Updates now with what `minimize` has added, for a step that takes several updates. All
  /// processes must do so equally often. During evaluation it does nothing.
  void update(const Optimizer& optimizer) const {
    if (state_.training) optimizer.step();
  }

  /// Reports a mean over this batch, as "train/NAME" or "valid/NAME". Its weight in the epoch's
  /// mean is by default the batch's sample count. Nothing waits for the device.
  void mean(std::string_view name, const Number& value,
            const std::optional<Number>& weight = std::nullopt) {
    detail::mean(state_, name, value, weight);
  }

  /// Adds this batch to a metric of the whole set, such as `auroc`. Nothing waits for the device.
  void metric(const WholeSetMetric& metric, const torch::Tensor& output,
              const torch::Tensor& target) {
    detail::metric(state_, metric, output, target);
  }

 private:
  friend detail::Access;
  explicit Step(const detail::StepState& state) : state_(state) {}
  detail::StepState state_;
};

namespace detail {

/// Whether a step function heeds `BatchInfo::is_lent`, and so can do without a copy of its batch.
template <class Function>
inline constexpr bool spares_batch = false;

/// A step function, on its batch's tensors.
using StepBody = std::function<void(Step&, const std::vector<torch::Tensor>&)>;

/// A batch of any type, and the step that is to run on it.
struct StepCall {
  const std::vector<torch::Tensor>& tensors;
  const std::type_info& type;
  /// The rest of the batch, and a type in it that this does not cover: see `LayoutWalk`.
  std::string_view layout, left_out;
  /// Called only where the step must run.
  c10::function_ref<StepBody()> make_body;
};

/// The user's step function, run on `count` rows of a batch from `first` on.
using StepFunction =
    std::function<void(Step&, const AnyBatch&, std::int64_t first, std::int64_t count)>;

}  // namespace detail

}}  // namespace torchloop::v1

#if TORCHLOOP_DEFINITIONS

#include <torchloop/runtime/runtime_state.hpp>

namespace torchloop { inline namespace v1 {
namespace detail {

/// Null unless the step is to leave its requests to late actions.
inline ThreadMode* mode_of(const StepState& step) {
  return step.latest != nullptr ? ThreadMode::recording() : nullptr;
}

TORCHLOOP_INLINE void minimize(const StepState& step, const Optimizer& optimizer,
                               const torch::Tensor& loss, const std::optional<Weight>& weight,
                               bool retain_graph) {
  const auto& updater = Access::state(optimizer);
  require(updater->replica == step.runtime->replica, "minimize: optimizer \"", updater->name,
          "\" belongs to another Runtime than this Trainer");
  if (!step.training) return;
  if (step.samples == 0) {
    if (updater->replica->synced_norms)
      updater->sum.backward(loss, Number(0), retain_graph, /*overlap=*/false);
  } else if (auto* mode = mode_of(step)) {
    LateAction action{"step.minimize(" + updater->name + ')', &updater->sum};
    // The gradients serve where they are, unless an update's plan needs memory that stays.
    const bool lends = updater->replica->device.is_cpu() && !updater->descent.is_recorded_rule();
    action.run = [updater, lends,
                  gradients = action.keep(updater->sum.gradients_of(loss, retain_graph)),
                  late_weight = kept_by(action, weight.value_or(Number(step.samples))),
                  late_loss = action.keep(updater->sum.needs_closure ? loss : torch::Tensor())] {
      updater->sum.accept(late_loss, gradients, as_usual(late_weight), lends);
    };
    mode->work.after.push_back(std::move(action));
  } else {
    updater->sum.backward(loss, weight.value_or(Number(step.samples)), retain_graph,
                          step.overlap && is_next_to_send(step.runtime->optimizers, *updater));
  }
}

inline void add_mean(const StepState& step, std::string_view name, const Number& value,
                     const Weight& weight) {
  for (auto* tally : {step.tally, step.recent}) {
    if (tally == nullptr) continue;
    if (weight.summed)
      tally->add_part(step.prefix, name, value, step.samples, step.batch.group_samples);
    else tally->add(step.prefix, name, value, weight);
  }
}

TORCHLOOP_INLINE void mean(const StepState& step, std::string_view name, const Number& value,
                           const std::optional<Weight>& weight) {
  if (step.samples == 0) return;
  if (auto* mode = mode_of(step)) {
    LateAction action{text_of("step.mean(\"", name, "\")")};
    action.run = [latest = step.latest, late_name = std::string(name),
                  late_value = kept_by(action, value),
                  late_weight = kept_by(action, weight.value_or(Number(step.samples)))] {
      add_mean(*latest, late_name, as_usual(late_value), as_usual(late_weight));
    };
    return mode->work.after.push_back(std::move(action));
  }
  add_mean(step, name, value, weight.value_or(Number(step.samples)));
}

TORCHLOOP_INLINE void metric(const StepState& step, const WholeSetMetric& metric,
                             const torch::Tensor& output, const torch::Tensor& target) {
  const auto& [method, in_training] = Access::state(metric);
  if (metric.goal != Goal::automatic) step.runtime->goals[metric.name] = metric.goal;
  if (step.samples == 0 || (step.training && !in_training)) return;
  const auto part = summarize(metric, output, target);
  auto* const mode = mode_of(step);
  if (mode == nullptr) return step.tally->add_to_set(step.prefix, metric.name, method, part);
  auto& action = mode->work.after.emplace_back(LateAction{"step.metric(" + metric.name + ')'});
  action.run = [latest = step.latest, name = metric.name, late_method = method,
                late_part = action.keep(part)] {
    latest->tally->add_to_set(latest->prefix, name, late_method, late_part);
  };
}

}  // namespace detail

TORCHLOOP_INLINE std::int64_t Step::first_row() const {
  if (state_.depends_on_rows != nullptr) *state_.depends_on_rows = true;
  return state_.first_row;
}

TORCHLOOP_INLINE std::int64_t Step::batch_samples() const {
  if (state_.depends_on_rows != nullptr) *state_.depends_on_rows = true;
  return state_.batch.samples;
}

}}  // namespace torchloop::v1

#endif
