#pragma once

#include <torch/types.h>

#include <string_view>
#include <torchloop/core/number.hpp>
#include <torchloop/core/value_checks.hpp>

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

/// Targets [N, C, ...] that are one class a row, or the classes' probabilities, add up to 1.
inline torch::Tensor is_one_class(const torch::Tensor& targets) {
  return (targets.sum(1) - 1).abs() < 1e-2;
}

inline torch::Tensor true_classes(std::string_view operation, const torch::Tensor& output,
                                  const torch::Tensor& target) {
  if (!check_classes(operation, output, target)) return target.to(torch::kLong);
  DeferredChecks::add({is_one_class(target.detach().to(torch::kFloat)).all(),
                       "accuracy, top_k and ConfusionMatrix need one class a sample, but a "
                       "target's row does not add up "
                       "to 1. For several labels a sample, use macro_f1, auroc or "
                       "average_precision; for padding, class indices and -100"});
  return target.argmax(1);
}

/// For scores [N, C, ...], whether each of [N, ...] has a NaN, and so no highest score.
inline torch::Tensor has_nan(const torch::Tensor& scores) {
  return scores.detach().amax(1).isnan();
}

/// Of the targets that are one of the output's classes. It is NaN where none is, and where one of
/// them has a score of NaN.
inline torch::Tensor share_of_hits(const torch::Tensor& hits, const torch::Tensor& output,
                                   const torch::Tensor& target) {
  const auto wide = wide_float(hits.device());
  const auto counted = target.clamp(0, output.size(1) - 1) == target;
  return hits.to(wide).masked_fill_(has_nan(output) & counted, NAN).sum() / counted.sum(wide);
}

inline void require_same_shape(std::string_view operation, const torch::Tensor& output,
                               const torch::Tensor& target) {
  require(target.defined(), operation, ": the batch has no target");
  require(output.sizes() == target.sizes(), operation, ": the output has shape ", output.sizes(),
          " and the target ", target.sizes());
}

}}}  // namespace torchloop::v1::detail
