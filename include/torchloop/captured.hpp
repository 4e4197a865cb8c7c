#pragma once

#include <torchloop/backends/captured_step.hpp>
#include <torchloop/executors/cuda/cuda_graphs.hpp>

namespace torchloop { inline namespace v1 { inline namespace TORCHLOOP_CAPTURE_NAMESPACE {

/// Wraps a step so that on CUDA its forward pass, backward pass and update are recorded once for
/// each batch shape, and then replayed. The step must not read a tensor on the host, and all but
/// the batch's tensors and the weights must stay as they were. Elsewhere it runs as it is.
template <class Function>
CapturedStep<Function> captured(Function step) {
  return detail::Access::make<CapturedStep<Function>>(std::move(step), &detail::find_capturer);
}

}}}  // namespace torchloop::v1::TORCHLOOP_CAPTURE_NAMESPACE
