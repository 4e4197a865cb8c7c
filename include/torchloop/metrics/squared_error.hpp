#pragma once

#include <torch/csrc/autograd/custom_function.h>
#include <torch/types.h>

namespace torchloop { inline namespace v1 { namespace detail {

/// The mean squared error in half of LibTorch's passes over memory: the backward pass only scales
/// the difference that the forward pass made.
struct SquaredError : torch::autograd::Function<SquaredError> {
  /// Below this range the passes cost less than a custom function, and above it a plain sum rounds
  /// too much.
  static bool pays(const torch::Tensor& output, const torch::Tensor& target) {
    return output.is_cpu() && output.numel() >= 1 << 16 && output.numel() <= 1 << 22 &&
           output.is_floating_point() && output.is_contiguous() && target.is_contiguous() &&
           !target.requires_grad();
  }

  static torch::Tensor forward(torch::autograd::AutogradContext* context,
                               const torch::Tensor& output, const torch::Tensor& target) {
    const auto difference = output - target;
    context->save_for_backward({output, target, difference});
    return difference.view(-1).dot(difference.view(-1)) / output.numel();
  }

  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* context,
                                                 const torch::autograd::variable_list& gradients) {
    const auto saved = context->get_saved_variables();
    // A gradient that is itself differentiated needs its graph.
    const auto difference = torch::GradMode::is_enabled() ? saved[0] - saved[1] : saved[2];
    return {difference * (gradients[0] * (2 / static_cast<double>(difference.numel()))), {}};
  }
};

}}}  // namespace torchloop::v1::detail
