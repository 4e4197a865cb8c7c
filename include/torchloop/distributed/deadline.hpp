#pragma once

#include <c10/util/Exception.h>

#include <chrono>
#include <condition_variable>
#include <cstdlib>
#include <mutex>
#include <thread>
#include <torchloop/distributed/join_options.hpp>

namespace torchloop { inline namespace v1 { namespace detail {

/// Ends the process unless it is destroyed within the timeout. It is for calls that wait for the
/// other processes with no limit of their own, and that nothing can be thrown out of.
class [[nodiscard]] Deadline {
 public:
  Deadline(const char* waiting_for, const JoinOptions& options)
      : watcher_([waiting_for, timeout = options.timeout](const std::stop_token& stop) {
          std::mutex mutex;
          std::unique_lock lock(mutex);
          std::condition_variable_any().wait_for(lock, stop, timeout, [] { return false; });
          if (stop.stop_requested()) return;
          TORCH_WARN("group: ", waiting_for, " took longer than the timeout of ", timeout.count(),
                     " s; another process has failed or hangs, so this one ends");
          std::_Exit(EXIT_FAILURE);
        }) {}

 private:
  std::jthread watcher_;
};

}}}  // namespace torchloop::v1::detail
