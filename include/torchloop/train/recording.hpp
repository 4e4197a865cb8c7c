#pragma once

#include <algorithm>
#include <torchloop/train/trainer_state.hpp>
#include <utility>

// How means become records of the history. All processes call these together.

namespace torchloop { inline namespace v1 { namespace detail {

inline void record(TrainerState& trainer, const Means& means, bool provisional) {
  std::ranges::move(trainer.records_of(means, provisional), std::back_inserter(trainer.records()));
}

/// Records the epoch's training means, and keeps them open for what hooks still report.
inline void record_epoch(TrainerState& trainer, bool provisional) {
  record(trainer, trainer.counters.means, provisional);
  trainer.fit.recorded_means = trainer.counters.means;
}

/// Brings the epoch's records up to date with what hooks have reported since `record_epoch`.
inline void record_late_means(TrainerState& trainer, bool provisional) {
  if (!trainer.collectives().any(std::exchange(trainer.fit.recorded_means_changed, false))) return;
  auto& records = trainer.records();
  for (const auto& late :
       trainer.records_of(trainer.fit.recorded_means.value_or(Means()), provisional)) {
    const auto same = std::ranges::find(records.rbegin(), records.rend(), late.name, &Record::name);
    const bool known =
        same != records.rend() && same->epoch == late.epoch && same->provisional == provisional;
    if (known) *same = late;
    else records.push_back(late);
  }
}

}}}  // namespace torchloop::v1::detail
