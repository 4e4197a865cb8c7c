#pragma once

#include <algorithm>
#include <cfloat>
#include <numeric>
#include <torchloop/graph/graph.hpp>
#include <torchloop/models/codes.hpp>

namespace torchloop { inline namespace v1 { namespace detail {

// An export writes into its graph what Python would have asked a tensor: the extremes of its type,
// and its layout. These functions ask again.

/// (number, tensor): fp32's `finfo.min` or `finfo.max`, as that of the tensor's type under
/// autocast.
inline void extreme_like(torch::jit::Stack& stack) {
  const auto type = torch::jit::pop(stack).toTensor().scalar_type();
  const double most = type == at::kHalf ? static_cast<double>(std::numeric_limits<at::Half>::max())
                      : type == at::kBFloat16
                          ? static_cast<double>(std::numeric_limits<at::BFloat16>::max())
                          : FLT_MAX;
  stack[0] = std::copysign(most, stack[0].toDouble());
}

/// (tensor, order): the tensor at the start of its memory, with its dimensions in that order there.
inline void laid_out_in_order(torch::jit::Stack& stack) {
  const auto order = torch::jit::pop(stack).toIntVector();
  const auto& tensor = stack[0].toTensor();
  if (tensor.permute(order).is_contiguous() && tensor.storage_offset() == 0) return;
  stack[0] = at::empty_permuted(tensor.sizes(), order, tensor.options()).copy_(tensor);
}

/// The dimensions from the longest stride to the shortest, of a tensor that has no gaps and starts
/// its memory. `about` is its entry in a graph's tensor values.
inline std::optional<std::vector<std::int64_t>> order_in_memory(const Json& about) {
  const auto in_example = [](const Json& size) {
    const auto& known = size.contains("as_expr") ? size.at("as_expr").at("hint") : size;
    return known.is_null() ? -1 : integer_in(known.at("as_int"));
  };
  const auto &sizes = array_in(about.at("sizes")), &strides = array_in(about.at("strides"));
  if (sizes.size() != strides.size() || in_example(about.at("storage_offset")) != 0)
    return std::nullopt;
  std::vector<std::int64_t> order(sizes.size());
  std::iota(order.begin(), order.end(), 0);
  const auto stride = [&](std::int64_t i) {
    return in_example(strides[static_cast<std::size_t>(i)]);
  };
  std::ranges::stable_sort(order, std::greater(), stride);
  std::int64_t span = 1;
  for (auto i = order.rbegin(); i != order.rend(); ++i) {
    const auto size = in_example(sizes[static_cast<std::size_t>(*i)]);
    if ((size != 1 && stride(*i) != span) || c10::mul_overflows(span, size, &span))
      return std::nullopt;
  }
  return order;
}

}}}  // namespace torchloop::v1::detail
