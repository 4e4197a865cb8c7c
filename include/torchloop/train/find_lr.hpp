#pragma once

#include <cmath>
#include <cstdint>
#include <string>
#include <torchloop/train/trainer.hpp>
#include <vector>

namespace torchloop { inline namespace v1 {

/// Options of `find_lr`.
struct FindLrOptions {
  /// The first rate.
  double from = 1e-7;
  /// The last rate, unless the loss blows up before it.
  double to = 10;
  /// The rates to try, one update each.
  std::int64_t updates = 100;
  /// What the step calls its loss.
  std::string metric = "train/loss";
};

/// What `find_lr` saw.
struct LrRange {
  /// The rates that were tried.
  std::vector<double> rates{};
  /// The smoothed loss at each.
  std::vector<double> losses{};
  /// A tenth of the rate at the lowest loss.
  double suggestion = 0;
};

namespace detail {

LrRange find_lr(TrainerState& trainer, Updater& updater, BatchStream& data,
                const FindLrOptions& options);

}  // namespace detail

/// Trains with a rate that grows from update to update, and then puts the models, optimizers,
/// generators and the trainer back as they were.
template <class B, BatchRange Data>
LrRange find_lr(Trainer<B>& trainer, const Optimizer& optimizer, Data&& data,
                const FindLrOptions& options = {}) {
  auto stream = detail::stream_of<B>(data);
  return detail::find_lr(detail::Access::state(trainer).state(), *detail::Access::state(optimizer),
                         stream, options);
}

}}  // namespace torchloop::v1

#if TORCHLOOP_DEFINITIONS

namespace torchloop { inline namespace v1 { namespace detail {

inline LrRange sweep_rates(TrainerState& trainer, Updater& updater, BatchStream& data,
                           const FindLrOptions& options) {
  LrRange range;
  const double base = updater.descent.rates.base.front();
  require_positive("find_lr", "the optimizer's own lr", base);
  updater.descent.rates.scale = 1;
  updater.descent.rates.schedule = [&range, base](std::int64_t) {
    return range.rates.back() / base;
  };
  constexpr double smoothing = 0.8;
  double average = 0;
  double lowest = INFINITY;
  Position position;
  std::optional<DeviceBatches> batches(std::in_place, data, position, trainer.replica());
  for (std::int64_t i = 0; i < options.updates; ++i) {
    auto batch = batches->next();
    if (!batch) {
      ++position.epoch;
      batch = batches.emplace(data, position, trainer.replica()).next();
    }
    if (!batch) fail("find_lr: the data has no batches");
    const auto share = static_cast<double>(i) / static_cast<double>(options.updates - 1);
    range.rates.push_back(options.from * std::pow(options.to / options.from, share));
    History whole_group;
    Access::state(whole_group).list = trainer.records_of(Loop(trainer).train_alone(*batch));
    average = std::lerp(whole_group.last(options.metric), average, smoothing);
    const double loss = average / (1 - std::pow(smoothing, static_cast<double>(i + 1)));
    range.losses.push_back(loss);
    if (loss < lowest) {
      lowest = loss;
      range.suggestion = range.rates.back() / 10;
    }
    if (!std::isfinite(loss) ||
        loss > lowest + 3 * std::max(std::abs(lowest), std::abs(range.losses.front()) / 4)) {
      break;
    }
  }
  return range;
}

TORCHLOOP_INLINE LrRange find_lr(TrainerState& trainer, Updater& updater, BatchStream& data,
                                 const FindLrOptions& options) {
  require(options.from > 0 && options.to > options.from && std::isfinite(options.to),
          "find_lr: from must be positive and below to, got ", options.from, " and ", options.to);
  require(options.updates >= 2, "find_lr: updates must be at least 2, got ", options.updates);
  auto& runtime = trainer.runtime_state();
  const auto before = host_copy(snapshot_of(runtime));
  const auto rates = updater.descent.rates;
  const auto feed = data.feed();
  const auto feed_before = feed ? host_copy(feed->saved()) : State();
  const auto restore = [&] {
    if (feed) feed->load(feed_before);
    updater.descent.rates.schedule = rates.schedule;
    restore_runtime(runtime, before, Take::everything);
    updater.descent.rates.origin = rates.origin;
    updater.descent.rates.keeps_origin = rates.keeps_origin;
    updater.descent.rates.apply(*updater.optimizer, updater.descent.updates);
  };
  LrRange range;
  try {
    range = sweep_rates(trainer, updater, data, options);
  } catch (...) {
    restore();
    throw;
  }
  restore();
  return range;
}

}}}  // namespace torchloop::v1::detail

#endif
