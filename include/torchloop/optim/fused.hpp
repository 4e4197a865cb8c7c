#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <memory>
#include <torchloop/core/definitions.hpp>
#include <torchloop/optim/own_optimizer.hpp>
#include <vector>

namespace torchloop { inline namespace v1 {

namespace detail {

struct Bundle;

/// A parameter group's options, as LibTorch's base class holds them.
struct FusedOptions : torch::optim::OptimizerOptions {
  /// All options but the rate.
  virtual std::vector<double> fixed() const = 0;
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
class FusedOptimizer : public detail::OwnOptimizer {
 public:
  void save(torch::serialize::OutputArchive& archive) const override;
  void load(torch::serialize::InputArchive& archive) override;

 private:
  friend class SGD;
  friend class Adam;
  friend class AdamW;

  FusedOptimizer(const std::vector<torch::optim::OptimizerParamGroup>& groups,
                 std::unique_ptr<detail::FusedOptions> options, const char* kernel);

  virtual void update(const detail::Bundle& bundle, const detail::FusedOptions& options,
                      const Number& lr) = 0;

  void update_group(torch::optim::OptimizerParamGroup& group, const Number& rate,
                    const torch::Tensor& skip) override;
  bool takes_rate_as_tensor() const override { return true; }
  std::uint64_t places_of(const torch::optim::OptimizerParamState& state) const override;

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
    : OwnOptimizer(groups, std::move(options)), kernel_(detail::find_operation(kernel)) {}

TORCHLOOP_INLINE void FusedOptimizer::update_group(torch::optim::OptimizerParamGroup& group,
                                                   const Number& rate, const torch::Tensor& skip) {
  std::vector<detail::Bundle> bundles;
  std::vector<std::pair<torch::Tensor, torch::Tensor>> stand_ins;
  for (const auto& given : group.params()) {
    if (!given.grad().defined() || given.numel() == 0) continue;
    auto& slot = state_[given.unsafeGetTensorImpl()];
    if (!slot) slot = std::make_unique<detail::FusedState>();
    auto parameter = detail::as_real(given);
    // The kernel updates a copy of a weight that has gaps, or whose device lacks that kernel.
    const auto device =
        detail::has_kernel(kernel_, parameter.device()) ? parameter.device() : torch::kCPU;
    if (!parameter.is_non_overlapping_and_dense() || device != parameter.device())
      parameter = stand_ins
                      .emplace_back(parameter,
                                    at::empty_like(parameter, at::device(device)).copy_(parameter))
                      .second;
    detail::add_to(bundles, std::move(parameter),
                   detail::as_real(detail::plain_gradient(given.grad())),
                   static_cast<detail::FusedState&>(*slot));
    given.unsafeGetTensorImpl()->bump_version();  // which a fused kernel does not
  }
  for (auto& bundle : bundles) {
    if (skip.defined()) bundle.skip = skip.to(bundle.device);
    // An accelerator's kernel reads the rate as a float.
    const auto type =
        bundle.device.is_cpu() && !rate.on_host() ? rate.tensor().scalar_type() : torch::kFloat;
    update(bundle, detail::fused_options_of(group),
           rate.on_host() ? rate : rate.to(bundle.device, type));
  }
  for (const auto& [parameter, stand_in] : stand_ins) parameter.copy_(stand_in);
}

[[gnu::flatten]] TORCHLOOP_INLINE std::uint64_t FusedOptimizer::places_of(
    const torch::optim::OptimizerParamState& state) const {
  std::uint64_t checksum = 0;
  const auto& own = static_cast<const detail::FusedState&>(state);
  const auto add = [&](const auto&... tensors) { (detail::add_place(checksum, tensors), ...); };
  add(own.step, own.exp_avg, own.exp_avg_sq, own.max_exp_avg_sq, own.momentum_buffer);
  return checksum;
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
