#pragma once

#include <map>
#include <string>
#include <torchloop/checkpoint/set_aside.hpp>
#include <torchloop/io/matching.hpp>

// Leaves out of a snapshot what can be had again without it, and puts that back. A weight that has
// never changed becomes a checksum under "omitted". A callback's copy of a weight that does not
// train becomes that weight's name under "same_as".

namespace torchloop { inline namespace v1 { namespace detail {

/// "MODEL/KEY", of a key that ends so.
inline std::string last_two_names(const std::string& key) {
  return key.substr(key.rfind('/', key.rfind('/') - 1) + 1);
}

inline State without_what_is_known(const State& snapshot, const Replica& replica) {
  const TensorSet optimized(replica.optimizers.parameters());
  std::map<std::string, torch::Tensor> resting;
  State omitted;
  for (const auto& [model, module] : replica.models) {
    const TensorSet parameters(module->parameters());
    for (const auto& [key, weight] : without_ties(weights_of(*module))) {
      const auto name = (model + '/').append(key);
      if ((weight.requires_grad() && optimized.contains(weight)) ||
          snapshot.contains("trained/" + name))
        continue;
      const auto* original = replica.frozen.originals.find(name);
      if (original != nullptr && original->checksum == checksum_of(weight))
        omitted.set(name, original->checksum);
      if (omitted.contains(name) || (parameters.contains(weight) && !weight.requires_grad()))
        resting[name] = weight;
    }
  }
  State kept;
  for (const auto& [key, tensor] : snapshot.tensors()) {
    if (key.starts_with("model/") && omitted.contains(key.substr(key.find('/') + 1))) continue;
    const auto weight =
        key.starts_with("trainer/") ? resting.find(last_two_names(key)) : resting.end();
    if (weight != resting.end() &&
        (identity_of(tensor) == identity_of(weight->second) || same_bits(tensor, weight->second))) {
      kept.set("same_as/" + key, weight->first);
    } else {
      kept.set(key, tensor);
    }
  }
  kept.set("omitted", omitted);
  for (const auto& model : replica.frozen.omitting) kept.set("omitting/" + model, true);
  return kept;
}

/// The values of a weight that a checkpoint has only the checksum of, or nothing.
inline torch::Tensor with_checksum(std::int64_t checksum, const torch::Tensor& weight,
                                   const OriginalWeights::Original* original) {
  if (original != nullptr && original->values.defined() &&
      checksum_of(original->values) == checksum)
    return original->values;
  return checksum_of(weight) == checksum ? weight : torch::Tensor();
}

/// The whole snapshot again, as far as the runtime has its models. All processes call this.
inline State made_whole(const State& saved, Replica& replica) {
  replica.keep_originals(
      [&](const std::string& model) { return saved.contains("omitting/" + model); },
      /*with_buffers=*/true);
  replica.frozen.originals.notice_changes();
  State whole = saved;
  const bool sends =
      saved.contains("omitted") && replica.collectives.several() && !replica.alignment.aligned;
  if (sends) replica.require_same();
  std::vector<std::string> other;
  for (const auto& [model, module] : replica.models) {
    auto checksums = saved.get<State>("omitted/" + model).tensors();
    for (const auto& [key, weight] : weights_of(*module)) {
      const auto name = (model + '/').append(key);
      const auto* original = replica.frozen.originals.find(name);
      for (const auto& place : {"model/" + name, "trained/" + name}) {
        if (original != nullptr && saved.contains(place) && !same_bits(saved.get(place), weight))
          replica.frozen.originals.release(weight);
      }
      const auto checksum = checksums.extract(key);
      if (!checksum) continue;
      if (sends && original == nullptr) replica.collectives.broadcast({weight});
      whole.set("model/" + name,
                with_checksum(checksum.mapped().item<std::int64_t>(), weight, original));
      if (!whole.contains("model/" + name)) other.push_back(name);
    }
    for (const auto& lacking : checksums) other.push_back(model + '/' + lacking.first);
  }
  replica.collectives.on_all([&] {
    require(other.empty(),
            "checkpoint: it was saved with save_frozen off, and its run began with other frozen "
            "weights than this program has. Load the same ones first",
            listed("they differ in", other));
  });
  const auto copies = saved.get<State>("same_as");
  for (const auto& entry : copies.tensors()) {
    const auto name = copies.get<std::string>(entry.first);
    if (!whole.contains("model/" + name)) continue;
    const auto values = whole.get("model/" + name);
    const auto* original = replica.frozen.originals.find(name);
    const bool may_share = original != nullptr && original->values.is_same(values) &&
                           saved.contains("omitted/" + name);
    whole.set(entry.first, may_share ? values : host_copy(values_of(values)));
  }
  return whole;
}

}}}  // namespace torchloop::v1::detail
