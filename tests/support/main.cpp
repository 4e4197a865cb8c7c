#include <ATen/Parallel.h>

#include <catch2/catch_session.hpp>

#include "tests/support/simulated.hpp"

int main(int argc, char** argv) {
  simulated::install();  // before the first backward pass, which counts the devices
  at::set_num_threads(1);
  return Catch::Session().run(argc, argv);
}
