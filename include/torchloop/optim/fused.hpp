#pragma once

#include <torch/optim/optimizer.h>
#include <torch/serialize/archive.h>

#include <algorithm>
#include <cstdint>
#include <string>
#include <torchloop/core/number.hpp>
#include <torchloop/core/optimizer_state.hpp>
#include <torchloop/core/weights.hpp>
#include <torchloop/device/devices.hpp>
#include <vector>

namespace torchloop { inline namespace v1 { namespace detail {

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

/// Parameters that one kernel call updates.
struct Bundle {
  torch::Device device;
  torch::Dtype dtype;
  bool fused;
  bool first_update;
  Tensors parameters{};
  Tensors gradients{};
  std::vector<FusedState*> states{};

  /// One member of each state. A missing one starts at zero.
  Tensors moments(torch::Tensor FusedState::* member) const;
};

/// Fused kernels walk raw memory, and silently mix up tensors that are laid out differently.
inline void match_layout(torch::Tensor& tensor, const torch::Tensor& parameter) {
  const bool same = tensor.strides() == parameter.strides() &&
                    tensor.dtype() == parameter.dtype() && tensor.device() == parameter.device();
  if (!same) tensor = at::empty_like(parameter).copy_(tensor);
}

inline Tensors Bundle::moments(torch::Tensor FusedState::* member) const {
  Tensors list;
  list.reserve(states.size());
  for (std::size_t i = 0; i < states.size(); ++i) {
    auto& moment = states[i]->*member;
    if (!moment.defined()) moment = at::zeros_like(parameters[i]);
    if (fused || moment.device() != device) match_layout(moment, parameters[i]);
    list.push_back(moment);
  }
  return list;
}

/// What `SGD`, `Adam` and `AdamW` share: sorting parameters into kernel calls, and their state.
class FusedOptimizer : public torch::optim::Optimizer {
 public:
  torch::Tensor step(LossClosure closure = nullptr) override {
    torch::Tensor loss;
    if (closure) {
      const torch::AutoGradMode with_gradients(true);
      loss = closure();
    }
    update_all(/*recorded=*/false);
    return loss;
  }

  void save(torch::serialize::OutputArchive& archive) const override {
    for_each_parameter([&](const std::string& key, const torch::Tensor& parameter) {
      const auto found = state_.find(parameter.unsafeGetTensorImpl());
      if (found == state_.end()) return;
      for (const auto& [name, tensor] : fields_of(*found->second).tensors) {
        if (tensor->defined()) archive.write(key + name, *tensor, /*is_buffer=*/true);
      }
    });
  }

  void load(torch::serialize::InputArchive& archive) override {
    decltype(state_) loaded;
    for_each_parameter([&](const std::string& key, const torch::Tensor& parameter) {
      auto state = std::make_unique<FusedState>();
      for (const auto& [name, tensor] : fields_of(*state).tensors) {
        if (!archive.try_read(key + name, *tensor, /*is_buffer=*/true)) continue;
        require(tensor == &state->step || tensor->sizes() == as_real(parameter).sizes(),
                "optimizer: the saved ", name, " has shape ", tensor->sizes(),
                ", but its parameter ", parameter.sizes());
        *tensor = tensor->to(parameter.device());
      }
      loaded[parameter.unsafeGetTensorImpl()] = std::move(state);
    });
    state_ = std::move(loaded);
  }

  /// With `recorded`, the rates are those that `publish_rates` last wrote.
  void update_all(bool recorded) {
    const torch::NoGradGuard no_gradients;
    for (auto& group : param_groups_) {
      auto& options = options_of(group);
      for (const auto& bundle : bundles_of(group)) {
        update(bundle, options, recorded ? Number(options.device_lr) : Number(options.get_lr()));
      }
    }
    mark_changed();
  }

  void publish_rates(torch::Device device) {
    for (auto& group : param_groups_) {
      auto& options = options_of(group);
      if (!options.device_lr.defined() || options.device_lr.device() != device) {
        options.device_lr = at::empty({}, at::device(device).dtype(torch::kFloat));
      }
      options.device_lr.fill_(options.get_lr());
    }
  }

  /// Neither a fused kernel nor a replay tells autograd that an earlier graph is stale.
  void mark_changed() {
    for (const auto& group : param_groups_) {
      for (const auto& parameter : group.params()) {
        if (parameter.grad().defined()) parameter.unsafeGetTensorImpl()->bump_version();
      }
    }
  }

  static FusedOptions& options_of(torch::optim::OptimizerParamGroup& group) {
    auto* options = dynamic_cast<FusedOptions*>(&group.options());
    require(options != nullptr, "optimizer: a parameter group has another optimizer's options");
    return *options;
  }

 protected:
  template <class Values>
  FusedOptimizer(const std::vector<torch::optim::OptimizerParamGroup>& groups, const Values& values,
                 const char* kernel)
      : Optimizer(groups, std::make_unique<FusedOptionsOf<Values>>(values)),
        kernel_(find_operation(kernel)) {}

  virtual void update(const Bundle& bundle, const FusedOptions& options, const Number& lr) = 0;

 private:
  template <class Visit>
  void for_each_parameter(const Visit& visit) const {
    std::size_t index = 0;
    for (const auto& group : param_groups_) {
      for (const auto& parameter : group.params()) visit(c10::str("p", index++, "_"), parameter);
    }
  }

  std::vector<Bundle> bundles_of(torch::optim::OptimizerParamGroup& group) {
    std::vector<Bundle> bundles;
    for (const auto& given : group.params()) {
      if (!given.grad().defined() || given.numel() == 0) continue;
      auto& slot = state_[given.unsafeGetTensorImpl()];
      if (!slot) slot = std::make_unique<FusedState>();
      auto* state = static_cast<FusedState*>(slot.get());
      auto parameter = as_real(given);
      auto gradient = as_real(given.grad().is_sparse() ? given.grad().to_dense() : given.grad());
      const bool fused = fuses(parameter);
      if (fused) match_layout(gradient, parameter);
      const bool first = !state->momentum_buffer.defined();
      auto bundle = std::ranges::find_if(bundles, [&](const Bundle& other) {
        return other.device == parameter.device() && other.dtype == parameter.scalar_type() &&
               other.fused == fused && other.first_update == first;
      });
      if (bundle == bundles.end()) {
        bundle =
            bundles.insert(bundle, {parameter.device(), parameter.scalar_type(), fused, first});
      }
      bundle->parameters.push_back(std::move(parameter));
      bundle->gradients.push_back(std::move(gradient));
      bundle->states.push_back(state);
    }
    return bundles;
  }

  bool fuses(const torch::Tensor& parameter) const {
    return parameter.is_non_overlapping_and_dense() && has_kernel(kernel_, parameter.device());
  }

  c10::OperatorHandle kernel_;
};

}}}  // namespace torchloop::v1::detail
