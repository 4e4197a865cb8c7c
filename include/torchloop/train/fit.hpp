#pragma once

#include <memory>
#include <string>
#include <torchloop/train/interruption.hpp>
#include <torchloop/train/loop.hpp>
#include <utility>

namespace torchloop { inline namespace v1 { namespace detail {

inline void check(const FitOptions& options, bool validates) {
  require_positive("fit", "accumulate", options.accumulate);
  for (const auto& [name, value] : {std::pair{"epochs", options.epochs.value_or(0)},
                                    {"updates", options.updates.value_or(0)},
                                    {"validate_every_updates", options.validate_every_updates},
                                    {"validation_batches", options.validation_batches},
                                    {"log_every_updates", options.log_every_updates}}) {
    require(value >= 0, "fit: ", name, " must not be negative, got ", value);
  }
  require(validates || options.validate_every_updates == 0,
          "fit: validate_every_updates needs validation data");
}

/// For a stream that the caller owns.
inline ValidationSet plain_validation(BatchStream& data) {
  return {"valid/", {std::shared_ptr<void>(), &data}};
}

/// One call of `fit`, or the time from `begin` to `end`: all that comes before and after the loop.
///
/// A trainer has one at a time. If it is destroyed before `end` has returned, the fit is aborted
/// and the trainer goes back to its last update. A fit that was aborted or interrupted has not
/// ended: the next call goes on with it, in the same place among the program's phases.
class Fit {
 public:
  /// The streams must outlive it.
  Fit(std::shared_ptr<TrainerState> trainer, BatchStream& train, BatchStream* valid,
      const FitOptions& options)
      : trainer_(std::move(trainer)),
        loop_(*trainer_),
        fit_(trainer_->fit),
        given_(options),
        own_validation_(valid) {
    require(!trainer_->fitting, "fit: this trainer is already in fit, or between begin and end");
    auto sets = trainer_->validation_sets;
    if (valid != nullptr) {
      require(std::ranges::count(sets, "valid/", &ValidationSet::prefix) == 0,
              "fit: it has validation data, but validate_on has taken the name \"valid\"");
      sets.insert(sets.begin(), plain_validation(*valid));
    }
    check(options, !sets.empty());
    MicroBatcher micro_batcher(options.micro_batch);
    if (const auto reason = held_back_by(*trainer_, train, options, valid != nullptr)) {
      trainer_->stopped_by() = *reason;
      return;
    }
    std::exchange(trainer_->phases().set_aside, {}).put_back(trainer_->replica());
    trainer_->runtime_state().callbacks_for_evaluation.clear();
    micro_batcher.found_limit = trainer_->micro_batcher.found_limit;
    trainer_->micro_batcher = micro_batcher;
    // A fit that was stopped and interrupted at once is still stopped when it is called again.
    const auto stop = fit_.interrupted ? fit_.requests.stop : "";
    fit_ = {.options = options,
            .train = &train,
            .valid = std::move(sets),
            .epoch_size = train.size(),
            .call = {trainer_->number, options.epochs.value_or(-1), options.updates.value_or(-1)}};
    fit_.requests.stop = stop;
    if (!options.epochs && !options.updates) {
      fit_.options.epochs = trainer_->counters.position.epoch + 1;
    }
    std::erase_if(trainer_->records(), [](const Record& record) { return record.provisional; });
    trainer_->stopped_by().clear();
    trainer_->runtime_state().feeds.add(train.feed());
    trainer_->commit();
    trainer_->fitting = true;
    stage_ = Stage::set_up;
  }

  ~Fit() {
    if (stage_ == Stage::set_up || stage_ == Stage::training) abort();
  }

  Fit(const Fit&) = delete;
  Fit& operator=(const Fit&) = delete;

  History run() {
    begin();
    while (!finished()) loop_.train_epoch();
    return end();
  }

  void begin() {
    if (stage_ == Stage::held_back) return;
    trainer_->runtime_state().writer.wait();
    if (!trainer_->resumed_from.empty()) trainer_->make_last_stop_final();
    trainer_->replica().keep_originals(/*with_buffers=*/true);
    fit_.setting_up = true;
    trainer_->notify(&Callback::on_setup);
    fit_.setting_up = false;
    fit_.requests.stop = fit_.replayed.value_or(fit_.requests.stop);
    if (is_past_limit() && !fit_.replayed) {
      if (!fit_.restored && trainer_->collectives().rank() == 0) {
        trainer_->replica().warnings.give(
            "fit: it trains nothing, since the trainer is already past its limit. Limits are "
            "totals, which count earlier fits and a loaded checkpoint's progress");
      }
      return;
    }
    const bool other_validation = compare_validation_data();
    if (is_past_limit() || (fit_.replayed && fit_.journal->passed_over)) return;

    trainer_->callbacks.forget_loaded();
    if (trainer_->collectives().several()) trainer_->replica().align(settings());
    fit_.validation_changed = trainer_->collectives().any(other_validation) && !fit_.restored;
    const bool same_data = compare_training_data();
    if (fit_.journal != nullptr) trainer_->runtime_state().changes.note_fit_start();
    trainer_->notify(&Callback::on_fit_begin);
    start_training();
    act_on_requests(*trainer_);
    if (same_data && trainer_->counters.epoch_is_complete && !trainer_->stopped() &&
        !fit_.replayed) {
      loop_.end_epoch();
    }
  }

  /// Between `begin` and `end`, for a caller that has the batches.
  void step(AnyBatch batch) {
    if (stage_ == Stage::held_back || fit_.replayed) return;
    const auto& position = trainer_->counters.position;
    if (position.batches == 0) trainer_->notify(&Callback::on_epoch_begin);
    batch.info.last = position.batches + 1 == fit_.epoch_size;
    loop_.train_batch(batch);
    end_epoch_if_full();
  }

  void end_epoch_if_full() {
    if (stage_ == Stage::training && !fit_.replayed && !trainer_->stopped() &&
        trainer_->counters.position.batches >= fit_.epoch_size) {
      loop_.end_epoch();
    }
  }

  bool finished() const { return stage_ != Stage::training || trainer_->finished(); }

  History end() {
    if (stage_ == Stage::held_back || stage_ == Stage::ended) return trainer_->history;
    loop_.flush();
    if (stage_ == Stage::set_up) {
      abort();
      agree_on_requests(*trainer_);
      close(/*unfinished=*/fit_.interrupted);
      return trainer_->history;
    }
    trainer_->runtime_state().check_steps();
    // The save comes first, since a run that goes on must not see what follows.
    trainer_->remember_training_data();
    fit_.requests.save = true;
    act_on_requests(*trainer_);
    record_provisionally();
    trainer_->runtime.wait_for_saves();

    // An unfinished fit must not go on from weights that `on_fit_end` puts in the models.
    const bool unfinished = fit_.interrupted;
    const auto trained = unfinished ? snapshot_sharing_unchanged(trainer_->runtime) : State();
    const auto stopped_by = fit_.requests.stop;
    trainer_->notify(&Callback::on_fit_end);
    trainer_->runtime.wait_for_saves();  // of those hooks
    record_late_means(*trainer_, /*provisional=*/true);
    record_any_given_values(*trainer_);
    fit_.recorded_means.reset();
    // It is too late to stop, but not to keep later fits from starting.
    fit_.requests.stop = stopped_by;
    agree_on_requests(*trainer_);
    if (unfinished) trainer_->phases().set_aside = {trainer_->replica(), trained};
    if (trainer_->replica().fits_training == 1) trainer_->runtime_state().changes.stop_watching();
    close(unfinished);
    leave();
    return trainer_->history;
  }

 private:
  /// A fit that has nothing to do stays at `set_up`, and so ends with `on_fit_abort`.
  enum class Stage : std::uint8_t { held_back, set_up, training, ended };

  void start_training() {
    // Again, since `on_fit_begin` may have set things as they were when the fit first began.
    auto& changes = trainer_->runtime_state().changes;
    const auto lost = changes.load(fit_.restored_changes);
    require(lost.empty(), "checkpoint: the run changed ", lost,
            " while it trained, and that cannot be restored. "
            "Give an optimizer all its parameters before fit, and freeze those that are to wait");
    changes.start_watching();
    for (const auto& updater : trainer_->runtime_state().optimizers) updater->coverage.look_again();
    fit_.updates = fit_.earlier_updates = trainer_->counters.updates;
    if (fit_.options.log_every_updates == 0) trainer_->counters.recent = {};
    ++trainer_->replica().fits_training;
    stage_ = Stage::training;
  }

  void leave() {
    if (stage_ == Stage::training) --trainer_->replica().fits_training;
    stage_ = Stage::ended;
    trainer_->timer.stop();
    trainer_->fitting = fit_.setting_up = false;
  }

  void abort() {
    leave();
    trainer_->runtime_state().writer.wait_alone();
    trainer_->runtime_state().writer.free_memory();
    trainer_->roll_back();
    trainer_->callbacks.undo(&Callback::on_fit_abort, *trainer_->run);
  }

  bool is_past_limit() const {
    const auto& counters = trainer_->counters;
    return counters.epochs_begun() > fit_.options.epochs.value_or(counters.epochs_begun()) ||
           counters.updates > fit_.options.updates.value_or(counters.updates);
  }

  /// Gives the history the means of an epoch that has not ended, and a validation of the last
  /// weights.
  void record_provisionally() {
    fit_.provisional = true;
    const auto updates = trainer_->counters.updates;
    const bool validated =
        fit_.valid.empty() || std::ranges::any_of(trainer_->records(), [&](const Record& record) {
          return record.updates == updates && record.name.starts_with(fit_.valid.front().prefix);
        });
    record_epoch(*trainer_, /*provisional=*/true);
    if (validated || trainer_->stopped() || updates == 0) return;
    const auto device = trainer_->replica().device;
    const auto random = random_state(device);
    loop_.validate();
    set_random_state(device, random);
    record_late_means(*trainer_, /*provisional=*/true);
    fit_.requests.stop.clear();  // the limit came first
    act_on_requests(*trainer_);
  }

  /// Leaves what later fits need to know of this one.
  void close(bool unfinished) {
    auto& phases = trainer_->phases();
    if (fit_.interrupted) {
      phases.interruptions.push_back(
          {fit_.requests.interrupt, describe_call(*trainer_, given_, own_validation_ != nullptr),
           fit_.train->identity(), unfinished ? std::nullopt : std::optional(fit_.requests.stop)});
    }
    if (unfinished) return;
    const auto stopped_by = std::exchange(fit_.requests.stop, {});
    if (fit_.journal == nullptr) return;
    auto& journal = *fit_.journal;
    const auto& records = trainer_->records();
    const auto first = std::min(std::exchange(journal.first_record, std::nullopt).value_or(0),
                                std::ssize(records));
    auto& entry = journal.ended.emplace_back(trainer_->entry());
    entry.stopped_by = stopped_by;
    entry.first_record = first;
    entry.records.assign(records.begin() + first, records.end());
    journal.last_data = fit_.train->identity();
    if (stopped_by.empty() || fit_.replayed) return;
    phases.stopped_last = &journal;
    if (!fit_.interrupted) trainer_->note_pending_stop("");
  }

  /// Returns whether it differs from the last fit's that had any.
  bool compare_validation_data() {
    if (own_validation_ == nullptr) return false;
    const auto earlier = std::exchange(trainer_->validation_data, own_validation_->identity());
    return trainer_->validation_data.differs_from(earlier);
  }

  /// A position inside an epoch of other data means nothing in this fit's, which then starts with a
  /// whole epoch. Returns whether the position is one in this fit's data.
  bool compare_training_data() {
    if (trainer_->counters.position.batches > 0 && !(fit_.restored && fit_.continued) &&
        trainer_->collectives().any(fit_.train->identity().differs_from(trainer_->training_data))) {
      if (trainer_->finished()) return false;
      loop_.start_epoch_afresh();
    }
    trainer_->training_data = {};
    return true;
  }

  /// What must be the same on all processes.
  std::string settings() const {
    const auto& options = fit_.options;
    auto text =
        text_of("epochs ", options.epochs.value_or(-1), ", updates ", options.updates.value_or(-1),
                " and accumulate ", options.accumulate, "\nvalidate_every_updates ",
                options.validate_every_updates, " and validation_batches ",
                options.validation_batches, "\nlog_every_updates ", options.log_every_updates,
                "\nfor training ", fit_.train->description(), '\n');
    if (fit_.valid.empty()) text += "for validation nothing\n";
    for (const auto& [prefix, data] : fit_.valid)
      text += text_of("for validation ", data->description(), " as ", prefix, '\n');
    for (const auto& optimizer : trainer_->runtime_state().optimizers) {
      text += optimizer->description();
    }
    return text;
  }

  std::shared_ptr<TrainerState> trainer_;
  Loop loop_;
  CurrentFit& fit_;
  FitOptions given_;
  BatchStream* own_validation_;
  Stage stage_ = Stage::held_back;
};

/// A fit whose batches the caller hands in, `epoch_steps` to an epoch.
class DrivenFit final : private BatchStream {
 public:
  DrivenFit(std::shared_ptr<TrainerState> trainer, std::int64_t epoch_steps,
            const FitOptions& options)
      : epoch_steps_(epoch_steps), fit_(std::move(trainer), *this, nullptr, options) {}

  Fit& fit() { return fit_; }

 private:
  bool open(const Position&, Shard, torch::Device) override { return true; }
  std::optional<AnyBatch> next() override { return std::nullopt; }
  void close() noexcept override {}
  DataIdentity identity() const override { return {"steps"}; }
  std::optional<std::int64_t> size() const override { return epoch_steps_; }

  std::int64_t epoch_steps_;
  Fit fit_;
};

}}}  // namespace torchloop::v1::detail
