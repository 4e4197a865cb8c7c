#pragma once

#include <memory>
#include <string>
#include <torchloop/train/interruption.hpp>
#include <torchloop/train/loop.hpp>
#include <utility>

namespace torchloop { inline namespace v1 { namespace detail {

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

        own_validation_(valid) {
    require(!trainer_->fitting, "fit: this trainer is already in fit, or between begin and end");
    auto sets = trainer_->validation_sets;
    if (valid != nullptr) {
      require(std::ranges::count(sets, "valid/", &ValidationSet::prefix) == 0,
              "fit: it has validation data, but validate_on has taken the name \"valid\"");
      sets.insert(sets.begin(), plain_validation(*valid));
    }
    given_ = checked(options, !sets.empty());
    require_own_sources(train, sets, options);
    MicroBatcher micro_batcher(options.micro_batch);
    auto data = identity_with_content(train);
    if (const auto reason = held_back_by(*trainer_, data, given_, valid != nullptr)) {
      trainer_->stopped_by() = *reason;
      return;
    }
    std::exchange(trainer_->phases().set_aside, {}).put_back(trainer_->replica());
    trainer_->runtime_state().callbacks_for_evaluation.clear();
    micro_batcher.found_limit = trainer_->micro_batcher.found_limit;
    trainer_->micro_batcher = micro_batcher;
    take_place_of_last_fit({.options = given_,
                            .train = &train,
                            .valid = std::move(sets),
                            .epoch_size = train.size(),
                            .call = call_of(*trainer_, given_),
                            .data = std::move(data)});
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

  /// `is_driven` says that the caller takes the steps, and so may take some past the last epoch.
  void begin(bool is_driven = false) {
    if (stage_ == Stage::held_back) return;
    trainer_->runtime_state().writer.wait();
    if (!trainer_->resumed_from.empty()) trainer_->make_last_stop_final();
    trainer_->replica().keep_originals(/*with_buffers=*/true);
    // Before a checkpoint takes effect, so that each run of the program sees it at the same moment.
    for (const auto& [prefix, data] : fit_.valid)
      validation_data_[prefix] = identity_with_content(*data);
    fit_.setting_up = true;
    trainer_->notify(&Callback::on_setup);
    fit_.setting_up = false;
    fit_.requests.stop = fit_.past.replayed.value_or(fit_.requests.stop);
    if (!fit_.past.replayed) require_something_to_train(*trainer_);
    if (fit_.past.continued) fit_.has_a_rate = true;
    compare_watched_data();
    // A step may have taken this very fit past its limit, and it is then still to be ended.
    const bool has_overshot = fit_.goes_on || (fit_.past.continued && fit_.past.restored &&
                                               (fit_.options.updates || is_driven));
    if ((is_past_limit(*trainer_) && !has_overshot) ||
        (fit_.past.replayed && fit_.past.journal->passed_over))
      return check_choices();
    trainer_->callbacks.forget_loaded();
    if (trainer_->collectives().several()) trainer_->replica().align(settings());
    for (const auto& [prefix, data] : fit_.valid) require_same_data(*data, trainer_->collectives());
    const bool same_data = compare_training_data();
    if (fit_.past.restored || fit_.is_unfinished) keep_origins(true);
    if (fit_.past.journal != nullptr) trainer_->runtime_state().changes.note_fit_start();
    trainer_->notify(&Callback::on_fit_begin);
    start_training();
    act_on_requests(*trainer_);
    if (trainer_->finished() && !fit_.interrupted) check_choices();
    if (same_data && trainer_->counters.epoch_is_complete && !trainer_->stopped() &&
        !fit_.past.replayed) {
      trainer_->discount_epoch_of_earlier_fit();
      loop_.end_epoch();
    }
  }

  /// Whether it takes batches, also past its limit.
  bool trains() const { return stage_ != Stage::held_back && !fit_.past.replayed; }
  bool has_started() const { return stage_ == Stage::training; }
  bool finished() const { return stage_ != Stage::training || trainer_->finished(); }

  /// `is_saved` says that the last save has been made.
  History end(bool is_saved = false) {
    if (stage_ == Stage::held_back || stage_ == Stage::ended) return trainer_->history;
    fit_.defers_saves = false;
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
    if (!is_saved) fit_.requests.save = true;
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
    fit_.late.recorded_means.reset();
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

  void take_place_of_last_fit(CurrentFit next) {
    const auto last = std::exchange(fit_, std::move(next));
    // A fit that was stopped and interrupted at once is still stopped when it is called again.
    if (last.interrupted) fit_.requests.stop = last.requests.stop;
    const bool is_same_call = last.train != nullptr && last.call == fit_.call &&
                              !trainer_->collectives().any(fit_.data.differs_from(last.data));
    fit_.is_unfinished = is_same_call && last.is_unfinished;
    fit_.goes_on =
        fit_.is_unfinished || (is_same_call && trainer_->stopped() && !fit_.call.is_relative());
    if (!fit_.goes_on) return trainer_->count_limits_from_here();
    fit_.options.epochs = last.options.epochs;
    fit_.options.updates = last.options.updates;
    fit_.has_a_rate = last.has_a_rate;
  }

  /// A callback that sets its schedule in `on_fit_begin` does so again when a fit resumes.
  void keep_origins(bool keeps) const {
    for (const auto& updater : trainer_->runtime_state().optimizers)
      updater->descent.rates.keeps_origin = keeps;
  }

  void start_training() {
    // Again, since `on_fit_begin` may have set things as they were when the fit first began.
    auto& changes = trainer_->runtime_state().changes;
    const auto lost = changes.load(fit_.past.restored_changes);
    require(lost.empty(), "checkpoint: the run changed ", lost,
            " while it trained, and that cannot be restored. "
            "Give an optimizer all its parameters before fit, and freeze those that are to wait");
    changes.start_watching();
    trainer_->runtime_state().on_compilers(&Compiler::allow_a_change);
    for (const auto& updater : trainer_->runtime_state().optimizers)
      updater->sum.coverage.look_again();
    fit_.updates.latest = fit_.updates.earlier = trainer_->counters.updates;
    if (fit_.options.log_every_updates == 0) trainer_->counters.recent = {};
    keep_origins(false);
    fit_.is_unfinished = true;
    ++trainer_->replica().fits_training;
    stage_ = Stage::training;
  }

  void leave() {
    if (stage_ == Stage::training) --trainer_->replica().fits_training;
    stage_ = Stage::ended;
    trainer_->timer.stop();
    trainer_->fitting = fit_.setting_up = fit_.defers_saves = false;
    if (fit_.past.restored) keep_origins(false);
  }

  void abort() {
    leave();
    trainer_->runtime_state().writer.wait_alone();
    trainer_->runtime_state().writer.free_memory();
    trainer_->roll_back();
    trainer_->callbacks.undo(&Callback::on_fit_abort, *trainer_->run);
  }

  /// With the size that a growing source has by now.
  DataIdentity identity_now() const {
    auto identity = fit_.train->identity();
    identity.content = fit_.data.content;
    return identity;
  }

  void check_choices() const {
    if (fit_.past.restored && !fit_.past.replayed) require_same_choices(*trainer_);
  }

  /// Gives the history the means of an epoch that has not ended, and a validation of the last
  /// weights.
  void record_provisionally() {
    fit_.late.provisional = true;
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
           identity_now(), unfinished ? std::nullopt : std::optional(fit_.requests.stop)});
    }
    if (unfinished) return;
    fit_.is_unfinished = trainer_->counts_are_loaded = false;
    trainer_->has_ended_a_fit = true;
    const auto stopped_by = std::exchange(fit_.requests.stop, {});
    if (fit_.past.journal == nullptr) return;
    auto& journal = *fit_.past.journal;
    const auto& records = trainer_->records();
    const auto first = std::min(std::exchange(journal.first_record, std::nullopt).value_or(0),
                                std::ssize(records));
    auto& entry = journal.ended.emplace_back(trainer_->entry());
    entry.stopped_by = stopped_by;
    entry.first_record = first;
    entry.records.assign(records.begin() + first, records.end());
    journal.last_data = identity_now();
    for (const auto& choice : choices_in_call(*trainer_))
      journal.earlier_calls = crc32c(choice.second, journal.earlier_calls);
    if (fit_.past.replayed) return;
    if (trainer_->collectives().rank() == 0)
      phases.between_fits[journal.path] = BetweenFits::begin(journal.path);
    if (!stopped_by.empty()) phases.stopped_last = &journal;
    if (fit_.interrupted) phases.leave_between_fits(journal.path);
    else if (ends_the_job(stopped_by)) trainer_->note_pending_stop("");
  }

  void compare_watched_data() {
    if (fit_.goes_on && !fit_.past.restored) return;
    const auto& group = trainer_->collectives();
    const bool resumes = fit_.past.restored || !trainer_->has_ended_a_fit;
    auto& watched = trainer_->watched_data;
    // Training may have changed its own data, as it does a stream's.
    const auto training = fit_.data.is_live ? DataIdentity() : fit_.data;
    if (group.any(watched.replace("train/", group.size(), training, resumes) && !resumes))
      fit_.changed_data.insert("train/");
    for (const auto& [prefix, data] : fit_.valid) {
      if (group.any(watched.replace(prefix, group.size(), validation_data_.at(prefix), resumes)))
        fit_.changed_data.insert(prefix);
    }
  }

  /// A position inside an epoch of other data means nothing in this fit's, which then starts with a
  /// whole epoch. Returns whether the position is one in this fit's data.
  bool compare_training_data() {
    if (trainer_->counters.position.batches > 0 && !(fit_.past.restored && fit_.past.continued) &&
        trainer_->collectives().any(fit_.data.differs_from(trainer_->training_data))) {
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
  std::map<std::string, DataIdentity> validation_data_;
  Stage stage_ = Stage::held_back;
};

}}}  // namespace torchloop::v1::detail
