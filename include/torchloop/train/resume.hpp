#pragma once

#include <filesystem>
#include <optional>
#include <torchloop/checkpoint/finding.hpp>
#include <torchloop/runtime/saving.hpp>
#include <torchloop/train/choices.hpp>
#include <torchloop/train/trainer_state.hpp>

namespace torchloop { inline namespace v1 { namespace detail {

/// Finds out what the checkpoints at one place mean for a fit that is starting.
///
/// A program that was killed runs again from its first line, and a checkpoint takes effect at the
/// fit that wrote it. Each fit before that one is replayed: it gets the state that it had ended
/// with, so that the program's code between the fits does again what it did the first time.
class Resumption {
 public:
  Resumption(TrainerState& trainer, FitJournal& journal, std::filesystem::path place)
      : trainer_(trainer), fit_(trainer.fit), journal_(journal), place_(std::move(place)) {}

  /// Returns whether the trainer now stands at a saved moment.
  bool run() {
    if (journal_.ahead.empty()) {
      if (trainer_.resumed_from.contains(place_) || !read_newest_once()) return false;
      require_same_seed();
      // Format 1 does not say which fit wrote it, and nor does a save from outside `on_save`.
      if (!newest().contains("fits")) {
        restore(newest());
        return trainer_.resumed_without_fits = true;
      }
      journal_.ahead = loaded_fits(newest());
      journal_.ahead_path = place_;
    }
    if (journal_.ahead_path != place_) return false;
    const auto& saved = journal_.ahead;
    if (saved.size() <= journal_.ended.size())
      return take_over_from(std::exchange(journal_.ahead, {}).back());
    const auto number = match(saved);
    const auto& entry = saved[number];
    // The counts from which a later fit takes its limits may be others in this run.
    if (entry.call == fit_.call) {
      const auto take = [&](std::optional<std::int64_t>& limit, std::int64_t before) {
        if (limit && (number > 0 || before > *limit)) limit = before;
      };
      take(fit_.options.epochs, entry.last_epoch);
      take(fit_.options.updates, entry.last_update);
    }
    if (number + 1 == saved.size()) go_on(entry, number);
    else replay(entry, number);
    for (auto skipped = journal_.ended.size(); skipped < number; ++skipped)
      journal_.ended.push_back(saved[skipped]);
    if (!fit_.past.replayed) journal_.ahead.clear();
    return true;
  }

 private:
  /// Which of the saved fits this call is. The program may have been edited since.
  std::size_t match(const std::vector<FitEntry>& saved) const {
    const auto next = journal_.ended.size();
    if (fit_.call.is_relative()) return next;  // such limits say nothing of where it stands
    for (auto i = next; i < saved.size(); ++i) {
      if (saved[i].call == fit_.call) return i;
    }
    // Limits that lie past the newest checkpoint ask for more training from there, unless this fit
    // did not end at its limit anyway.
    const auto& newest = saved.back();
    const bool asks_for_more =
        newest.call.trainer == trainer_.number &&
        newest.totals.epochs <= fit_.options.epochs.value_or(newest.totals.epochs) &&
        newest.totals.updates <= fit_.options.updates.value_or(newest.totals.updates);
    return asks_for_more && saved[next].stopped_by.empty() ? saved.size() - 1 : next;
  }

  /// This is the fit that wrote the newest checkpoint.
  void go_on(const FitEntry& entry, std::size_t number) {
    bool was_cut_off = false;
    trainer_.collectives().on_rank_zero([&] { was_cut_off = BetweenFits::was_cut_off(place_); });
    // A program of several fits that was cut off after this one is not finished.
    const bool has_more_to_do = was_cut_off && (number > 0 || fit_.call.is_relative());
    if (!has_more_to_do && !journal_.choices.empty() && newest().contains("fits/choices"))
      fit_.past.restored_choices = newest().get<std::string>("fits/choices");
    restore(newest());
    fit_.past.continued = entry.call == fit_.call;
    std::string reason;
    trainer_.collectives().on_rank_zero([&] { reason = StopNotes(place_).reason(number, entry); });
    reason = trainer_.collectives().all_gather(reason).front();
    if (fit_.past.continued && !reason.empty()) fit_.requests.stop = reason;
  }

  /// This fit had ended, and a later one has written a checkpoint.
  void replay(const FitEntry& entry, std::size_t number) {
    const auto end =
        read_last_of_fit(place_, static_cast<std::int64_t>(number), trainer_.collectives());
    // A fit that trained nothing wrote no checkpoint, and needs none.
    const bool needs_none = !journal_.passed_over && entry.totals == trainer_.totals();
    require(needs_none || entry.call == fit_.call || !entry.stopped_by.empty(),
            "Checkpointing: fit ", number + 1, " in ", place_.string(),
            " has ended with other limits, and a later fit has gone on from there. Give it the "
            "limits that it had, or use a new folder");
    if (end && is_end_of(entry, *end) && (entry.call == fit_.call || !entry.stopped_by.empty()))
      restore(with_history(*end, journal_.ahead));
    else if (!needs_none) pass_over(entry, number);
    fit_.past.continued = true;
    fit_.past.replayed = entry.stopped_by;
    fit_.is_saved = entry.was_saved != 0;
  }

  static bool is_end_of(const FitEntry& entry, const State& snapshot) {
    const auto has = [&](const char* name, std::int64_t count) {
      const auto key = text_of("trainer/", entry.call.trainer, '/', name);
      return snapshot.contains(key) && snapshot.get<std::int64_t>(key) == count;
    };
    return has("epochs", entry.totals.epochs) && has("batches", entry.totals.batches) &&
           has("updates", entry.totals.updates);
  }

  /// The trials of a sweep would otherwise all return the first one's result.
  void require_same_seed() {
    const auto seed = trainer_.runtime_state().seed;
    const auto& saved = newest();
    trainer_.collectives().on_rank_zero([&] {
      if (!seed || !saved.contains("seed")) return;
      require(saved.get<std::uint64_t>("seed") == *seed, "Checkpointing: the run in ",
              place_.string(), " has the seed ", saved.get<std::uint64_t>("seed"),
              ", and this one ", *seed, ". Give each seed a folder of its own");
    });
  }

  /// Without the fit's last checkpoint, the program gets its counts and history, and the newest
  /// weights.
  void pass_over(const FitEntry& entry, std::size_t number) {
    const bool is_first = !journal_.passed_over && !journal_.skips_lost_fits;
    require(!is_first || entry.was_saved == 0, "Checkpointing: fit ", number + 1, " in ",
            place_.string(),
            " has ended, and its last checkpoint is gone or damaged, so the code after it would "
            "get other weights than the first time. "
            "If that code can do without them, give Checkpointing a .keep_fits, or resume "
            ".skip_lost_fits");
    if (is_first && trainer_.collectives().rank() == 0) {
      TORCH_WARN("Checkpointing: the end of fit ", number + 1, " was never kept in ",
                 place_.string(),
                 ". The models do not get its weights, until a later fit restores its own");
    }
    journal_.passed_over = true;
    if (newest_) {
      for (const auto& [name, tensor] : trainer_.replica().weights()) {
        const auto key = "model/" + name;
        if (newest_->contains(key) && newest_->get(key).sizes() == tensor.sizes()) {
          trainer_.replica().frozen.originals.release(tensor);
          overwrite(tensor, values_of(newest_->get(key)));
        }
      }
    }
    const auto [epochs, batches, updates, samples] = entry.totals;
    trainer_.counters = {
        .batches = batches, .updates = updates, .samples = samples, .position = {epochs}};
    trainer_.commit();
    entry.add_to(trainer_.records());
  }

  /// The program itself has run the fit that wrote the newest checkpoint, so its weights are newer.
  /// But a new trainer in the old one's place, with its optimizers and data, goes on with its
  /// counts.
  bool take_over_from(const FitEntry& entry) {
    if (trainer_.resumed_from.contains(place_) || entry.call.trainer != trainer_.number ||
        trainer_.counters.batches > 0) {
      return false;
    }
    const auto& group = trainer_.collectives();
    const bool same_job =
        names_below(newest(), "optimizer").size() == trainer_.runtime_state().optimizers.size() &&
        !fit_.data.differs_from(journal_.last_data);
    if (group.any(!same_job)) return false;
    const auto trainer =
        trainer_.runtime_state().trainers.at(static_cast<std::size_t>(trainer_.number)).lock();
    detail::restore(made_whole(newest(), trainer_.replica()),
                    {{"trainer/" + std::to_string(trainer_.number), trainer}}, group);
    trainer_.count_limits_from_here();
    return true;
  }

  void restore(const State& snapshot) {
    restore_runtime(trainer_.runtime_state(), snapshot, Take::everything);
    trainer_.runtime.restore_weights(snapshot.get<State>("trained"));
    for (const auto& updater : trainer_.runtime_state().optimizers) {
      updater->descent.rates.schedule_is_lost = updater->descent.rates.schedule_is_from_run;
    }
    fit_.past.restored_changes = snapshot.get<State>("changed");
    fit_.past.restored = true;
    journal_.passed_over = false;
  }

  bool read_newest_once() {
    if (!newest_) newest_ = read_newest(place_, trainer_.collectives());
    return newest_.has_value();
  }

  const State& newest() {
    read_newest_once();
    if (!newest_) {
      fail("Checkpointing: the checkpoints in ", place_.string(),
           " were removed while the run resumed");
    }
    return *newest_;
  }

  TrainerState& trainer_;
  CurrentFit& fit_;
  FitJournal& journal_;
  std::filesystem::path place_;
  std::optional<State> newest_;
};

/// A class of the user's shows only with its first update whether it keeps state in LibTorch's map.
inline void check_optimizers_can_be_saved(RuntimeState& runtime) {
  runtime.require_saveable_optimizers();
  for (const auto& updater : runtime.optimizers)
    updater->must_be_saveable = !is_known(*updater->optimizer);
}

/// See `Run::resume`.
inline bool resume(TrainerState& trainer, const std::filesystem::path& path,
                   const ResumeOptions& options) {
  auto& fit = trainer.fit;
  require(fit.setting_up, "resume: call it from on_setup");
  require(!path.empty(), "resume: the path is empty");
  check_optimizers_can_be_saved(trainer.runtime_state());
  const auto place = std::filesystem::weakly_canonical(std::filesystem::absolute(path));
  auto& phases = trainer.phases();
  trainer.make_last_stop_final();
  phases.leave_between_fits(place);
  // A fit that resumes from several places counts among those of the first.
  if (fit.past.journal == nullptr) {
    fit.past.journal = &phases.journals.try_emplace(place, FitJournal{place}).first->second;
    auto& journal = *fit.past.journal;
    journal.skips_lost_fits = options.skip_lost_fits;
    if (!journal.first_record) journal.first_record = std::ssize(trainer.records());
    // After a fit that was passed over, the settings are not those that the program had here.
    if (!fit.goes_on)
      journal.choices = journal.passed_over ? Choices() : choices_of(trainer, journal);
  }
  const bool at_saved_moment =
      fit.past.replayed || Resumption(trainer, *fit.past.journal, place).run();
  if (!at_saved_moment && !options.ignore_other_names && !trainer.resumed_from.contains(place) &&
      fit.past.journal->ended.empty()) {
    trainer.collectives().on_rank_zero([&] {
      const auto stray =
          std::filesystem::is_directory(place) ? CheckpointFolder(place).stray_checkpoint() : "";
      require(stray.empty(), "resume: training would start afresh, though ", place.string(),
              " holds the checkpoint ", stray,
              ". Name it checkpoint-NUMBER.safetensors to go on from it, or move it away");
    });
  }
  trainer.resumed_from.insert(place);
  return at_saved_moment;
}

}}}  // namespace torchloop::v1::detail
