// The core of torchloop::precompiled: see include/torchloop/core/definitions.hpp.

#include <torchloop/torchloop.hpp>
// After it, so that each build shows that it compiles alone.
#include <torchloop/backends/captured_step.hpp>
