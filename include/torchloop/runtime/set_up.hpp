#include <torchloop/runtime/runtime.hpp>
