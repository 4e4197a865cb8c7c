#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/optim/optimizer.h>

#include <memory>
#include <torchloop/core/definitions.hpp>
#include <torchloop/core/number.hpp>
#include <vector>

namespace torchloop { inline namespace v1 {

namespace detail {

struct Bundle;
class UpdateGraph;
class Updater;

/// A parameter group's options, as LibTorch's base class holds them.
struct FusedOptions : torch::optim::OptimizerOptions {
  /// All options but the rate.
  virtual std::vector<double> fixed() const = 0;
  /// Where a captured update reads the rate, since a number would be part of the recording.
  torch::Tensor device_lr;
};

template <class Values>
struct FusedOptionsOf final : FusedOptions {
  explicit FusedOptionsOf(const Values& given) : values(given) {}
  std::unique_ptr<OptimizerOptions> clone() const override {
    return std::make_unique<FusedOptionsOf>(values);
  }
  double get_lr() const override { return values.lr; }
  void set_lr(double lr) override { values.lr = lr; }
  std::vector<double> fixed() const override { return fixed_options(values); }

  Values values;
};

inline FusedOptions& fused_options_of(torch::optim::OptimizerParamGroup& group) {
  auto* options = dynamic_cast<FusedOptions*>(&group.options());
  require(options != nullptr, "optimizer: a parameter group has another optimizer's options");
  return *options;
}

}  // namespace detail

/// The base of `SGD`, `Adam` and `AdamW`, and of no other class. It updates all parameters of one
/// device and type with one kernel call.
class FusedOptimizer : public torch::optim::Optimizer {
 public:
  torch::Tensor step(LossClosure closure = nullptr) override;
  void save(torch::serialize::OutputArchive& archive) const override;
  void load(torch::serialize::InputArchive& archive) override;

 private:
  friend class SGD;
  friend class Adam;
  friend class AdamW;
  friend detail::UpdateGraph;
  friend detail::Updater;

  FusedOptimizer(const std::vector<torch::optim::OptimizerParamGroup>& groups,
                 std::unique_ptr<detail::FusedOptions> options, const char* kernel);

  virtual void update(const detail::Bundle& bundle, const detail::FusedOptions& options,
                      const Number& lr) = 0;

  /// With `recorded`, the rates are those that `publish_rates` last wrote. Where `skip`, a float on
  /// the device, is 1, nothing changes.
  void update_all(bool recorded, const torch::Tensor& skip = {});
  /// Writes each group's rate to the device, where a recorded update reads it.
  void publish_rates(torch::Device device);
  /// Neither a fused kernel nor a replay tells autograd that an earlier graph is stale.
  void mark_changed();
  std::vector<detail::Bundle> bundles_of(torch::optim::OptimizerParamGroup& group);

  c10::OperatorHandle kernel_;
};

}}  // namespace torchloop::v1

#if TORCHLOOP_DEFINITIONS

#include <torch/serialize/archive.h>

#include <algorithm>
#include <string>
#include <torchloop/device/devices.hpp>
#include <torchloop/optim/bundle.hpp>

namespace torchloop { inline namespace v1 {

TORCHLOOP_INLINE FusedOptimizer::FusedOptimizer(
    const std::vector<torch::optim::OptimizerParamGroup>& groups,
    std::unique_ptr<detail::FusedOptions> options, const char* kernel)
    : Optimizer(groups, std::move(options)), kernel_(detail::find_operation(kernel)) {}

TORCHLOOP_INLINE torch::Tensor FusedOptimizer::step(LossClosure closure) {
  torch::Tensor loss;
  if (closure) {
    const torch::AutoGradMode with_gradients(true);
    loss = closure();
  }
  update_all(/*recorded=*/false);
  return loss;
}

TORCHLOOP_INLINE void FusedOptimizer::update_all(bool recorded, const torch::Tensor& skip) {
  const torch::NoGradGuard no_gradients;
  for (auto& group : param_groups_) {
    auto& options = detail::fused_options_of(group);
    for (auto& bundle : bundles_of(group)) {
      const auto run = [&] {
        update(bundle, options, recorded ? Number(options.device_lr) : Number(options.get_lr()));
      };
      if (skip.defined()) bundle.skip = skip.to(bundle.device);
      if (skip.defined() && !bundle.fused) detail::take_back_if_skipped(bundle, run);
      else run();
    }
  }
  mark_changed();
}

TORCHLOOP_INLINE std::vector<detail::Bundle> FusedOptimizer::bundles_of(
    torch::optim::OptimizerParamGroup& group) {
  std::vector<detail::Bundle> bundles;
  for (const auto& given : group.params()) {
    if (!given.grad().defined() || given.numel() == 0) continue;
    auto& slot = state_[given.unsafeGetTensorImpl()];
    if (!slot) slot = std::make_unique<detail::FusedState>();
    auto* state = static_cast<detail::FusedState*>(slot.get());
    auto parameter = detail::as_real(given);
    auto gradient = detail::as_real(detail::plain_gradient(given.grad()));
    const bool fused =
        parameter.is_non_overlapping_and_dense() && detail::has_kernel(kernel_, parameter.device());
    if (fused) detail::match_layout(gradient, parameter);
    const bool first = !state->momentum_buffer.defined();
    auto bundle = std::ranges::find_if(bundles, [&](const detail::Bundle& other) {
      return other.device == parameter.device() && other.dtype == parameter.scalar_type() &&
             other.fused == fused && other.first_update == first;
    });
    if (bundle == bundles.end()) {
      bundle = bundles.insert(bundle, {parameter.device(), parameter.scalar_type(), fused, first});
    }
    bundle->parameters.push_back(std::move(parameter));
    bundle->gradients.push_back(std::move(gradient));
    bundle->states.push_back(state);
  }
  return bundles;
}

TORCHLOOP_INLINE void FusedOptimizer::publish_rates(torch::Device device) {
  for (auto& group : param_groups_) {
    auto& options = detail::fused_options_of(group);
    if (!options.device_lr.defined() || options.device_lr.device() != device) {
      options.device_lr = at::empty({}, at::device(device).dtype(torch::kFloat));
    }
    options.device_lr.fill_(options.get_lr());
  }
}

TORCHLOOP_INLINE void FusedOptimizer::mark_changed() {
  for (const auto& group : param_groups_) {
    for (const auto& parameter : group.params()) {
      if (parameter.grad().defined()) parameter.unsafeGetTensorImpl()->bump_version();
    }
  }
}

TORCHLOOP_INLINE void FusedOptimizer::save(torch::serialize::OutputArchive& archive) const {
  std::size_t index = 0;
  for (const auto& parameter : detail::parameters_of(*this)) {
    const auto key = detail::text_of("p", index++, "_");
    const auto found = state_.find(parameter.unsafeGetTensorImpl());
    if (found == state_.end()) continue;
    for (const auto& [name, tensor] : detail::fields_of(*found->second).tensors) {
      if (tensor->defined()) archive.write(key + name, *tensor, /*is_buffer=*/true);
    }
  }
}

TORCHLOOP_INLINE void FusedOptimizer::load(torch::serialize::InputArchive& archive) {
  decltype(state_) loaded;
  std::size_t index = 0;
  for (const auto& parameter : detail::parameters_of(*this)) {
    const auto key = detail::text_of("p", index++, "_");
    auto state = std::make_unique<detail::FusedState>();
    for (const auto& [name, tensor] : detail::fields_of(*state).tensors) {
      if (!archive.try_read(key + name, *tensor, /*is_buffer=*/true)) continue;
      detail::require(
          tensor == &state->step || tensor->sizes() == detail::as_real(parameter).sizes(),
          "optimizer: the saved ", name, " has shape ", tensor->sizes(), ", but its parameter ",
          parameter.sizes());
      *tensor = tensor->to(parameter.device());
    }
    loaded[parameter.unsafeGetTensorImpl()] = std::move(state);
  }
  state_ = std::move(loaded);
}

}}  // namespace torchloop::v1

#endif
