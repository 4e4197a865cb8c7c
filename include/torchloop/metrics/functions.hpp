#pragma once

#include <string>
#include <string_view>
#include <torchloop/core/definitions.hpp>
#include <torchloop/core/number.hpp>
#include <torchloop/metrics/goal.hpp>
#include <utility>

namespace torchloop { inline namespace v1 {

/// What a loss or a metric of one's own returns to `supervised`, where it is no mean over the
/// batch's samples.
struct WeightedMean {
  torch::Tensor value;
  /// What `value` was divided by, such as the number of tokens.
  Number weight;
};

/// The type of `cross_entropy`.
struct CrossEntropy {
  static constexpr std::string_view name = "cross_entropy";
  static constexpr Goal goal = Goal::minimize;
  torch::Tensor operator()(const torch::Tensor& output, const torch::Tensor& target) const;
};

/// The type of `mse`.
struct MeanSquaredError {
  static constexpr std::string_view name = "mse";
  static constexpr Goal goal = Goal::minimize;
  torch::Tensor operator()(const torch::Tensor& output, const torch::Tensor& target) const;
};

/// The type of `mae`.
struct MeanAbsoluteError {
  static constexpr std::string_view name = "mae";
  static constexpr Goal goal = Goal::minimize;
  torch::Tensor operator()(const torch::Tensor& output, const torch::Tensor& target) const;
};

/// The type of `accuracy`.
struct Accuracy {
  static constexpr std::string_view name = "accuracy";
  static constexpr Goal goal = Goal::maximize;
  torch::Tensor operator()(const torch::Tensor& output, const torch::Tensor& target) const;
};

/// What `top_k` returns.
struct TopKAccuracy {
  std::string name;
  std::int64_t k;
  static constexpr Goal goal = Goal::maximize;
  torch::Tensor operator()(const torch::Tensor& output, const torch::Tensor& target) const;
};

/// What `named` returns.
template <class Function>
struct NamedMetric {
  std::string name;
  mutable Function function;
  Goal goal = Goal::automatic;
  auto operator()(const auto& output, const auto& target) const { return function(output, target); }
};

/// The mean cross-entropy of scores [N, C, ...] against class indices or probabilities. A target of
/// -100 is padding, and is left out.
inline constexpr CrossEntropy cross_entropy{};

/// The mean squared error of two tensors of one shape.
inline constexpr MeanSquaredError mse{};

/// The fraction of targets whose class has the highest score. A target that is no class, such as
/// -100, is left out. A score of NaN makes it NaN, and several labels a sample are a failure.
inline constexpr Accuracy accuracy{};

/// The mean absolute error of two tensors of one shape.
inline constexpr MeanAbsoluteError mae{};

/// Like `accuracy`, for a class among the `k` highest scores. It is named "top5_accuracy".
inline TopKAccuracy top_k(std::int64_t k) {
  detail::require_positive("top_k", "k", k);
  return {detail::text_of("top", k, "_accuracy"), k};
}

/// Gives a metric `function(output, target)` the name under which `supervised` reports it, and
/// says which way it should go. torchloop's own metrics keep their goal under any name.
template <class Function>
NamedMetric<Function> named(std::string name, Function function, Goal goal = Goal::automatic) {
  if constexpr (requires { Goal{function.goal}; }) {
    if (goal == Goal::automatic) goal = function.goal;
  }
  return {std::move(name), std::move(function), goal};
}

}}  // namespace torchloop::v1

#if TORCHLOOP_DEFINITIONS

#include <torchloop/device/precision.hpp>
#include <torchloop/metrics/squared_error.hpp>
#include <torchloop/metrics/targets.hpp>

namespace torchloop { inline namespace v1 {

TORCHLOOP_INLINE torch::Tensor CrossEntropy::operator()(const torch::Tensor& output,
                                                        const torch::Tensor& target) const {
  const bool probabilities = detail::check_classes(name, output, target);
  return at::cross_entropy_loss(detail::at_least_float(output),
                                probabilities ? target : target.to(torch::kLong));
}

TORCHLOOP_INLINE torch::Tensor MeanSquaredError::operator()(const torch::Tensor& output,
                                                            const torch::Tensor& target) const {
  using detail::SquaredError;
  detail::require_same_shape(name, output, target);
  detail::require_real(name, output, target);
  const auto wide = detail::at_least_float(output);
  const auto wanted = target.to(wide.scalar_type());
  return SquaredError::pays(wide, wanted) ? SquaredError::apply(wide, wanted)
                                          : at::mse_loss(wide, wanted);
}

TORCHLOOP_INLINE torch::Tensor MeanAbsoluteError::operator()(const torch::Tensor& output,
                                                             const torch::Tensor& target) const {
  detail::require_same_shape(name, output, target);
  return (detail::at_least_float(output) - target).abs().mean();
}

TORCHLOOP_INLINE torch::Tensor Accuracy::operator()(const torch::Tensor& output,
                                                    const torch::Tensor& target) const {
  const auto classes = detail::true_classes(name, output, target);
  return detail::share_of_hits(output.argmax(1) == classes, output, classes);
}

TORCHLOOP_INLINE torch::Tensor TopKAccuracy::operator()(const torch::Tensor& output,
                                                        const torch::Tensor& target) const {
  const auto classes = detail::true_classes(name, output, target);
  const auto best = std::get<1>(output.topk(std::min(k, output.size(1)), 1));
  return detail::share_of_hits((best == classes.unsqueeze(1)).any(1), output, classes);
}

}}  // namespace torchloop::v1

#endif
