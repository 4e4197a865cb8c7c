#pragma once

#include <cmath>
#include <cstdint>
#include <optional>
#include <string>
#include <torchloop/train/callback.hpp>

namespace torchloop { inline namespace v1 {

/// Which way a watched metric should go.
enum class Goal : std::uint8_t {
  /// Up where the name has "accuracy", "precision", "recall" or "f1" in it, and otherwise down.
  automatic,
  minimize,
  maximize
};

namespace detail {

/// A callback that follows one metric, and knows its best value so far.
class Watcher : public Callback {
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
  /// An empty `metric` watches nothing.
  Watcher(std::string_view owner, std::string metric, Goal goal, double min_delta)
      : metric_(std::move(metric)), min_delta_(min_delta) {
    require_not_negative(owner, "min_delta", min_delta);
    bool up = goal == Goal::maximize;
    for (const auto* word : {"accuracy", "precision", "recall", "f1"}) {
      up = up || (goal == Goal::automatic && metric_.find(word) != std::string::npos);
    }
    sign_ = up ? -1 : 1;
  }

  virtual void on_value(Run& run, bool improved) = 0;

  double best_ = NAN;
  /// The values seen since the best.
  std::int64_t waited_ = 0;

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
};

}  // namespace detail

}}  // namespace torchloop::v1
