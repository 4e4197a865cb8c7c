#pragma once

#include <optional>
#include <torchloop/core/optimizer_state.hpp>
#include <torchloop/core/weights.hpp>
#include <vector>

namespace torchloop { inline namespace v1 { namespace detail {

/// Parameters that one kernel call updates.
struct Bundle {
  torch::Device device;
  torch::Dtype dtype;

  bool first_update;
  Tensors parameters{};
  Tensors gradients{};
  std::vector<FusedState*> states{};
  /// A float on the device. Where it is 1, a fused kernel changes nothing.
  std::optional<torch::Tensor> skip{};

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
    match_layout(moment, parameters[i]);
    list.push_back(moment);
  }
  return list;
}

inline void add_to(std::vector<Bundle>& bundles, torch::Tensor parameter, torch::Tensor gradient,
                   FusedState& state) {
  match_layout(gradient, parameter);
  const bool first = !state.momentum_buffer.defined();
  auto bundle = std::ranges::find_if(bundles, [&](const Bundle& other) {
    return other.device == parameter.device() && other.dtype == parameter.scalar_type() &&
           other.first_update == first;
  });
  if (bundle == bundles.end())
    bundle = bundles.insert(bundle, {parameter.device(), parameter.scalar_type(), first});
  bundle->parameters.push_back(std::move(parameter));
  bundle->gradients.push_back(std::move(gradient));
  bundle->states.push_back(&state);
}

}}}  // namespace torchloop::v1::detail
