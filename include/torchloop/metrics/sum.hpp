#pragma once

#include <cstdint>
#include <torchloop/core/number.hpp>
#include <type_traits>

namespace torchloop::inline v1::detail {

/// A running sum. Integers stay exact, and what is on an accelerator stays there until it is read.
/// Tensors are replaced and never written to, so a copy is a snapshot.
class Sum {
 public:
  template <class T>
    requires std::is_arithmetic_v<T>
  void add(T value) {
    if constexpr (std::is_integral_v<T>) whole_ += static_cast<std::int64_t>(value);
    else real_ += static_cast<double>(value);
  }

  /// Adds all elements of `tensor`.
  void add(const torch::Tensor& tensor) {
    require(tensor.defined(), "Accumulator: cannot add an undefined tensor");
    const bool whole = c10::isIntegralType(tensor.scalar_type(), /*includeBool=*/true);
    const auto dtype = whole ? torch::kLong : wide_float(tensor.device());
    const auto term = tensor.dim() == 0 ? tensor.detach() : tensor.detach().sum(dtype);
    if (!term.is_cpu()) add_on_device(whole ? device_whole_ : device_real_, term, 1, dtype);
    else if (whole) whole_ += term.item<std::int64_t>();
    else real_ += term.item<double>();
  }

  void add_scaled(const Number& number, double factor) {
    if (number.on_host()) real_ += number.value() * factor;
    else add_on_device(device_real_, number.tensor(), factor, wide_float(number.tensor().device()));
  }

  double read() const {
    const auto whole = whole_ + (device_whole_.defined() ? device_whole_.item<std::int64_t>() : 0);
    const auto real = real_ + (device_real_.defined() ? device_real_.item<double>() : 0);
    return static_cast<double>(whole) + real;
  }

 private:
  static void add_on_device(torch::Tensor& sum, const torch::Tensor& term,
                            const torch::Scalar& factor, torch::Dtype dtype) {
    if (!sum.defined()) sum = at::zeros({}, term.options().dtype(dtype));
    sum = at::add(sum, term.to(sum.device()), factor);
  }

  std::int64_t whole_ = 0;
  double real_ = 0;
  torch::Tensor device_whole_;
  torch::Tensor device_real_;
};

}  // namespace torchloop::inline v1::detail
