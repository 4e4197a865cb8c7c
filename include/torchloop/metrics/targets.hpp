#pragma once

#include <torch/types.h>

#include <string_view>
#include <torchloop/core/number.hpp>

namespace torchloop { inline namespace v1 { namespace detail {

inline void require_real(std::string_view operation, const torch::Tensor& output,
                         const torch::Tensor& target) {
  require(!output.is_complex() && !target.is_complex(), operation,
          ": it is not defined for complex tensors; use their abs(), or torch::view_as_real");
}

/// Checks class scores of shape [N, C, ...] against indices [N, ...] or probabilities [N, C, ...].
/// Returns whether they are probabilities.
inline bool check_classes(std::string_view operation, const torch::Tensor& output,
                          const torch::Tensor& target) {
  require(target.defined(), operation, ": the batch has no target");
  require_real(operation, output, target);
  require(output.dim() >= 2 && output.size(1) >= 2, operation,
          ": the output must have shape [samples, classes, ...] with two classes or more, got ",
          output.sizes());
  if (target.sizes() == output.sizes() && target.is_floating_point()) return true;
  require(target.dim() == output.dim() - 1 && target.size(0) == output.size(0) &&
              target.sizes().slice(1) == output.sizes().slice(2),
          operation, ": an output of shape ", output.sizes(), " does not fit a target of shape ",
          target.sizes());
  require(!target.is_floating_point(), operation, ": class indices must be integers, got ",
          target.scalar_type());
  return false;
}

inline torch::Tensor true_classes(std::string_view operation, const torch::Tensor& output,
                                  const torch::Tensor& target) {
  return check_classes(operation, output, target) ? target.argmax(1) : target.to(torch::kLong);
}

/// Of the targets that are one of so many `classes`; NaN where none is.
inline torch::Tensor share_of_hits(const torch::Tensor& hits, const torch::Tensor& target,
                                   std::int64_t classes) {
  const auto wide = wide_float(hits.device());
  return hits.sum(wide) / (target.clamp(0, classes - 1) == target).sum(wide);
}

inline void require_same_shape(std::string_view operation, const torch::Tensor& output,
                               const torch::Tensor& target) {
  require(target.defined(), operation, ": the batch has no target");
  require(output.sizes() == target.sizes(), operation, ": the output has shape ", output.sizes(),
          " and the target ", target.sizes());
}

}}}  // namespace torchloop::v1::detail
