#pragma once

#include <cmath>
#include <optional>
#include <torchloop/hooks/tuning.hpp>
#include <tuple>

namespace torchloop { inline namespace v1 { namespace detail {

/// Attention with narrow heads, on which BLAS takes a slow path. Zeros that widen the heads change
/// no score, and are cut off again.
class CpuAttention {
 public:
  static std::tuple<at::Tensor, at::Tensor> forward(c10::DispatchKeySet keys,
                                                    const at::Tensor& query, const at::Tensor& key,
                                                    const at::Tensor& value, double dropout,
                                                    bool causal,
                                                    const std::optional<at::Tensor>& mask,
                                                    std::optional<double> scale) {
    constexpr auto kernel = at::_ops::_scaled_dot_product_flash_attention_for_cpu::redispatch;
    if (!pays(keys, query, key, value)) {
      return kernel(onward(keys), query, key, value, dropout, causal, mask, scale);
    }
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    const auto [output, logsumexp] = kernel(onward(keys), wide(query), wide(key), wide(value),
                                            dropout, causal, mask, scale_of(query, scale));
    return {cut_like(query, output), logsumexp};
  }

  static std::tuple<at::Tensor, at::Tensor, at::Tensor> backward(
      c10::DispatchKeySet keys, const at::Tensor& gradient, const at::Tensor& query,
      const at::Tensor& key, const at::Tensor& value, const at::Tensor& output,
      const at::Tensor& logsumexp, double dropout, bool causal,
      const std::optional<at::Tensor>& mask, std::optional<double> scale) {
    constexpr auto kernel =
        at::_ops::_scaled_dot_product_flash_attention_for_cpu_backward::redispatch;
    if (!pays(keys, query, key, value)) {
      return kernel(onward(keys), gradient, query, key, value, output, logsumexp, dropout, causal,
                    mask, scale);
    }
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    const auto [of_query, of_key, of_value] =
        kernel(onward(keys), wide(gradient), wide(query), wide(key), wide(value), wide(output),
               logsumexp, dropout, causal, mask, scale_of(query, scale));
    return {cut_like(query, of_query), cut_like(key, of_key), cut_like(value, of_value)};
  }

 private:
  static constexpr std::int64_t fast_width = 16;

  static bool pays(c10::DispatchKeySet keys, const at::Tensor& query, const at::Tensor& key,
                   const at::Tensor& value) {
    if (!blas_has_slow_paths) return false;
    if (!tunable(keys, query, key, value) || query.dim() != 4 || key.dim() != 4) return false;
    const auto width = query.size(3);
    return width > 4 && width < fast_width && key.size(3) == width && value.size(-1) == width &&
           query.size(2) >= 256 && key.size(2) >= 256;
  }

  static at::Tensor wide(const at::Tensor& heads) {
    return at::constant_pad_nd(heads.contiguous(), {0, fast_width - heads.size(-1)});
  }

  /// In the layout that LibTorch's kernel gives, on which a caller's `view` may rely.
  static at::Tensor cut_like(const at::Tensor& narrow, const at::Tensor& heads) {
    return at::empty_like(narrow).copy_(heads.slice(-1, 0, narrow.size(-1)));
  }

  static double scale_of(const at::Tensor& query, std::optional<double> given) {
    return given.value_or(1 / std::sqrt(static_cast<double>(query.size(-1))));
  }
};

}}}  // namespace torchloop::v1::detail
