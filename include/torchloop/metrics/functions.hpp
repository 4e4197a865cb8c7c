#pragma once

#include <string>
#include <string_view>
#include <torchloop/core/number.hpp>
#include <torchloop/device/precision.hpp>
#include <torchloop/metrics/squared_error.hpp>
#include <utility>

namespace torchloop { inline namespace v1 {

namespace detail {

/// Checks class scores of shape [N, C, ...] against indices [N, ...] or probabilities [N, C, ...].
/// Returns whether they are probabilities.
inline bool check_classes(std::string_view operation, const torch::Tensor& output,
                          const torch::Tensor& target) {
  require(target.defined(), operation, ": the batch has no target");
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

inline void require_same_shape(std::string_view operation, const torch::Tensor& output,
                               const torch::Tensor& target) {
  require(target.defined(), operation, ": the batch has no target");
  require(output.sizes() == target.sizes(), operation, ": the output has shape ", output.sizes(),
          " and the target ", target.sizes());
}

struct CrossEntropy {
  static constexpr std::string_view name = "cross_entropy";
  torch::Tensor operator()(const torch::Tensor& output, const torch::Tensor& target) const {
    const bool probabilities = check_classes(name, output, target);
    return at::cross_entropy_loss(at_least_float(output),
                                  probabilities ? target : target.to(torch::kLong));
  }
};

struct MeanSquaredError {
  static constexpr std::string_view name = "mse";
  torch::Tensor operator()(const torch::Tensor& output, const torch::Tensor& target) const {
    require_same_shape(name, output, target);
    const auto wide = at_least_float(output);
    const auto wanted = target.to(wide.scalar_type());
    return SquaredError::pays(wide, wanted) ? SquaredError::apply(wide, wanted)
                                            : at::mse_loss(wide, wanted);
  }
};

struct MeanAbsoluteError {
  static constexpr std::string_view name = "mae";
  torch::Tensor operator()(const torch::Tensor& output, const torch::Tensor& target) const {
    require_same_shape(name, output, target);
    return (at_least_float(output) - target).abs().mean();
  }
};

struct TopK {
  std::string name;
  std::int64_t k;
  torch::Tensor operator()(const torch::Tensor& output, const torch::Tensor& target) const {
    const auto classes = true_classes(name, output, target).unsqueeze(1);
    const auto best = std::get<1>(output.topk(std::min(k, output.size(1)), 1));
    return (best == classes).any(1).mean(wide_float(output.device()));
  }
};

struct Accuracy {
  static constexpr std::string_view name = "accuracy";
  torch::Tensor operator()(const torch::Tensor& output, const torch::Tensor& target) const {
    const auto classes = true_classes(name, output, target);
    return (output.argmax(1) == classes).mean(wide_float(output.device()));
  }
};

template <class Function>
struct Named {
  std::string name;
  mutable Function function;
  auto operator()(const auto& output, const auto& target) const { return function(output, target); }
};

}  // namespace detail

/// The mean cross-entropy of scores [N, C, ...] against class indices or probabilities.
inline constexpr detail::CrossEntropy cross_entropy{};

/// The mean squared error of two tensors of one shape.
inline constexpr detail::MeanSquaredError mse{};

/// The fraction of samples whose highest score is the target's class.
inline constexpr detail::Accuracy accuracy{};

/// The mean absolute error of two tensors of one shape.
inline constexpr detail::MeanAbsoluteError mae{};

/// The fraction of samples whose class is among the `k` highest scores, named "top5_accuracy".
inline detail::TopK top_k(std::int64_t k) {
  detail::require_positive("top_k", "k", k);
  return {c10::str("top", k, "_accuracy"), k};
}

/// Gives a metric `function(output, target)` the name under which `supervised` reports it.
template <class Function>
detail::Named<Function> named(std::string name, Function function) {
  return {std::move(name), std::move(function)};
}

}}  // namespace torchloop::v1
