#pragma once

#include <torchloop/train/training.hpp>

// The pieces of the loop that also run outside `fit`.

namespace torchloop { inline namespace v1 {

/// Options of `Trainer::evaluate`.
struct EvaluateOptions {
  /// As in `FitOptions`.
  std::int64_t micro_batch = 0;
  /// Evaluates the first so many batches. 0 is all.
  std::int64_t batches = 0;
};

namespace detail {

/// Runs the step on all of `feed` in eval mode, and hands the means to `finish` while the weights
/// that callbacks put in place are still there.
inline void evaluate(Training& training, const Feed& feed, const EvaluateOptions& options,
                     const std::function<void(const Means&)>& finish) {
  require(options.batches >= 0, "evaluate: batches must not be negative, got ", options.batches);
  auto& state = training.state();
  Slicer slicer;
  slicer.set(options.micro_batch);
  state.site().align_once();
  try {
    training.callbacks.notify(&Callback::on_evaluation_begin, training.run);
    Means means;
    {
      const Evaluating scope(state.site());
      std::int64_t batches = 0;
      for (const auto next = feed.open(0, {}); const auto work = next();) {
        slicer.run({&state.parts(), &Access::state(means), /*training=*/false}, *work, false);
        slicer.close();
        if (++batches == options.batches) break;
      }
      require(batches > 0, "evaluate: the data has no batches");
    }
    finish(means);
  } catch (...) {
    training.callbacks.notify(&Callback::on_evaluation_end, training.run);
    throw;
  }
  training.callbacks.notify(&Callback::on_evaluation_end, training.run);
}

/// Runs one training batch and, where it is `closing`, the update. Returns whether one was taken.
inline bool train_on(Training& training, Slicer& slicer, const Work& work, Means& means,
                     bool closing) {
  auto& state = training.state();
  auto& parts = state.parts();
  const auto before = parts.total_updates();
  state.stopwatch.enter(Phase::step);
  slicer.run({&parts, &Access::state(means), /*training=*/true}, work, closing);
  if (closing) {
    state.stopwatch.enter(Phase::update);
    slicer.close();
    parts.update_pending();
  }
  state.stopwatch.enter(Phase::callbacks);
  state.course.samples += work.extent.group_samples;
  const bool updated = parts.total_updates() != before;
  state.course.updates += updated ? 1 : 0;
  return updated;
}

/// One batch and one update, with no callbacks.
inline Means single_step(Training& training, const Work& work) {
  auto& state = training.state();
  state.site().align_once();
  Means means;
  Slicer whole;
  try {
    train_on(training, whole, work, means, /*closing=*/true);
  } catch (...) {
    state.parts().discard_pending();
    throw;
  }
  ++state.course.batches;
  return means;
}

}  // namespace detail

}}  // namespace torchloop::v1
