#pragma once

#include <ATen/EmptyTensor.h>
#include <torch/library.h>
#include <torch/types.h>

#include <algorithm>
#include <optional>

namespace torchloop::inline v1 {

namespace detail {

/// Takes the CPU products that LibTorch's BLAS is slow at. It sits at the dispatcher's last stop
/// before the device, so autograd, autocast and the user's code stay as they are.
class CpuMatmul {
 public:
  static void install() {
    static const auto library = [] {
      torch::Library made(torch::Library::IMPL, "aten", c10::DispatchKey::BackendSelect, __FILE__,
                          __LINE__);
      made.impl("mm", TORCH_FN(mm));
      made.impl("addmm", TORCH_FN(addmm));
      return made;
    }();
  }

 private:
  static c10::DispatchKeySet onward(c10::DispatchKeySet keys) {
    return keys &
           c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::BackendSelect);
  }

  /// BLAS would take longer to wake its threads.
  static at::Tensor small_product(const at::Tensor& left, const at::Tensor& right,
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

  /// Undefined where BLAS is to do it. That goes by shape and never by a trial, so that a resumed
  /// run rounds as the first did.
  static at::Tensor product(c10::DispatchKeySet keys, const at::Tensor& left,
                            const at::Tensor& right, const at::Tensor& bias) {
    const auto is_matrix = [](const at::Tensor& tensor) {
      return tensor.dim() == 2 && tensor.scalar_type() == at::kFloat;
    };
    if (onward(keys).highestPriorityTypeId() != c10::DispatchKey::CPU || !is_matrix(left) ||
        !is_matrix(right)) {
      return {};
    }
    const auto rows = left.size(0), inner = left.size(1), columns = right.size(1);
    if (inner != right.size(0) || left.numel() == 0 || columns == 0) return {};
    if (bias.defined() && (bias.sizes() != c10::IntArrayRef(columns) ||
                           bias.scalar_type() != at::kFloat || !bias.is_contiguous())) {
      return {};
    }
    if (left.numel() <= 2048 / columns) return small_product(left, right, bias);

    static const auto onednn =
        c10::Dispatcher::singleton().findSchema({"mkldnn::_linear_pointwise", ""});
    const bool large =
        rows == 1 ? right.numel() >= 1 << 18
                  : std::min({rows, inner, columns}) >= 32 && left.numel() >= (1 << 24) / columns;
    // A left side that is not contiguous is copied, which only many columns make up for.
    const bool laid_out =
        (left.is_contiguous() || columns >= 256) && right.is_non_overlapping_and_dense();
    if (!onednn || !large || !laid_out || !at::globalContext().userEnabledMkldnn()) return {};
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    torch::jit::Stack stack{left.contiguous(),
                            right.t(),
                            bias.defined() ? bias : c10::IValue(),
                            "none",
                            c10::List<std::optional<at::Scalar>>(),
                            ""};
    onednn->callBoxed(stack);
    return stack.front().toTensor();
  }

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
};

}  // namespace detail

/// From now on, and for the whole process, takes two kinds of fp32 matrix product on the CPU from
/// LibTorch's BLAS: large ones go to oneDNN where LibTorch has it, and very small ones to a plain
/// loop. Results change by rounding only. Call it before other threads use LibTorch.
inline void tune_cpu_matmul() { detail::CpuMatmul::install(); }

}  // namespace torchloop::inline v1
