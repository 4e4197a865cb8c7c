#pragma once

#include <array>
#include <chrono>
#include <cstdint>
#include <optional>
#include <torchloop/device/devices.hpp>
#include <utility>

namespace torchloop { inline namespace v1 { namespace detail {

using Clock = std::chrono::steady_clock;

inline double seconds_since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

enum class Phase : std::uint8_t { data, step, update, validation, callbacks };

/// Splits wall time among the loop's phases. It does nothing until it is started.
class Stopwatch {
 public:
  void start(torch::Device device) {
    *this = {};
    device_ = device;
  }
  void stop() {
    enter(phase_);
    device_.reset();
  }

  void enter(Phase phase) {
    if (!device_) return;
    // Otherwise a device's work would count for whichever phase next waits for it.
    synchronize(*device_);
    const auto now = Clock::now();
    seconds_[static_cast<std::size_t>(std::exchange(phase_, phase))] +=
        std::chrono::duration<double>(now - std::exchange(since_, now)).count();
  }

  double operator[](Phase phase) const { return seconds_[static_cast<std::size_t>(phase)]; }

 private:
  std::optional<torch::Device> device_;
  Phase phase_ = Phase::callbacks;
  Clock::time_point since_ = Clock::now();
  std::array<double, 5> seconds_{};
};

}}}  // namespace torchloop::v1::detail
