#pragma once

#include <torch/optim/optimizer.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <torchloop/core/access.hpp>
#include <torchloop/core/definitions.hpp>
#include <torchloop/core/number.hpp>
#include <torchloop/optim/schedule.hpp>

namespace torchloop { inline namespace v1 {

namespace detail {
class Updater;
struct RuntimeState;
}  // namespace detail

/// Options of `Optimizer::backward` and `Step::minimize`.
struct BackwardOptions {
  /// How much this loss counts in the update: a number or a tensor of one element. In `minimize` it
  /// is by default the batch's sample count. In `backward` it is 1, or with several processes this
  /// one's share of the step's batch, or of the current batch of `Runtime::batches`.
  std::optional<Number> weight{};
  /// Keeps the graph for another backward pass.
  bool retain_graph = false;
};

/// Options of `Optimizer::schedule`.
struct ScheduleOptions {
  /// The count of `updates()` at which the schedule starts. By default that is now or, for a
  /// schedule that a resumed run sets again, where it started the first time.
  std::optional<std::int64_t> origin{};
};

/// A shared handle to an optimizer of a `Runtime`. Made by `Runtime::optimizer`.
class Optimizer {
 public:
  /// Adds the gradient of `loss` to this optimizer's parameters, and to no others.
  void backward(const torch::Tensor& loss, const BackwardOptions& options = {}) const;
  /// Updates with the weighted mean of the gradients since the last step, and clears them.
  void step() const;

  /// Runs `closure`, which computes a loss and calls `backward`, and then updates. L-BFGS runs it
  /// as often as it needs.
  void step(const std::function<void()>& closure) const;

  /// Multiplies each group's rate by `schedule(n)`, where n counts the updates from now on.
  void schedule(Schedule schedule, const ScheduleOptions& options = {}) const;
  /// Multiplies all rates from now on, on top of the schedule. Checkpoints keep it.
  void scale_lr(double factor) const;
  /// The rate that the next update uses for a parameter group.
  double lr(std::size_t group = 0) const;
  /// The updates taken so far. One that fp16 skipped, or whose weights were 0, does not count.
  std::int64_t updates() const;

  /// Scales the gradients down where their joint 2-norm is above `limit`. An update with a gradient
  /// that is infinite or NaN is skipped, and a long row of them is a failure.
  void clip_norm(double limit) const;
  /// The updates that `clip_norm` has skipped since the program started.
  Number skipped_updates() const;
  /// Clamps each element of the gradients to [-limit, limit], before `clip_norm`.
  void clip_value(double limit) const;
  /// Has every update from now on compute `gradient_norm`, as it does anyway under `clip_norm`.
  void measure_gradient_norm() const;
  /// The joint 2-norm of the last update's gradients, before `clip_norm`, on the device. It is
  /// undefined where it was not measured.
  torch::Tensor gradient_norm() const;

  /// Reaches the `torch::optim::Optimizer`.
  torch::optim::Optimizer* operator->() const;
  /// The `torch::optim::Optimizer`.
  torch::optim::Optimizer& operator*() const { return *operator->(); }

 private:
  friend detail::Access;
  friend std::shared_ptr<detail::RuntimeState> runtime_of(const Optimizer& optimizer) {
    return optimizer.runtime_.lock();
  }
  Optimizer(std::shared_ptr<detail::Updater> state, std::weak_ptr<detail::RuntimeState> runtime)
      : state_(std::move(state)), runtime_(std::move(runtime)) {}

  std::shared_ptr<detail::Updater> state_;
  /// Weak, since a tracked object that the runtime owns may hold this handle.
  std::weak_ptr<detail::RuntimeState> runtime_;
};

}}  // namespace torchloop::v1

#if TORCHLOOP_DEFINITIONS

#include <torchloop/runtime/runtime_state.hpp>

namespace torchloop { inline namespace v1 {

namespace detail {

/// A limit is part of the plans that clip, so they can be checked only while it stands.
inline void set_limit(const Optimizer& optimizer, double& limit, double value) {
  const auto runtime = runtime_of(optimizer);
  const auto& descent = Access::state(optimizer)->descent;
  if (runtime && !runtime->running_step && ThreadMode::recording() == nullptr && limit != value &&
      (descent.is_part_of_a_step || descent.is_recorded_rule()))
    runtime->check_own_steps();
  limit = value;
}

}  // namespace detail

TORCHLOOP_INLINE void Optimizer::backward(const torch::Tensor& loss,
                                          const BackwardOptions& options) const {
  auto& replica = *state_->replica;
  const auto runtime = runtime_.lock();
  auto step = runtime ? runtime->running_step : std::nullopt;
  if (!replica.collectives.several()) step.reset();
  const auto weight = !step               ? replica.shares.weight(options.weight)
                      : step->samples > 0 ? options.weight.value_or(step->samples)
                                          : 0;
  state_->sum.backward(loss, weight, options.retain_graph, /*overlap=*/false);
}

TORCHLOOP_INLINE void Optimizer::step() const {
  detail::require(!state_->sum.needs_closure, "step: optimizer \"", state_->name,
                  "\" computes the loss several times in one update. Call opt.step(closure), or "
                  "leave the update to a Trainer");
  step([] {});
}

TORCHLOOP_INLINE void Optimizer::step(const std::function<void()>& closure) const {
  const auto runtime = runtime_.lock();
  const auto step = runtime ? runtime->running_step : std::nullopt;
  detail::require(state_->replica->optimizers.closure_of == nullptr,
                  "step: a closure or a step that L-BFGS repeats cannot take an update");
  if (step)
    detail::require(step->bars_updates.empty(),
                    "step: a step function cannot take an update by itself under ",
                    step->bars_updates);
  detail::require(
      !step || !step->has_slice,
      "step: a step function cannot take an update by itself under micro_batch, as each slice "
      "would get one of its own. "
      "Leave micro_batch out, and have the step minimize on parts of its batch before each update");
  try {
    closure();
  } catch (...) {
    state_->sum.discard();
    throw;
  }
  auto* const mode = detail::ThreadMode::recording();
  std::optional<detail::ThreadMode::Pause> apart;
  if (mode != nullptr && !state_->join(*mode)) apart.emplace();
  detail::require(state_->sum.pending() || (step && step->samples == 0), "step: optimizer \"",
                  state_->name,
                  "\" has had no backward since its last step; call opt.backward(loss), not "
                  "loss.backward()");
  if (runtime && !step && mode == nullptr) runtime->note_own_update();
  detail::update_one(state_, step ? runtime->optimizers : detail::Updaters(), closure);
}

TORCHLOOP_INLINE void Optimizer::schedule(Schedule schedule, const ScheduleOptions& options) const {
  detail::ThreadMode::catch_up("it calls Optimizer::schedule");
  detail::require(options.origin.value_or(0) >= 0, "schedule: origin must not be negative, got ",
                  options.origin.value_or(0));
  const bool is_set_again = std::exchange(state_->descent.rates.keeps_origin, false);
  state_->descent.rates.origin = options.origin.value_or(is_set_again ? state_->descent.rates.origin
                                                                      : state_->descent.updates);
  state_->descent.rates.schedule = std::move(schedule);
  state_->descent.rates.schedule_is_from_run = state_->replica->fits_training > 0;
  state_->descent.rates.schedule_is_lost = false;
}

TORCHLOOP_INLINE void Optimizer::scale_lr(double factor) const {
  detail::ThreadMode::catch_up("it calls Optimizer::scale_lr");
  detail::require_not_negative("scale_lr", "the factor", factor);
  state_->descent.rates.scale *= factor;
}

TORCHLOOP_INLINE double Optimizer::lr(std::size_t group) const {
  detail::ThreadMode::catch_up("it calls Optimizer::lr");
  state_->descent.rates.apply(**this, state_->descent.updates);
  detail::require(group < state_->descent.rates.applied.size(), "lr: there is no group ", group);
  return state_->descent.rates.applied[group];
}

TORCHLOOP_INLINE std::int64_t Optimizer::updates() const {
  detail::ThreadMode::catch_up("it calls Optimizer::updates");
  return state_->descent.updates;
}

TORCHLOOP_INLINE void Optimizer::clip_norm(double limit) const {
  detail::ThreadMode::catch_up("it calls Optimizer::clip_norm");
  detail::require_positive("clip_norm", "the limit", limit);
  detail::set_limit(*this, state_->descent.clipping.max_norm, limit);
}

TORCHLOOP_INLINE Number Optimizer::skipped_updates() const {
  detail::ThreadMode::catch_up("it calls Optimizer::skipped_updates");
  return state_->descent.skipped.total();
}

TORCHLOOP_INLINE void Optimizer::clip_value(double limit) const {
  detail::ThreadMode::catch_up("it calls Optimizer::clip_value");
  detail::require_positive("clip_value", "the limit", limit);
  detail::set_limit(*this, state_->descent.clipping.max_value, limit);
}

TORCHLOOP_INLINE void Optimizer::measure_gradient_norm() const {
  state_->descent.clipping.measure = true;
}

TORCHLOOP_INLINE torch::Tensor Optimizer::gradient_norm() const {
  detail::ThreadMode::catch_up("it calls Optimizer::gradient_norm");
  return state_->descent.gradient_norm;
}

TORCHLOOP_INLINE torch::optim::Optimizer* Optimizer::operator->() const {
  return state_->optimizer.get();
}

}}  // namespace torchloop::v1

#endif
