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
  bool fused;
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
    if (fused || moment.device() != device) match_layout(moment, parameters[i]);
    list.push_back(moment);
  }
  return list;
}

/// For kernels that know no `skip`.
inline void take_back_if_skipped(const Bundle& bundle, c10::function_ref<void()> update) {
  const auto changing = [&] {
    auto all = bundle.parameters;
    for (const auto* state : bundle.states)
      all.insert(all.end(), {state->exp_avg, state->exp_avg_sq, state->max_exp_avg_sq,
                             state->momentum_buffer});
    return all;
  };
  auto before = changing();
  for (auto& tensor : before) tensor = tensor.defined() ? tensor.clone() : tensor;
  update();
  const auto after = changing();
  const auto skipped = bundle.skip.value_or(torch::Tensor()) != 0;
  for (std::size_t i = 0; i < after.size(); ++i) {
    if (before[i].defined()) after[i].copy_(at::where(skipped, before[i], after[i]));
    else if (after[i].defined()) after[i].masked_fill_(skipped, 0);
  }
}

}}}  // namespace torchloop::v1::detail
