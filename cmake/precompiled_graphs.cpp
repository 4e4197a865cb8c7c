// The part of torchloop::precompiled that runs graphs. It compiles beside the core, and only a
// program that uses it links it.

#undef TORCHLOOP_BUILDING_PRECOMPILED
#define TORCHLOOP_PRECOMPILED
#include <torchloop/torchloop.hpp>

// The core has the definitions of all that is included so far.
#undef TORCHLOOP_DEFINITIONS
#define TORCHLOOP_DEFINITIONS 1
#define TORCHLOOP_INLINE

#include <torchloop/exported.hpp>
#include <torchloop/predictor.hpp>
#include <torchloop/train/compiled_step.hpp>
