#pragma once

// A public class declares its heavy functions, and defines them further down in the same header,
// under `#if TORCHLOOP_DEFINITIONS`. By default they are inline there. The CMake target
// torchloop::precompiled compiles them once, and has its users skip them and all that they include.

#if defined(TORCHLOOP_BUILDING_PRECOMPILED)
#define TORCHLOOP_DEFINITIONS 1
#define TORCHLOOP_INLINE
#elif defined(TORCHLOOP_PRECOMPILED)
#define TORCHLOOP_DEFINITIONS 0
#else
#define TORCHLOOP_DEFINITIONS 1
#define TORCHLOOP_INLINE inline
#endif
