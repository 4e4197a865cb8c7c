#pragma once

#include <bit>
#include <memory>
#include <optional>
#include <torchloop/data/batch_stream.hpp>
#include <torchloop/device/upload.hpp>
#include <torchloop/distributed/replica.hpp>
#include <torchloop/runtime/same_data.hpp>

namespace torchloop { inline namespace v1 { namespace detail {

/// Gives a batch memory of its own, so that a change in place never reaches the user's data. With
/// `lends`, the step sees to that for the dense tensors.
inline void guard(AnyBatch& batch, bool lends) {
  batch.info.is_lent = lends;
  batch.visit([&](torch::Tensor& tensor) {
    // A plan marks the results that it fills again in this way. The batch must let go of such a
    // one.
    const auto is_refilled = [&] {
      return !tensor.storage().resizable() && tensor.storage().allocator() != nullptr;
    };
    if (!lends || tensor.layout() != torch::kStrided || !tensor.is_non_overlapping_and_dense() ||
        is_refilled())
      make_private(tensor);
  });
}

/// One pass over a stream: this process's batches, on its device.
///
/// Every process of the group gets the same number of batches. Where each has data of its own, one
/// that has run out repeats its last batch as a filler until all have.
class DeviceBatches {
 public:
  DeviceBatches(BatchStream& stream, const Position& from, torch::Device device,
                const Collectives& collectives)
      : stream_(&stream),
        collectives_(collectives),
        device_(device),
        next_(on_device([&stream] { return stream.next(); }, device,
                        /*read_ahead=*/stream.feed() == nullptr)) {
    const CurrentDevice current(device);
    require_same_data(stream, collectives);
    reached_position_ = stream.open(from, {collectives.rank(), collectives.size()}, device);
  }

  DeviceBatches(BatchStream& stream, const Position& from, const Replica& replica)
      : DeviceBatches(stream, from, replica.device, replica.collectives) {}

  /// False where this process's data ends before the position that it was to start from.
  bool reached_position() const { return reached_position_; }

  /// See `guard` for `lends`.
  std::optional<AnyBatch> next(bool lends = false) {
    const CurrentDevice current(device_);
    auto batch = next_of_group();
    if (batch && !batch->empty()) guard(*batch, lends && device_.is_cpu());
    return batch;
  }

 private:
  std::optional<AnyBatch> next_of_group() {
    if (!collectives_.several() || stream_->sharded()) return next_();
    auto batch = ended_ ? std::nullopt : next_();
    ended_ = !batch;
    const auto samples = batch ? static_cast<double>(batch->info.samples) : 0;
    const auto own_mark = static_cast<double>(derive_seed(0, collectives_.rank()) >> 44U);
    const auto group = collectives_.all_reduce({batch ? 1. : 0., samples == 1 ? 1. : 0.,
                                                !batch && filler_.empty() ? 1. : 0., samples,
                                                samples * samples, samples * own_mark});
    if (group[0] == 0) return std::nullopt;
    if (batch) filler_ = *batch;
    filler_.info = {.has_share_of_one = group[1] > 0, .some_have_none = group[2] > 0};
    const bool are_equal =
        group[4] * static_cast<double>(collectives_.size()) == group[3] * group[3];
    if (!are_equal) filler_.info.proportions = std::bit_cast<std::int64_t>(1 + group[5] / group[3]);
    if (!batch) return filler_;
    batch->info.has_share_of_one = filler_.info.has_share_of_one;
    batch->info.some_have_none = filler_.info.some_have_none;
    batch->info.proportions = filler_.info.proportions;
    batch->info.relative_size =
        samples * static_cast<double>(collectives_.size()) / std::max(group[3], 1.);
    batch->info.last = false;  // another process may have more
    return batch;
  }

  struct Close {
    void operator()(BatchStream* stream) const { stream->close(); }
  };

  std::unique_ptr<BatchStream, Close> stream_;
  Collectives collectives_;
  torch::Device device_;
  Next<AnyBatch> next_;
  bool reached_position_ = false;
  AnyBatch filler_;
  bool ended_ = false;
};

}}}  // namespace torchloop::v1::detail
