#pragma once

#include <cstdint>
#include <optional>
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
  /// Puts the best weights back when `fit` ends, whether or not it stopped early. A fit that
  /// gave no value to watch keeps its weights.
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
  double best() const { return provisional_best_ ? provisional_best_->value : best_value(); }

  void on_fit_begin(Run& run) override {
    MetricWatcher::on_fit_begin(run);
    provisional_best_.reset();
    if (!weights_.tensors().empty() && !weights_fit(run)) restart_watching();
    if (std::isnan(best())) weights_ = {};
    if (!idle(run)) stop_if_out_of_patience(run);
  }

  void on_fit_end(Run& run) override {
    if (provisional_best_)
      run.runtime().restore_weights(std::exchange(provisional_best_->weights, {}));
    else if (has_judged_ && !idle(run)) run.runtime().restore_weights(weights_);
    if (run.interrupted()) return;
    // A later fit gets the whole patience. The final checkpoint was written before this.
    restart_waiting();
    has_judged_ = false;
  }

  void save(State& state) const override {
    MetricWatcher::save(state);
    state.set("has_judged", has_judged_);
    state.set("weights", weights_);
  }

  void load(const State& state) override {
    MetricWatcher::load(state);
    provisional_best_.reset();
    has_judged_ = !state.contains("has_judged") || state.get<bool>("has_judged");
    weights_ = options_.restore_best && !std::isnan(best()) ? state.get<State>("weights") : State();
  }

 private:
  struct Candidate {
    double value;
    State weights;
  };

  void on_value(Run& run, bool improved) override {
    has_judged_ = true;
    if (improved) weights_ = weights_to_restore(run);
    stop_if_out_of_patience(run);
  }

  void on_provisional_value(Run& run, bool improved) override {
    const auto value = improved ? run.history().last(options_.metric) : best_value();
    provisional_best_ = {value, improved ? weights_to_restore(run) : weights_};
  }

  State weights_to_restore(const Run& run) const {
    return options_.restore_best ? detail::snapshot_sharing_unchanged(run.runtime()) : State();
  }

  /// False once the program has added a model or replaced a layer: those never had the best value.
  bool weights_fit(const Run& run) const {
    const auto weights = run.runtime().weights();
    return weights.size() == weights_.tensors().size() &&
           std::ranges::all_of(weights, [&](const auto& named) {
             return weights_.contains(named.first) &&
                    weights_.get(named.first).sizes() == named.second.sizes();
           });
  }

  void stop_if_out_of_patience(Run& run) const {
    if (waited() > 0 && waited() >= options_.patience) run.stop("EarlyStopping");
  }

  EarlyStoppingOptions options_;
  State weights_;
  /// The better of the best and the provisional value with which this fit ends.
  std::optional<Candidate> provisional_best_;
  /// Whether this fit has had a value.
  bool has_judged_ = false;
};

}}  // namespace torchloop::v1
