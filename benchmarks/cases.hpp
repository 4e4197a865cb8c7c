#pragma once

#include <torch/types.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <filesystem>
#include <fstream>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <torchloop/distributed/group.hpp>
#include <vector>

namespace bench {

/// Something that has been set up, and can be timed.
struct Trial {
  std::function<void(std::int64_t repeats)> run;
  /// A figure that the sides of a comparison must agree on, such as the last loss.
  std::function<double()> result;
  /// Others that it reports, by name.
  std::function<std::map<std::string, double>()> figures{};
};

/// A trial that repeats `once`.
inline Trial repeating(const std::function<void()>& once, std::function<double()> result) {
  return {[once](std::int64_t repeats) {
            for (std::int64_t i = 0; i < repeats; ++i) once();
          },
          std::move(result)};
}

/// A trial that reports the median and the 99.9th percentile of `once`'s times.
inline Trial timing_each(const std::function<void()>& once) {
  const auto times = std::make_shared<std::vector<double>>();
  const auto timed = [=] {
    const auto start = std::chrono::steady_clock::now();
    once();
    times->push_back(
        std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start)
            .count());
  };
  auto trial = repeating(timed, [=] { return static_cast<double>(times->size()); });
  trial.figures = [=]() -> std::map<std::string, double> {
    std::ranges::sort(*times);
    return {{"median_us", (*times)[times->size() / 2]},
            {"rare_us", (*times)[times->size() * 999 / 1000]}};
  };
  return trial;
}

/// On a GPU it returns the result after six steps, which are enough to replay a captured one. The
/// sides are compared there, since TF32 drives their losses apart by 15% within 26 steps.
inline std::optional<double> warm_up(const Trial& trial, torch::Device device,
                                     std::int64_t repeats) {
  std::optional<double> result;
  if (!device.is_cpu()) {
    trial.run(6);
    result = trial.result();
  }
  trial.run(std::max<std::int64_t>(repeats / 4, 1));
  return result;
}

/// A field of /proc/self/status, such as "VmHWM:", the peak of resident memory.
inline double megabytes(const std::string& field) {
  std::ifstream status("/proc/self/status");
  for (std::string word; status >> word;) {
    if (word == field && status >> word) return std::stod(word) / 1000;
  }
  return 0;
}

inline void restart_peak() { std::ofstream("/proc/self/clear_refs") << 5; }

/// A file name that is removed with its last owner.
inline std::shared_ptr<std::filesystem::path> scratch_file(const std::string& ending) {
  static int count = 0;
  const auto path = std::filesystem::temp_directory_path() /
                    c10::str("torchloop-", getpid(), '-', ++count, ending);
  return {new std::filesystem::path(path), [](const std::filesystem::path* owned) {
            std::filesystem::remove(*owned);
            delete owned;
          }};
}

struct Setting {
  torch::Device device;
  torchloop::Group group = torchloop::alone();
  /// Shrinks the data, for the tests.
  bool small = false;
  /// Whether its result is compared with another side's, which must then have taken the same steps.
  bool compared = true;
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
  /// Whether one repeat is so long that more would add nothing.
  bool takes_seconds = false;
};

std::vector<Case> step_cases();
/// They need the archives that peers.py writes, in the folder `TORCHLOOP_ARCHIVES`.
std::vector<Case> exported_cases();
std::vector<Case> control_cases();
std::vector<Case> data_cases();
std::vector<Case> large_cases();
/// With those of `data_cases`.
std::vector<Case> part_cases();

}  // namespace bench
