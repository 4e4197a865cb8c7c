#pragma once

#include <functional>
#include <memory>
#include <utility>
#include <vector>

namespace torchloop { inline namespace v1 { namespace detail {

/// A change to an object of the program's, which a step asked for while it was being recorded.
/// A replay runs no C++, so this is run after each one.
struct AfterReplay {
  /// Expired once that object is gone.
  std::weak_ptr<void> owner;
  std::function<void()> change;
};

/// A member of an object that a captured step may change, such as an `Accumulator`.
class ChangesInReplays {
 public:
  /// Where the changes go while this thread records a step, and otherwise null. A step reaches such
  /// objects by itself, so nothing could pass this on to them.
  static inline thread_local std::vector<AfterReplay>* recording = nullptr;

  ChangesInReplays() = default;
  // It stands for one address, so it stays behind when the object is copied or assigned.
  ChangesInReplays(const ChangesInReplays&) noexcept {}
  // NOLINTNEXTLINE(cert-oop54-cpp,bugprone-unhandled-self-assignment): it assigns nothing
  ChangesInReplays& operator=(const ChangesInReplays&) noexcept { return *this; }
  ~ChangesInReplays() = default;

  /// Runs `change` now or, while a step is being recorded, after each of its replays.
  template <class Change>
  void apply(const Change& change) {
    if (recording == nullptr) return change();
    if (!alive_) alive_ = std::make_shared<bool>();
    recording->push_back({alive_, change});
  }

 private:
  std::shared_ptr<void> alive_;
};

}}}  // namespace torchloop::v1::detail
