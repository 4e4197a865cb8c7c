// Compiled twice into one program, header-only, and once without the backends' macros. It links
// only if every definition in the headers is inline, and each unit must keep its own backends.

#ifdef WITHOUT_BACKENDS
#undef TORCHLOOP_WITH_CUDA
#undef TORCHLOOP_WITH_MPI
#undef TORCHLOOP_WITH_NCCL
#else
// It also shows that this header, which is compiled.hpp and a few lines, compiles alone.
#include <torchloop/captured.hpp>
#endif

#include <torchloop/accumulator.hpp>
#include <torchloop/captured.hpp>
#include <torchloop/compiled.hpp>
#include <torchloop/device_guard.hpp>
#include <torchloop/distributed.hpp>
#include <torchloop/exported.hpp>
#include <torchloop/predictor.hpp>
#include <torchloop/script.hpp>
#include <torchloop/torchloop.hpp>
#include <torchloop/trainer.hpp>

namespace {

void try_backends(const std::string& unit) {
  const auto attempt = [&](const std::function<std::string()>& work) {
    try {
      std::cout << unit + work() + '\n';
    } catch (const std::exception& error) {
      std::cout << unit + error.what() + '\n';
    }
  };
  attempt([] {
    return c10::str("group of ",
                    torchloop::Runtime({.device = "cpu", .group = torchloop::join()}).size());
  });
  attempt([] { return torchloop::detail::find_capturer(torch::kCUDA) ? "captures" : ""; });
}

}  // namespace

void unit_without_backends();

#ifdef WITHOUT_BACKENDS
void unit_without_backends() { try_backends("without: "); }
#else
int main() try {
  unit_without_backends();
  try_backends("with: ");
  return 0;
} catch (...) {
  return 1;
}
#endif
