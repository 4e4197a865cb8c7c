#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <span>
#include <string>
#include <torchloop/metrics/goal.hpp>
#include <torchloop/train/callback.hpp>
#include <utility>

namespace torchloop { inline namespace v1 {

/// The base of a callback that follows one metric, as `EarlyStopping` does. It calls `on_value`
/// once for each new value, and keeps the best one in checkpoints. A class that overrides one of
/// its hooks, `save` or `load` must also call this one's.
class MetricWatcher : public Callback {
 public:
  void on_fit_begin(Run& run) override;
  void on_batch_end(Run& run) override;
  void on_validation_end(Run& run) override;
  void on_evaluation_end(Run& run) override;
  void on_record(Run& run) override;
  void on_epoch_end(Run& run) override;
  void after_epoch(Run& run) override;
  void save(State& state) const override;
  void load(const State& state) override;

 protected:
  /// `owner` is the callback's name in messages. An empty `metric` watches nothing.
  MetricWatcher(std::string owner, std::string metric, Goal goal, double min_delta);

  /// Gets each new value's verdict. NaN is never an improvement.
  virtual void on_value(Run& run, bool improved) = 0;
  /// Gets the verdict on a provisional value, which changes neither `best_value` nor `waited`. What
  /// it does should not outlast this `fit`.
  virtual void on_provisional_value(Run&, bool /*improved*/) {}

  /// The best value so far; NaN before the first. The watch starts afresh when the metric, its goal
  /// or its data changes.
  double best_value() const { return best_; }
  /// The values in a row that were no better than the best.
  std::int64_t waited() const { return waited_; }
  /// Sets `waited` back to 0.
  void restart_waiting() { waited_ = 0; }
  /// Forgets all values so far.
  void restart_watching();
  /// Whether this `fit` can give no values, as they come from a validation and it has none.
  bool idle(const Run& run) const {
    return watches_validation() && !run.validates() && !needs_no_validation_;
  }

 private:
  bool watches_validation() const { return !metric_.starts_with("train/") && !watches_curve(); }
  bool watches_curve() const { return metric_.starts_with("update/"); }
  /// Judges the metric's value of this moment, unless that was done. Returns whether there is one.
  bool look(Run& run, std::size_t first_record = 0);
  void report_missing(const Run& run);
  void find_direction(const Run& run);
  /// A metric may tell its goal only when a step first reports it.
  void find_direction_if_known(const Run& run) {
    if (!direction_is_found_ && !metric_.empty() && !run.awaits_goal(metric_)) find_direction(run);
  }

  std::string owner_, metric_;
  double min_delta_;
  Goal goal_;
  /// The direction in which `best_` is the best.
  bool maximize_;
  bool direction_is_found_ = false;
  double best_ = NAN;
  std::int64_t waited_ = 0;
  /// The epoch and the updates of the last value that counted.
  std::pair<std::int64_t, std::int64_t> counted_{-1, -1};
  /// Whether any fit has had validation data.
  bool had_validation_ = false;
  /// Whether a value came in a fit without any, and so from `Run::record`.
  bool needs_no_validation_ = false;
  /// Whether the last validation has given no value so far. A callback may still record one.
  bool awaited_ = false;
  std::size_t records_before_fit_ = 0;
  bool is_first_batch_ = false;
  bool has_had_value_ = false;
};

}}  // namespace torchloop::v1

#if TORCHLOOP_DEFINITIONS

namespace torchloop { inline namespace v1 {

TORCHLOOP_INLINE MetricWatcher::MetricWatcher(std::string owner, std::string metric, Goal goal,
                                              double min_delta)
    : owner_(std::move(owner)),
      metric_(std::move(metric)),
      min_delta_(min_delta),
      goal_(goal),
      maximize_((goal == Goal::automatic ? detail::goal_by_name(metric_) : goal) ==
                Goal::maximize) {
  detail::require_not_negative(owner_, "min_delta", min_delta);
}

TORCHLOOP_INLINE void MetricWatcher::on_fit_begin(Run& run) {
  had_validation_ = had_validation_ || run.validates();
  awaited_ = false;
  records_before_fit_ = run.history().records().size();
  if (run.data_changed(metric_)) restart_watching();
  is_first_batch_ = true;
  if (!idle(run)) find_direction_if_known(run);
}

TORCHLOOP_INLINE void MetricWatcher::on_batch_end(Run& run) {
  if (std::exchange(is_first_batch_, false) && !idle(run)) find_direction_if_known(run);
}

TORCHLOOP_INLINE void MetricWatcher::on_validation_end(Run& run) {
  awaited_ = watches_validation() && !look(run);
}

TORCHLOOP_INLINE void MetricWatcher::on_evaluation_end(Run& run) {
  const auto& records = run.history().records();
  const bool epoch_ends =
      run.options().validate_every_updates == 0 && (records.empty() || !records.back().provisional);
  if (!epoch_ends && std::exchange(awaited_, false)) report_missing(run);
}

TORCHLOOP_INLINE void MetricWatcher::on_record(Run& run) {
  // An epoch's means may change until its hooks have run.
  if (metric_.starts_with("train/") && run.means().contains(metric_)) return;
  if (look(run, records_before_fit_)) awaited_ = false;
  else if (watches_curve() && run.every(run.options().log_every_updates) && run.epoch_batches() > 0)
    report_missing(run);
}

TORCHLOOP_INLINE void MetricWatcher::on_epoch_end(Run& run) {
  if (metric_.starts_with("train/")) look(run);
}

TORCHLOOP_INLINE void MetricWatcher::after_epoch(Run& run) {
  // Again, since a callback may have reported the value in `on_epoch_end`.
  const bool was_due = std::exchange(awaited_, false) || idle(run) ||
                       metric_.starts_with("train/") ||
                       (watches_curve() && run.options().log_every_updates == 0);
  if (was_due && !look(run)) report_missing(run);
}

TORCHLOOP_INLINE void MetricWatcher::save(State& state) const {
  state.set("metric", metric_);
  state.set("maximize", maximize_);
  state.set("had_validation", had_validation_);
  state.set("needs_no_validation", needs_no_validation_);
  state.set("best", best_);
  state.set("waited", waited_);
  state.set("counted", std::vector{counted_.first, counted_.second});
}

TORCHLOOP_INLINE void MetricWatcher::load(const State& state) {
  restart_watching();
  had_validation_ = state.contains("had_validation") && state.get<bool>("had_validation");
  // Format 1 does not say what was watched.
  const bool named = state.contains("metric");
  if (named && state.get<std::string>("metric") != metric_) return;
  needs_no_validation_ =
      state.contains("needs_no_validation") && state.get<bool>("needs_no_validation");
  const bool maximized = named                      ? state.get<bool>("maximize")
                         : goal_ == Goal::automatic ? detail::maximized_in_format_1(metric_)
                                                    : maximize_;
  if (named && goal_ == Goal::automatic && !direction_is_found_) maximize_ = maximized;
  if (maximized != maximize_) return;
  best_ = state.get<double>("best");
  waited_ = state.get<std::int64_t>("waited");
  if (!state.contains("counted")) return;
  const auto moment = state.get<std::vector<std::int64_t>>("counted");
  counted_ = {moment.at(0), moment.at(1)};
}

TORCHLOOP_INLINE void MetricWatcher::restart_watching() {
  best_ = NAN;
  waited_ = 0;
  counted_ = {-1, -1};
}

TORCHLOOP_INLINE bool MetricWatcher::look(Run& run, std::size_t first_record) {
  const std::pair now{run.epochs() + (run.epoch_batches() > 0 ? 1 : 0), run.updates()};
  const auto records = std::span(run.history().records())
                           .subspan(std::min(first_record, run.history().records().size()));
  for (auto record = records.rbegin(); record != records.rend() && record->updates == now.second;
       ++record) {
    if (record->name != metric_ || record->epoch != now.first) continue;
    if (!direction_is_found_) find_direction(run);
    needs_no_validation_ = needs_no_validation_ || !run.validates();
    const double value = record->value;
    const bool improved = std::isnan(best_)
                              ? !std::isnan(value)
                              : (maximize_ ? value - best_ : best_ - value) > min_delta_;
    if (record->provisional) {
      on_provisional_value(run, improved);
    } else if (std::exchange(counted_, now) != now) {
      if (improved) best_ = value;
      waited_ = improved ? 0 : waited_ + 1;
      on_value(run, improved);
    }
    return true;
  }
  return false;
}

TORCHLOOP_INLINE void MetricWatcher::find_direction(const Run& run) {
  const auto goal = goal_ == Goal::automatic ? run.goal_of(metric_) : goal_;
  detail::require(
      goal != Goal::automatic, owner_, ": the name \"", metric_,
      "\" does not say which way is better. Set .goal to tl::Goal::minimize or tl::Goal::maximize");
  if (maximize_ != (goal == Goal::maximize)) restart_watching();
  maximize_ = goal == Goal::maximize;
  direction_is_found_ = true;
}

TORCHLOOP_INLINE void MetricWatcher::report_missing(const Run& run) {
  // A name that has never had a value is a failure, unless all that it had were provisional.
  if (!metric_.empty() && !has_had_value_ && (!idle(run) || !had_validation_))
    run.history().last(metric_);
  has_had_value_ = true;
}

}}  // namespace torchloop::v1

#endif
