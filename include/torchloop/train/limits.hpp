#pragma once

#include <torchloop/train/trainer_state.hpp>

namespace torchloop { inline namespace v1 { namespace detail {

// A fit's options, and the checks that it has something to do.

/// The options, with their default limit.
inline FitOptions checked(FitOptions options, bool validates) {
  require_positive("fit", "accumulate", options.accumulate);
  for (const auto& [name, value] : {std::pair{"epochs", options.epochs.value_or(0)},
                                    {"updates", options.updates.value_or(0)},
                                    {"more_epochs", options.more_epochs.value_or(0)},
                                    {"more_updates", options.more_updates.value_or(0)},
                                    {"validate_every_updates", options.validate_every_updates},
                                    {"validation_batches", options.validation_batches},
                                    {"log_every_updates", options.log_every_updates}}) {
    require(value >= 0, "fit: ", name, " must not be negative, got ", value);
  }
  require(!options.epochs || !options.more_epochs, "fit: give epochs or more_epochs, and not both");
  require(!options.updates || !options.more_updates,
          "fit: give updates or more_updates, and not both");
  require(validates || options.validate_every_updates == 0,
          "fit: validate_every_updates needs validation data");
  if (!options.epochs && !options.updates && !options.more_updates && !options.more_epochs)
    options.more_epochs = 1;
  return options;
}

inline FitEntry::Call call_of(const TrainerState& trainer, const FitOptions& options) {
  return {trainer.number, options.epochs.value_or(-1), options.updates.value_or(-1),
          options.more_epochs.value_or(-1), options.more_updates.value_or(-1)};
}

inline bool is_past_limit(const TrainerState& trainer) {
  const auto& counters = trainer.counters;
  const auto& options = trainer.fit.options;
  return counters.epochs_begun() > options.epochs.value_or(counters.epochs_begun()) ||
         counters.updates > options.updates.value_or(counters.updates);
}

/// A fit may start at its limit only if it asks for nothing, or has come there itself in an earlier
/// call or run.
inline void require_something_to_train(const TrainerState& trainer) {
  const auto& fit = trainer.fit;
  const auto& counters = trainer.counters;
  const bool by_epochs = fit.options.epochs && counters.position.epoch >= *fit.options.epochs;
  if (!by_epochs && !(fit.options.updates && counters.updates >= *fit.options.updates)) return;
  const auto& call = fit.call;
  const bool asks_for_nothing =
      call.epochs == 0 || call.updates == 0 || call.more_epochs == 0 || call.more_updates == 0;
  if (asks_for_nothing || fit.goes_on || fit.past.continued || trainer.resumed_without_fits) return;
  if (trainer.counts_are_loaded && !is_past_limit(trainer) &&
      !trainer.collectives().any(fit.data.differs_from(trainer.training_data)))
    return;
  const auto* unit = by_epochs ? "epochs" : "updates";
  fail("fit: it would train nothing, since its limit is ",
       (by_epochs ? fit.options.epochs : fit.options.updates).value_or(0), ' ', unit,
       " and the trainer has done ", by_epochs ? counters.position.epoch : counters.updates, ". .",
       unit,
       " is a total, which counts earlier fits and a loaded checkpoint. To train on, give .more_",
       unit, fit.past.restored ? "; for a new run, use a new folder" : "");
}

/// Fails if the schedules of all these optimizers have run out. One that a callback sets may be set
/// anew.
inline void require_a_rate(const Updaters& training) {
  const auto has_run_out = [](const auto& updater) {
    return !updater->descent.rates.schedule_is_from_run &&
           updater->descent.rates.has_run_out(updater->descent.updates);
  };
  if (training.empty() || !std::ranges::all_of(training, has_run_out)) return;
  fail("fit: every update would have the rate 0, since the schedule of optimizer \"",
       training.front()->name,
       "\" has run out. Give it a new schedule before this fit, a longer one, or a floor");
}

/// Two passes over one live source would take each other's samples.
inline void require_own_sources(const BatchStream& train, const std::vector<ValidationSet>& sets,
                                const FitOptions& options) {
  if (!train.feed() && options.validate_every_updates == 0) return;
  for (const auto& [prefix, data] : sets) {
    require(train.used_up_by_reading() == nullptr ||
                train.used_up_by_reading() != data->used_up_by_reading(),
            "fit: training and \"", prefix,
            "\" read from one source, and would take each other's samples. Give each a source of "
            "its own");
  }
}

}}}  // namespace torchloop::v1::detail
