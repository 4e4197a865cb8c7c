#pragma once

#include <filesystem>
#include <memory>
#include <mutex>
#include <optional>
#include <torchloop/core/signals.hpp>
#include <torchloop/train/callback.hpp>

namespace torchloop { inline namespace v1 {

/// During `fit`, SIGINT, SIGTERM and SIGUSR1 finish the update, save, and return from `fit`.
/// They interrupt it, so that later fits do not start: those of its runtime, and any in the process
/// that have a `StopOnSignal`. A second SIGINT ends the process. SIGPIPE counts too, unless the
/// program handles it. The earlier handlers come back afterwards.
class StopOnSignal : public Callback {
 public:
  /// Lets the fits of other runtimes start again after a signal. So does the interrupted fit when
  /// it goes on.
  static void reset() { swap_interrupted(std::nullopt); }

  void on_setup(Run&) override { trap_ = std::make_shared<detail::SignalTrap>(); }
  void on_fit_begin(Run& run) override {
    if (!run.replayed() && is_held_back(run)) run.interrupt("StopOnSignal");
    check(run);
  }
  void on_batch_end(Run& run) override { check(run); }
  void on_validation_end(Run& run) override { check(run); }
  void on_epoch_end(Run& run) override { check(run); }
  void on_fit_end(Run& run) override {
    check(run);
    trap_.reset();
  }
  void on_fit_abort(Run& run) noexcept override { on_fit_end(run); }

 private:
  /// Where the fit that a signal interrupted has its checkpoints; empty if it has none.
  using Interrupted = std::optional<std::filesystem::path>;

  static Interrupted swap_interrupted(Interrupted next, bool only_reads = false) {
    static std::mutex mutex;
    static Interrupted interrupted;
    const std::scoped_lock lock(mutex);
    return only_reads ? interrupted : std::exchange(interrupted, std::move(next));
  }

  bool is_held_back(const Run& run) {
    const auto path = swap_interrupted({}, /*only_reads=*/true);
    if (!path) return false;
    const bool goes_on =
        std::exchange(has_caught_, false) || (!path->empty() && *path == run.resume_path());
    if (goes_on) reset();
    return !goes_on;
  }

  void check(Run& run) {
    if (!trap_ || !trap_->caught()) return;
    run.interrupt("StopOnSignal");
    has_caught_ = true;
    swap_interrupted(run.resume_path());
  }

  bool has_caught_ = false;

  std::shared_ptr<detail::SignalTrap> trap_;
};

}}  // namespace torchloop::v1
