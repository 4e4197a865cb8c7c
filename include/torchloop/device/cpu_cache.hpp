#include <torchloop/cpu/cache.hpp>
