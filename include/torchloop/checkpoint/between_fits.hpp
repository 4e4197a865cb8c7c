#pragma once

#include <atomic>
#include <exception>
#include <filesystem>
#include <functional>
#include <memory>
#include <mutex>
#include <torchloop/checkpoint/stop_notes.hpp>
#include <vector>

namespace torchloop { inline namespace v1 { namespace detail {

/// The time after a fit, in which its folder shows that the program has not ended: the lock file
/// has one byte, and the note of a stop stays. A rerun can then tell a kill between two fits from a
/// run that is finished.
///
/// Both go when this object or the process ends, unless an exception does that.
class BetweenFits {
 public:
  static std::shared_ptr<BetweenFits> begin(const std::filesystem::path& folder) {
    auto made = std::make_shared<BetweenFits>(folder);
    made->mark(1);
    auto& all = living();
    const std::scoped_lock lock(all.mutex);
    std::erase_if(all.list, std::mem_fn(&std::weak_ptr<BetweenFits>::expired));
    all.list.push_back(made);
    return made;
  }

  /// Before a fit resumes there. What this very process has left shows no kill, and is removed.
  static bool was_cut_off(const std::filesystem::path& folder) {
    living().end(&folder);
    std::error_code has_no_lock;
    return std::filesystem::file_size(folder / lock_name, has_no_lock) == 1;
  }

  explicit BetweenFits(std::filesystem::path folder) : folder_(std::move(folder)) {}
  ~BetweenFits() {
    if (std::uncaught_exceptions() == 0) end();
  }
  BetweenFits(const BetweenFits&) = delete;
  BetweenFits& operator=(const BetweenFits&) = delete;

  /// A further fit has begun, so the folder goes on showing that the program has not ended.
  void give_way() { is_over_ = true; }

 private:
  static constexpr std::string_view lock_name = ".lock";

  struct Living {
    ~Living() { end(nullptr); }
    void end(const std::filesystem::path* folder) noexcept {
      const std::scoped_lock lock(mutex);
      for (const auto& weak : list) {
        if (const auto one = weak.lock(); one && (folder == nullptr || one->folder_ == *folder))
          one->end();
      }
    }

    std::mutex mutex;
    std::vector<std::weak_ptr<BetweenFits>> list;
  };

  static Living& living() {
    static Living all;
    return all;
  }

  void mark(std::uintmax_t bytes) const noexcept {
    std::error_code has_no_lock;
    std::filesystem::resize_file(lock_, bytes, has_no_lock);
  }

  void end() noexcept {
    if (is_over_.exchange(true)) return;
    std::error_code has_no_note;
    std::filesystem::remove(note_, has_no_note);
    mark(0);
  }

  std::filesystem::path folder_, lock_ = folder_ / lock_name, note_ = folder_ / StopNotes::pending;
  std::atomic<bool> is_over_ = false;
};

}}}  // namespace torchloop::v1::detail
