#pragma once

#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <cstdint>
#include <optional>
#include <torchloop/checkpoint/bookmark.hpp>
#include <torchloop/data/batch_stream.hpp>
#include <torchloop/runtime/model.hpp>
#include <torchloop/runtime/runtime_state.hpp>
#include <torchloop/train/options.hpp>
#include <torchloop/train/step.hpp>
#include <vector>

namespace torchloop { inline namespace v1 { namespace detail {

/// Runs the step function on a batch, in slices that fit the device.
///
/// Under `auto_micro_batch` it keeps the batches since `forget_batches`, and when memory runs out
/// it undoes them and runs them all again in smaller slices. It also keeps them for L-BFGS.
class MicroBatcher {
 public:
  explicit MicroBatcher(std::int64_t micro_batch = 0)
      : automatic_(micro_batch == auto_micro_batch), limit_(automatic_ ? 0 : micro_batch) {
    require(limit_ >= 0, "micro_batch must not be negative, got ", micro_batch);
  }

  /// `before_update` says that an update follows this batch.
  void run(const StepFunction& function, const StepState& state, const AnyBatch& batch,
           bool before_update) {
    if (state.training && state.runtime->replica->synced_norms) require_one_pass_each(batch);
    // Copies, since a range may refill its memory, and a step may change its batch in place.
    if (automatic_ || (state.training && state.runtime->any_needs_closure()))
      kept_.push_back(batch.clone());
    const auto work = [&](bool overlap) {
      try {
        if (automatic_) run_within_memory(function, state, batch);
        else run_slices(function, state, batch, limit_, overlap);
      } catch (const c10::Error& error) {
        explain_one_sample(error);
        require(
            !is_banned_by_autocast(error),
            "precision: this device's autocast bans binary_cross_entropy. Use "
            "binary_cross_entropy_with_logits, "
            "or call it inside tl::AutocastScope scope(rt.device().type(), tl::Precision::fp32)");
        throw;
      }
    };
    // If that fails on one process, the others must hear of it before they wait for its gradients.
    if (may_starve_batch_norm(state, batch))
      state.runtime->collectives().on_all([&] { work(/*overlap=*/false); });
    else work(/*overlap=*/before_update);
  }

  /// Runs the batches since `forget_batches` once more, and drops what the step reports.
  void repeat(const StepFunction& function, StepState state) const {
    Tally dropped;
    state.tally = &dropped;
    state.recent = nullptr;
    for (const auto& batch : kept_)
      run_slices(function, state, batch.clone(), automatic_ ? found_limit : limit_,
                 /*overlap=*/false);
  }

  /// The batches so far will not be run again.
  void forget_batches() {
    kept_.clear();
    start_.reset();
  }

  /// The slice size that `auto_micro_batch` has come down to, or 0.
  std::int64_t found_limit = 0;

 private:
  /// What the kept batches may have changed, as it was before them.
  struct Start {
    Tally tally, recent;
    Bookmark bookmark;
    RuntimeState::UpdateCounts updates;
  };

  /// The processes meet in each synced BatchNorm, so each must run the step exactly once.
  void require_one_pass_each(const AnyBatch& batch) const {
    require(!automatic_ && limit_ == 0,
            "sync_batch_norm: micro_batch would take the statistics of slices, which differ in "
            "number between processes. Use a smaller batch_size with accumulate, or recompute");
    require(!batch.info.some_have_none,
            "sync_batch_norm: a process has had no batch in this epoch, so it has none to run "
            "BatchNorm on. Give each process at least one");
  }

  /// Whether some process may have to run BatchNorm on one sample. All give the same answer.
  bool may_starve_batch_norm(const StepState& state, const AnyBatch& batch) {
    if (!state.training || !state.runtime->collectives().several()) return false;
    // Those that wait inside the step, in a synced norm, could not be told.
    if (state.runtime->replica->synced_norms) return false;
    if (!batch.info.has_share_of_one && limit_ != 1 && limit_ != 2) return false;
    if (!has_batch_norm_) {
      has_batch_norm_ = std::ranges::any_of(
          state.runtime->replica->weights(),
          [](const auto& named) { return named.first.ends_with("running_mean"); });
    }
    return *has_batch_norm_;
  }

  void run_within_memory(const StepFunction& function, const StepState& state,
                         const AnyBatch& batch) {
    const auto& replica = *state.runtime->replica;
    if (!start_) {
      start_.emplace(Start{*state.tally, state.recent != nullptr ? *state.recent : Tally(),
                           Bookmark(replica.models.buffers(), replica.device),
                           state.runtime->update_counts()});
    }
    bool again = false;
    for (auto next = kept_.size() - 1; next < kept_.size();) {
      try {
        run_slices(function, state, again ? kept_[next].clone() : batch, found_limit,
                   /*overlap=*/false);
        ++next;
      } catch (const c10::Error& error) {
        const auto samples = kept_[next].info.samples;
        const auto tried = found_limit > 0 ? std::min(found_limit, samples) : samples;
        // An update that the step took by itself cannot be undone.
        if (!is_out_of_memory(error) || tried <= 1 ||
            state.runtime->updates_since(start_->updates) > 0)
          throw;
        found_limit = (tried + 1) / 2;
        // A broken backward pass leaves part of a gradient, so the whole update starts again.
        if (state.training) state.runtime->discard_pending();
        *state.tally = start_->tally;
        if (state.recent != nullptr) *state.recent = start_->recent;
        start_->bookmark.restore();
        next = 0;
        again = true;
      }
    }
  }

  /// The processes meet in an update, so one inside a step needs each of them to run it once.
  std::string_view what_bars_updates(const StepState& state) const {
    if (!state.runtime->collectives().several()) return {};
    if (automatic_ || limit_ > 0) return "micro_batch with several processes";
    return state.batch.some_have_none
               ? "several processes of which one has had no batch in this epoch"
               : "";
  }

  void run_slices(const StepFunction& function, StepState state, const AnyBatch& batch,
                  std::int64_t limit, bool overlap) const {
    auto& runtime = *state.runtime;
    const auto& replica = *runtime.replica;
    const CurrentDevice current(replica.device);
    const auto scope = autocast_unless_fp32(replica.device, replica.precision);
    const auto samples = batch.info.samples;
    state.batch = batch.info;
    auto& running = runtime.running_step.emplace(RunningStep{samples, what_bars_updates(state)});
    const auto& norms = replica.synced_norms;
    const auto one_sample_allowed = norms && samples <= 1 ? norms->allow_one_sample() : nullptr;
    if (norms) norms->group().has_filler = samples == 0;
    const auto left = c10::make_scope_exit([&] {
      runtime.running_step.reset();
      if (norms) norms->group().has_filler = false;
    });
    std::vector<ValueCheck> checks;
    const DeferredChecks deferred(checks);

    // A filler is run so that whatever the step function counts stays the same on all processes.
    // It must leave no trace in the buffers or the generators.
    if (samples == 0 && !batch.empty() && state.training && replica.collectives.several()) {
      auto own = replica.models.buffers();  // but for the statistics that the whole group computes
      std::erase_if(own, [&](const auto& buffer) { return norms && norms->is_statistic(buffer); });
      const Bookmark bookmark(own, replica.device);
      auto step = Access::make<Step>(state);
      function(step, batch, 0, 0);
      checks.clear();
      bookmark.restore();
    }
    // Slices are of near equal sizes, so that no last slice of one sample upsets BatchNorm.
    const auto slices =
        limit > 0 ? (samples + limit - 1) / limit : std::min<std::int64_t>(samples, 1);
    for (Shard slice{0, slices}; slice.rank < slices; ++slice.rank) {
      const auto [first, count] = slice.of(samples);
      state.samples = running.samples = count;
      running.has_slice = slices > 1;
      state.first_row = first;
      state.overlap = overlap && slice.rank + 1 == slices;
      auto step = Access::make<Step>(state);
      function(step, batch, first, count);
      for (const auto& check : std::exchange(checks, {})) runtime.replica->checks.add(check);
      if (running.afterwards) std::exchange(running.afterwards, nullptr)();
      checks.clear();
    }
  }

  bool automatic_;
  std::int64_t limit_;
  std::vector<AnyBatch> kept_;
  std::optional<Start> start_;
  std::optional<bool> has_batch_norm_;
};

}}}  // namespace torchloop::v1::detail
