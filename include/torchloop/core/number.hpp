#pragma once

#include <torch/types.h>

#include <cmath>
#include <concepts>
#include <string_view>
#include <torchloop/core/failure.hpp>

namespace torchloop { inline namespace v1 { namespace detail {

/// A number given as such or as a tensor of one element, which may be on an accelerator.
class Number {
 public:
  template <class T>
    requires std::is_arithmetic_v<T>
  Number(T value) : value_(static_cast<double>(value)) {}

  Number(const torch::Tensor& tensor) {
    require(tensor.defined(), "expected a number, got an undefined tensor");
    require(tensor.numel() == 1, "expected a number, got a tensor of shape ", tensor.sizes());
    if (tensor.is_cpu()) {
      value_ = tensor.item<double>();
    } else {
      tensor_ = tensor.dim() == 0 ? tensor.detach() : tensor.detach().reshape({});
    }
  }

  /// True where `value()` costs no wait.
  bool on_host() const { return !tensor_.defined(); }
  double value() const { return on_host() ? value_ : tensor_.item<double>(); }

  torch::Tensor to(torch::Device device, torch::Dtype dtype) const {
    return on_host() ? at::full({}, value_, at::device(device).dtype(dtype))
                     : tensor_.to(device, dtype);
  }
  const torch::Tensor& tensor() const { return tensor_; }

 private:
  double value_ = 0;
  torch::Tensor tensor_;
};

/// The widest float that a device has.
inline torch::Dtype wide_float(torch::Device device) {
  return device.is_mps() ? torch::kFloat : torch::kDouble;
}

inline void require_not_negative(std::string_view operation, std::string_view name, double value) {
  require(std::isfinite(value) && value >= 0, operation, ": ", name,
          " must be finite and not negative, got ", value);
}

template <class T>
void require_positive(std::string_view operation, std::string_view name, T value) {
  require(value > 0, operation, ": ", name, " must be positive, got ", value);
}

}}}  // namespace torchloop::v1::detail
