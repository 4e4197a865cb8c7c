#pragma once

#include <torchloop/optim/fused.hpp>
#include <vector>

namespace torchloop { inline namespace v1 {

/// Options of `SGD`, with PyTorch's meanings and defaults.
struct SGDOptions {
  double lr = 1e-3;
  double momentum = 0;
  double dampening = 0;
  double weight_decay = 0;
  bool nesterov = false;

  friend std::vector<double> fixed_options(const SGDOptions& options) {
    return {options.momentum, options.dampening, options.weight_decay, options.nesterov ? 1. : 0.};
  }
};

/// Stochastic gradient descent on LibTorch's fused kernel. It is a `torch::optim::Optimizer`.
class SGD final : public FusedOptimizer {
 public:
  /// Its options.
  using Options = SGDOptions;

  /// For use without a `Runtime`.
  explicit SGD(std::vector<torch::Tensor> parameters, const Options& options = {})
      : SGD({torch::optim::OptimizerParamGroup(std::move(parameters))}, options) {}

  /// With several groups, each of which starts with `options`.
  explicit SGD(const std::vector<torch::optim::OptimizerParamGroup>& groups,
               const Options& options = {});

 private:
  void update(const detail::Bundle& bundle, const detail::FusedOptions& options,
              const Number& lr) override;
};

}}  // namespace torchloop::v1

#if TORCHLOOP_DEFINITIONS

namespace torchloop { inline namespace v1 {

TORCHLOOP_INLINE SGD::SGD(const std::vector<torch::optim::OptimizerParamGroup>& groups,
                          const Options& options)
    : FusedOptimizer(groups, std::make_unique<detail::FusedOptionsOf<Options>>(options),
                     "aten::_fused_sgd_") {
  detail::require_not_negative("SGD", "lr", options.lr);
  detail::require_not_negative("SGD", "momentum", options.momentum);
  detail::require_not_negative("SGD", "dampening", options.dampening);
  detail::require_not_negative("SGD", "weight_decay", options.weight_decay);
  detail::require(!options.nesterov || (options.momentum > 0 && options.dampening == 0),
                  "SGD: nesterov needs a momentum and no dampening");
}

TORCHLOOP_INLINE void SGD::update(const detail::Bundle& bundle, const detail::FusedOptions& stored,
                                  const Number& lr) {
  const auto& options = dynamic_cast<const detail::FusedOptionsOf<Options>&>(stored).values;
  const auto buffers = options.momentum == 0 ? detail::Tensors()
                                             : bundle.moments(&detail::FusedState::momentum_buffer);
  const auto call = [&](const auto& rate) {
    at::_fused_sgd_(bundle.parameters, bundle.gradients, buffers, options.weight_decay,
                    options.momentum, rate, options.dampening, options.nesterov,
                    /*maximize=*/false, bundle.first_update && !buffers.empty(),
                    /*grad_scale=*/std::nullopt, bundle.skip);
  };
  lr.on_host() ? call(lr.value()) : call(lr.tensor());
}

}}  // namespace torchloop::v1

#endif
