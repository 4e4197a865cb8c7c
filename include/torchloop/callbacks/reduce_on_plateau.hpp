#pragma once

#include <cstdint>
#include <string>
#include <torchloop/callbacks/watch.hpp>

namespace torchloop { inline namespace v1 {

/// Options of `ReduceOnPlateau`.
struct PlateauOptions {
  /// The full name of the metric to watch.
  std::string metric = "valid/loss";
  /// Which way it should go.
  Goal goal = Goal::automatic;
  /// Reduces at so many values in a row that are no better than the best.
  std::int64_t patience = 10;
  /// By how much a value must beat the best.
  double min_delta = 0;
  /// What each reduction multiplies the rates by.
  double factor = 0.1;
};

/// Lowers an optimizer's rates, on top of its schedule, when a metric no longer improves.
class ReduceOnPlateau : public MetricWatcher {
 public:
  /// By default it watches "valid/loss".
  explicit ReduceOnPlateau(Optimizer optimizer, PlateauOptions options = {})
      : MetricWatcher("ReduceOnPlateau", options.metric, options.goal, options.min_delta),
        optimizer_(std::move(optimizer)),
        options_(std::move(options)) {
    detail::require(!options_.metric.empty(), "ReduceOnPlateau: metric must not be empty");
    detail::require(options_.patience >= 0, "ReduceOnPlateau: patience must not be negative, got ",
                    options_.patience);
    detail::require(options_.factor > 0 && options_.factor < 1,
                    "ReduceOnPlateau: factor must be between 0 and 1, got ", options_.factor);
  }

 private:
  void on_value(Run&, bool improved) override {
    if (improved || waited() < options_.patience) return;
    optimizer_.scale_lr(options_.factor);
    restart_waiting();
  }

  Optimizer optimizer_;
  PlateauOptions options_;
};

}}  // namespace torchloop::v1
