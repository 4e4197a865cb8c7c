#pragma once

#include <array>
#include <cstddef>
#include <string>
#include <torchloop/core/access.hpp>
#include <torchloop/core/partial_sums.hpp>
#include <torchloop/core/thread_mode.hpp>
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
    if (detail::ThreadMode::recording() == nullptr) return add_now(values...);
    changes_.apply(
        "Accumulator::add", [this](const auto&... terms) { this->add_now(terms...); },
        detail::Sum::term_of(values)...);
  }

  /// Reads a sum, which waits for the device that holds it.
  double operator[](std::size_t index) const {
    detail::require(index < N, "Accumulator: index ", index, " is past its ", N, " sums");
    detail::ThreadMode::catch_up("it reads an Accumulator");
    return state_.sums[index].read();
  }

  /// Sets all sums to 0.
  void reset() {
    changes_.apply("Accumulator::reset", [this] { state_ = {}; });
  }

  /// Saves the sums, for `Runtime::track`. On another number of processes they resume to the same
  /// total.
  void save(State& state) const {
    for (std::size_t i = 0; i < N; ++i) {
      state.set(std::to_string(i), state_.sums[i].saved());
      if (!state_.of_all_processes) detail::mark_partial_sum(state, std::to_string(i));
    }
  }

  /// Loads what `save` saved.
  void load(const State& state) {
    reset();
    for (std::size_t i = 0; i < N; ++i) {
      state_.sums[i].add_saved(state.get<State>(std::to_string(i)));
    }
    state_.of_all_processes = !detail::is_partial_sum(state, "0");
  }

 private:
  friend detail::Access;

  void add_now(const auto&... values) {
    auto sums = state_.sums;  // so that a bad value changes none of them
    std::size_t index = 0;
    (sums[index++].add(values), ...);
    state_ = {std::move(sums)};
  }

  detail::LateChanges changes_;
  struct Sums {
    std::array<detail::Sum, N> sums{};
    /// From `Runtime::sum` until the next `add`.
    bool of_all_processes = false;
  } state_;
};

}}  // namespace torchloop::v1
