#pragma once

#include <cmath>
#include <torchloop/optim/fused.hpp>
#include <tuple>
#include <vector>

namespace torchloop { inline namespace v1 {

namespace detail {

template <class Options>
std::vector<double> fixed_adam_options(const Options& options) {
  const auto [beta1, beta2] = options.betas;
  return {beta1, beta2, options.eps, options.weight_decay, options.amsgrad ? 1. : 0.};
}

}  // namespace detail

/// Options of `Adam`, with PyTorch's meanings and defaults.
struct AdamOptions {
  double lr = 1e-3;
  std::tuple<double, double> betas{0.9, 0.999};
  double eps = 1e-8;
  double weight_decay = 0;
  bool amsgrad = false;

  friend std::vector<double> fixed_options(const AdamOptions& options) {
    return detail::fixed_adam_options(options);
  }
};

/// Options of `AdamW`, with PyTorch's meanings and defaults.
struct AdamWOptions {
  double lr = 1e-3;
  std::tuple<double, double> betas{0.9, 0.999};
  double eps = 1e-8;
  double weight_decay = 1e-2;
  bool amsgrad = false;

  friend std::vector<double> fixed_options(const AdamWOptions& options) {
    return detail::fixed_adam_options(options);
  }
};

/// Adam on LibTorch's fused kernel. It is a `torch::optim::Optimizer`.
class Adam final : public FusedOptimizer {
 public:
  /// Its options.
  using Options = AdamOptions;

  /// For use without a `Runtime`.
  explicit Adam(std::vector<torch::Tensor> parameters, const Options& options = {})
      : Adam({torch::optim::OptimizerParamGroup(std::move(parameters))}, options) {}

  /// With several groups, each of which starts with `options`.
  explicit Adam(const std::vector<torch::optim::OptimizerParamGroup>& groups,
                const Options& options = {});

 private:
  void update(const detail::Bundle& bundle, const detail::FusedOptions& options,
              const Number& lr) override;
};

/// Adam with decoupled weight decay, on LibTorch's fused kernel.
class AdamW final : public FusedOptimizer {
 public:
  /// Its options.
  using Options = AdamWOptions;

  /// For use without a `Runtime`.
  explicit AdamW(std::vector<torch::Tensor> parameters, const Options& options = {})
      : AdamW({torch::optim::OptimizerParamGroup(std::move(parameters))}, options) {}

  /// With several groups, each of which starts with `options`.
  explicit AdamW(const std::vector<torch::optim::OptimizerParamGroup>& groups,
                 const Options& options = {});

 private:
  void update(const detail::Bundle& bundle, const detail::FusedOptions& options,
              const Number& lr) override;
};

}}  // namespace torchloop::v1

#if TORCHLOOP_DEFINITIONS

namespace torchloop { inline namespace v1 {

namespace detail {

/// Adds one to each parameter's step count, which lives on its device.
inline Tensors advance_steps(const Bundle& bundle) {
  // On a CPU, an operation for each count would take longer than a small model's whole update.
  const bool by_hand = bundle.device.is_cpu() && ThreadMode::recording() == nullptr;
  Tensors steps;
  steps.reserve(bundle.states.size());
  for (auto* state : bundle.states) {
    auto& step = state->step;
    if (!step.defined()) step = at::zeros({}, at::device(bundle.device).dtype(torch::kFloat));
    if (step.device() != bundle.device) step = step.to(bundle.device);
    if (by_hand) *step.data_ptr<float>() += 1;
    steps.push_back(step);
  }
  if (!by_hand) at::_foreach_add_(steps, 1);
  if (bundle.skip) at::_foreach_sub_(steps, Tensors(steps.size(), *bundle.skip));
  return steps;
}

template <class Options>
std::unique_ptr<FusedOptions> checked_adam_options(const char* name, const Options& options) {
  const auto [beta1, beta2] = options.betas;
  require_not_negative(name, "lr", options.lr);
  require_not_negative(name, "eps", options.eps);
  require_not_negative(name, "weight_decay", options.weight_decay);
  require(beta1 >= 0 && beta1 < 1 && beta2 >= 0 && beta2 < 1, name,
          ": betas must be at least 0 and below 1, got ", beta1, " and ", beta2);
  return std::make_unique<FusedOptionsOf<Options>>(options);
}

template <class Options>
void adam(const Bundle& bundle, const FusedOptions& stored, const Number& lr) {
  const auto& options = dynamic_cast<const FusedOptionsOf<Options>&>(stored).values;
  const auto kernel = [](const auto&... arguments) {
    if constexpr (std::same_as<Options, AdamWOptions>) at::_fused_adamw_(arguments...);
    else at::_fused_adam_(arguments...);
  };
  const auto means = bundle.moments(&FusedState::exp_avg),
             squares = bundle.moments(&FusedState::exp_avg_sq),
             peaks = options.amsgrad ? bundle.moments(&FusedState::max_exp_avg_sq) : Tensors();
  const auto call = [&](const auto& rate) {
    kernel(bundle.parameters, bundle.gradients, means, squares, peaks, advance_steps(bundle), rate,
           std::get<0>(options.betas), std::get<1>(options.betas), options.weight_decay,
           options.eps, options.amsgrad, /*maximize=*/false, /*grad_scale=*/std::nullopt,
           bundle.skip);
  };
  lr.on_host() ? call(lr.value()) : call(lr.tensor());
}

}  // namespace detail

TORCHLOOP_INLINE Adam::Adam(const std::vector<torch::optim::OptimizerParamGroup>& groups,
                            const Options& options)
    : FusedOptimizer(groups, detail::checked_adam_options("Adam", options), "aten::_fused_adam_") {}

TORCHLOOP_INLINE void Adam::update(const detail::Bundle& bundle,
                                   const detail::FusedOptions& options, const Number& lr) {
  detail::adam<Options>(bundle, options, lr);
}

TORCHLOOP_INLINE AdamW::AdamW(const std::vector<torch::optim::OptimizerParamGroup>& groups,
                              const Options& options)
    : FusedOptimizer(groups, detail::checked_adam_options("AdamW", options),
                     "aten::_fused_adamw_") {}

TORCHLOOP_INLINE void AdamW::update(const detail::Bundle& bundle,
                                    const detail::FusedOptions& options, const Number& lr) {
  detail::adam<Options>(bundle, options, lr);
}

}}  // namespace torchloop::v1

#endif
