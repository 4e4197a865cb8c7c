#pragma once

#include <map>
#include <string>
#include <torchloop/core/state.hpp>
#include <torchloop/data/batch_stream.hpp>

namespace torchloop { inline namespace v1 { namespace detail {

inline DataIdentity identity_with_content(const BatchStream& data) {
  auto identity = data.identity();
  identity.content = data.content();
  return identity;
}

/// The data that a trainer's metrics were last measured on. A best value stands only on the same.
class WatchedData {
 public:
  /// Notes the data of the metrics with this prefix, and returns whether it has changed. Data that
  /// cannot be looked at has, unless the fit `resumes`.
  bool replace(const std::string& prefix, std::int64_t processes, const DataIdentity& now,
               bool resumes) {
    // On another number of processes, each has another part of it.
    const auto [known, is_first] = by_prefix_.try_emplace(text_of(prefix, processes), now);
    const auto before = std::exchange(known->second, now);
    return !is_first && (resumes ? now.has_other_content(before) : !now.is_known_to_equal(before));
  }

  State saved() const {
    State state;
    for (const auto& [key, data] : by_prefix_) state.set(key, data.content);
    return state;
  }

  void load(const State& state) {
    std::erase_if(by_prefix_, [&](const auto& entry) { return !state.contains(entry.first); });
    for (const auto& entry : state.tensors())
      by_prefix_[entry.first].content = state.get<std::string>(entry.first);
  }

 private:
  std::map<std::string, DataIdentity> by_prefix_;
};

}}}  // namespace torchloop::v1::detail
