#pragma once

#include <array>
#include <cstddef>
#include <torchloop/metrics/sum.hpp>

namespace torchloop::inline v1 {

/// `N` running sums of numbers and tensors. `add` keeps no graph and never waits for a device.
template <std::size_t N>
class Accumulator {
 public:
  /// Adds one value to each sum. A tensor adds all its elements.
  template <class... Values>
    requires(sizeof...(Values) == N)
  void add(const Values&... values) {
    auto sums = sums_;  // so that a bad value changes none of them
    std::size_t index = 0;
    (sums[index++].add(values), ...);
    sums_ = std::move(sums);
  }

  /// Reads a sum, which waits for the device that holds it.
  double operator[](std::size_t index) const {
    detail::require(index < N, "Accumulator: index ", index, " is past its ", N, " sums");
    return sums_[index].read();
  }

  void reset() { sums_ = {}; }

 private:
  std::array<detail::Sum, N> sums_;
};

}  // namespace torchloop::inline v1
