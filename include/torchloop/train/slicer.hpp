#pragma once

#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <cstdint>
#include <limits>
#include <optional>
#include <torchloop/train/feed.hpp>
#include <vector>

namespace torchloop { inline namespace v1 {

/// For `micro_batch`: starts with whole batches, and halves the slices whenever the device runs
/// out of memory.
inline constexpr std::int64_t auto_micro_batch = std::numeric_limits<std::int64_t>::min();

namespace detail {

/// Runs the step on a batch, in slices that fit the device.
class Slicer {
 public:
  void set(std::int64_t micro_batch) {
    require(micro_batch >= 0 || micro_batch == auto_micro_batch,
            "micro_batch must not be negative, got ", micro_batch);
    automatic_ = micro_batch == auto_micro_batch;
    limit_ = automatic_ ? 0 : micro_batch;
    close();
  }

  /// `closing` says that an update follows this batch.
  void run(const StepState& state, const Work& work, bool closing) {
    if (!automatic_) {
      run_slices(state, work, limit_, closing && state.parts->optimizers.size() == 1);
      return;
    }
    const auto& site = *state.parts->site;
    if (!start_) start_.emplace(Start{*state.tally, SavedBuffers(site), random_state(site.device)});
    window_.push_back(work);
    for (auto next = window_.size() - 1; next < window_.size();) {
      try {
        run_slices(state, window_[next], found, /*overlap=*/false);
        ++next;
      } catch (const c10::OutOfMemoryError&) {
        const auto samples = window_[next].extent.samples;
        const auto tried = found > 0 ? std::min(found, samples) : samples;
        if (tried <= 1) throw;
        found = (tried + 1) / 2;
        // A broken backward pass leaves part of a gradient, so the whole update starts again.
        if (state.training) state.parts->discard_pending();
        *state.tally = start_->tally;
        start_->buffers.restore();
        set_random_state(site.device, start_->random);
        next = 0;
      }
    }
  }

  /// The batches so far will not be run again.
  void close() {
    window_.clear();
    start_.reset();
  }

  /// The slice size that `auto_micro_batch` has come down to, or 0.
  std::int64_t found = 0;

 private:
  struct Start {
    Tally tally;
    SavedBuffers buffers;
    State random;
  };

  static void run_slices(StepState state, const Work& work, std::int64_t limit, bool overlap) {
    auto& site = *state.parts->site;
    const auto scope = site.autocast();
    const auto samples = work.extent.samples;
    site.in_step = true;
    const auto left = c10::make_scope_exit([&] { site.in_step = false; });
    // A filler keeps what the step itself counts the same on all processes, and leaves no trace.
    if (samples == 0 && work.run && state.training && site.collectives.several()) {
      const SavedBuffers buffers(site);
      const auto random = random_state(site.device);
      auto step = Access::make<Step>(state);
      work.run(step, 0, 0);
      buffers.restore();
      set_random_state(site.device, random);
    }
    // Of near equal sizes, so that no last slice of one sample upsets BatchNorm.
    const Shard whole{
        0, limit > 0 ? (samples + limit - 1) / limit : std::min<std::int64_t>(samples, 1)};
    for (auto slice = whole; slice.rank < slice.size; ++slice.rank) {
      const auto [first, count] = slice.of(samples);
      state.samples = count;
      state.overlap = overlap && slice.rank + 1 == slice.size;
      auto step = Access::make<Step>(state);
      work.run(step, first, count);
    }
  }

  bool automatic_ = false;
  std::int64_t limit_ = 0;
  std::vector<Work> window_;
  std::optional<Start> start_;
};

}  // namespace detail

}}  // namespace torchloop::v1
