// The core of torchloop::precompiled: see include/torchloop/core/definitions.hpp.

#include <torchloop/torchloop.hpp>
