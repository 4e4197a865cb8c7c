#pragma once

#include <torchloop/captured.hpp>

#include "tests/support/testing.hpp"

namespace testing {

/// `tl::captured`, with the simulated device's recorder where there is no CUDA.
inline StepFunction recorded(const StepFunction& step) {
  if (!simulated::install()) return tl::captured(step);
  return tl::detail::Access::make<tl::CapturedStep<StepFunction>>(step, &simulated::find_capturer);
}

}  // namespace testing
