#pragma once

#include <cmath>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <torchloop/train/callback.hpp>
#include <utility>

namespace torchloop { inline namespace v1 {

/// Which way a watched metric should go.
enum class Goal : std::uint8_t {
  /// Up where the name has "accuracy", "precision", "recall" or "f1" in it, and otherwise down.
  automatic,
  minimize,
  maximize
};

/// The base of a callback that follows one metric, as `EarlyStopping` does. It calls `on_value`
/// once for each new value, and keeps the best one in checkpoints. A class that overrides one of
/// its hooks, `save` or `load` must also call this one's.
class MetricWatcher : public Callback {
 public:
  void on_validation_end(Run& run) override {
    if (!metric_.starts_with("train/")) look(run);
  }

  void on_epoch_end(Run& run) override {
    if (metric_.starts_with("train/") || !run.validates()) look(run);
  }

  void save(State& state) const override {
    state.set("best", best_);
    state.set("waited", waited_);
  }

  void load(const State& state) override {
    best_ = state.get<double>("best");
    waited_ = state.get<std::int64_t>("waited");
  }

 protected:
  /// `owner` is the callback's name in messages. An empty `metric` watches nothing.
  MetricWatcher(std::string_view owner, std::string metric, Goal goal, double min_delta)
      : metric_(std::move(metric)), min_delta_(min_delta) {
    detail::require_not_negative(owner, "min_delta", min_delta);
    bool up = goal == Goal::maximize;
    for (const auto* word : {"accuracy", "precision", "recall", "f1"}) {
      up = up || (goal == Goal::automatic && metric_.find(word) != std::string::npos);
    }
    sign_ = up ? -1 : 1;
  }

  /// Gets each new value's verdict. NaN is never an improvement.
  virtual void on_value(Run& run, bool improved) = 0;

  /// The best value so far; NaN before the first.
  double best() const { return best_; }
  /// The values in a row that were no better than the best.
  std::int64_t waited() const { return waited_; }
  /// Sets `waited` back to 0.
  void restart_waiting() { waited_ = 0; }

 private:
  void look(Run& run) {
    if (metric_.empty()) return;
    const double value = run.history().last(metric_);
    const bool improved =
        std::isnan(best_) ? !std::isnan(value) : sign_ * (best_ - value) > min_delta_;
    if (improved) best_ = value;
    waited_ = improved ? 0 : waited_ + 1;
    on_value(run, improved);
  }

  std::string metric_;
  double min_delta_;
  double sign_ = 1;
  double best_ = NAN;
  std::int64_t waited_ = 0;
};

}}  // namespace torchloop::v1
