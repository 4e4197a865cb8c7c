#pragma once

#include <torch/csrc/autograd/autograd.h>
#include <torch/optim/optimizer.h>

#include <torchloop/core/weights.hpp>
#include <torchloop/device/precision.hpp>

namespace torchloop { inline namespace v1 { namespace detail {

inline Tensors trainable_parameters(const torch::optim::Optimizer& optimizer) {
  Tensors parameters;
  for (const auto& group : optimizer.param_groups()) {
    for (const auto& parameter : group.params()) {
      if (parameter.requires_grad()) parameters.push_back(parameter);
    }
  }
  return parameters;
}

inline void require_loss(const torch::Tensor& loss) {
  require(loss.defined(), "backward: the loss is an undefined tensor");
  require(loss.numel() == 1, "backward: the loss must be one number, got shape ", loss.sizes());
  require(loss.requires_grad(),
          "backward: the loss has no gradient; it was detached, or computed with gradients off");
}

/// The scope of a backward pass: no autocast, and on the caller's thread, where hooks may talk to
/// MPI and no other thread needs waking.
class [[nodiscard]] BackwardScope {
 public:
  BackwardScope() { c10::AutogradState::get_tls_state().set_multithreading_enabled(false); }
  ~BackwardScope() { c10::AutogradState::get_tls_state().set_multithreading_enabled(threaded_); }
  BackwardScope(const BackwardScope&) = delete;
  BackwardScope& operator=(const BackwardScope&) = delete;

 private:
  NoAutocast no_autocast_;
  bool threaded_ = c10::AutogradState::get_tls_state().get_multithreading_enabled();
};

/// What the backward pass starts from. It is undefined for 1.
inline torch::Tensor backward_seed(const torch::Tensor& loss, double factor,
                                   const torch::Tensor& loss_scale) {
  if (!loss_scale.defined()) return factor == 1 ? torch::Tensor() : at::full_like(loss, factor);
  return (loss_scale * factor).to(loss.options()).reshape(loss.sizes());
}

}}}  // namespace torchloop::v1::detail
