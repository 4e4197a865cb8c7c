#pragma once

#include <ATen/Context.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/variable.h>

#include <functional>
#include <torchloop/core/failure.hpp>
#include <torchloop/core/weights.hpp>

// A parameter's AccumulateGrad node keeps the stream that it was made on for as long as any
// autograd graph leads to it. A backward pass that reaches such a stale node voids a capture.

namespace torchloop { inline namespace v1 { namespace detail {

inline bool has_stale_node(const Tensors& weights, c10::Stream stream) {
  return std::ranges::any_of(weights, [&](const torch::Tensor& weight) {
    const auto node =
        weight.requires_grad() ? torch::autograd::impl::try_get_grad_accumulator(weight) : nullptr;
    return node && node->stream().value_or(stream) != stream;
  });
}

/// Runs `capture` while LibTorch moves stale nodes to the stream that is captured. It is a
/// template, since only newer versions can.
template <class Context>
void despite_stale_nodes(Context& context, const std::function<void()>& capture) {
  if constexpr (requires { context.setOverrideStaleCaptureStream(true); }) {
    const auto restore = c10::make_scope_exit([&, before = context.overrideStaleCaptureStream()] {
      context.setOverrideStaleCaptureStream(before);
    });
    context.setOverrideStaleCaptureStream(true);
    capture();
  } else {
    fail(
        "compiled: a tensor that was computed from the weights outside this step still has its "
        "autograd "
        "graph, as after `auto y = net(x);`. Compute it under torch::NoGradGuard, detach it, or "
        "use "
        "LibTorch 2.14 or later");
  }
}

}}}  // namespace torchloop::v1::detail
