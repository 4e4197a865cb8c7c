#pragma once

#include <torchloop/executors/cuda/cuda_graphs.hpp>
#include <torchloop/train/compiled_step.hpp>

namespace torchloop { inline namespace v1 { inline namespace TORCHLOOP_CAPTURE_NAMESPACE {

/// Wraps a step so that its forward and backward passes are recorded for each batch shape, and then
/// run without it: on a CPU by fused kernels, and on CUDA as `captured` does. The step must do the
/// same each time. One that reads a tensor on the host runs as usual, with a warning.
template <class Function>
CompiledStep<Function> compiled(Function step) {
  return detail::Access::make<CompiledStep<Function>>(std::move(step), &detail::find_capturer);
}

}}}  // namespace torchloop::v1::TORCHLOOP_CAPTURE_NAMESPACE
