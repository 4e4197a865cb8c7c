#pragma once

#include <map>
#include <string>
#include <torchloop/io/stored.hpp>
#include <torchloop/runtime/runtime_state.hpp>

namespace torchloop { inline namespace v1 { namespace detail {

inline bool same_bits(const torch::Tensor& a, const torch::Tensor& b) {
  return a.sizes() == b.sizes() && a.dtype() == b.dtype() &&
         bytes_of(as_stored(a)) == bytes_of(as_stored(b));
}

/// Puts `shown` in the place of a snapshot's weights, and keeps those that differ under "trained".
inline void show_other_weights(State& snapshot, const Replica& replica, const State& shown) {
  if (shown.tensors().empty()) return;
  std::map<std::string, torch::Tensor>
      replacements;  // by identity, as two models may share a weight
  for (const auto& [name, tensor] : replica.weights()) {
    if (!shown.contains(name) || same_bits(tensor, shown.get(name))) continue;
    require(shown.get(name).sizes() == tensor.sizes(), "save: the given ", name, " has shape ",
            shown.get(name).sizes(), " where the model has ", tensor.sizes());
    snapshot.set("trained/" + name, tensor);
    replacements[identity_of(tensor)] = shown.get(name);
  }
  const auto models = snapshot.get<State>("model");
  for (const auto& [name, tensor] : models.tensors()) {
    if (const auto found = replacements.find(identity_of(tensor)); found != replacements.end())
      snapshot.set("model/" + name, found->second);
  }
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
