#pragma once

#include <torchloop/captured.hpp>
#include <torchloop/compiled.hpp>

#include "tests/support/simulated.hpp"

namespace simulated {

/// `tl::captured`, which also records on the simulated device.
template <class Function>
Function captured(const Function& step) {
  return torchloop::detail::Access::make<torchloop::CapturedStep<Function>>(
      step, [](c10::Device on) {
        return on.is_cuda() ? torchloop::detail::find_capturer(on) : find_capturer(on);
      });
}

/// The same for `tl::compiled`.
template <class Function>
auto compiled(const Function& step) {
  return torchloop::detail::Access::make<torchloop::CompiledStep<Function>>(
      step, [](c10::Device on) {
        return on.is_cuda() ? torchloop::detail::find_capturer(on) : find_capturer(on);
      });
}

}  // namespace simulated
