#pragma once

#include <atomic>
#include <cstddef>
#include <cstdlib>

#ifdef __GLIBC__
#include <malloc.h>
#endif

namespace torchloop { inline namespace v1 { namespace detail {

inline void give_back_free_pages() {
#ifdef __GLIBC__
  malloc_trim(0);
#endif
}

/// Says that so many bytes of CPU tensors have been freed, and now and then gives the heap's free
/// pages back. glibc seldom fits an aligned tensor into the hole of an earlier one, and would keep
/// most of what `recompute` saves, and of what passes through a recording.
inline void note_freed(std::size_t bytes) {
  constexpr auto worth_a_call = std::size_t{64} << 20U;
  static std::atomic<std::size_t> freed;
  freed += bytes;
  if (freed < worth_a_call) return;
  freed = 0;
  give_back_free_pages();
}

}}}  // namespace torchloop::v1::detail
