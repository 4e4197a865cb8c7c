#pragma once

#include <c10/core/impl/VirtualGuardImpl.h>
#include <torch/types.h>

#include <cmath>
#include <concepts>
#include <iomanip>
#include <string_view>
#include <torchloop/core/failure.hpp>
#include <torchloop/core/thread_mode.hpp>

namespace torchloop { inline namespace v1 {

/// A number, given as such or as a tensor of one element. One on an accelerator stays there until
/// it is read.
class Number {
 public:
  /// From any arithmetic type.
  template <class T>
    requires std::is_arithmetic_v<T>
  Number(T value) : value_(static_cast<double>(value)) {}

  /// From a tensor of one element, without its graph.
  Number(const torch::Tensor& tensor) {
    detail::require(tensor.defined(), "expected a number, got an undefined tensor");
    detail::require(tensor.numel() == 1, "expected a number, got a tensor of shape ",
                    tensor.sizes());
    detail::require(
        !tensor.is_complex() || (tensor.is_cpu() && at::imag(tensor).item<double>() == 0),
        "expected a real number, got a complex tensor");
    if (tensor.is_cpu() && detail::ThreadMode::recording() == nullptr) {
      value_ = tensor.item<double>();
    } else {
      tensor_ = (tensor.dim() == 0 ? tensor : tensor.detach().reshape({})).variable_data();
    }
  }

  /// Whether `value` needs no wait for a device.
  bool on_host() const { return !tensor_.defined(); }
  /// Reads the number.
  double value() const { return on_host() ? value_ : tensor_.item<double>(); }
  /// The number on its accelerator. It is undefined where the number is on the host.
  const torch::Tensor& tensor() const { return tensor_; }

  /// The number as a tensor with no dimensions.
  torch::Tensor to(torch::Device device, torch::Dtype dtype) const {
    return on_host() ? at::full({}, value_, at::device(device).dtype(dtype))
                     : tensor_.to(device, dtype);
  }

 private:
  double value_ = 0;
  torch::Tensor tensor_;
};

namespace detail {

/// A number for a late action to capture. It is a copy, since the function may go on to change it.
inline Number kept_by(LateAction& action, const Number& number) {
  if (number.on_host())
    return action.text += text_of(", ", std::setprecision(17), number.value()), number;
  Number copy(number.tensor().clone());
  action.outputs.push_back(copy.tensor());
  return copy;
}

/// Such a number as ordinary code would have it, which is on the host unless an accelerator has it.
inline Number as_usual(const Number& number) {
  if (number.on_host() || !number.tensor().is_cpu() || ThreadMode::recording() != nullptr)
    return number;
  const auto& tensor = number.tensor();
  return tensor.scalar_type() == at::kFloat ? *static_cast<const float*>(tensor.const_data_ptr())
                                            : tensor.item<double>();
}

/// The widest float that a device has.
inline torch::Dtype wide_float(torch::Device device) {
  if (device.is_cpu() || device.is_cuda()) return torch::kDouble;
  if (device.is_mps()) return torch::kFloat;
  try {
    const auto has = c10::impl::VirtualGuardImpl(device.type()).getDeviceCapability(device);
    return has.capability_data.supported_scalar_types.has_Double ? torch::kDouble : torch::kFloat;
  } catch (const c10::Error&) {
    return torch::kDouble;  // a backend need not answer
  }
}

inline void require_not_negative(std::string_view operation, std::string_view name, double value) {
  require(std::isfinite(value) && value >= 0, operation, ": ", name,
          " must be finite and not negative, got ", value);
}

template <class T>
void require_positive(std::string_view operation, std::string_view name, T value) {
  require(value > 0, operation, ": ", name, " must be positive, got ", value);
}

}  // namespace detail

}}  // namespace torchloop::v1
