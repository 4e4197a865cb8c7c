#pragma once

#include <cstdint>
#include <limits>
#include <optional>

namespace torchloop { inline namespace v1 {

/// Options of `Trainer::fit`.
struct FitOptions {
  /// The total to reach, counted across resumes and earlier calls. A total that is already reached
  /// is a failure, unless the fit resumes there. With no limit at all, `more_epochs` is 1.
  std::optional<std::int64_t> epochs{};
  /// The total to reach. With several limits, the first one reached ends `fit`.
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
  /// In place of `epochs`: so many more than were finished before this call. A resumed or
  /// interrupted fit keeps the total that it had.
  std::optional<std::int64_t> more_epochs{};
  /// The same in place of `updates`.
  std::optional<std::int64_t> more_updates{};
};

/// Options of `Trainer::evaluate`.
struct EvaluateOptions {
  /// As in `FitOptions`.
  std::int64_t micro_batch = 0;
  /// Evaluates the first so many batches. 0 is all.
  std::int64_t batches = 0;
};

/// Options of `Run::resume`.
struct ResumeOptions {
  /// An earlier fit whose last checkpoint is gone returns without the weights that it ended with.
  /// Otherwise that is a failure.
  bool skip_lost_fits = false;
  /// Starts afresh in a folder whose only checkpoints are not named checkpoint-NUMBER.safetensors.
  /// Otherwise that is a failure.
  bool ignore_other_names = false;
};

/// For `micro_batch`: starts with whole batches, and halves the slices whenever the device runs
/// out of memory.
inline constexpr std::int64_t auto_micro_batch = std::numeric_limits<std::int64_t>::min();

}}  // namespace torchloop::v1
