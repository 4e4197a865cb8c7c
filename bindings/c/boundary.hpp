#pragma once

#include <ATen/Parallel.h>
#include <c10/util/ScopeExit.h>

#include <array>
#include <atomic>
#include <cfenv>
#include <memory>
#include <mutex>
#include <string>
#include <torchloop/torchloop.hpp>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

// What stands between a host program and C++: its state, its handles, and no exceptions.

// From the OpenMP that LibTorch has loaded.
extern "C" int omp_get_max_threads() noexcept __attribute__((weak));
extern "C" void omp_set_num_threads(int) noexcept __attribute__((weak));

namespace bindings {

namespace tl = torchloop;

template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(const Parts&... parts) {
  throw tl::Failure(c10::str(parts...));
}

template <class... Parts>
[[gnu::always_inline]] inline void require(bool holds, const Parts&... parts) {
  if (!holds) fail(parts...);
}

/// While it lives, floating-point exceptions do not trap. Then the traps and flags are as before.
class HeldExceptions {
 public:
#ifdef __x86_64__  // where saving the whole environment takes as long as a small prediction
  HeldExceptions()
      : traps_((vector_state_ & _MM_MASK_MASK) != _MM_MASK_MASK || fegetexcept() != 0) {
    if (traps_) std::feholdexcept(&environment_);
  }
  ~HeldExceptions() {
    if (traps_) std::fesetenv(&environment_);
    if (_mm_getcsr() != vector_state_) _mm_setcsr(vector_state_);
    // Those of long double.
    if (const int raised = std::fetestexcept(FE_ALL_EXCEPT) & ~flags_; raised != 0)
      std::feclearexcept(raised);
  }
#else
  HeldExceptions() : traps_(fegetexcept() != 0) { std::feholdexcept(&environment_); }
  ~HeldExceptions() { std::fesetenv(&environment_); }
#endif
  HeldExceptions(const HeldExceptions&) = delete;
  HeldExceptions& operator=(const HeldExceptions&) = delete;

  bool host_traps() const { return traps_; }

 private:
#ifdef __x86_64__
  unsigned vector_state_ = _mm_getcsr();
  int flags_ = std::fetestexcept(FE_ALL_EXCEPT);
#endif
  std::fenv_t environment_{};
  bool traps_;
};

/// Leaves the host's floating-point state and number of threads as they were.
class HostState {
 public:
  HostState() {
    // A thread's first use of LibTorch sets its number of threads.
    static thread_local bool has_started = false;
    // The host's other threads trap too, and cannot be told not to.
    const bool traps = exceptions_.host_traps();
    const bool starts = !std::exchange(has_started, true);
    if (starts) at::get_num_threads();
    if (starts || traps) set_threads(traps ? 1 : threads_);
  }

  ~HostState() {
    if (threads() != threads_) set_threads(threads_);
  }
  HostState(const HostState&) = delete;
  HostState& operator=(const HostState&) = delete;

 private:
  static int threads() { return omp_get_max_threads != nullptr ? omp_get_max_threads() : 1; }
  static void set_threads(int count) {
    if (omp_set_num_threads != nullptr) omp_set_num_threads(count);
  }

  HeldExceptions exceptions_;
  int threads_ = threads();
};

inline thread_local std::string last_error;

/// Returns the status of a call.
template <class Work>
int guarded(const Work& work) noexcept try {
  const HostState host;
  try {
    work();
    return 0;
  } catch (const c10::IndexError& error) {
    last_error = error.msg() + ". An index that the model looks up counts from 0";
  } catch (const c10::Error& error) {
    last_error = error.msg();
  } catch (const std::exception& error) {
    last_error = error.what();
  }
  return 1;
} catch (...) {
  last_error = "an unknown error";
  return 1;
}

/// The objects of one type that the host has. A handle is a number that is never used twice, so one
/// that was destroyed is known. Using one takes no lock.
template <class Object, class Handle>
class Handles {
 public:
  static Handle add(std::unique_ptr<Object> object) {
    const std::scoped_lock lock(mutex_);
    const auto free =
        std::ranges::find(slots_, 0U, [](const Slot& slot) { return slot.number.load(); });
    require(free != slots_.end(), "there are already ", most, ' ', Object::name, "s; destroy some");
    free->object = object.release();
    free->number = ++made_ * most + static_cast<std::uintptr_t>(free - slots_.begin());
    return reinterpret_cast<Handle>(free->number.load());  // NOLINT(performance-no-int-to-ptr)
  }

  template <class Work>
  static int use(Handle handle, const Work& work) noexcept {
    return guarded([&] {
      auto& slot = take(handle);
      const auto done =
          c10::make_scope_exit([&] { slot.is_busy.store(false, std::memory_order_release); });
      work(*slot.object);
    });
  }

  static int destroy(Handle handle) noexcept {
    return guarded([&] {
      auto& slot = take(handle);
      const std::unique_ptr<Object> object(std::exchange(slot.object, nullptr));
      slot.is_busy = false;
      slot.number = 0;
    });
  }

 private:
  static constexpr std::uintptr_t most = 4096;

  /// A cache line each, since each may be another thread's.
  struct alignas(64) Slot {
    std::atomic<std::uintptr_t> number;
    std::atomic<bool> is_busy;
    Object* object;
  };

  static Slot& take(Handle handle) {
    const auto number = reinterpret_cast<std::uintptr_t>(handle);
    auto& slot = slots_[number % most];
    require(number != 0 && slot.number == number, "this ", Object::name,
            " was never created, or has been destroyed");
    require(!slot.is_busy.exchange(true, std::memory_order_acquire),
            "another thread is using this ", Object::name, ". Give each thread its own");
    return slot;
  }

  static inline std::array<Slot, most> slots_;
  static inline std::mutex mutex_;
  static inline std::uintptr_t made_ = 0;
};

}  // namespace bindings
