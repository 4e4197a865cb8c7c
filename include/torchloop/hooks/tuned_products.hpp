#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <algorithm>
#include <bit>
#include <optional>
#include <torchloop/hooks/tuning.hpp>

namespace torchloop { inline namespace v1 { namespace detail {

/// Takes the CPU products that LibTorch's BLAS is slow at.
class CpuProducts {
 public:
  static at::Tensor mm(c10::DispatchKeySet keys, const at::Tensor& left, const at::Tensor& right) {
    auto result = product(keys, left, right, {});
    return result.defined() ? result : at::_ops::mm::redispatch(onward(keys), left, right);
  }

  static at::Tensor addmm(c10::DispatchKeySet keys, const at::Tensor& bias, const at::Tensor& left,
                          const at::Tensor& right, const at::Scalar& beta,
                          const at::Scalar& alpha) {
    auto result = beta.equal(1) && alpha.equal(1) ? product(keys, left, right, bias) : at::Tensor();
    return result.defined()
               ? result
               : at::_ops::addmm::redispatch(onward(keys), bias, left, right, beta, alpha);
  }

 private:
  /// oneDNN keeps about a megabyte for each of its last 1,024 shapes. So it gets only the batch
  /// sizes that people choose, and not counts of tokens that change with each batch. The batch is a
  /// product's rows, or its inner length where the left side is transposed, for a weight's
  /// gradient.
  static bool is_round(std::int64_t batch) {
    const auto bits = static_cast<std::uint64_t>(batch);
    const auto odd = bits >> static_cast<unsigned>(std::countr_zero(bits));
    return odd <= 7 || odd == 25 || odd == 125;
  }

  /// Undefined where BLAS is to do it.
  static at::Tensor product(c10::DispatchKeySet keys, const at::Tensor& left,
                            const at::Tensor& right, const at::Tensor& bias) {
    if (!tunable(keys, left, right) || left.dim() != 2 || right.dim() != 2) return {};
    const auto rows = left.size(0), inner = left.size(1), columns = right.size(1);
    if (inner != right.size(0) || left.numel() == 0 || columns == 0) return {};
    if (bias.defined() && (bias.sizes() != c10::IntArrayRef(columns) ||
                           bias.scalar_type() != at::kFloat || !bias.is_contiguous())) {
      return {};
    }
    const auto loop_work = blas_has_slow_paths ? small_work : small_work / 2;
    if (left.numel() <= loop_work / columns) return by_loop(left, right, bias);
    if (!blas_has_slow_paths) return {};

    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    if (columns == 1 && rows >= 1024 && left.numel() >= 1 << 18 && left.is_contiguous()) {
      return in_pieces(left, right, bias);
    }
    // With AVX2 alone, BLAS is the faster at a matrix times a matrix.
    const bool large = rows == 1 ? right.numel() >= 1 << 18
                                 : cpu_has_avx512() && std::min({rows, inner, columns}) >= 32 &&
                                       is_round(left.is_contiguous() ? rows : inner) &&
                                       left.numel() >= (1 << 24) / columns;
    // A left side that is not contiguous is copied, which only many columns make up for.
    const bool laid_out =
        (left.is_contiguous() || columns >= 256) && right.is_non_overlapping_and_dense();
    return large && laid_out ? by_onednn(left, right, bias) : at::Tensor();
  }

  static at::Tensor by_loop(const at::Tensor& left, const at::Tensor& right,
                            const at::Tensor& bias) {
    const auto rows = left.size(0), inner = left.size(1), columns = right.size(1);
    at::Tensor result = at::detail::empty_cpu({rows, columns}, at::kFloat);
    const auto a = left.accessor<float, 2>(), b = right.accessor<float, 2>();
    const auto* start = bias.defined() ? bias.data_ptr<float>() : nullptr;
    auto* out = result.data_ptr<float>();
    for (std::int64_t row = 0; row < rows; ++row) {
      for (std::int64_t column = 0; column < columns; ++column) {
        float sum = start != nullptr ? start[column] : 0;
        for (std::int64_t k = 0; k < inner; ++k) sum += a[row][k] * b[k][column];
        *out++ = sum;
      }
    }
    return result;
  }

  /// BLAS may leave a matrix times one column to one thread, but it shares out a batch of them.
  static at::Tensor in_pieces(const at::Tensor& left, const at::Tensor& column,
                              const at::Tensor& bias) {
    constexpr std::int64_t pieces = 32;
    const auto rows = left.size(0), inner = left.size(1), even = rows - rows % pieces;
    const auto result = at::empty({rows, 1}, left.options());
    auto most = result.slice(0, 0, even).view({pieces, 1, -1}), rest = result.slice(0, even);
    // A reshape, as the strides that `t()` can leave send BLAS down a path ten times as slow.
    at::bmm_out(most, column.reshape({1, 1, inner}).expand({pieces, 1, inner}),
                left.slice(0, 0, even).view({pieces, -1, inner}).mT());
    at::mm_out(rest, left.slice(0, even), column);
    return bias.defined() ? result.add_(bias) : result;
  }

  static at::Tensor by_onednn(const at::Tensor& left, const at::Tensor& right,
                              const at::Tensor& bias) {
    static const auto linear =
        c10::Dispatcher::singleton().findSchema({"mkldnn::_linear_pointwise", ""});
    if (!linear || !at::globalContext().userEnabledMkldnn()) return {};
    torch::jit::Stack stack{left.contiguous(),
                            right.t(),
                            bias.defined() ? bias : c10::IValue(),
                            "none",
                            c10::List<std::optional<at::Scalar>>(),
                            ""};
    linear->callBoxed(stack);
    return stack.front().toTensor();
  }
};

}}}  // namespace torchloop::v1::detail
