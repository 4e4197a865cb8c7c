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
  Tensors steps;
  steps.reserve(bundle.states.size());
  for (auto* state : bundle.states) {
    auto& step = state->step;
    if (!step.defined()) step = at::zeros({}, at::device(bundle.device).dtype(torch::kFloat));
    if (step.device() != bundle.device) step = step.to(bundle.device);
    // An operation for each count would take longer than a small model's whole update.
    if (step.is_cpu()) *step.data_ptr<float>() += 1;
    steps.push_back(step);
  }
  if (!bundle.device.is_cpu()) at::_foreach_add_(steps, 1);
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
inline constexpr bool decouples_decay = std::same_as<Options, AdamWOptions>;

struct AdamMoments {
  Tensors means, squares, peaks, steps;
};

template <class Options>
void unfused_adam(const Bundle& bundle, const AdamMoments& moments, const Options& options,
                  const torch::Tensor& lr) {
  const auto [beta1, beta2] = options.betas;
  auto gradients = bundle.gradients;
  if (options.weight_decay != 0) {
    if constexpr (decouples_decay<Options>)
      at::_foreach_mul_(bundle.parameters, 1 - lr * options.weight_decay);
    else gradients = at::_foreach_add(gradients, bundle.parameters, options.weight_decay);
  }
  at::_foreach_lerp_(moments.means, gradients, 1 - beta1);
  at::_foreach_mul_(moments.squares, beta2);
  at::_foreach_addcmul_(moments.squares, gradients, gradients, 1 - beta2);
  if (options.amsgrad) at::_foreach_maximum_(moments.peaks, moments.squares);

  // 1 - beta^step, on the device and without cancellation.
  const auto steps = at::stack(moments.steps).to(lr.scalar_type());
  const auto correction = [&](double beta) { return -at::expm1(steps * std::log(beta)); };
  const auto roots = at::_foreach_sqrt(options.amsgrad ? moments.peaks : moments.squares);
  at::_foreach_div_(roots, correction(beta2).sqrt().unbind());
  at::_foreach_add_(roots, options.eps);
  const auto changes = at::_foreach_div(moments.means, roots);
  at::_foreach_mul_(changes, (lr / correction(beta1)).unbind());
  at::_foreach_sub_(bundle.parameters, changes);
}

template <class Options>
void adam(const Bundle& bundle, const FusedOptions& stored, const Number& lr) {
  const auto& options = dynamic_cast<const FusedOptionsOf<Options>&>(stored).values;
  const AdamMoments moments{
      bundle.moments(&FusedState::exp_avg), bundle.moments(&FusedState::exp_avg_sq),
      options.amsgrad ? bundle.moments(&FusedState::max_exp_avg_sq) : Tensors(),
      advance_steps(bundle)};
  if (!bundle.fused) {
    unfused_adam(bundle, moments, options, lr.to(bundle.device, wide_float(bundle.device)));
    return;
  }
  const auto kernel = [](const auto&... arguments) {
    if constexpr (decouples_decay<Options>) at::_fused_adamw_(arguments...);
    else at::_fused_adam_(arguments...);
  };
  const auto call = [&](const auto& rate) {
    kernel(bundle.parameters, bundle.gradients, moments.means, moments.squares, moments.peaks,
           moments.steps, rate, std::get<0>(options.betas), std::get<1>(options.betas),
           options.weight_decay, options.eps, options.amsgrad, /*maximize=*/false,
           /*grad_scale=*/std::nullopt, bundle.skip);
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
