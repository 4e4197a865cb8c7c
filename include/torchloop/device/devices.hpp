#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <torch/types.h>

#include <algorithm>
#include <cstdlib>
#include <string>
#include <string_view>
#include <torchloop/core/failure.hpp>
#include <vector>

namespace torchloop { inline namespace v1 {

/// The devices that this process can use: the CPU, then each accelerator.
inline std::vector<torch::Device> devices() {
  std::vector<torch::Device> found{torch::kCPU};
  const auto add = [&](c10::DeviceType type, bool present) {
    if (!present || !c10::impl::hasDeviceGuardImpl(type)) return;
    const auto count = c10::impl::VirtualGuardImpl(type).deviceCount();
    for (c10::DeviceIndex index = 0; index < count; ++index) found.emplace_back(type, index);
  };
  // LibTorch's own order: a vendor's device is registered on purpose, so it comes first.
  add(at::kPrivateUse1, c10::is_privateuse1_backend_registered());
  add(at::kCUDA, at::hasCUDA());
  add(at::kXPU, at::hasXPU());
  add(at::kMPS, at::hasMPS());
  return found;
}

/// A device as a caller names it: "auto", "cuda:1", a `torch::Device` or `torch::kCUDA`.
struct DeviceRequest {
  DeviceRequest(std::string text) : name(std::move(text)) {}
  DeviceRequest(std::string_view text) : name(text) {}
  DeviceRequest(const char* text) : name(text) {}
  DeviceRequest(torch::Device device) : name(device.str()) {}
  DeviceRequest(c10::DeviceType type) : DeviceRequest(torch::Device(type)) {}

  std::string name;
};

namespace detail {

inline std::string why_no_cuda() {
  if (!at::detail::getCUDAHooks().isBuilt()) {
    return "libtorch_cuda is not loaded: this LibTorch is CPU-only, or the linker dropped it";
  }
  if (const char* visible = std::getenv("CUDA_VISIBLE_DEVICES")) {
    return text_of("CUDA sees no GPU with CUDA_VISIBLE_DEVICES=\"", visible, '"');
  }
  return "CUDA finds no GPU or no driver";
}

inline std::optional<torch::Device> parse_device(const std::string& name) {
  try {
    const torch::Device device(name);
    if (device.str() == name) return device;  // an index past 127 wraps around
  } catch (const c10::Error&) {
    return std::nullopt;
  }
  return std::nullopt;
}

inline torch::Device choose_device(const DeviceRequest& request) {
  if (request.name == "cpu" || request.name == "cpu:0") return torch::kCPU;
  const auto present = devices();
  if (request.name == "auto" && present.size() == 1) return torch::kCPU;
  const auto named =
      request.name == "auto" ? torch::Device(present[1].type()) : parse_device(request.name);
  if (!named) {
    fail("device: \"", request.name,
         "\" names no device; use \"auto\" or one of: ", c10::Join(", ", present));
  }
  auto device = *named;
  const bool has_type = std::ranges::count(present, device.type(), &torch::Device::type) > 0;
  if (has_type && !device.has_index()) {
    device = c10::impl::VirtualGuardImpl(device.type()).getDevice();
  }
  if (std::ranges::count(present, device) == 0) {
    fail("device: \"", request.name, "\" is not here",
         device.is_cuda() && !has_type ? " (" + why_no_cuda() + ")" : "",
         "; the devices are: ", c10::Join(", ", present));
  }
  return device;
}

inline std::string why_chosen(const DeviceRequest& request, torch::Device device) {
  if (request.name != "auto") return "as asked";
  if (!device.is_cpu()) return "\"auto\" prefers an accelerator";
  return "\"auto\" found no accelerator (" + why_no_cuda() + ")";
}

/// The accelerator that a plain `torch::kCUDA` means in this thread, or else the CPU.
inline torch::Device current_device() { return choose_device("auto"); }

/// While it lives, an accelerator is this thread's current one.
class [[nodiscard]] CurrentDevice {
 public:
  explicit CurrentDevice(torch::Device device) {
    if (!device.is_cpu()) guard_.reset_device(device);
  }

 private:
  c10::OptionalDeviceGuard guard_;
};

/// MPS, and libraries such as cuBLAS, say so only in the message of a plain error.
inline bool is_out_of_memory(const c10::Error& error) {
  const auto says = [&](std::string_view words) {
    return error.msg().find(words) != std::string::npos;
  };
  return dynamic_cast<const c10::OutOfMemoryError*>(&error) != nullptr || says("out of memory") ||
         says("Invalid buffer size") || says("_STATUS_ALLOC_FAILED");
}

inline void synchronize(torch::Device device) {
  if (!device.is_cpu()) {
    c10::impl::VirtualGuardImpl(device.type()).synchronizeDevice(device.index());
  }
}

/// Whether the device has a kernel of its own for the operation; a fallback does not count.
inline bool has_kernel(const c10::OperatorHandle& operation, torch::Device device) {
  return operation.hasKernelForDispatchKey(at::TensorOptions(device).computeDispatchKey());
}

inline c10::OperatorHandle find_operation(const char* name) {
  return c10::Dispatcher::singleton().findSchemaOrThrow(name, "");
}

}  // namespace detail

}}  // namespace torchloop::v1
