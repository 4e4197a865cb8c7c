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
struct Tape;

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
  /// Where the step's requests go while it is being captured.
  Tape* tape = nullptr;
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

/// The user's step function, run on `count` rows of a batch from `first` on.
using StepFunction =
    std::function<void(Step&, const AnyBatch&, std::int64_t first, std::int64_t count)>;

}  // namespace detail

}}  // namespace torchloop::v1

#if TORCHLOOP_DEFINITIONS

#include <torchloop/runtime/runtime_state.hpp>
#include <torchloop/train/tape.hpp>

namespace torchloop { inline namespace v1 { namespace detail {

TORCHLOOP_INLINE void minimize(const StepState& step, const Optimizer& optimizer,
                               const torch::Tensor& loss, const std::optional<Weight>& weight,
                               bool retain_graph) {
  const auto& updater = Access::state(optimizer);
  require(updater->replica == step.runtime->replica, "minimize: optimizer \"", updater->name,
          "\" belongs to another Runtime than this Trainer");
  if (!step.training) return;
  if (step.samples == 0) {
    if (updater->replica->synced_norms)
      updater->backward(loss, Number(0), retain_graph, /*overlap=*/false);
  } else if (step.tape != nullptr) {
    step.tape->minimize(updater, loss, weight, retain_graph);
  } else {
    updater->backward(loss, weight.value_or(Number(step.samples)), retain_graph,
                      step.overlap && is_next_to_send(step.runtime->optimizers, *updater));
  }
}

TORCHLOOP_INLINE void mean(const StepState& step, std::string_view name, const Number& value,
                           const std::optional<Weight>& weight) {
  if (step.samples == 0) return;
  if (step.tape != nullptr) return step.tape->means.push_back({std::string(name), value, weight});
  for (auto* tally : {step.tally, step.recent}) {
    if (tally == nullptr) continue;
    if (weight && weight->summed)
      tally->add_part(step.prefix, name, value, step.samples, step.batch.group_samples);
    else tally->add(step.prefix, name, value, weight.value_or(Number(step.samples)));
  }
}

TORCHLOOP_INLINE void metric(const StepState& step, const WholeSetMetric& metric,
                             const torch::Tensor& output, const torch::Tensor& target) {
  const auto& [method, in_training] = Access::state(metric);
  if (metric.goal != Goal::automatic) step.runtime->goals[metric.name] = metric.goal;
  if (step.samples == 0 || (step.training && !in_training)) return;
  auto part = summarize(metric, output, target);
  if (step.tape != nullptr)
    step.tape->means.push_back({metric.name, 0, std::nullopt, method, std::move(part)});
  else step.tally->add_to_set(step.prefix, metric.name, method, part);
}

}}}  // namespace torchloop::v1::detail

namespace torchloop { inline namespace v1 {

TORCHLOOP_INLINE std::int64_t Step::first_row() const {
  if (state_.tape != nullptr) state_.tape->depends_on_rows = true;
  return state_.first_row;
}

TORCHLOOP_INLINE std::int64_t Step::batch_samples() const {
  if (state_.tape != nullptr) state_.tape->depends_on_rows = true;
  return state_.batch.samples;
}

}}  // namespace torchloop::v1

#endif
