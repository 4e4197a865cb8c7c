// The one source file of torchloop::precompiled: see include/torchloop/core/definitions.hpp.

#include <torchloop/captured.hpp>
#include <torchloop/torchloop.hpp>
