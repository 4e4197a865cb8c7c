// The core of torchloop::precompiled: see include/torchloop/core/definitions.hpp.

#include <torchloop/backends/captured_step.hpp>
#include <torchloop/torchloop.hpp>
