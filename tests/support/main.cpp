#include <ATen/Parallel.h>

#include <catch2/catch_session.hpp>
#include <catch2/reporters/catch_reporter_event_listener.hpp>
#include <catch2/reporters/catch_reporter_registrars.hpp>
#include <torchloop/callbacks/stop_on_signal.hpp>

#include "tests/support/simulated.hpp"

namespace {

/// A signal holds for the whole process, and each run of a test is to start without one.
struct ForgetSignals : Catch::EventListenerBase {
  using EventListenerBase::EventListenerBase;
  void testCasePartialStarting(const Catch::TestCaseInfo&, std::uint64_t) override {
    torchloop::StopOnSignal::reset();
  }
};

}  // namespace

CATCH_REGISTER_LISTENER(ForgetSignals)

int main(int argc, char** argv) {
  simulated::install();  // before the first backward pass, which counts the devices
  at::set_num_threads(1);
  return Catch::Session().run(argc, argv);
}
