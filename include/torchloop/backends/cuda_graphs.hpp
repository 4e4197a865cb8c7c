#pragma once

#include <memory>
#include <torchloop/backends/macros.hpp>
#include <torchloop/core/failure.hpp>
#include <torchloop/device/capture.hpp>

#ifdef TORCHLOOP_WITH_CUDA
#include <ATen/cuda/CUDAGraph.h>
#include <c10/core/Event.h>
#include <c10/cuda/CUDAGuard.h>
#endif

namespace torchloop { inline namespace v1 { namespace detail {

#ifdef TORCHLOOP_WITH_CUDA

struct CudaGraph final : Graph {
  void replay() override { graph.replay(); }
  at::cuda::CUDAGraph graph;
};

/// CUDA records only on a side stream, and libraries set themselves up for each stream.
class CudaCapturer final : public Capturer {
 public:
  explicit CudaCapturer(c10::Device device)
      : side_(c10::cuda::getStreamFromPool(/*isHighPriority=*/true, device.index())) {}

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

  std::unique_ptr<Graph> capture(const std::function<void()>& work) override {
    auto recorded = std::make_unique<CudaGraph>();
    const c10::cuda::CUDAStreamGuard on_side(side_);
    c10::cuda::device_synchronize();
    // A graph has a memory pool of its own, which cannot use what the warm-up left in the cache.
    c10::cuda::CUDACachingAllocator::emptyCache();
    // Other threads, such as NCCL's watchdog, go on using CUDA meanwhile.
    recorded->graph.capture_begin({0, 0}, cudaStreamCaptureModeThreadLocal);
    try {
      work();
    } catch (...) {
      abandon(recorded->graph);
      throw;
    }
    recorded->graph.capture_end();
    return recorded;
  }

 private:
  static void order(const c10::Stream& first, const c10::Stream& then) {
    c10::Event event(c10::kCUDA);
    event.record(first);
    event.block(then);
  }

  static void abandon(at::cuda::CUDAGraph& graph) {
    try {
      graph.capture_end();
    } catch (const c10::Error&) {
      return;  // the error that broke the capture says more
    }
  }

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
      "captured: this program was built without CUDA's headers; set CUDA_HOME and run CMake again");
#endif
}

}  // namespace TORCHLOOP_CAPTURE_NAMESPACE

}}}  // namespace torchloop::v1::detail
