#pragma once

#include <ATen/Parallel.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <torchloop/device/devices.hpp>
#include <torchloop/distributed/group.hpp>
#include <torchloop/runtime/parts.hpp>

namespace torchloop { inline namespace v1 {

/// Options of a `Runtime`.
struct RuntimeOptions {
  /// "auto", "cpu", "cuda", "cuda:1", "mps", "xpu", a `torch::Device` or `torch::kCUDA`. One that
  /// is absent is a failure. Without an index, each process of a group takes its own.
  DeviceRequest device = "auto";
  /// One that the device lacks is a failure.
  Precision precision = Precision::fp32;
  /// Seeds LibTorch's generators. Without it they stay as they are.
  std::optional<std::uint64_t> seed{};
  /// The processes that train together: `join()` or `alone()`.
  std::optional<Group> group{};
};

namespace detail {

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

inline std::shared_ptr<Parts> set_up(const RuntimeOptions& options) {
  if (!options.group) {
    const auto launched = launched_place();
    require(launched.size == 1, "Runtime: ", launched.launcher, " started this process as one of ",
            launched.size,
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
  return std::make_shared<Parts>(
      Parts{std::make_shared<Site>(Site{device, options.precision, collectives}),
            why_chosen(options.device, device)});
}

inline std::string describe(const Parts& parts) {
  const auto& site = *parts.site;
  const auto threads = at::get_num_threads();
  return c10::str(
      site.device,
      site.device.is_cpu() ? c10::str(" with ", threads, threads == 1 ? " thread" : " threads")
                           : "",
      ", ", site.precision,
      is_emulated(site.device, site.precision) ? " (emulated here, and much slower than fp32)" : "",
      site.collectives.several()
          ? c10::str(", rank ", site.collectives.rank(), " of ", site.collectives.size())
          : "",
      ": ", parts.why_this_device);
}

}  // namespace detail

}}  // namespace torchloop::v1
