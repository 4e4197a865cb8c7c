#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <torchloop/core/access.hpp>
#include <torchloop/runtime/updater.hpp>

namespace torchloop { inline namespace v1 {

/// Options of `Optimizer::backward` and `Step::minimize`.
struct BackwardOptions {
  /// How much this loss counts in the update: a number or a tensor of one element. By default it
  /// is the batch's sample count in `minimize`, and 1 in `backward`.
  std::optional<Number> weight{};
  /// Keeps the graph for another backward pass.
  bool retain_graph = false;
};

/// A shared handle to an optimizer of a `Runtime`. Made by `Runtime::optimizer`.
class Optimizer {
 public:
  /// Adds the gradient of `loss` to this optimizer's parameters, and to no others.
  void backward(const torch::Tensor& loss, const BackwardOptions& options = {}) const {
    const double share = state_->site->share;
    state_->backward(loss, share == 0 ? 0 : options.weight.value_or(share), options.retain_graph,
                     /*overlap=*/false);
  }

  /// Updates with the weighted mean of the gradients since the last step, and clears them.
  void step() const {
    detail::require(state_->pending(), "step: optimizer \"", state_->name,
                    "\" has had no backward since its last step; call opt.backward(loss), not "
                    "loss.backward()");
    state_->update();
  }

  /// Multiplies each group's rate by `schedule(updates())`.
  void schedule(Schedule schedule) const { state_->rates.schedule = std::move(schedule); }

  /// Multiplies all rates from now on, on top of the schedule. Checkpoints keep it.
  void scale_lr(double factor) const {
    detail::require_not_negative("scale_lr", "the factor", factor);
    state_->rates.scale *= factor;
  }

  /// Scales the gradients down where their joint 2-norm is above `limit`.
  void clip_norm(double limit) const {
    detail::require_positive("clip_norm", "the limit", limit);
    state_->clipping.max_norm = limit;
  }

  /// Clamps each element of the gradients to [-limit, limit], before `clip_norm`.
  void clip_value(double limit) const {
    detail::require_positive("clip_value", "the limit", limit);
    state_->clipping.max_value = limit;
  }

  /// The rate that the next update uses for a parameter group.
  double lr(std::size_t group = 0) const {
    state_->rates.apply(**this, state_->updates);
    detail::require(group < state_->rates.applied.size(), "lr: there is no group ", group);
    return state_->rates.applied[group];
  }

  /// The updates taken so far. One that fp16 skipped, or whose weights were 0, does not count.
  std::int64_t updates() const { return state_->updates; }

  /// Reaches the `torch::optim::Optimizer`.
  torch::optim::Optimizer* operator->() const { return state_->optimizer.get(); }
  /// The `torch::optim::Optimizer`.
  torch::optim::Optimizer& operator*() const { return *state_->optimizer; }

 private:
  friend detail::Access;
  explicit Optimizer(std::shared_ptr<detail::Updater> state) : state_(std::move(state)) {}
  std::shared_ptr<detail::Updater> state_;
};

}}  // namespace torchloop::v1
