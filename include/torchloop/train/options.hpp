#pragma once

#include <cstdint>
#include <limits>
#include <optional>

namespace torchloop { inline namespace v1 {

/// Options of `Trainer::fit`.
struct FitOptions {
  /// The total to reach, counted across resumes and earlier calls. With neither this nor
  /// `updates`, it is one more than were finished before this call, and before any resume in it.
  std::optional<std::int64_t> epochs{};
  /// The total to reach. With both limits, the first one reached ends `fit`.
  std::optional<std::int64_t> updates{};
  /// The batches in one update. An epoch's last update may have fewer.
  std::int64_t accumulate = 1;
  /// Runs each batch in slices of at most so many samples, or `auto_micro_batch`. 0 is off.
  std::int64_t micro_batch = 0;
  /// Validates after every so many updates. With 0 it does after each epoch.
  std::int64_t validate_every_updates = 0;
  /// Validates on the first so many batches. 0 is all.
  std::int64_t validation_batches = 0;
  /// After every so many updates, records the means since the last time as "update/NAME", and the
  /// rate as "update/lr". Each time waits for the device once. 0 is off.
  std::int64_t log_every_updates = 0;
};

/// Options of `Trainer::evaluate`.
struct EvaluateOptions {
  /// As in `FitOptions`.
  std::int64_t micro_batch = 0;
  /// Evaluates the first so many batches. 0 is all.
  std::int64_t batches = 0;
};

/// For `micro_batch`: starts with whole batches, and halves the slices whenever the device runs
/// out of memory.
inline constexpr std::int64_t auto_micro_batch = std::numeric_limits<std::int64_t>::min();

}}  // namespace torchloop::v1
