#pragma once

#include <string>
#include <string_view>
#include <torchloop/core/state.hpp>
#include <vector>

// A partial sum is one process's part of a total, such as an `Accumulator` before `Runtime::sum`. A
// `State` marks it, so that a run which resumes on another number of processes keeps the total.

namespace torchloop { inline namespace v1 { namespace detail {

inline constexpr std::string_view partial_sum_mark = "/#partial";

/// Marks the tensor or the inner state under `name`.
inline void mark_partial_sum(State& state, std::string name) {
  state.set(name.append(partial_sum_mark), true);
}

inline bool is_partial_sum(const State& state, std::string name) {
  return state.contains(name.append(partial_sum_mark));
}

/// The marked tensors with their marks.
inline State partial_sums_in(const State& state) {
  State sums;
  for (const auto& entry : state.tensors()) {
    if (!entry.first.ends_with(partial_sum_mark)) continue;
    const auto name = entry.first.substr(0, entry.first.size() - partial_sum_mark.size());
    if (state.tensors().contains(name)) sums.set(name, state.get(name));
    sums.set(name, state.get<State>(name));
  }
  return sums;
}

/// `state`, with each partial sum replaced by the total of those in `parts`.
inline State with_partial_sums_of(State state, const std::vector<State>& parts) {
  const auto sums = partial_sums_in(state);
  for (const auto& [name, own] : sums.tensors()) {
    if (name.ends_with(partial_sum_mark)) continue;
    auto total = at::zeros_like(own);
    for (const auto& part : parts) {
      if (part.tensors().contains(name)) total += part.get(name);
    }
    state.set(name, total);
  }
  return state;
}

}}}  // namespace torchloop::v1::detail
