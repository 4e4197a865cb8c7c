#pragma once

#include <torchloop/core/optimizer_state.hpp>
#include <torchloop/core/weights.hpp>
#include <vector>

namespace torchloop { inline namespace v1 { namespace detail {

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

}}}  // namespace torchloop::v1::detail
