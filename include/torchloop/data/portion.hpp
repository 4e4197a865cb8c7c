#pragma once

#include <algorithm>
#include <cstdint>
#include <torchloop/core/generated.hpp>
#include <tuple>
#include <utility>

namespace torchloop { inline namespace v1 { namespace detail {

struct Shard {
  std::int64_t rank = 0;
  std::int64_t size = 1;

  /// The first row and the number of rows that this process takes of a batch.
  std::pair<std::int64_t, std::int64_t> of(std::int64_t rows) const {
    const auto each = rows / size;
    const auto extra = rows % size;
    return {rank * each + std::min(rank, extra), each + (rank < extra)};
  }
};

struct Extent {
  /// This process's samples. With 0 the batch is a filler, whose rows do not count.
  std::int64_t samples = 0;
  /// The samples of the batch that was split.
  std::int64_t group_samples = 0;
  /// Known to end the epoch. A plain range cannot tell.
  bool last = false;
};

/// One process's part of a batch.
template <class B>
struct Portion {
  B batch;
  Extent extent;
  auto tensors() { return std::tie(batch); }
};

template <class B>
Next<B> batches_of(Next<Portion<B>> next) {
  return [next = std::move(next)]() -> std::optional<B> {
    if (auto portion = next()) return std::move(portion->batch);
    return std::nullopt;
  };
}

}}}  // namespace torchloop::v1::detail
