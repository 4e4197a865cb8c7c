#pragma once

#include <memory>
#include <optional>
#include <torchloop/runtime/device_batches.hpp>

namespace torchloop { inline namespace v1 { namespace detail {

/// One pass of `Runtime::batches`. It advances a `Loader`'s own cursor, and tells the optimizers
/// what fraction of each batch this process has.
class OwnLoopPass {
 public:
  OwnLoopPass(std::shared_ptr<BatchStream> stream, std::shared_ptr<Replica> replica)
      : stream_(std::move(stream)),
        replica_(std::move(replica)),
        position_(stream_->cursor() ? stream_->cursor()->begin_pass()
                                    : std::make_shared<Position>()),
        batches_(*stream_, *position_, *replica_) {}

  ~OwnLoopPass() { replica_->batch_fraction = outer_fraction_; }
  OwnLoopPass(const OwnLoopPass&) = delete;
  OwnLoopPass& operator=(const OwnLoopPass&) = delete;

  std::optional<AnyBatch> next() {
    auto batch = batches_.next();
    replica_->batch_fraction = outer_fraction_;
    if (!batch) {
      position_.reset();  // a checkpoint now goes on with the next epoch
      return batch;
    }
    const auto samples = batch->info.samples, group_samples = batch->info.group_samples;
    position_->samples += group_samples;
    replica_->batch_fraction =
        samples == 0 ? 0 : static_cast<double>(samples) / static_cast<double>(group_samples);
    return batch->empty() ? filler() : batch;
  }

 private:
  /// For the shapes of a filler, where this process has had no batch in this pass.
  AnyBatch filler() {
    auto batch = stream_->cursor() && stream_->open({}, {}, replica_->device) ? stream_->next()
                                                                              : std::nullopt;
    if (!batch) fail("batches: this process's range is empty, while others have batches");
    batch->info = {};
    return to_device(*batch, replica_->device);
  }

  std::shared_ptr<BatchStream> stream_;
  std::shared_ptr<Replica> replica_;
  /// A pass inside another gives the outer batch its fraction back.
  double outer_fraction_ = replica_->batch_fraction;
  std::shared_ptr<Position> position_;
  DeviceBatches batches_;
};

}}}  // namespace torchloop::v1::detail
