#pragma once

#include <chrono>

namespace torchloop { inline namespace v1 { namespace detail {

using Clock = std::chrono::steady_clock;

inline double seconds_since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

}}}  // namespace torchloop::v1::detail
