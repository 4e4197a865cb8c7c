#pragma once

#include <array>
#include <atomic>
#include <csignal>
#include <cstddef>
#include <mutex>

namespace torchloop { inline namespace v1 { namespace detail {

/// While it lives, SIGINT, SIGTERM and SIGUSR1 only make `caught` true, but a second SIGINT ends
/// the process.
///
/// SIGPIPE is trapped too, unless the program handles or ignores it: Ctrl-C also ends the reader of
/// a pipe, and the next line of output would otherwise end this process before it has saved.
///
/// Any number may live at once, in any threads. The earlier handlers come back with the last one's
/// end.
class SignalTrap {
 public:
  SignalTrap() {
    const std::scoped_lock lock(mutex_);
    if (living_++ > 0) return;
    had_sigint_ = false;
    struct sigaction action{};
    action.sa_handler = &handle;
    action.sa_flags = SA_RESTART;
    for (std::size_t i = 0; i < signals.size(); ++i) {
      sigaction(signals[i], nullptr, &earlier_[i]);
      if (signals[i] != SIGPIPE || earlier_[i].sa_handler == SIG_DFL) {
        sigaction(signals[i], &action, nullptr);
      }
    }
  }

  ~SignalTrap() {
    const std::scoped_lock lock(mutex_);
    if (--living_ > 0) return;
    for (std::size_t i = 0; i < signals.size(); ++i) {
      if (signals[i] != SIGPIPE || earlier_[i].sa_handler == SIG_DFL) {
        sigaction(signals[i], &earlier_[i], nullptr);
      }
    }
  }

  SignalTrap(const SignalTrap&) = delete;
  SignalTrap& operator=(const SignalTrap&) = delete;

  /// Whether a signal has come since this one was made.
  bool caught() const { return count_ != count_at_start_; }

 private:
  static void handle(int number) {
    ++count_;
    if (number == SIGINT && had_sigint_.exchange(true)) {
      static_cast<void>(std::signal(SIGINT, SIG_DFL));
      static_cast<void>(std::raise(SIGINT));
    }
  }

  static constexpr std::array signals{SIGINT, SIGTERM, SIGUSR1, SIGPIPE};
  static inline std::atomic<unsigned> count_;
  static inline std::atomic<bool> had_sigint_;
  static inline std::mutex mutex_;
  static inline int living_ = 0;
  static inline std::array<struct sigaction, signals.size()> earlier_{};
  unsigned count_at_start_ = count_;
};

}}}  // namespace torchloop::v1::detail
