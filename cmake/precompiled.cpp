// The one source file of torchloop::precompiled: see include/torchloop/core/definitions.hpp.

#include <torchloop/backends/captured_step.hpp>
#include <torchloop/exported.hpp>
#include <torchloop/torchloop.hpp>
