#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <torchloop/runtime/runtime.hpp>
#include <torchloop/train/feed.hpp>
#include <torchloop/train/history.hpp>
#include <torchloop/train/stopwatch.hpp>

namespace torchloop { inline namespace v1 {

/// Options of `Trainer::fit`.
struct FitOptions {
  /// The total to reach, counted across resumes and earlier calls. With neither this nor
  /// `updates`, it is one more than were finished before this call, and before any resume in it.
  std::optional<std::int64_t> epochs{};
  /// The total to reach. With both limits, the first one reached ends `fit`.
  std::optional<std::int64_t> updates{};
  /// The batches in one update. An epoch's last update may have fewer.
  std::int64_t accumulate = 1;
  /// Runs each batch in slices of at most so many samples, or `auto_micro_batch`. 0 is off.
  std::int64_t micro_batch = 0;
  /// Validates after every so many updates. With 0 it does after each epoch.
  std::int64_t validate_every_updates = 0;
  /// Validates on the first so many batches. 0 is all.
  std::int64_t validation_batches = 0;
};

namespace detail {

/// How far training has come.
struct Course {
  std::int64_t epochs = 0;
  std::int64_t batches = 0;
  std::int64_t updates = 0;
  std::int64_t samples = 0;
  Position position{};
  Means means{};
};

struct RunState {
  Parts& parts() const { return *Access::state(runtime); }
  Site& site() const { return *parts().site; }

  /// Adds the means of all processes to a history.
  void record(const Means& means, History& into, bool provisional = false) const {
    Means all;
    if (!site().collectives.several()) {
      all = means;
    } else {
      for (const auto& part : site().collectives.all_gather(Access::state(means).saved())) {
        Access::state(all).add_saved(part);
      }
    }
    const auto epoch = course.epochs + (course.position.batches > 0 ? 1 : 0);
    for (const auto& name : all.names()) {
      Access::state(into).list.push_back({name, epoch, course.updates, all[name], provisional});
    }
  }

  /// Makes what any process asked for hold on all.
  void agree() {
    if (site().collectives.several()) {
      const auto asked =
          site().collectives.all_reduce({save_asked ? 1. : 0., stop_asked.empty() ? 0. : 1.});
      save_asked = asked[0] > 0;
      if (asked[1] > 0) {
        const auto reasons = site().collectives.all_gather(stop_asked);
        stop_asked = *std::ranges::find_if_not(reasons, &std::string::empty);
      }
    }
    Access::state(history).stopped_by = stop_asked;
  }

  bool stopped() const { return !Access::state(history).stopped_by.empty(); }

  Runtime runtime;
  FitOptions options{};
  Course course{};
  History history{};
  std::optional<std::int64_t> epoch_size{};
  bool validates = false;
  std::string stop_asked{};
  bool save_asked = false;
  bool save_abandoned = false;
  Stopwatch stopwatch{};
};

}  // namespace detail

/// What a callback sees of training, and how it asks for things.
class Run {
 public:
  /// The trainer's runtime.
  const Runtime& runtime() const { return state_.runtime; }
  /// The options of this `fit`.
  const FitOptions& options() const { return state_.options; }
  /// Whether this `fit` has validation data.
  bool validates() const { return state_.validates; }

  /// The epochs finished so far. Like all counts, it goes on across resumes.
  std::int64_t epochs() const { return state_.course.epochs; }
  /// The training batches run so far.
  std::int64_t batches() const { return state_.course.batches; }
  /// The updates taken so far.
  std::int64_t updates() const { return state_.course.updates; }
  /// The samples trained on so far.
  std::int64_t samples() const { return state_.course.samples; }
  /// The batches run in this epoch so far.
  std::int64_t epoch_batches() const { return state_.course.position.batches; }
  /// The batches in an epoch, where the data is a `Loader`.
  std::optional<std::int64_t> epoch_size() const { return state_.epoch_size; }

  /// The finished epochs' and validations' metrics, the same on every process.
  const History& history() const { return state_.history; }
  /// This epoch's training metrics so far, on this process.
  const Means& means() const { return state_.course.means; }

  /// Reports a value of the callback's own. Its mean over the epoch becomes "train/NAME".
  void mean(std::string_view name, const Number& value) {
    detail::Access::state(state_.course.means).add("train/", name, value, 1);
  }

  /// Ends `fit` after the current update, on every process. The first reason given becomes
  /// `History::stopped_by`.
  void stop(const std::string& reason = "a callback") {
    if (state_.stop_asked.empty()) state_.stop_asked = reason.empty() ? "a callback" : reason;
  }

  /// Has `Checkpointing` save after the current update, once all hooks have run.
  void save() { state_.save_asked = true; }

  /// From `before_save`: this state is not to be saved.
  void abandon_save() { state_.save_abandoned = true; }

 private:
  friend detail::Access;
  explicit Run(Runtime runtime) : state_{std::move(runtime)} {}
  detail::RunState state_;
};

}}  // namespace torchloop::v1
