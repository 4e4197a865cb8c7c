#pragma once

#include <torch/types.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <numeric>
#include <random>
#include <span>
#include <torchloop/core/failure.hpp>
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

/// Up to so many samples a shuffled order is a table, of 4 GB at most.
inline constexpr std::int64_t largest_order_table = std::int64_t{1} << 29;

/// Where a permutation of `size` numbers takes `position`, with no table: a Feistel network
/// permutes the next power of four, and runs again for as long as the result is too large.
inline std::int64_t computed_order(std::int64_t position, std::int64_t size, std::uint64_t seed) {
  const auto limit = static_cast<std::uint64_t>(size);
  const auto half = (static_cast<unsigned>(std::bit_width(limit - 1)) + 1) / 2;
  const auto mask = (std::uint64_t{1} << half) - 1;
  for (auto index = static_cast<std::uint64_t>(position);;) {
    for (std::uint64_t round = 0; round < 6; ++round) {
      const auto low = index & mask;
      index = low << half |
              ((index >> half ^ derive_seed(seed + round, static_cast<std::int64_t>(low))) & mask);
    }
    if (index < limit) return static_cast<std::int64_t>(index);
  }
}

/// So many indices, each drawn in proportion to its weight.
inline torch::Tensor weighted_order(const torch::Tensor& given, std::int64_t size,
                                    std::uint64_t seed) {
  require(given.dim() == 1 && given.numel() == size, "Loader: the source has ", size,
          " samples, but weights has shape ", given.sizes());
  const auto weights = given.detach().cpu().to(torch::kDouble);
  require(((weights >= 0) & weights.isfinite()).all().item<bool>(),
          "Loader: weights must be finite and not negative");
  const auto largest = weights.max().item<double>();
  require(largest > 0, "Loader: all weights are 0");
  const auto sums = (weights / largest).cumsum(0);
  const std::span ends(static_cast<const double*>(sums.const_data_ptr()),
                       static_cast<std::size_t>(size));
  auto order = at::empty({size}, torch::kLong);
  std::mt19937_64 random(seed);
  for (auto& index : std::span(order.data_ptr<std::int64_t>(), ends.size())) {
    // Above 0 and at most 1, so that no weight of 0 is hit at either end.
    const double share = std::ldexp(static_cast<double>((random() >> 11U) + 1), -53);
    index = std::lower_bound(ends.begin(), ends.end(), share * ends.back()) - ends.begin();
  }
  return order;
}

/// The samples of one epoch, in the order in which they come.
struct EpochOrder {
  void shuffle(std::int64_t size) {
    if (size <= largest_order_table) table = shuffled_order(size, seed);
    else computed_size = size;
  }

  void draw(const torch::Tensor& weights, std::int64_t size) {
    table = weighted_order(weights, size, seed);
    repeats = true;
  }

  std::int64_t operator[](std::int64_t position) const {
    if (table.defined()) return table.data_ptr<std::int64_t>()[position];
    return computed_size > 0 ? computed_order(position, computed_size, seed) : position;
  }

  /// So many samples' indices, from the position `first` on.
  torch::Tensor indices(std::int64_t first, std::int64_t count) const {
    auto list = at::empty({count}, torch::kLong);
    auto* index = list.data_ptr<std::int64_t>();
    for (std::int64_t i = 0; i < count; ++i) index[i] = (*this)[first + i];
    return list;
  }

  std::uint64_t seed = 0;
  /// A shuffled order has one of these two.
  torch::Tensor table{};
  std::int64_t computed_size = 0;
  /// Whether a sample may come several times.
  bool repeats = false;
};

}}}  // namespace torchloop::v1::detail
