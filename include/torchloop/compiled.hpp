#pragma once

#include <torchloop/executors/cuda/cuda_graphs.hpp>
#include <torchloop/train/compiled_step.hpp>

namespace torchloop { inline namespace v1 { inline namespace TORCHLOOP_CAPTURE_NAMESPACE {

/// Wraps a step so that it is recorded for each kind of batch, and then run from that recording: on
/// a CPU by fused kernels, and on CUDA as a graph. Its update is compiled too. The step must do the
/// same each time. One that reads a tensor on the host runs as usual, with a warning.
template <class Function>
CompiledStep<Function> compiled(Function step) {
  return detail::Access::make<CompiledStep<Function>>(std::move(step), &detail::find_capturer,
                                                      /*on_cpu_too=*/true);
}

}}}  // namespace torchloop::v1::TORCHLOOP_CAPTURE_NAMESPACE
