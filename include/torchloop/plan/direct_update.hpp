#pragma once

#include <cmath>
#include <torchloop/executors/cpu/lane_targets.hpp>
#include <torchloop/optim/adam.hpp>
#include <torchloop/optim/bundle.hpp>
#include <torchloop/optim/sgd.hpp>

namespace torchloop { inline namespace v1 { namespace detail {

/// The update of a small model by `SGD`, `Adam` or `AdamW`, with no call of LibTorch, which would
/// take longer than the arithmetic.
class DirectUpdate {
 public:
  /// False, with nothing done, for any other. That never depends on what a run did before.
  static bool step(torch::optim::Optimizer& optimizer) {
    if (typeid(optimizer) == typeid(Adam)) return step_with<AdamOptions>(optimizer);
    if (typeid(optimizer) == typeid(AdamW)) return step_with<AdamWOptions>(optimizer);
    return typeid(optimizer) == typeid(SGD) && step_with<SGDOptions>(optimizer);
  }

 private:
  /// LibTorch's kernels share more than this among the threads.
  static constexpr std::int64_t most_elements = 1 << 18;

  template <class Options>
  static const Options* options_of(const torch::optim::OptimizerParamGroup& group) {
    const auto& options = group.options();
    if (typeid(options) != typeid(FusedOptionsOf<Options>)) return nullptr;
    const auto& values = static_cast<const FusedOptionsOf<Options>&>(options).values;
    if constexpr (requires { values.amsgrad; }) return values.amsgrad ? nullptr : &values;
    else return &values;
  }

  template <class Options>
  static bool step_with(torch::optim::Optimizer& optimizer) {
    std::int64_t elements = 0;
    for (const auto& group : optimizer.param_groups()) {
      if (options_of<Options>(group) == nullptr) return false;
      for (const auto& weight : group.params()) {
        if (!weight.grad().defined()) continue;
        const bool is_real =
            weight.scalar_type() == at::kFloat || weight.scalar_type() == at::kDouble;
        elements += weight.numel();
        if (!is_real || !weight.is_cpu() || !weight.is_non_overlapping_and_dense() ||
            elements > most_elements)
          return false;
      }
    }
    for (const auto& group : optimizer.param_groups()) {
      DirectUpdate update;
      for (const auto& weight : group.params()) {
        auto& gradient = weight.mutable_grad();
        if (!gradient.defined() || weight.numel() == 0) continue;
        auto& state = optimizer.state()[weight.unsafeGetTensorImpl()];
        if (!state) state = std::make_unique<FusedState>();
        match_layout(gradient, weight);
        update.apply(*options_of<Options>(group), weight, gradient,
                     static_cast<FusedState&>(*state));
        weight.unsafeGetTensorImpl()->bump_version();
      }
    }
    return true;
  }

  static void* memory_of(torch::Tensor& moment, const torch::Tensor& weight) {
    if (!moment.defined()) moment = at::zeros_like(weight);
    match_layout(moment, weight);
    return moment.data_ptr();
  }

  template <class Options>
  void apply(const Options& options, const torch::Tensor& weight, const torch::Tensor& gradient,
             FusedState& state) {
    if (!state.step.defined()) state.step = at::zeros({}, at::kFloat);
    if (const double count = *state.step.data_ptr<float>() += 1;
        count != std::exchange(count_, count)) {
      const auto [beta1, beta2] = options.betas;
      constexpr bool decouples = std::same_as<Options, AdamWOptions>;
      adam_ = {beta1,
               beta2,
               options.eps,
               options.lr / (1 - std::pow(beta1, count)),
               1 / std::sqrt(1 - std::pow(beta2, count)),
               decouples ? 1 - options.lr * options.weight_decay : 1,
               decouples ? 0 : options.weight_decay};
    }
    lane_kernels(weight.scalar_type())
        .adam(adam_, weight.data_ptr(), gradient.const_data_ptr(), memory_of(state.exp_avg, weight),
              memory_of(state.exp_avg_sq, weight), weight.numel());
  }

  static void apply(const SGDOptions& options, const torch::Tensor& weight,
                    const torch::Tensor& gradient, FusedState& state) {
    const SgdStep step{options.lr,           options.momentum, options.dampening,
                       options.weight_decay, options.nesterov, !state.momentum_buffer.defined()};
    auto* velocity = options.momentum == 0 ? nullptr : memory_of(state.momentum_buffer, weight);
    lane_kernels(weight.scalar_type())
        .sgd(step, weight.data_ptr(), gradient.const_data_ptr(), velocity, weight.numel());
  }

  /// A group's parameters mostly have one count of steps, and so share this.
  AdamStep adam_{};
  double count_ = 0;
};

}}}  // namespace torchloop::v1::detail
