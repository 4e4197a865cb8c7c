#pragma once

#include <cstdint>
#include <string>
#include <torchloop/callbacks/watch.hpp>

namespace torchloop { inline namespace v1 {

/// Options of `EarlyStopping`.
struct EarlyStoppingOptions {
  /// The full name of the metric to watch.
  std::string metric = "valid/loss";
  /// Which way it should go.
  Goal goal = Goal::automatic;
  /// Stops at so many values in a row that are no better than the best.
  std::int64_t patience = 3;
  /// By how much a value must beat the best.
  double min_delta = 0;
  /// Puts the best weights back when `fit` ends, whether or not it stopped early.
  bool restore_best = true;
};

/// Stops when a metric no longer improves. NaN is never an improvement.
class EarlyStopping : public MetricWatcher {
 public:
  /// By default it watches "valid/loss".
  explicit EarlyStopping(EarlyStoppingOptions options = {})
      : MetricWatcher("EarlyStopping", options.metric, options.goal, options.min_delta),
        options_(std::move(options)) {
    detail::require(!options_.metric.empty(), "EarlyStopping: metric must not be empty");
    detail::require(options_.patience >= 0, "EarlyStopping: patience must not be negative, got ",
                    options_.patience);
  }

  /// The best value so far; NaN before the first.
  double best() const { return MetricWatcher::best(); }

  void on_fit_begin(Run& run) override { stop_if_out_of_patience(run); }

  void on_fit_end(Run& run) override {
    restart_waiting();  // for a later fit; the checkpoint still says that this one is over
    run.runtime().restore_weights(weights_);
  }

  void save(State& state) const override {
    MetricWatcher::save(state);
    state.set("weights", weights_);
  }

  void load(const State& state) override {
    MetricWatcher::load(state);
    weights_ = options_.restore_best ? state.get<State>("weights") : State();
  }

 private:
  void on_value(Run& run, bool improved) override {
    if (improved && options_.restore_best) weights_ = run.runtime().snapshot_weights();
    stop_if_out_of_patience(run);
  }

  void stop_if_out_of_patience(Run& run) const {
    if (waited() > 0 && waited() >= options_.patience) run.stop("EarlyStopping");
  }

  EarlyStoppingOptions options_;
  State weights_;
};

}}  // namespace torchloop::v1
