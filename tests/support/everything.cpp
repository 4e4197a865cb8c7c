// Compiled twice into one program, which links only if every definition in the headers is inline.

#include <torchloop/accumulator.hpp>
#include <torchloop/captured.hpp>
#include <torchloop/device_guard.hpp>
#include <torchloop/distributed.hpp>
#include <torchloop/script.hpp>
#include <torchloop/torchloop.hpp>
#include <torchloop/trainer.hpp>

#ifdef FIRST_UNIT
int first_unit() { return 1; }
#else
int first_unit();
int main() { return std::printf("%d units\n", first_unit() + 1) < 0 ? 1 : 0; }
#endif
