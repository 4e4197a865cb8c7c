#pragma once

#include <cmath>
#include <iostream>
#include <string>
#include <torchloop/callbacks/progress.hpp>
#include <torchloop/train/callback.hpp>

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

/// Splits the wall time of `fit`, and prints the split at its end, from rank 0. It waits for the
/// device between the phases, which slows an accelerator down.
class Profile : public Callback {
 public:
  /// The times of the last `fit`.
  const Timings& timings() const { return timings_; }

  void on_fit_begin(Run& run) override {
    detail::Access::state(run).stopwatch.start(run.runtime().device());
  }

  void on_fit_end(Run& run) override {
    using enum detail::Phase;
    auto& watch = detail::Access::state(run).stopwatch;
    watch.stop();
    timings_ = {watch[data], watch[step], watch[update], watch[validation], watch[callbacks]};
    if (run.runtime().rank() != 0) return;
    const double total =
        watch[data] + watch[step] + watch[update] + watch[validation] + watch[callbacks];
    std::cout << "profile of " << detail::as_duration(total) << ':';
    for (const auto& [name, phase] : {std::pair{"waiting for data", data},
                                      {"step", step},
                                      {"update", update},
                                      {"validation", validation},
                                      {"callbacks", callbacks}}) {
      std::cout << "  " << name << ' ' << std::lround(100 * watch[phase] / total) << '%';
    }
    std::cout << '\n' << std::flush;
  }

 private:
  Timings timings_;
};

}}  // namespace torchloop::v1
