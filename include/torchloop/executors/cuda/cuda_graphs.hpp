#pragma once

#include <algorithm>
#include <list>
#include <memory>
#include <mutex>
#include <torchloop/core/failure.hpp>
#include <torchloop/core/macros.hpp>
#include <torchloop/executors/cuda/capturer.hpp>

#ifdef TORCHLOOP_WITH_CUDA
#include <ATen/cuda/CUDAGraph.h>
#include <c10/core/Event.h>
#include <c10/cuda/CUDAGraphsC10Utils.h>
#include <c10/cuda/CUDAGuard.h>
#endif

namespace torchloop { inline namespace v1 { namespace detail {

#ifdef TORCHLOOP_WITH_CUDA

struct CudaGraph final : DeviceGraph {
  void replay() override { graph.replay(); }
  at::cuda::CUDAGraph graph;
};

/// A stream that nothing else has, which those that LibTorch hands out in rotation cannot promise.
/// Afterwards it serves the next owner, since LibTorch keeps memory for each stream that it has
/// seen.
class OwnStream {
 public:
  explicit OwnStream(c10::DeviceIndex device) : stream_(take(device)) {}
  ~OwnStream() {
    const std::scoped_lock lock(mutex_);
    idle().push_back(stream_);
  }
  OwnStream(const OwnStream&) = delete;
  OwnStream& operator=(const OwnStream&) = delete;

  c10::cuda::CUDAStream get() const { return stream_; }

 private:
  /// Never destroyed, since a trainer may outlive any static.
  static std::list<c10::cuda::CUDAStream>& idle() {
    static auto* const streams = new std::list<c10::cuda::CUDAStream>;
    return *streams;
  }

  static c10::cuda::CUDAStream take(c10::DeviceIndex device) {
    const std::scoped_lock lock(mutex_);
    const auto found = std::ranges::find(idle(), device, &c10::cuda::CUDAStream::device_index);
    if (found != idle().end()) {
      const auto stream = *found;
      idle().erase(found);
      return stream;
    }
    const c10::cuda::CUDAGuard current(device);
    cudaStream_t created = nullptr;
    C10_CUDA_CHECK(cudaStreamCreateWithFlags(&created, cudaStreamNonBlocking));
    return c10::cuda::getStreamFromExternal(created, device);
  }

  static inline std::mutex mutex_;
  c10::cuda::CUDAStream stream_;
};

/// CUDA records only on a side stream, and libraries set themselves up for each stream.
class CudaCapturer final : public Capturer {
 public:
  explicit CudaCapturer(c10::Device device) : own_(device.index()), side_(own_.get()) {}

  c10::Stream stream() const override { return side_; }
  std::shared_ptr<Capturer> another() const override {
    return std::make_shared<CudaCapturer>(side_.device());
  }

  void warm_up(const std::function<void()>& work) override {
    const auto main = c10::cuda::getCurrentCUDAStream(side_.device_index());
    order(main, side_);
    try {
      const c10::cuda::CUDAStreamGuard on_side(side_);
      work();
    } catch (...) {
      order(side_, main);
      throw;
    }
    order(side_, main);
  }

  std::unique_ptr<DeviceGraph> capture(const std::function<void()>& work,
                                       DeviceGraph* sibling) override {
    const c10::cuda::CUDAStreamGuard on_side(side_);
    auto recorded = std::make_unique<CudaGraph>();
    c10::cuda::device_synchronize();
    // A graph's pool cannot use what the warm-up left in the cache.
    c10::cuda::CUDACachingAllocator::emptyCache();
    const auto pool = sibling != nullptr ? static_cast<CudaGraph*>(sibling)->graph.pool()
                                         : c10::MempoolId_t{0, 0};
    recorded->graph.capture_begin(pool, mode);
    try {
      work();
      TORCH_CHECK(
          c10::cuda::currentStreamCaptureStatusMayInitCtx() == c10::cuda::CaptureStatus::Active,
          "CUDA has voided the capture");
    } catch (...) {
      abandon(recorded->graph);
      throw;
    }
    recorded->graph.capture_end();
    return recorded;
  }

 private:
  /// Other threads, such as NCCL's watchdog, go on using CUDA during a capture.
  static constexpr auto mode = cudaStreamCaptureModeThreadLocal;

  static void order(const c10::Stream& first, const c10::Stream& then) {
    c10::Event event(c10::kCUDA);
    event.record(first);
    event.block(then);
  }

  /// On a voided capture, `capture_end` of LibTorch 2.10 and 2.11 throws before it has taken the
  /// allocator and the generator out of capturing. So it gets a sound capture to end, of one idle
  /// node.
  void abandon(at::cuda::CUDAGraph& graph) const {
    cudaGraph_t partial = nullptr;
    if (cudaStreamEndCapture(side_, &partial) == cudaSuccess) cudaGraphDestroy(partial);
    cudaGetLastError();  // which clears it
    C10_CUDA_CHECK(cudaStreamBeginCapture(side_, mode));
    C10_CUDA_CHECK(cudaLaunchHostFunc(side_, [](void*) {}, nullptr));
    graph.capture_end();
  }

  OwnStream own_;
  c10::cuda::CUDAStream side_;
};

#endif

inline namespace TORCHLOOP_CAPTURE_NAMESPACE {

inline std::shared_ptr<Capturer> find_capturer(c10::Device device) {
  if (!device.is_cuda()) return nullptr;
#ifdef TORCHLOOP_WITH_CUDA
  return std::make_shared<CudaCapturer>(device);
#else
  fail(
      "compiled: this program was built without CUDA's headers; set CUDA_HOME and run CMake again");
#endif
}

}  // namespace TORCHLOOP_CAPTURE_NAMESPACE

}}}  // namespace torchloop::v1::detail
