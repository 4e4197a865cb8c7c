#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <torchloop/core/definitions.hpp>
#include <torchloop/metrics/goal.hpp>
#include <torchloop/metrics/history.hpp>
#include <torchloop/runtime/runtime.hpp>
#include <torchloop/train/options.hpp>
#include <torchloop/train/phase_timer.hpp>
#include <torchloop/train/step.hpp>

namespace torchloop { inline namespace v1 {

namespace detail {
struct TrainerState;
}  // namespace detail

/// What a callback sees of training, and how it asks for things. The models, the optimizers and the
/// other processes are reached through `runtime()`.
class Run {
 public:
  /// The trainer's runtime.
  const Runtime& runtime() const;
  /// The options of this `fit`. Its `epochs` and `updates` are totals, also of `more_epochs` and
  /// `more_updates`.
  const FitOptions& options() const;
  /// Whether this `fit` has validation data, its own or from `validate_on`.
  bool validates() const;
  /// Whether the data behind a metric, by its full name, is not known to be the same as in the
  /// trainer's last fit, so that their values cannot be compared. Where the fit goes on from a
  /// checkpoint, only validation data that is known to differ counts.
  bool data_changed(std::string_view metric) const;
  /// The same for "valid/...".
  bool validation_changed() const { return data_changed("valid/"); }

  /// The epochs finished so far. Like all counts, it goes on across resumes.
  std::int64_t epochs() const;
  /// The training batches run so far.
  std::int64_t batches() const;
  /// The updates taken so far.
  std::int64_t updates() const;
  /// In `on_update_end`: whether `updates()` has just reached or passed a multiple of this number.
  bool every(std::int64_t updates) const;
  /// The samples trained on so far.
  std::int64_t samples() const;
  /// The batches run in this epoch so far.
  std::int64_t epoch_batches() const;
  /// The batches in an epoch, where the data is a `Loader`.
  std::optional<std::int64_t> epoch_size() const;

  /// The finished epochs' and validations' metrics, the same on every process.
  const History& history() const;
  /// This epoch's training metrics so far, on this process.
  const Means& means() const;
  /// Which way a metric, by its full name, should go: as its function says, or else its name.
  /// `Goal::automatic` where neither says.
  Goal goal_of(std::string_view name) const;
  /// Whether that may still change, since the step may report the metric and has not yet.
  bool awaits_goal(std::string_view name) const;
  /// Reports a value of the callback's own. Its mean over the epoch becomes "train/NAME". From the
  /// hooks at an epoch's end, it counts for the epoch that ends.
  void mean(std::string_view name, const Number& value);

  /// Adds a value to the history under a full name, such as "valid/bleu". It is there when
  /// `on_record` runs, after this hook or its update. Where several processes give one, it is their
  /// mean.
  void record(std::string_view name, const Number& value);

  /// Starts to split the wall time among the loop's phases, until this `fit` ends. The loop then
  /// waits for the device between the phases, which slows an accelerator down.
  void start_timing();
  /// The times since `start_timing`.
  Timings timings() const;

  /// Finishes `fit` after the current update, on every process, and the program's next fit starts
  /// as usual. The first reason given becomes `History::stopped_by`.
  void stop(const std::string& reason = "a callback");
  /// Like `stop`, but leaves the fit unfinished. Later fits of the runtime then return at once with
  /// this reason, until this one is called again with the same data and options.
  void interrupt(const std::string& reason = "a callback");
  /// Whether the fit is ending because of `interrupt`.
  bool interrupted() const;
  /// Has `Checkpointing` save after the current update, once all hooks have run.
  void save();
  /// From `before_save`: this state is not to be saved.
  void abandon_save();

  /// From `on_setup` of every fit: goes on from a checkpoint, or from the newest whole one in a
  /// folder, if there is one. It takes effect at the fit that wrote it from `on_save`, and the fits
  /// before that one are replayed. Returns whether the run now stands at a saved moment.
  bool resume(const std::filesystem::path& path, const ResumeOptions& options = {});
  /// After `resume`: the path that it was given, made absolute. Otherwise it is empty.
  std::filesystem::path resume_path() const;
  /// After `resume`: the fits that have ended before this one, of those that resume from that path.
  std::int64_t fits() const;
  /// Whether this fit had ended in an earlier run of the program. It then gets the state that it
  /// ended with, and trains and saves nothing.
  bool replayed() const;

 private:
  friend detail::Access;
  explicit Run(detail::TrainerState& state) : state_(state) {}
  detail::TrainerState& state_;
};

}}  // namespace torchloop::v1

#if TORCHLOOP_DEFINITIONS

#include <torchloop/train/resume.hpp>

namespace torchloop { inline namespace v1 {

TORCHLOOP_INLINE const Runtime& Run::runtime() const { return state_.runtime; }
TORCHLOOP_INLINE const FitOptions& Run::options() const { return state_.fit.options; }
TORCHLOOP_INLINE bool Run::validates() const { return !state_.fit.valid.empty(); }
TORCHLOOP_INLINE bool Run::data_changed(std::string_view metric) const {
  const auto prefix = metric.substr(0, metric.find('/') + 1);
  return state_.fit.changed_data.contains(prefix == "update/" ? "train/" : prefix);
}

TORCHLOOP_INLINE std::int64_t Run::epochs() const { return state_.counters.position.epoch; }
TORCHLOOP_INLINE std::int64_t Run::batches() const { return state_.counters.batches; }
TORCHLOOP_INLINE std::int64_t Run::updates() const { return state_.counters.updates; }
TORCHLOOP_INLINE std::int64_t Run::samples() const { return state_.counters.samples; }
TORCHLOOP_INLINE std::int64_t Run::epoch_batches() const {
  return state_.counters.position.batches;
}
TORCHLOOP_INLINE std::optional<std::int64_t> Run::epoch_size() const {
  return state_.fit.epoch_size;
}

TORCHLOOP_INLINE const History& Run::history() const { return state_.history; }
TORCHLOOP_INLINE const Means& Run::means() const { return state_.counters.means; }

TORCHLOOP_INLINE Goal Run::goal_of(std::string_view name) const {
  const auto& goals = state_.runtime_state().goals;
  const auto told = goals.find(name.substr(name.find('/') + 1));
  return told != goals.end() && told->second != Goal::automatic ? told->second
                                                                : detail::goal_by_name(name);
}

TORCHLOOP_INLINE bool Run::awaits_goal(std::string_view name) const {
  const auto prefix = name.substr(0, name.find('/') + 1), own = name.substr(prefix.size());
  const bool is_of_step =
      prefix == "train/" || prefix == "update/" ||
      std::ranges::count(state_.fit.valid, prefix, &detail::ValidationSet::prefix) > 0;
  return is_of_step && !state_.runtime_state().goals.contains(own) &&
         !means().contains(detail::text_of("train/", own));
}

TORCHLOOP_INLINE void Run::mean(std::string_view name, const Number& value) {
  auto& fit = state_.fit;
  fit.late.recorded_means_changed = fit.late.recorded_means.has_value();
  auto& means = fit.late.recorded_means ? *fit.late.recorded_means : state_.counters.means;
  detail::Access::state(means).add("train/", name, value, Number(1));
  if (fit.options.log_every_updates > 0 && !fit.late.recorded_means)
    detail::Access::state(state_.counters.recent).add("train/", name, value, Number(1));
}

TORCHLOOP_INLINE void Run::record(std::string_view name, const Number& value) {
  detail::require(!name.empty() && name != "epoch" && name != "updates", "record: \"", name,
                  "\" cannot be a metric's name");
  detail::require(state_.fitting, "record: call it during fit, or between begin and end");
  const auto prefix = name.substr(0, name.find('/') + 1);
  if (prefix == "train/" ||
      std::ranges::count(state_.fit.valid, prefix, &detail::ValidationSet::prefix) > 0) {
    const auto in_training = detail::text_of("train/", name.substr(prefix.size()));
    const auto& ended = state_.fit.late.recorded_means;
    detail::require(
        !state_.counters.means.contains(in_training) && !(ended && ended->contains(in_training)),
        "record: \"", name, "\" is the name of a mean that the step or a callback reports");
  }
  detail::Access::state(state_.fit.late.unrecorded).add("", name, value, Number(1));
}

TORCHLOOP_INLINE bool Run::every(std::int64_t updates) const {
  return state_.reached_multiple_of(updates);
}

TORCHLOOP_INLINE void Run::start_timing() { state_.timer.start(runtime().device()); }
TORCHLOOP_INLINE Timings Run::timings() const { return state_.timer.timings(); }

TORCHLOOP_INLINE void Run::stop(const std::string& reason) {
  auto& asked = state_.fit.requests.stop;
  if (asked.empty()) asked = reason.empty() ? "a callback" : reason;
}

TORCHLOOP_INLINE void Run::interrupt(const std::string& reason) {
  auto& asked = state_.fit.requests.interrupt;
  if (asked.empty()) asked = reason.empty() ? "a callback" : reason;
}

TORCHLOOP_INLINE bool Run::interrupted() const { return state_.fit.interrupted; }
TORCHLOOP_INLINE bool Run::replayed() const { return state_.fit.past.replayed.has_value(); }

TORCHLOOP_INLINE std::int64_t Run::fits() const {
  return state_.fit.past.journal == nullptr ? 0 : std::ssize(state_.fit.past.journal->ended);
}

TORCHLOOP_INLINE void Run::save() { state_.fit.requests.save = true; }
TORCHLOOP_INLINE void Run::abandon_save() { state_.fit.requests.abandon_save = true; }
TORCHLOOP_INLINE bool Run::resume(const std::filesystem::path& path, const ResumeOptions& options) {
  return detail::resume(state_, path, options);
}
TORCHLOOP_INLINE std::filesystem::path Run::resume_path() const {
  return state_.fit.past.journal == nullptr ? "" : state_.fit.past.journal->path;
}

}}  // namespace torchloop::v1

#endif
