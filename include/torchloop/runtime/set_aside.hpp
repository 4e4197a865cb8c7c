#pragma once

#include <torchloop/io/stored.hpp>
#include <torchloop/runtime/runtime_state.hpp>

namespace torchloop { inline namespace v1 { namespace detail {

inline bool same_bits(const torch::Tensor& a, const torch::Tensor& b) {
  return a.sizes() == b.sizes() && a.dtype() == b.dtype() &&
         bytes_of(as_stored(a)) == bytes_of(as_stored(b));
}

/// Has the next fit go on from `trained`, where those differ from what the models hold now.
inline void set_weights_aside(RuntimeState& runtime, const State& trained) {
  WeightsSetAside kept;
  for (const auto& [name, tensor] : runtime.replica->weights()) {
    if (!trained.contains(name) || same_bits(tensor, trained.get(name))) continue;
    kept.trained.set(name, trained.get(name));
    kept.shown.set(name, host_copy(tensor));
  }
  runtime.phases.set_aside = std::move(kept);
}

/// Puts the weights that were set aside back, unless the program has changed those in the models.
inline void take_weights_back(RuntimeState& runtime) {
  const auto kept = std::exchange(runtime.phases.set_aside, std::nullopt);
  if (!kept) return;
  auto weights = runtime.replica->weights();
  std::erase_if(weights, [&](const auto& named) { return !kept->shown.contains(named.first); });
  for (const auto& [name, tensor] : weights) {
    if (!same_bits(tensor, kept->shown.get(name))) return;
  }
  for (const auto& [name, tensor] : weights) overwrite(tensor, kept->trained.get(name));
}

}}}  // namespace torchloop::v1::detail
