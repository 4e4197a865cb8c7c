#pragma once

#include <memory>
#include <torchloop/core/signals.hpp>
#include <torchloop/train/callback.hpp>

namespace torchloop { inline namespace v1 {

/// During `fit`, SIGINT, SIGTERM and SIGUSR1 finish the update, save, and return from `fit`.
/// They interrupt it, so that later fits do not start. A second SIGINT ends the process. SIGPIPE
/// counts too, unless the program handles it. The earlier handlers come back afterwards.
class StopOnSignal : public Callback {
 public:
  void on_setup(Run&) override { trap_ = std::make_shared<detail::SignalTrap>(); }
  void on_fit_begin(Run& run) override { check(run); }
  void on_batch_end(Run& run) override { check(run); }
  void on_validation_end(Run& run) override { check(run); }
  void on_epoch_end(Run& run) override { check(run); }
  void on_fit_end(Run& run) override {
    check(run);
    trap_.reset();
  }
  void on_fit_abort(Run& run) noexcept override { on_fit_end(run); }

 private:
  void check(Run& run) const {
    if (trap_ && trap_->caught()) run.interrupt("StopOnSignal");
  }

  std::shared_ptr<detail::SignalTrap> trap_;
};

}}  // namespace torchloop::v1
