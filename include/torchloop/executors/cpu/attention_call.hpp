#pragma once

#include <memory>
#include <torchloop/compile/traced_call.hpp>
#include <torchloop/executors/cpu/direct_call.hpp>
#include <torchloop/executors/cpu/lane_targets.hpp>
#include <torchloop/executors/cpu/threads.hpp>
#include <vector>

namespace torchloop { inline namespace v1 { namespace detail {

/// Attention whose products are too thin or too small for BLAS, forward or backward. Empty for any
/// other call.
inline DirectCall attention_call(const TracedCall& call) {
  const bool is_backward = call.name() == "_scaled_dot_product_flash_attention_for_cpu_backward";
  if (!is_backward && call.name() != "_scaled_dot_product_flash_attention_for_cpu") return {};
  // In the order of a head's matrices. The options are dropout, causality, the mask and the scale.
  const std::size_t options = is_backward ? 6 : 3;
  const auto given =
      is_backward
          ? std::vector{call.view(1), call.view(2),   call.view(3),   call.view(4),  call.view(5),
                        call.view(0), call.result(0), call.result(1), call.result(2)}
          : std::vector{call.view(0), call.view(1), call.view(2), call.result(0), call.result(1)};
  std::vector<View> views;
  for (const auto* view : given) {
    if (view == nullptr || view->dtype != at::kFloat || view->numel() == 0) return {};
    if (views.size() != 4 && view->strides.back() != 1 && view->sizes.back() > 1) return {};
    views.push_back(*view);
  }
  const auto &query = views[0].sizes, &key = views[1].sizes;
  const auto heads = query[1], width = query[3], keys = key[2];
  if (call.number(options) != 0 || !call.is_absent(options + 2) || key != views[2].sizes ||
      query[0] != key[0] || heads != key[1] || width > 64 || keys > (width <= 16 ? 4096 : 256))
    return {};
  const auto scale = static_cast<float>(call.number(options + 3).value_or(1 / std::sqrt(width)));
  const auto kernel =
      is_backward ? lane_kernels(at::kFloat).attend_backward : lane_kernels(at::kFloat).attend;
  const auto threads =
      std::make_shared<ThreadedWork>(query[0] * heads, views[0].numel() * keys < 1 << 19);
  return [=, is_causal = call.constant(options + 1).toBool()](void* const* bases) {
    threads->share_out([&](std::int64_t number) {
      const auto matrix = [&](std::size_t i) -> AttentionHead::Matrix {
        if (i >= views.size()) return {};
        const auto& strides = views[i].strides;
        return {
            first_of(views[i], bases) + number / heads * strides[0] + number % heads * strides[1],
            strides[2], strides.back()};
      };
      kernel({views[0].sizes[2], keys, width, scale, is_causal, matrix(0), matrix(1), matrix(2),
              matrix(3), matrix(4), matrix(5), matrix(6), matrix(7), matrix(8)});
    });
  };
}

}}}  // namespace torchloop::v1::detail
