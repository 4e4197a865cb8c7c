#pragma once

#include <chrono>
#include <torchloop/train/callback.hpp>

namespace torchloop { inline namespace v1 {

/// Stops, and so saves, at the first update after a time. Each call of `fit` gets the whole time.
class TimeLimit : public Callback {
 public:
  /// Takes any duration, such as `std::chrono::hours(4)`.
  explicit TimeLimit(std::chrono::duration<double> limit) : seconds_(limit.count()) {
    detail::require_not_negative("TimeLimit", "the limit", seconds_);
  }

  void on_setup(Run&) override { start_ = detail::Clock::now(); }

  void on_batch_end(Run& run) override {
    if (detail::seconds_since(start_) >= seconds_) run.stop("TimeLimit");
  }

 private:
  double seconds_;
  detail::Clock::time_point start_;
};

}}  // namespace torchloop::v1
