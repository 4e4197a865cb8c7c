#pragma once

#include <algorithm>
#include <torchloop/train/trainer_state.hpp>
#include <utility>

// How means become records of the history. All processes call these together.

namespace torchloop { inline namespace v1 { namespace detail {

inline void record(TrainerState& trainer, const Means& means, bool provisional) {
  trainer.runtime_state().read_checks();
  if (!trainer.stopped()) trainer.runtime_state().require_finite_statistics();
  std::ranges::move(trainer.records_of(means, provisional), std::back_inserter(trainer.records()));
}

/// Records the epoch's training means, and keeps them open for what hooks still report.
inline void record_epoch(TrainerState& trainer, bool provisional) {
  record(trainer, trainer.counters.means, provisional);
  trainer.fit.late.recorded_means = trainer.counters.means;
}

/// Brings the epoch's records up to date with what hooks have reported since `record_epoch`.
inline void record_late_means(TrainerState& trainer, bool provisional) {
  if (!trainer.collectives().any(std::exchange(trainer.fit.late.recorded_means_changed, false)))
    return;
  auto& records = trainer.records();
  for (const auto& late :
       trainer.records_of(trainer.fit.late.recorded_means.value_or(Means()), provisional)) {
    const auto same = std::ranges::find(records.rbegin(), records.rend(), late.name, &Record::name);
    const bool known =
        same != records.rend() && same->epoch == late.epoch && same->provisional == provisional;
    if (known) *same = late;
    else records.push_back(late);
  }
}

/// Enters what `Run::record` was given on any process, and tells the callbacks.
inline void record_given_values(TrainerState& trainer) {
  auto given = std::exchange(trainer.fit.late.unrecorded, {});
  Access::state(given).bring_to_host();
  auto& records = trainer.records();
  for (const auto& record : trainer.records_of(given, trainer.fit.late.provisional)) {
    const auto is_earlier = [&](const Record& other) {
      return other.updates != record.updates || other.epoch != record.epoch;
    };
    const auto earlier = std::find_if(records.rbegin(), records.rend(), is_earlier);
    const auto same = std::ranges::find(records.rbegin(), earlier, record.name, &Record::name);
    if (same == earlier) records.push_back(record);
    else if (same->provisional == record.provisional) *same = record;
  }
  trainer.notify(&Callback::on_record);
}

inline bool has_given_values(const TrainerState& trainer) {
  return !Access::state(trainer.fit.late.unrecorded).entries.empty();
}

inline void record_any_given_values(TrainerState& trainer) {
  if (trainer.collectives().any(has_given_values(trainer))) record_given_values(trainer);
}

/// For `log_every_updates`: records the means since the last log, and the rates.
inline void record_curves(TrainerState& trainer) {
  auto recent = std::exchange(trainer.counters.recent, {});
  auto& tally = Access::state(recent);
  tally.bring_to_host();
  for (auto& entry : tally.entries) entry.name.replace(0, entry.name.find('/'), "update");
  auto made = trainer.records_of(recent);
  const auto optimizers = trainer.runtime.optimizers();
  for (const auto& [name, optimizer] : optimizers) {
    for (std::size_t group = 0; group < optimizer->param_groups().size(); ++group) {
      const auto label = text_of("update/lr", optimizers.size() > 1 ? '/' + name : "",
                                 group > 0 ? text_of("/group", group) : "");
      if (std::ranges::count(made, label, &Record::name) > 0) continue;  // the step's own
      made.push_back(
          {label, trainer.counters.epochs_begun(), trainer.counters.updates, optimizer.lr(group)});
    }
  }
  std::ranges::move(made, std::back_inserter(trainer.records()));
}

}}}  // namespace torchloop::v1::detail
