#pragma once

#include <array>
#include <cstddef>
#include <string>
#include <torchloop/core/access.hpp>
#include <torchloop/metrics/sum.hpp>

namespace torchloop { inline namespace v1 {

/// `N` running sums of numbers and tensors. `add` keeps no graph and never waits for a device.
template <std::size_t N>
class Accumulator {
 public:
  /// Adds one value to each sum. A tensor adds all its elements.
  template <class... Values>
    requires(sizeof...(Values) == N)
  void add(const Values&... values) {
    auto sums = state_;  // so that a bad value changes none of them
    std::size_t index = 0;
    (sums[index++].add(values), ...);
    state_ = std::move(sums);
  }

  /// Reads a sum, which waits for the device that holds it.
  double operator[](std::size_t index) const {
    detail::require(index < N, "Accumulator: index ", index, " is past its ", N, " sums");
    return state_[index].read();
  }

  /// Sets all sums to 0.
  void reset() { state_ = {}; }

  /// Saves the sums, for `Runtime::track`.
  void save(State& state) const {
    for (std::size_t i = 0; i < N; ++i) state.set(std::to_string(i), state_[i].saved());
  }

  /// Loads what `save` saved.
  void load(const State& state) {
    reset();
    for (std::size_t i = 0; i < N; ++i) state_[i].add_saved(state.get<State>(std::to_string(i)));
  }

 private:
  friend detail::Access;
  std::array<detail::Sum, N> state_;
};

}}  // namespace torchloop::v1
