#pragma once

#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>

#include <memory>
#include <mutex>
#include <torchloop/core/any_batch.hpp>
#include <torchloop/core/generated.hpp>
#include <torchloop/device/devices.hpp>
#include <unordered_map>
#include <utility>

namespace torchloop { inline namespace v1 { namespace detail {

inline AnyBatch to_device(AnyBatch batch, torch::Device device) {
  batch.visit([&](torch::Tensor& tensor) {
    if (tensor.device() != device) tensor = tensor.to(device);
  });
  return batch;
}

/// The same one each time: LibTorch hands streams out in rotation, and caches memory for each.
inline c10::Stream upload_stream(torch::Device device) {
  static std::mutex mutex;
  static std::unordered_map<torch::Device, c10::Stream> streams;
  const std::scoped_lock lock(mutex);
  if (!streams.contains(device)) {
    streams.emplace(device,
                    c10::impl::VirtualGuardImpl(device.type()).getStreamFromGlobalPool(device));
  }
  return streams.at(device);
}

/// Copies the next batch from pinned memory on a side stream while the device works on this one.
class Uploader {
 public:
  Uploader(Next<AnyBatch> source, torch::Device device, bool read_ahead)
      : source_(std::move(source)),
        device_(device),
        backend_(device.type()),
        side_(upload_stream(device)),
        arrived_(device.type()),
        read_ahead_(read_ahead) {}

  std::optional<AnyBatch> next() {
    if (!ahead_) stage();
    if (error_) std::rethrow_exception(std::exchange(error_, nullptr));
    auto batch = std::exchange(staged_, std::nullopt);
    if (!batch) return batch;
    const auto consumer = backend_.getStream(device_);
    arrived_.block(consumer);
    // Otherwise the allocator gives this memory to a later upload while the step still reads it.
    for (const auto& tensor : std::exchange(uploaded_, {})) tensor.record_stream(consumer);
    // A tensor that was not copied may be one that the source refills for its next batch.
    ahead_ = read_ahead_ && all_copied_;
    if (ahead_) stage();
    return to_device(std::move(*batch), device_);
  }

 private:
  void stage() {
    uploaded_.clear();
    all_copied_ = true;
    try {
      if (auto batch = source_()) staged_ = upload(std::move(*batch));
    } catch (...) {
      error_ = std::current_exception();  // it belongs to the next batch, not to the one at hand
    }
  }

  AnyBatch upload(AnyBatch batch) {
    const c10::StreamGuard on_side(side_);
    batch.visit([&](torch::Tensor& tensor) {
      if (!tensor.is_cpu() || tensor.layout() != torch::kStrided || tensor.requires_grad()) {
        all_copied_ = false;
        return;
      }
      // Always a copy: the source may refill its own buffer before the upload has finished.
      auto pinned = at::empty_like(tensor, tensor.options().pinned_memory(true)).copy_(tensor);
      tensor = pinned.to(device_, /*non_blocking=*/true);
      uploaded_.push_back(tensor);
    });
    arrived_.record(side_);
    return batch;
  }

  Next<AnyBatch> source_;
  torch::Device device_;
  c10::impl::VirtualGuardImpl backend_;
  c10::Stream side_;
  c10::Event arrived_;
  std::optional<AnyBatch> staged_;
  std::vector<torch::Tensor> uploaded_;
  std::exception_ptr error_;
  bool read_ahead_;
  bool ahead_ = false;
  bool all_copied_ = true;
};

inline Next<AnyBatch> on_device(Next<AnyBatch> source, torch::Device device, bool read_ahead) {
  static const auto record_stream = find_operation("aten::record_stream");
  if (has_kernel(record_stream, device)) {
    return [uploader = std::make_shared<Uploader>(std::move(source), device, read_ahead)] {
      return uploader->next();
    };
  }
  return [source = std::move(source), device] {
    auto batch = source();
    if (batch) *batch = to_device(std::move(*batch), device);
    return batch;
  };
}

}}}  // namespace torchloop::v1::detail
