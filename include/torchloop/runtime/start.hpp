#pragma once

#include <ATen/Parallel.h>

#include <memory>
#include <mutex>
#include <string>
#include <torchloop/runtime/options.hpp>
#include <torchloop/runtime/runtime_state.hpp>

namespace torchloop { inline namespace v1 { namespace detail {

/// The device of this process: without an index in the request, that of its rank on its machine.
inline torch::Device own_device(const DeviceRequest& request, const Place& place) {
  const auto device = choose_device(request);
  if (device.is_cpu() || place.size == 1 || request.name.find(':') != std::string::npos) {
    return device;
  }
  const auto count = c10::impl::VirtualGuardImpl(device.type()).deviceCount();
  // A launcher may show each process only its own device.
  if (count == 1) return device;
  require(place.local_rank < count, "device: this is process ", place.local_rank + 1,
          " on its machine, which has only ", count + 0, " ", device.type(), " devices");
  return {device.type(), static_cast<c10::DeviceIndex>(place.local_rank)};
}

/// LibTorch's generators are the process's, so seeded runtimes in two threads would draw each
/// other's numbers. The claim lasts as long as the result, and the thread, live.
inline std::shared_ptr<void> claim_generators() {
  using Thread = std::weak_ptr<bool>;
  static std::mutex mutex;
  static std::weak_ptr<Thread> latest;
  static thread_local const auto this_thread = std::make_shared<bool>();
  const std::scoped_lock lock(mutex);
  auto claim = latest.lock();
  if (!claim || claim->expired()) latest = claim = std::make_shared<Thread>(this_thread);
  require(claim->lock() == this_thread,
          "Runtime: another thread has a runtime with a .seed. LibTorch's generators belong to the "
          "whole process, so neither run "
          "would repeat. Run them one after the other or in processes of their own, or leave .seed "
          "out");
  return claim;
}

inline std::shared_ptr<RuntimeState> start_runtime(const RuntimeOptions& options) {
  LostSave::throw_if_any();
  auto claim = options.seed ? claim_generators() : nullptr;
  if (!options.group) {
    const auto launched = launched_place();
    require(launched.size <= 1 && launched.rank == 0, "Runtime: ", launched.launcher,
            " started this process as one of ",
            launched.size > 0 ? std::to_string(launched.size) : "several",
            ", but it has no group. Set .group = tl::join() from "
            "<torchloop/distributed.hpp>, or .group = tl::alone() if each is to train by itself");
  }
  const auto group = options.group ? Access::state(*options.group) : GroupState{};
  const auto device = own_device(options.device, group.place);
  require_precision(device, options.precision);
  // So that a plain `torch::kCUDA` in the user's code means this device, and not the first.
  if (!device.is_cpu()) c10::impl::VirtualGuardImpl(device.type()).setDevice(device);
  const Collectives collectives(group.place,
                                group.place.size > 1 ? group.connect(device) : nullptr);
  if (options.seed) at::manual_seed(*options.seed);
  if (options.deterministic) {
    at::globalContext().setDeterministicAlgorithms(true, /*warn_only=*/false);
    at::globalContext().setBenchmarkCuDNN(false);  // it chooses kernels by their times
  }
  auto runtime = std::make_shared<RuntimeState>(
      std::make_shared<Replica>(
          Replica{device, options.precision, collectives, options.shard_optimizers}),
      why_chosen(options.device, device));
  runtime->seed = options.seed;
  runtime->claim_on_generators = std::move(claim);
  return runtime;
}

inline std::string describe(const RuntimeState& runtime) {
  const auto& replica = *runtime.replica;
  const auto threads = at::get_num_threads();
  return text_of(
      replica.device,
      replica.device.is_cpu() ? text_of(" with ", threads, threads == 1 ? " thread" : " threads")
                              : "",
      ", ", replica.precision,
      is_emulated(replica.device, replica.precision) ? " (emulated here, and much slower than fp32)"
                                                     : "",
      replica.collectives.several()
          ? text_of(", rank ", replica.collectives.rank(), " of ", replica.collectives.size())
          : "",
      ": ", runtime.why_this_device);
}

}}}  // namespace torchloop::v1::detail
