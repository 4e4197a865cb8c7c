#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <torchloop/checkpoint/saveable.hpp>
#include <torchloop/checkpoint/stop_notes.hpp>
#include <torchloop/metrics/history.hpp>
#include <torchloop/runtime/runtime.hpp>
#include <torchloop/train/callback_list.hpp>
#include <torchloop/train/current_fit.hpp>
#include <torchloop/train/group_means.hpp>
#include <torchloop/train/micro_batcher.hpp>
#include <torchloop/train/phase_timer.hpp>
#include <torchloop/train/watched_data.hpp>

namespace torchloop { inline namespace v1 { namespace detail {

/// How far training has come, counted across fits and resumes.
struct Counters {
  /// The epochs that are finished or have had a batch, which is also the current one's number.
  std::int64_t epochs_begun() const { return position.epoch + (position.batches > 0 ? 1 : 0); }

  std::int64_t batches = 0;
  std::int64_t updates = 0;
  std::int64_t samples = 0;
  /// Of the next training batch. Its `epoch` is the number of finished epochs.
  Position position{};
  /// Whether the epoch has had its last batch, and is still to be validated and ended.
  bool epoch_is_complete = false;
  /// What the training data's stream needs to go on from that position.
  State stream{};
  /// This process's training metrics in this epoch.
  Means means{};
  /// Under `log_every_updates`, its means since the last log.
  Means recent{};
};

/// All that a trainer knows, and its part of a checkpoint.
///
/// Only `Loop` advances the counters. It commits them whenever they agree with the weights, which
/// is between updates, and after an exception they roll back to there. The history is the same on
/// every process.
struct TrainerState final : Saveable {
  TrainerState(Runtime given_runtime, StepFunction given_step)
      : runtime(std::move(given_runtime)), step(std::move(given_step)) {}

  RuntimeState& runtime_state() const { return *Access::state(runtime); }
  Replica& replica() const { return *runtime_state().replica; }
  Phases& phases() const { return runtime_state().phases; }
  const Collectives& collectives() const { return replica().collectives; }
  std::vector<Record>& records() { return Access::state(history).list; }
  std::string& stopped_by() { return Access::state(history).stopped_by; }

  bool stopped() const { return !history.stopped_by().empty(); }

  /// Whether the current fit is to take no more batches.
  [[gnu::flatten]] bool finished() const {
    return stopped() || fit.past.replayed ||
           (fit.options.epochs && counters.position.epoch >= *fit.options.epochs) ||
           (fit.options.updates && counters.updates >= *fit.options.updates);
  }

  /// See `Run::every`.
  bool reached_multiple_of(std::int64_t updates) const {
    return updates > 0 && fit.updates.latest / updates > fit.updates.earlier / updates;
  }

  [[gnu::flatten]] void commit() { committed = counters; }

  void roll_back() {
    runtime_state().discard_pending();
    micro_batcher.forget_batches();
    fit.late.recorded_means.reset();
    counters = committed;
  }

  void remember_training_data() {
    if (!training_data.summary.empty()) return;
    training_data = fit.train->identity();
    training_data.content = fit.data.content;
  }

  void notify(CallbackList::Hook hook) {
    timer.enter(&Timings::callbacks);
    callbacks.notify(hook, *run);
  }

  FitEntry::Totals totals() const {
    return {counters.position.epoch, counters.batches, counters.updates, counters.samples};
  }

  /// Turns `more_epochs` and `more_updates` into totals, from where the counts stand now.
  void count_limits_from_here() {
    auto& options = fit.options;

    const auto sum = [](std::int64_t done, std::int64_t more) {
      return done + std::min(more, INT64_MAX / 2);
    };
    if (options.more_epochs) options.epochs = sum(counters.position.epoch, *options.more_epochs);
    if (options.more_updates) options.updates = sum(counters.updates, *options.more_updates);
  }

  /// Before an epoch is ended whose batches were all an earlier fit's: it is none of `more_epochs`.
  void discount_epoch_of_earlier_fit() {
    if (fit.options.more_epochs && !fit.past.continued && !fit.goes_on)
      fit.options.epochs = fit.options.epochs.value_or(0) + 1;
  }

  /// The current fit, as far as it has come.
  FitEntry entry() const {
    return {fit.call, totals(), fit.options.epochs.value_or(-1), fit.options.updates.value_or(-1),
            fit.is_saved && !resumed_without_fits ? 1 : 0};
  }

  /// Notes beside the checkpoints that this fit is stopping for `reason`, or with none that it is
  /// not.
  void note_pending_stop(const std::string& reason) const {
    if (fit.past.journal == nullptr) return;
    auto stopping = entry();
    stopping.stopped_by = reason;
    collectives().on_rank_zero([&] {
      StopNotes(fit.past.journal->path)
          .write(StopNotes::pending, fit.past.journal->ended.size(), stopping);
    });
  }

  /// The program has gone on to a new fit, so a stop of the one before is to hold in a rerun.
  void make_last_stop_final() const {
    const auto* journal = std::exchange(phases().stopped_last, nullptr);
    if (journal == nullptr) return;
    collectives().on_rank_zero([&] {
      StopNotes(journal->path)
          .write(StopNotes::final, journal->ended.size() - 1, journal->ended.back());
      StopNotes(journal->path).remove(StopNotes::pending);
    });
  }

  /// The means over all processes, as records of this moment.
  std::vector<Record> records_of(const Means& own, bool provisional = false) const {
    std::vector<Record> made;
    for (auto& [name, value] : values_over_group(own, collectives())) {
      made.push_back(
          {std::move(name), counters.epochs_begun(), counters.updates, value, provisional});
    }
    return made;
  }

  void save(State& shared, State& own) const override {
    shared.set("history", Access::state(history).saved());
    save_progress(shared, own);
  }

  void save_progress(State& shared, State& own) const {
    shared.set("epochs", counters.position.epoch);
    shared.set("batches", counters.batches);
    shared.set("updates", counters.updates);
    shared.set("epoch_is_complete", counters.epoch_is_complete);
    const auto of_callbacks = callbacks.saved();
    shared.set("callbacks", of_callbacks);
    own.set("callbacks", partial_sums_in(of_callbacks));
    own.set("samples", counters.samples);
    own.set("epoch_batches", counters.position.batches);
    own.set("epoch_samples", counters.position.samples);
    own.set("epoch_random", counters.stream);
    own.set("data", training_data.summary);
    own.set("watched_data", watched_data.saved());
    own.set("means", Access::state(counters.means).saved());
    own.set("recent_means", Access::state(counters.recent).saved());
    own.set("micro_batch", micro_batcher.found_limit);
  }

  void load(const SavedPart& saved, Transaction& transaction) override {
    SavedPart before;
    save_progress(before.shared, before.own);
    before.shared = host_copy(before.shared);
    before.inherited = {before.own};
    transaction.on_roll_back([this, before] { take_over(before); });
    take_over(saved);
    transaction.on_commit([this, loaded = std::make_shared<Records>(
                                     Records::loaded(saved.shared.get<State>("history")))] {
      Access::state(history) = std::move(*loaded);
      counts_are_loaded = true;
    });
  }

  Runtime runtime;
  /// Among the runtime's trainers.
  std::int64_t number = 0;
  StepFunction step;
  /// Whether the step itself copies a lent batch before it writes to it.
  bool step_spares_batch = false;
  /// What the hooks are given.
  std::shared_ptr<Run> run;
  CallbackList callbacks;
  Counters counters, committed;
  /// The data that the position is in. It is unknown until a save or the end of the fit needs it.
  DataIdentity training_data;
  WatchedData watched_data;
  /// From `validate_on`.
  std::vector<ValidationSet> validation_sets;
  History history;
  MicroBatcher micro_batcher;
  PhaseTimer timer;
  /// The folders and files whose checkpoints it has caught up with.
  std::set<std::filesystem::path> resumed_from;
  /// Whether the counts are a checkpoint's, and no fit has ended since.
  bool counts_are_loaded = false;
  /// From a resume of a checkpoint that does not say which fit wrote it, until training goes on.
  bool resumed_without_fits = false;
  bool has_ended_a_fit = false;
  CurrentFit fit;
  bool fitting = false;

 private:
  void take_over(const SavedPart& saved) {
    const auto &shared = saved.shared, &own = saved.own;
    const auto count = [](const State& from, const char* name) {
      return from.get<std::int64_t>(name);
    };
    counters = {.batches = count(shared, "batches"),
                .updates = count(shared, "updates"),
                .samples = count(own, "samples"),
                .position = {count(shared, "epochs"), count(own, "epoch_batches"),
                             count(own, "epoch_samples")},
                .stream = own.get<State>("epoch_random")};
    for (const auto& part : saved.inherited) {
      Access::state(counters.means).add_saved(part.get<State>("means"));
      Access::state(counters.recent).add_saved(part.get<State>("recent_means"));
    }
    // Format 1 has neither of these.
    counters.epoch_is_complete =
        shared.contains("epoch_is_complete") && count(shared, "epoch_is_complete") != 0;
    training_data = {own.contains("data") ? own.get<std::string>("data") : ""};
    commit();
    watched_data.load(own.get<State>("watched_data"));
    micro_batcher.found_limit = count(own, "micro_batch");
    auto with_own_sums = shared;
    with_own_sums.set("callbacks", own.get<State>("callbacks"));
    callbacks.load(with_own_sums.get<State>("callbacks"));
  }
};

}}}  // namespace torchloop::v1::detail
