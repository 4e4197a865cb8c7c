#pragma once

#include <chrono>
#include <torchloop/core/clock.hpp>
#include <torchloop/train/callback.hpp>

namespace torchloop { inline namespace v1 {

/// Options of `TimeLimit`.
struct TimeLimitOptions {
  /// For the limit of a whole job: the time counts from the first `fit` on, and at its end the fit
  /// is interrupted, so that later ones do not start and the next run goes on with it.
  bool interrupt = false;
};

/// Stops, and so saves, at the first update after a time. By default each call of `fit` gets the
/// whole time.
class TimeLimit : public Callback {
 public:
  /// Takes any duration, such as `std::chrono::hours(4)`.
  explicit TimeLimit(std::chrono::duration<double> limit, const TimeLimitOptions& options = {})
      : seconds_(limit.count()), options_(options) {
    detail::require_not_negative("TimeLimit", "the limit", seconds_);
  }

  void on_setup(Run&) override {
    if (!options_.interrupt || !started_) start_ = detail::Clock::now();
    started_ = true;
  }

  void on_batch_end(Run& run) override {
    if (detail::seconds_since(start_) < seconds_) return;
    if (options_.interrupt) run.interrupt("TimeLimit");
    else run.stop("TimeLimit");
  }

  void on_fit_end(Run& run) override {
    if (run.interrupted()) started_ = false;  // a program that goes on gets the time anew
  }

 private:
  double seconds_;
  TimeLimitOptions options_;
  detail::Clock::time_point start_;
  bool started_ = false;
};

}}  // namespace torchloop::v1
