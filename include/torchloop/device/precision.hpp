#pragma once

#include <ATen/autocast_mode.h>

#include <cstdint>
#include <optional>
#include <ostream>
#include <torchloop/core/platform.hpp>
#include <torchloop/device/devices.hpp>

namespace torchloop { inline namespace v1 {

/// The type that models compute in. Weights, gradients and updates keep the model's own type.
enum class Precision : std::uint8_t { fp32, bf16, fp16 };

/// Writes "fp32", "bf16" or "fp16".
inline std::ostream& operator<<(std::ostream& out, Precision precision) {
  if (precision == Precision::fp32) return out << "fp32";
  return out << (precision == Precision::bf16 ? "bf16" : "fp16");
}

namespace detail {

inline torch::Dtype dtype_of(Precision precision) {
  if (precision == Precision::fp32) return torch::kFloat;
  return precision == Precision::bf16 ? torch::kBFloat16 : torch::kHalf;
}

}  // namespace detail

/// While it lives, operations on one kind of device run in a precision.
class [[nodiscard]] AutocastScope {
 public:
  /// With `Precision::fp32` it turns autocast off.
  AutocastScope(c10::DeviceType type, Precision precision)
      : type_(type),
        was_enabled_(at::autocast::is_autocast_enabled(type)),
        was_caching_(at::autocast::is_autocast_cache_enabled()),
        previous_dtype_(at::autocast::get_autocast_dtype(type)) {
    at::autocast::set_autocast_enabled(type, precision != Precision::fp32);
    if (precision != Precision::fp32) {
      at::autocast::set_autocast_dtype(type, detail::dtype_of(precision));
    }
    // A cached cast outlives an update, and one made without gradients cuts the graph.
    at::autocast::set_autocast_cache_enabled(false);
  }
  ~AutocastScope() {
    at::autocast::set_autocast_enabled(type_, was_enabled_);
    at::autocast::set_autocast_dtype(type_, previous_dtype_);
    at::autocast::set_autocast_cache_enabled(was_caching_);
  }
  AutocastScope(const AutocastScope&) = delete;
  AutocastScope& operator=(const AutocastScope&) = delete;

 private:
  c10::DeviceType type_;
  bool was_enabled_;
  bool was_caching_;
  torch::Dtype previous_dtype_;
};

namespace detail {

/// Does nothing in fp32, so that a scope of the user's own holds.
inline std::optional<AutocastScope> autocast_unless_fp32(torch::Device device,
                                                         Precision precision) {
  if (precision == Precision::fp32) return std::nullopt;
  return std::optional<AutocastScope>(std::in_place, device.type(), precision);
}

class [[nodiscard]] NoAutocast {
  c10::impl::ExcludeDispatchKeyGuard excluded_{c10::autocast_dispatch_keyset};
};

/// As CUDA's autocast bans `binary_cross_entropy`, which the CPU's runs in fp32.
inline bool is_banned_by_autocast(const c10::Error& error) {
  return error.msg().find("unsafe to autocast") != std::string::npos;
}

inline torch::Tensor at_least_float(const torch::Tensor& tensor) {
  return c10::isReducedFloatingType(tensor.scalar_type()) ? tensor.to(torch::kFloat) : tensor;
}

/// Tries the precision out, since LibTorch has no query that every device answers.
inline void require_precision(torch::Device device, Precision precision) {
  if (precision == Precision::fp32) return;
  std::string cause = "autocast leaves a matrix product in fp32";
  try {
    const AutocastScope scope(device.type(), precision);
    const auto one = at::ones({1, 1}, at::device(device).dtype(torch::kFloat));
    if (at::mm(one, one).scalar_type() == dtype_of(precision)) return;
  } catch (const c10::Error& error) {
    if (is_out_of_memory(error)) throw;
    cause = error.msg().substr(0, error.msg().find('\n'));
  }
  fail("precision: ", device, " has no ", precision, " (", cause, ")");
}

inline bool is_emulated(torch::Device device, Precision precision) {
  if (precision == Precision::fp32) return false;
  if (device.is_cpu()) {
    return precision == Precision::bf16 ? cpu_emulated_floats().bf16 : cpu_emulated_floats().fp16;
  }
  if (!device.is_cuda() || precision != Precision::bf16) return false;
  // The one query for compute capability 8 that needs no CUDA header.
  const c10::DeviceGuard current(device);
  const auto& cuda = at::detail::getCUDAHooks();
  return cuda.hasCuDNN() && !cuda.supportsBFloat16ConvolutionWithCuDNNv8();
}

}  // namespace detail

}}  // namespace torchloop::v1
