#pragma once

#include <torch/types.h>

#include <cstdint>
#include <numeric>
#include <random>
#include <utility>

namespace torchloop::inline v1::detail {

/// Derives an unrelated seed from a seed and a number, with SplitMix64's mixing function.
inline std::uint64_t derive_seed(std::uint64_t seed, std::int64_t number) {
  const auto mix = [](std::uint64_t bits) {
    bits += 0x9e3779b97f4a7c15U;
    bits = (bits ^ (bits >> 30U)) * 0xbf58476d1ce4e5b9U;
    bits = (bits ^ (bits >> 27U)) * 0x94d049bb133111ebU;
    return bits ^ (bits >> 31U);
  };
  return mix(mix(seed) ^ static_cast<std::uint64_t>(number));
}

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
    return shuffled.defined() ? shuffled.const_data_ptr<std::int64_t>()[position] : position;
  }
};

}  // namespace torchloop::inline v1::detail
