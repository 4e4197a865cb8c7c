// A shared library that turns the memory cache on, for a host that unloads it.

#include <torchloop/hooks/cpu_cache.hpp>

extern "C" [[gnu::visibility("default")]] void cache_memory() { torchloop::cache_cpu_memory(); }
