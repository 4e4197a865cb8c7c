#pragma once

#include <cstdint>
#include <torchloop/core/definitions.hpp>

namespace torchloop { inline namespace v1 {

/// Options of `cache_cpu_memory`.
struct CpuCacheOptions {
  /// The most bytes that are kept while no tensor uses them.
  std::int64_t limit = std::int64_t{512} << 20;
};

/// From now on, and for the whole process, reuses the memory of large CPU tensors. Calling it
/// again sets a new limit; a limit of 0 gives all idle memory back.
void cache_cpu_memory(const CpuCacheOptions& options = {});

}}  // namespace torchloop::v1

#if TORCHLOOP_DEFINITIONS

#include <torchloop/hooks/caching_allocator.hpp>

namespace torchloop { inline namespace v1 {

TORCHLOOP_INLINE void cache_cpu_memory(const CpuCacheOptions& options) {
  detail::require(options.limit >= 0, "cache_cpu_memory: limit must not be negative, got ",
                  options.limit);
  detail::CpuCache::instance().set_limit(static_cast<std::size_t>(options.limit));
}

}}  // namespace torchloop::v1

#endif
