#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <functional>
#include <numbers>
#include <torchloop/core/number.hpp>

namespace torchloop { inline namespace v1 {

/// Maps the number of updates since it was set to a factor on each group's learning rate.
using Schedule = std::function<double(std::int64_t)>;

/// Options of `cosine` and `linear`.
struct DecayOptions {
  /// The updates until the floor is reached.
  std::int64_t updates = 1000;
  /// The last factor, which then stays.
  double floor = 0;
};

/// Options of `step_decay`.
struct StepDecayOptions {
  /// The updates between two drops.
  std::int64_t every = 1000;
  /// What each drop multiplies the rate by.
  double factor = 0.1;
};

/// Options of `one_cycle`. The defaults give the rates of PyTorch's `OneCycleLR`.
struct OneCycleOptions {
  /// The updates in the whole cycle.
  std::int64_t updates = 1000;
  /// The share of them in which the rate rises.
  double rise = 0.3;
  /// The first factor.
  double start = 0.04;
  /// The last factor.
  double floor = 4e-6;
};

namespace detail {

inline double share_done(double done, double total) {
  return total > 0 ? std::clamp(done / total, 0., 1.) : 1;
}

inline double half_cosine(double from, double to, double share) {
  return to + (from - to) * (1 + std::cos(std::numbers::pi * share)) / 2;
}

inline Schedule decay(const char* name, const DecayOptions& options,
                      double (*curve)(double, double, double)) {
  require_positive(name, "updates", options.updates);
  require_not_negative(name, "floor", options.floor);
  return [=](std::int64_t update) {
    return curve(1, options.floor,
                 share_done(static_cast<double>(update), static_cast<double>(options.updates)));
  };
}

}  // namespace detail

/// Keeps the optimizer's rate.
inline Schedule constant() {
  return [](std::int64_t) { return 1.; };
}

/// Falls from 1 to the floor in a straight line.
inline Schedule linear(const DecayOptions& options) {
  return detail::decay("linear", options, [](double from, double to, double share) {
    return std::lerp(from, to, share);
  });
}

/// Falls from 1 to the floor along half a cosine.
inline Schedule cosine(const DecayOptions& options) {
  return detail::decay("cosine", options, &detail::half_cosine);
}

/// Falls in steps.
inline Schedule step_decay(const StepDecayOptions& options) {
  detail::require_positive("step_decay", "every", options.every);
  detail::require_not_negative("step_decay", "factor", options.factor);
  return [=](std::int64_t update) {
    const auto drops = update / options.every;
    return std::pow(options.factor, static_cast<double>(drops));
  };
}

/// Rises to the optimizer's rate and falls again, both along half a cosine.
inline Schedule one_cycle(const OneCycleOptions& options) {
  detail::require_positive("one_cycle", "updates", options.updates);
  detail::require(options.rise >= 0 && options.rise <= 1,
                  "one_cycle: rise must be from 0 to 1, got ", options.rise);
  detail::require_not_negative("one_cycle", "start", options.start);
  detail::require_not_negative("one_cycle", "floor", options.floor);
  return [=](std::int64_t update) {
    const auto now = static_cast<double>(update);
    const auto peak = options.rise * static_cast<double>(options.updates) - 1;
    const auto fall = static_cast<double>(options.updates) - 1 - peak;
    return now <= peak
               ? detail::half_cosine(options.start, 1, detail::share_done(now, peak))
               : detail::half_cosine(1, options.floor, detail::share_done(now - peak, fall));
  };
}

/// Rises in a straight line over `updates` updates, and then runs `after` from its start.
inline Schedule warmup(std::int64_t updates, Schedule after = constant()) {
  detail::require(updates >= 0, "warmup: updates must not be negative, got ", updates);
  detail::require(after != nullptr, "warmup: the schedule after it is empty");
  return [updates, after = std::move(after)](std::int64_t update) {
    if (update >= updates) return after(update - updates);
    return after(0) * static_cast<double>(update + 1) / static_cast<double>(updates);
  };
}

}}  // namespace torchloop::v1
