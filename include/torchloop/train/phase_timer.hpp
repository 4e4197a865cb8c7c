#pragma once

#include <optional>
#include <torchloop/core/clock.hpp>
#include <torchloop/device/devices.hpp>
#include <utility>

namespace torchloop { inline namespace v1 {

/// Where the wall time of a `fit` went, in seconds.
struct Timings {
  /// Waiting for the next batch.
  double data = 0;
  /// The step function: forward and backward.
  double step = 0;
  /// Exchanging gradients, clipping and the optimizer.
  double update = 0;
  /// Validation, with its data.
  double validation = 0;
  /// All callbacks, saving included.
  double callbacks = 0;
};

namespace detail {

/// Splits wall time among the loop's phases. It does nothing until it is started.
class PhaseTimer {
 public:
  using Phase = double Timings::*;

  void start(torch::Device device) {
    *this = {};
    device_ = device;
  }
  void stop() { device_.reset(); }

  void enter(Phase phase) {
    if (!device_) return;
    // Otherwise a device's work would count for whichever phase next waits for it.
    synchronize(*device_);
    const auto now = Clock::now();
    timings_.*std::exchange(phase_, phase) +=
        std::chrono::duration<double>(now - std::exchange(since_, now)).count();
  }

  const Timings& timings() {
    enter(phase_);
    return timings_;
  }

 private:
  std::optional<torch::Device> device_;
  Phase phase_ = &Timings::callbacks;
  Clock::time_point since_ = Clock::now();
  Timings timings_;
};

}  // namespace detail

}}  // namespace torchloop::v1
