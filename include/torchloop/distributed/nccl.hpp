#pragma once

#include <c10/cuda/CUDAGuard.h>

#include <memory>
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>
#include <torchloop/distributed/deadline.hpp>
#include <torchloop/distributed/store.hpp>
#include <vector>

namespace torchloop { inline namespace v1 { namespace detail {

/// The collectives of NCCL, through c10d, whose watchdog ends a process that waits past the
/// timeout. All go through one communicator, in order: two that are busy at once can deadlock.
class NcclCommunicator final : public Communicator {
 public:
  NcclCommunicator(const Place& place, torch::Device device, const JoinOptions& options)
      : device_(device), side_(c10::cuda::getStreamFromPool(true, device.index())) {
    const auto store = open_store(place, options);
    auto settings = c10d::ProcessGroupNCCL::Options::create();
    settings->timeout = timeout_of(options);
    settings->group_name = "torchloop";
    // NCCL sets itself up at the first sum, where the watchdog does not look.
    const Deadline deadline("setting NCCL up", options);
    group_ = c10::make_intrusive<c10d::ProcessGroupNCCL>(store, static_cast<int>(place.rank),
                                                         static_cast<int>(place.size), settings);
    all_reduce(at::zeros({1}))();
  }

  ~NcclCommunicator() override {
    try {
      // After an exception the others may never join a clean shutdown.
      std::uncaught_exceptions() > exceptions_at_start_ ? group_->abort() : group_->shutdown();
    } catch (const c10::Error& error) {
      TORCH_WARN("NCCL did not shut down: ", error.msg());
    }
  }

  NcclCommunicator(const NcclCommunicator&) = delete;
  NcclCommunicator& operator=(const NcclCommunicator&) = delete;

  Wait all_reduce(const torch::Tensor& tensor) override {
    return start(tensor, tensor, [](c10d::Backend& group, torch::Tensor& output, torch::Tensor&) {
      std::vector tensors{output};
      return group.allreduce(tensors);
    });
  }

  Wait reduce(const torch::Tensor& tensor, std::int64_t root) override {
    return start(tensor, tensor,
                 [root](c10d::Backend& group, torch::Tensor& output, torch::Tensor&) {
                   std::vector tensors{output};
                   c10d::ReduceOptions options;
                   options.rootRank = root;
                   return group.reduce(tensors, options);
                 });
  }

  Wait broadcast(const torch::Tensor& tensor, std::int64_t root) override {
    return start(tensor, tensor,
                 [root](c10d::Backend& group, torch::Tensor& output, torch::Tensor&) {
                   std::vector tensors{output};
                   c10d::BroadcastOptions options;
                   options.rootRank = root;
                   return group.broadcast(tensors, options);
                 });
  }

  Wait all_gather(const torch::Tensor& all, const torch::Tensor& own) override {
    return start(all, own, [](c10d::Backend& group, torch::Tensor& output, torch::Tensor& input) {
      return group._allgather_base(output, input);
    });
  }

  Wait reduce_scatter(const torch::Tensor& own, const torch::Tensor& all) override {
    return start(own, all, [](c10d::Backend& group, torch::Tensor& output, torch::Tensor& input) {
      return group._reduce_scatter_base(output, input);
    });
  }

 private:
  /// Calls `collective(group, output, input)` with both tensors on the device.
  template <class Collective>
  Wait start(torch::Tensor output, torch::Tensor input, const Collective& collective) {
    if (!output.is_cpu()) {
      // This wait only orders the streams; the host goes on.
      return [work = collective(*group_, output, input)] { work->wait(); };
    }
    // From a stream of their own, so that reading the few numbers that the processes agree on waits
    // for earlier collectives, but not for the update.
    const c10::cuda::CUDAStreamGuard on_side(side_);
    auto sent = input.to(device_);
    auto received = output.is_same(input) ? sent : at::empty_like(output, at::device(device_));
    return [this, work = collective(*group_, received, sent), output, sent, received] {
      const c10::cuda::CUDAStreamGuard waiting_on_side(side_);
      work->wait();
      output.copy_(received);
    };
  }

  torch::Device device_;

  c10::cuda::CUDAStream side_;
  c10::intrusive_ptr<c10d::ProcessGroupNCCL> group_;
  int exceptions_at_start_ = std::uncaught_exceptions();
};

}}}  // namespace torchloop::v1::detail
