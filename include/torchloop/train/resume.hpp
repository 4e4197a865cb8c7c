#pragma once

#include <filesystem>
#include <optional>
#include <torchloop/checkpoint/finding.hpp>
#include <torchloop/runtime/saving.hpp>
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
      // Format 1 does not say which fit wrote it, and nor does a save from outside `on_save`.
      if (!newest().contains("fits")) return restore(newest()), true;
      journal_.ahead = loaded_fits(newest().get<State>("fits"));
      journal_.ahead_path = place_;
    }
    if (journal_.ahead_path != place_) return false;
    const auto saved = journal_.ahead;
    if (saved.size() <= journal_.ended.size()) {
      journal_.ahead.clear();
      return take_over_from(saved.back());
    }
    const auto number = match(saved);
    // The counts from which a later fit takes its default limit may be others in this run.
    if (number > 0 && saved[number].call == fit_.call && saved[number].default_epochs >= 0) {
      fit_.options.epochs = saved[number].default_epochs;
    }
    if (number + 1 == saved.size()) go_on(saved.back(), number);
    else replay(saved[number], number);
    journal_.ended.assign(saved.begin(), saved.begin() + static_cast<std::ptrdiff_t>(number));
    return true;
  }

 private:
  /// Which of the saved fits this call is. The program may have been edited since.
  std::size_t match(const std::vector<FitEntry>& saved) const {
    const auto next = journal_.ended.size();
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
    restore(newest());
    fit_.continued = entry.call == fit_.call;
    std::string reason;
    trainer_.collectives().on_rank_zero([&] { reason = StopNotes(place_).reason(number, entry); });
    reason = trainer_.collectives().all_gather(reason).front();
    if (fit_.continued && !reason.empty()) fit_.requests.stop = reason;
    journal_.ahead.clear();
  }

  /// This fit had ended, and a later one has written a checkpoint.
  void replay(const FitEntry& entry, std::size_t number) {
    const auto end =
        read_last_of_fit(place_, static_cast<std::int64_t>(number), trainer_.collectives());
    const bool is_its_end = end && end->contains("fits") &&
                            loaded_fits(end->get<State>("fits")).back().totals == entry.totals;
    // A fit that trained nothing wrote no checkpoint, and needs none.
    const bool needs_none = !journal_.passed_over && entry.totals == trainer_.totals();
    if (is_its_end && (entry.call == fit_.call || !entry.stopped_by.empty())) restore(*end);
    else if (!needs_none) pass_over(entry, number);
    fit_.continued = true;
    fit_.replayed = entry.stopped_by;
  }

  /// Without the fit's last checkpoint, the program gets its counts and history, and the newest
  /// weights.
  void pass_over(const FitEntry& entry, std::size_t number) {
    if (!std::exchange(journal_.passed_over, true) && trainer_.collectives().rank() == 0) {
      TORCH_WARN("Checkpointing: fit ", number + 1, " in ", place_.string(), " has already ended, ",
                 entry.call == fit_.call ? "and its last checkpoint is gone" : "with other limits",
                 ". The models do not get the weights that it ended with, until a later fit "
                 "restores its own");
    }
    if (newest_) {
      for (const auto& [name, tensor] : trainer_.replica().weights()) {
        const auto key = "model/" + name;
        if (newest_->contains(key) && newest_->get(key).sizes() == tensor.sizes()) {
          trainer_.replica().originals.release(tensor);
          overwrite(tensor, values_of(newest_->get(key)));
        }
      }
    }
    const auto [epochs, batches, updates, samples] = entry.totals;
    trainer_.counters = {
        .batches = batches, .updates = updates, .samples = samples, .position = {epochs}};
    trainer_.commit();
    auto& records = trainer_.records();
    records.resize(std::min(records.size(), static_cast<std::size_t>(entry.first_record)));
    records.insert(records.end(), entry.records.begin(), entry.records.end());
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
        !fit_.train->identity().differs_from(journal_.last_data);
    if (group.any(!same_job)) return false;
    const auto trainer =
        trainer_.runtime_state().trainers.at(static_cast<std::size_t>(trainer_.number)).lock();
    detail::restore(made_whole(newest(), trainer_.replica()),
                    {{"trainer/" + std::to_string(trainer_.number), trainer}}, group);
    return true;
  }

  void restore(const State& snapshot) {
    restore_runtime(trainer_.runtime_state(), snapshot, Take::everything);
    trainer_.runtime.restore_weights(snapshot.get<State>("trained"));
    for (const auto& updater : trainer_.runtime_state().optimizers) {
      updater->rates.schedule_is_lost = updater->rates.schedule_is_from_run;
    }
    fit_.restored_changes = snapshot.get<State>("changed");
    fit_.restored = true;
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
inline bool resume(TrainerState& trainer, const std::filesystem::path& path) {
  auto& fit = trainer.fit;
  require(fit.setting_up, "resume: call it from on_setup");
  require(!path.empty(), "resume: the path is empty");
  check_optimizers_can_be_saved(trainer.runtime_state());
  const auto place = std::filesystem::weakly_canonical(std::filesystem::absolute(path));
  auto& phases = trainer.phases();
  trainer.make_last_stop_final();
  // A fit that resumes from several places counts among those of the first.
  if (fit.journal == nullptr) {
    fit.journal = &phases.journals.try_emplace(place, FitJournal{place}).first->second;
    if (!fit.journal->first_record) fit.journal->first_record = std::ssize(trainer.records());
  }
  const bool at_saved_moment = fit.replayed || Resumption(trainer, *fit.journal, place).run();
  trainer.resumed_from.insert(place);
  return at_saved_moment;
}

}}}  // namespace torchloop::v1::detail
