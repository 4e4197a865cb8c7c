#pragma once

#include <memory>
#include <optional>
#include <torchloop/runtime/device_batches.hpp>

namespace torchloop { inline namespace v1 { namespace detail {

/// One pass of `Runtime::batches`. It advances a `Loader`'s own cursor, and tells the optimizers
/// what share of each batch this process has.
class OwnLoopPass {
 public:
  OwnLoopPass(std::shared_ptr<BatchStream> stream, std::shared_ptr<Replica> replica)
      : stream_(std::move(stream)),
        replica_(std::move(replica)),
        position_(stream_->cursor() ? stream_->cursor()->begin_pass()
                                    : std::make_shared<Position>()),
        batches_(*stream_, *position_, *replica_) {}

  ~OwnLoopPass() { replica_->shares.close(number_); }
  OwnLoopPass(const OwnLoopPass&) = delete;
  OwnLoopPass& operator=(const OwnLoopPass&) = delete;

  /// A filler has no rows, so that the loop counts nothing twice.
  std::optional<AnyBatch> next() {
    replica_->shares.leave_batch(number_);
    replica_->shares.require_known();
    auto batch = batches_.next();
    if (!batch) {
      position_.reset();  // a checkpoint now goes on with the next epoch
      replica_->shares.close(number_);
      return batch;
    }
    const auto info = batch->info;
    ++position_->batches;
    position_->samples += info.group_samples;
    if (info.samples == 0) batch = without_rows(batch->empty() ? filler() : *batch);
    torch::Tensor any;
    batch->visit([&](const torch::Tensor& tensor) {
      if (!any.defined()) any = tensor;
    });
    replica_->shares.add(number_, info, any, stream_->sharded());
    return batch;
  }

 private:
  static AnyBatch without_rows(const AnyBatch& batch) {
    auto empty = batch.copy();
    empty.visit([](torch::Tensor& tensor) {
      if (tensor.dim() > 0) tensor = tensor.narrow(0, 0, 0);
    });
    return empty;
  }

  /// For the shapes of a filler, where this process has had no batch in this pass.
  AnyBatch filler() {
    auto batch = stream_->sharded() && stream_->open({}, {}, replica_->device)
                     ? stream_->next()
                     : stream_->last_batch();
    if (!batch) fail("batches: this process's range is empty, while others have batches");
    batch->info = {};
    return to_device(*batch, replica_->device);
  }

  std::shared_ptr<BatchStream> stream_;
  std::shared_ptr<Replica> replica_;
  std::int64_t number_ = replica_->shares.open();
  std::shared_ptr<Position> position_;
  DeviceBatches batches_;
};

}}}  // namespace torchloop::v1::detail
