#pragma once

#include <torch/types.h>

#include <cstdint>
#include <functional>
#include <string>
#include <torchloop/distributed/group.hpp>
#include <vector>

namespace bench {

/// Something that has been set up, and can be timed.
struct Trial {
  std::function<void(std::int64_t repeats)> run;
  /// A figure that the sides of a comparison must agree on, such as the last loss.
  std::function<double()> result;
};

struct Setting {
  torch::Device device;
  torchloop::Group group = torchloop::alone();
  /// Shrinks the data, for the tests.
  bool small = false;
};

/// The process-wide tuning that a case runs under. It cannot be undone, so a process has one.
enum class Tuning : std::uint8_t { none, cache, all };

/// One side of a comparison.
struct Case {
  std::string comparison;
  std::string side;
  std::int64_t repeats;
  std::function<Trial(const Setting&)> set_up;
  Tuning tuning = Tuning::none;
};

std::vector<Case> step_cases();
std::vector<Case> part_cases();

}  // namespace bench
