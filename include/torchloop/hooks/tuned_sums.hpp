#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/core/Reduction.h>

#include <optional>
#include <torchloop/hooks/tuning.hpp>

namespace torchloop { inline namespace v1 { namespace detail {

/// Plain loops for the reductions in every step of a small model: its loss, and its biases'
/// gradients.
struct CpuSums {
  static at::Tensor mse_loss(c10::DispatchKeySet keys, const at::Tensor& output,
                             const at::Tensor& target, std::int64_t reduction) {
    if (!tunable(keys, output, target) || reduction != at::Reduction::Mean ||
        output.sizes() != target.sizes() || !is_small(output) || !is_small(target)) {
      return at::_ops::mse_loss::redispatch(onward(keys), output, target, reduction);
    }
    const auto *a = output.data_ptr<float>(), *b = target.data_ptr<float>();
    double total = 0;
    for (std::int64_t i = 0; i < output.numel(); ++i) {
      total += static_cast<double>((a[i] - b[i]) * (a[i] - b[i]));
    }
    at::Tensor loss = at::detail::empty_cpu({}, at::kFloat);
    *loss.data_ptr<float>() = static_cast<float>(total / static_cast<double>(output.numel()));
    return loss;
  }

  static at::Tensor sum(c10::DispatchKeySet keys, const at::Tensor& input,
                        at::OptionalIntArrayRef dimensions, bool keep,
                        std::optional<at::ScalarType> dtype) {
    const bool of_rows = dimensions && dimensions->equals({0}) && input.dim() == 2;
    if (!of_rows || !keep || dtype || !tunable(keys, input) || !is_small(input)) {
      return at::_ops::sum_dim_IntList::redispatch(onward(keys), input, dimensions, keep, dtype);
    }
    const auto columns = input.size(1);
    const auto* values = input.data_ptr<float>();
    at::Tensor sums = at::detail::empty_cpu({1, columns}, at::kFloat);
    auto* out = sums.data_ptr<float>();
    for (std::int64_t column = 0; column < columns; ++column) {
      double total = 0;
      for (auto i = column; i < input.numel(); i += columns) {
        total += static_cast<double>(values[i]);
      }
      out[column] = static_cast<float>(total);
    }
    return sums;
  }

 private:
  static bool is_small(const at::Tensor& tensor) {
    return tensor.numel() > 0 && tensor.numel() <= small_work && tensor.is_contiguous();
  }
};

}}}  // namespace torchloop::v1::detail
