#pragma once

#include <c10/cuda/CUDAGuard.h>

#include <memory>
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>
#include <torchloop/backends/store.hpp>
#include <vector>

namespace torchloop { inline namespace v1 { namespace detail {

/// Sums over NCCL, through c10d, whose watchdog ends a process that waits past the timeout.
class NcclEngine final : public Engine {
 public:
  NcclEngine(const Place& place, torch::Device device, const JoinOptions& options)
      : device_(device),
        timeout_(timeout_of(options)),
        side_(c10::cuda::getStreamFromPool(true, device.index())) {
    const auto store = open_store(place, options);
    const auto connect = [&](const std::string& name) {
      auto settings = c10d::ProcessGroupNCCL::Options::create();
      settings->timeout = timeout_;
      settings->group_name = name;
      return c10::make_intrusive<c10d::ProcessGroupNCCL>(
          c10::make_intrusive<c10d::PrefixStore>(name, store), static_cast<int>(place.rank),
          static_cast<int>(place.size), settings);
    };
    gradients_ = connect("gradients");
    control_ = connect("control");
    // A communicator is set up at its first sum, which must not happen while the other is busy.
    start_sum(at::zeros({1}))();
    start_sum(at::zeros({1}, device))();
    c10::cuda::device_synchronize();
  }

  ~NcclEngine() override {
    try {
      // After an exception the others may never join a clean shutdown.
      const bool unwinding = std::uncaught_exceptions() > exceptions_at_start_;
      for (const auto& group : {gradients_, control_}) {
        unwinding ? group->abort() : group->shutdown();
      }
    } catch (const c10::Error& error) {
      TORCH_WARN("NCCL did not shut down: ", error.msg());
    }
  }

  NcclEngine(const NcclEngine&) = delete;
  NcclEngine& operator=(const NcclEngine&) = delete;

  Wait start_sum(const torch::Tensor& tensor) override {
    if (!tensor.is_cpu()) {
      std::vector tensors{tensor};
      // This wait only orders the streams; the host goes on.
      return [work = gradients_->allreduce(tensors)] { work->wait(); };
    }
    // On a stream and a communicator of their own, so that reading the few numbers that the
    // processes agree on does not wait for the step.
    const c10::cuda::CUDAStreamGuard on_side(side_);
    std::vector tensors{tensor.to(device_)};
    return [this, work = control_->allreduce(tensors), tensor, sum = tensors.front()] {
      const c10::cuda::CUDAStreamGuard waiting_on_side(side_);
      work->wait();
      tensor.copy_(sum);
    };
  }

 private:
  torch::Device device_;
  std::chrono::milliseconds timeout_;
  c10::cuda::CUDAStream side_;
  c10::intrusive_ptr<c10d::ProcessGroupNCCL> gradients_, control_;
  int exceptions_at_start_ = std::uncaught_exceptions();
};

}}}  // namespace torchloop::v1::detail
