#pragma once

#include <torchloop/compiled.hpp>

namespace torchloop { inline namespace v1 {

/// What `captured` returns.
template <class Function>
using CapturedStep = CompiledStep<Function>;

/// The step `compiled` on an accelerator, and the step as it is on a CPU.
template <class Function>
CapturedStep<Function> captured(Function step) {
  return detail::Access::make<CapturedStep<Function>>(std::move(step), &detail::find_capturer,
                                                      /*on_cpu_too=*/false);
}

}}  // namespace torchloop::v1
