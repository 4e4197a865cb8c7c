#pragma once

#include <torchloop/captured.hpp>
#include <torchloop/compiled.hpp>

#include "tests/support/simulated.hpp"

namespace simulated {

template <class Function>
auto recorded(const Function& step, bool on_cpu_too) {
  const auto find = [](c10::Device on) {
    return on.is_cuda() ? torchloop::detail::find_capturer(on) : find_capturer(on);
  };
  return torchloop::detail::Access::make<torchloop::CompiledStep<Function>>(step, find, on_cpu_too);
}

/// `tl::captured`, which also records on the simulated device.
template <class Function>
Function captured(const Function& step) {
  return recorded(step, /*on_cpu_too=*/false);
}

/// The same for `tl::compiled`.
template <class Function>
auto compiled(const Function& step) {
  return recorded(step, /*on_cpu_too=*/true);
}

}  // namespace simulated
