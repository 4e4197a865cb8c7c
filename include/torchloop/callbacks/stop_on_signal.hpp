#pragma once

#include <memory>
#include <torchloop/core/platform.hpp>
#include <torchloop/train/callback.hpp>

namespace torchloop { inline namespace v1 {

/// During `fit`, SIGINT, SIGTERM and SIGUSR1 finish the update, save, and return from `fit`. A
/// second SIGINT ends the process. The earlier handlers come back afterwards.
class StopOnSignal : public Callback {
 public:
  void on_setup(Run&) override { trap_ = std::make_shared<detail::SignalTrap>(); }
  void on_fit_begin(Run& run) override { check(run); }
  void on_batch_end(Run& run) override { check(run); }
  void on_validation_end(Run& run) override { check(run); }
  void on_epoch_end(Run& run) override { check(run); }
  void on_fit_end(Run&) override { trap_.reset(); }
  void on_fit_abort(Run&) noexcept override { trap_.reset(); }

 private:
  static void check(Run& run) {
    if (detail::SignalTrap::caught()) run.stop("StopOnSignal");
  }

  std::shared_ptr<detail::SignalTrap> trap_;
};

}}  // namespace torchloop::v1
