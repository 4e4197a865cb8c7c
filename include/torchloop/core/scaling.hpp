#pragma once

#include <algorithm>
#include <torchloop/core/number.hpp>
#include <torchloop/core/weights.hpp>

namespace torchloop { inline namespace v1 { namespace detail {

/// The type in which arithmetic on all of `tensors` loses nothing: float, or double.
inline torch::Dtype arithmetic_type_of(const Tensors& tensors) {
  const auto is_double = [](const torch::Tensor& tensor) {
    return c10::toRealValueType(tensor.scalar_type()) == torch::kDouble;
  };
  return std::ranges::any_of(tensors, is_double) ? torch::kDouble : torch::kFloat;
}

/// An accelerator multiplies a list in one kernel only by a factor of the list's own type.
inline torch::Tensor as_factor_of(const Tensors& tensors, const torch::Tensor& factor) {
  return factor.to(arithmetic_type_of(tensors));
}

/// Multiplies in place, with no wait for the device.
inline void scale(const Tensors& tensors, const Number& factor) {
  if (tensors.empty()) return;
  if (!factor.on_host()) at::_foreach_mul_(tensors, as_factor_of(tensors, factor.tensor()));
  else if (factor.value() != 1) at::_foreach_mul_(tensors, factor.value());
}

}}}  // namespace torchloop::v1::detail
