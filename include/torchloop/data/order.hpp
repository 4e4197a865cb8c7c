#pragma once

#include <torch/types.h>

#include <cstdint>
#include <numeric>
#include <random>
#include <torchloop/device/random.hpp>
#include <utility>

namespace torchloop { inline namespace v1 { namespace detail {

/// A permutation that is the same with every LibTorch and standard library, which neither
/// `randperm` nor `std::shuffle` promises.
inline torch::Tensor shuffled_order(std::int64_t size, std::uint64_t seed) {
  auto order = at::empty({size}, torch::kLong);
  auto* indices = order.data_ptr<std::int64_t>();
  std::iota(indices, indices + size, std::int64_t{0});
  std::mt19937_64 random(seed);
  for (auto left = static_cast<std::uint64_t>(size); left > 1; --left) {
    std::swap(indices[left - 1], indices[random() % left]);
  }
  return order;
}

/// The samples of one epoch, in the order in which they come.
struct EpochOrder {
  std::uint64_t seed = 0;
  torch::Tensor shuffled{};  // undefined where the order is the source's own

  std::int64_t operator[](std::int64_t position) const {
    return shuffled.defined() ? shuffled.data_ptr<std::int64_t>()[position] : position;
  }
};

}}}  // namespace torchloop::v1::detail
