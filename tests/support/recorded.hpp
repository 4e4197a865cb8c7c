#pragma once

#include "tests/support/simulated_capture.hpp"
#include "tests/support/testing.hpp"

namespace testing {

inline StepFunction recorded(const StepFunction& step) { return simulated::captured(step); }

}  // namespace testing
