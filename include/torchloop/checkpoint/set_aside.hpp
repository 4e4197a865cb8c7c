#pragma once

#include <map>
#include <string>
#include <torchloop/distributed/replica.hpp>
#include <torchloop/io/unread.hpp>

namespace torchloop { inline namespace v1 { namespace detail {

inline bool same_bits(const torch::Tensor& a, const torch::Tensor& b) {
  return a.sizes() == b.sizes() && a.dtype() == b.dtype() &&
         bytes_of(as_stored(values_of(a))) == bytes_of(as_stored(values_of(b)));
}

inline bool same_bits(const State& a, const State& b) {
  return std::ranges::equal(a.tensors(), b.tensors(), [](const auto& one, const auto& other) {
    return one.first == other.first && same_bits(one.second, other.second);
  });
}

/// Puts `shown` in the place of a snapshot's weights, and keeps those that differ under "trained".
inline void show_other_weights(State& snapshot, const Replica& replica, const State& shown) {
  if (shown.tensors().empty()) return;
  // By identity, as two models may share a weight.
  std::map<std::string, torch::Tensor> replacements;
  for (const auto& [name, tensor] : replica.weights()) {
    if (!shown.contains(name) || same_bits(tensor, shown.get(name))) continue;
    require(shown.get(name).sizes() == tensor.sizes(), "save: the given ", name, " has shape ",
            shown.get(name).sizes(), " where the model has ", tensor.sizes());
    snapshot.set("trained/" + name, tensor);
    replacements[identity_of(tensor)] = shown.get(name);
  }
  const auto models = snapshot.get<State>("model");
  for (const auto& [name, tensor] : models.tensors()) {
    if (const auto found = replacements.find(identity_of(tensor)); found != replacements.end()) {
      snapshot.set("model/" + name, found->second);
    }
  }
}

/// Weights that training is to go on from, while the models hold others for the program to use.
class WeightsSetAside {
 public:
  WeightsSetAside() = default;

  /// Keeps those of `trained` that differ from what the models hold now.
  WeightsSetAside(const Replica& replica, const State& trained) {
    for (const auto& [name, tensor] : replica.weights()) {
      if (!trained.contains(name) || same_bits(tensor, trained.get(name))) continue;
      trained_.set(name, trained.get(name));
      shown_.set(name, host_copy(tensor));
    }
  }

  /// Puts them back in the models, unless the program has changed the ones there.
  void put_back(const Replica& replica) const {
    if (shown_.tensors().empty()) return;
    auto weights = replica.weights();
    std::erase_if(weights, [&](const auto& named) { return !shown_.contains(named.first); });
    for (const auto& [name, tensor] : weights) {
      if (!same_bits(tensor, shown_.get(name))) return;
    }
    for (const auto& [name, tensor] : weights) overwrite(tensor, trained_.get(name));
  }

 private:
  State trained_, shown_;
};

}}}  // namespace torchloop::v1::detail
