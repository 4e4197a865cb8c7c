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
class SGD final : public detail::FusedOptimizer {
 public:
  /// Its options.
  using Options = SGDOptions;

  /// For use without a `Runtime`.
  explicit SGD(std::vector<torch::Tensor> parameters, const Options& options = {})
      : SGD({torch::optim::OptimizerParamGroup(std::move(parameters))}, options) {}

  /// With several groups, each of which starts with `options`.
  explicit SGD(const std::vector<torch::optim::OptimizerParamGroup>& groups,
               const Options& options = {})
      : FusedOptimizer(groups, options, "aten::_fused_sgd_") {
    detail::require_not_negative("SGD", "lr", options.lr);
    detail::require_not_negative("SGD", "momentum", options.momentum);
    detail::require_not_negative("SGD", "dampening", options.dampening);
    detail::require_not_negative("SGD", "weight_decay", options.weight_decay);
    detail::require(!options.nesterov || (options.momentum > 0 && options.dampening == 0),
                    "SGD: nesterov needs a momentum and no dampening");
  }

 private:
  void update(const detail::Bundle& bundle, const detail::FusedOptions& stored,
              const detail::Number& lr) override {
    const auto& options = dynamic_cast<const detail::FusedOptionsOf<Options>&>(stored).values;
    const auto buffers = options.momentum == 0
                             ? detail::Tensors()
                             : bundle.moments(&detail::FusedState::momentum_buffer);
    if (!bundle.fused) {
      update_unfused(bundle, buffers, options, lr);
      return;
    }
    const auto call = [&](const auto& rate) {
      at::_fused_sgd_(bundle.parameters, bundle.gradients, buffers, options.weight_decay,
                      options.momentum, rate, options.dampening, options.nesterov,
                      /*maximize=*/false, bundle.first_update && !buffers.empty());
    };
    lr.on_host() ? call(lr.value()) : call(lr.tensor());
  }

  static void update_unfused(const detail::Bundle& bundle, const detail::Tensors& buffers,
                             const Options& options, const detail::Number& lr) {
    auto steps = bundle.gradients;
    if (options.weight_decay != 0) {
      steps = at::_foreach_add(steps, bundle.parameters, options.weight_decay);
    }
    if (!buffers.empty()) {
      at::_foreach_mul_(buffers, options.momentum);
      at::_foreach_add_(buffers, steps, bundle.first_update ? 1 : 1 - options.dampening);
      steps = options.nesterov ? at::_foreach_add(steps, buffers, options.momentum) : buffers;
    }
    if (lr.on_host()) at::_foreach_add_(bundle.parameters, steps, -lr.value());
    else at::_foreach_sub_(bundle.parameters, at::_foreach_mul(steps, lr.tensor()));
  }
};

}}  // namespace torchloop::v1
