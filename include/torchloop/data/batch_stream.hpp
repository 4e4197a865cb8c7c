#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <torchloop/core/any_batch.hpp>
#include <torchloop/core/batch_operations.hpp>
#include <torchloop/core/state.hpp>
#include <torchloop/data/identity.hpp>
#include <utility>

namespace torchloop { inline namespace v1 { namespace detail {

/// A place in the data.
struct Position {
  std::int64_t epoch = 0;
  /// The batches and the samples of that epoch that come before it.
  std::int64_t batches = 0;
  std::int64_t samples = 0;
};

/// One of `size` near equal parts into which a batch's rows are split.
struct Shard {
  std::int64_t rank = 0;
  std::int64_t size = 1;

  /// The first row of this part, and its number of rows.
  std::pair<std::int64_t, std::int64_t> of(std::int64_t rows) const {
    const auto each = rows / size;
    const auto extra = rows % size;
    return {rank * each + std::min(rank, extra), each + (rank < extra)};
  }
};

/// Where a loop of one's own is in a `Loader`. A trainer keeps its own position instead.
struct LoaderCursor {
  /// Moves on to the next epoch. The pass holds the result, and advances it as it reads.
  std::shared_ptr<Position> begin_pass() {
    auto position = std::make_shared<Position>(next);
    next = {.epoch = next.epoch + 1};
    reading = position;
    return position;
  }

  Position next{};
  std::weak_ptr<Position> reading{};
};

/// Data that is used up as it is read, so that no position leads back to a batch. It is never read
/// ahead of training, and a checkpoint holds its state at that moment.
class Feed {
 public:
  virtual ~Feed() = default;
  virtual State saved() const = 0;
  virtual void load(const State& state) = 0;

  /// While it is evaluated on. It then draws other numbers than one of the same seed that trains.
  bool is_held_out = false;
};

/// Every kind of data, as the loop sees it: batches from a position on, to the end of that epoch.
///
/// The reader keeps the position, since a stream may be read ahead of training. The position and
/// what `save` returns are together all that is needed to give the same batches again.
class BatchStream {
 public:
  virtual ~BatchStream() = default;

  /// Starts a pass for the process that takes `shard` of each batch and trains on `device`.
  /// Returns false where the data ends before that position.
  virtual bool open(const Position& position, Shard shard, torch::Device device) = 0;
  /// The next batch of the pass, or nothing at the epoch's end.
  virtual std::optional<AnyBatch> next() = 0;
  /// Ends the pass, and any threads that work for it.
  virtual void close() noexcept = 0;

  virtual State save() const { return {}; }
  virtual void load(const State&) {}

  virtual DataIdentity identity() const = 0;
  /// A checksum of some of its samples, or nothing where they cannot be read without a trace.
  virtual std::string content() const { return {}; }
  /// What two passes would take samples from each other through, if there is such a thing.
  virtual const void* used_up_by_reading() const { return nullptr; }
  /// The batches in an epoch, where that is known.
  virtual std::optional<std::int64_t> size() const { return std::nullopt; }
  /// Whether the processes split each batch. Otherwise each has batches of its own.
  virtual bool sharded() const { return false; }
  /// Where `sharded`: some of its samples, or none, and whether all processes were found to have
  /// the same.
  virtual std::vector<torch::Tensor> some_samples() const { return {}; }
  virtual bool is_found_alike() const { return true; }
  virtual void note_alike() {}
  /// What must be the same on all processes.
  virtual std::string description() const { return {}; }
  /// Null where the data starts from its beginning in each pass of a loop of one's own.
  virtual LoaderCursor* cursor() { return nullptr; }
  /// One from an earlier pass, if the data keeps it.
  virtual std::optional<AnyBatch> last_batch() const { return std::nullopt; }
  /// Null where the data can be read again.
  virtual std::shared_ptr<Feed> feed() const { return nullptr; }
};

/// Converts a batch of the data's type into one of the step's type.
template <BatchLike To, class From>
AnyBatch as_batch_of(From batch, BatchInfo info) {
  if constexpr (std::same_as<To, From>) {
    return {std::move(batch), info};
  } else {
    auto converted = convert_batch<To>(std::move(batch));
    if constexpr (Unstacked<From>) info.samples = info.group_samples = sample_count(converted);
    return {std::move(converted), info};
  }
}

}}}  // namespace torchloop::v1::detail
