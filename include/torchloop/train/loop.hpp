#pragma once

#include <functional>
#include <torchloop/runtime/device_batches.hpp>
#include <torchloop/train/limits.hpp>
#include <torchloop/train/recording.hpp>
#include <torchloop/train/requests.hpp>

namespace torchloop { inline namespace v1 { namespace detail {

/// The one loop: the same for one device and many, for every kind of data, and for batches that the
/// caller hands in one by one. It has no state of its own, and it alone advances a trainer's
/// counters.
///
/// Every process goes through it alike. Callbacks only ask to stop or save; the processes agree on
/// that in `act_on_requests`, between updates.
class Loop {
 public:
  explicit Loop(TrainerState& trainer)
      : trainer_(trainer), counters_(trainer.counters), fit_(trainer.fit) {}

  /// Trains to the end of the current epoch, or until the fit is finished.
  void train_epoch() {
    std::optional<DeviceBatches> batches;
    if (counters_.position.batches > 0 && !trainer_.collectives().any(open(batches))) {
      start_epoch_afresh();
    }
    const bool from_start = counters_.position.batches == 0;
    const auto updates_before = counters_.updates, batches_before = counters_.batches;
    if (from_start) {
      batches.reset();
      trainer_.notify(&Callback::on_epoch_begin);
      open(batches);
    }
    const bool to_end = batches && for_each_batch(*batches, [&](const AnyBatch& batch) {
                          train_batch(batch);
                          trainer_.timer.enter(&Timings::data);
                          return !trainer_.stopped() && (!trainer_.finished() || batch.info.last);
                        });
    if (!to_end) return;
    batches.reset();
    counters_.epoch_is_complete = counters_.position.batches > 0;
    flush();  // a plain range does not say which batch is its last
    if (counters_.position.batches == 0 && counters_.batches > 0 && fit_.train->feed()) {
      fit_.requests.stop = "the end of the stream";
      act_on_requests(trainer_);
    }
    if (trainer_.stopped()) return;
    require(
        counters_.position.batches > 0, "fit: the epoch is empty, because the data has no batches",
        counters_.position.epoch > 0 ? "; a range must be able to start again for each epoch" : "");
    require(fit_.options.epochs || !from_start || counters_.updates > updates_before,
            "fit: a whole epoch took no update, so the limit on updates would never be reached. "
            "Its weights were all 0, or its gradients were not finite");
    if (counters_.batches == batches_before) trainer_.discount_epoch_of_earlier_fit();
    end_epoch();
  }

  void train_batch(const AnyBatch& batch) {
    const bool update_is_due =
        ++fit_.updates.accumulated == fit_.options.accumulate || batch.info.last;
    const bool updated =
        fit_.has_a_rate ? step_and_update(trainer_.micro_batcher, batch, in_fit(), update_is_due)
                        : first_step_and_update(batch, update_is_due);
    count(batch);
    ++counters_.position.batches;
    trainer_.resumed_without_fits = false;
    counters_.position.samples += batch.info.group_samples;
    counters_.epoch_is_complete = batch.info.last;
    counters_.stream = fit_.train->save();
    // With no hook that could throw, the commit after the update is enough.
    if (updated && !(update_is_due && trainer_.callbacks.empty())) trainer_.commit();
    trainer_.notify(&Callback::on_batch_end);
    if (update_is_due) after_update();
  }

  /// Runs the step function, whose gradients the optimizers accumulate, and then any update that
  /// is due. Returns whether an update was taken: fp16 or weights of 0 may prevent it, and a step
  /// function may take some by itself.
  bool step_and_update(MicroBatcher& micro_batcher, const AnyBatch& batch, const StepState& state,
                       bool update_is_due) {
    auto& runtime = trainer_.runtime_state();
    const auto before = runtime.update_counts();
    // Also after an exception, since an update that was taken stays.
    const auto count_updates = c10::make_scope_exit(
        [&] { trainer_.committed.updates = counters_.updates += runtime.updates_since(before); });

    trainer_.timer.enter(&Timings::step);
    micro_batcher.run(trainer_.step, state, batch, update_is_due);
    if (update_is_due) {
      trainer_.timer.enter(&Timings::update);
      runtime.update_pending(/*closure=*/[&] { micro_batcher.repeat(trainer_.step, state); });
      micro_batcher.forget_batches();
    }
    return runtime.updates_since(before) > 0;
  }

  /// Updates with what has been accumulated, when no more batches will come.
  void flush() {
    if (fit_.updates.accumulated == 0) return;
    step_and_update(trainer_.micro_batcher, {}, in_fit(), /*update_is_due=*/true);
    after_update();
  }

  /// One batch and one update outside any fit: with no hooks, and in no epoch.
  Means train_alone(const AnyBatch& batch) {
    trainer_.replica().align_once();
    Means means;
    MicroBatcher whole;
    try {
      step_and_update(whole, batch, step_state(means, training_prefix), /*update_is_due=*/true);
    } catch (...) {
      trainer_.runtime_state().discard_pending();
      throw;
    }
    count(batch);
    trainer_.runtime_state().throw_any_refusal();
    return means;
  }

  void end_epoch() {
    const auto recorded = trainer_.records().size();
    try {
      record_epoch(trainer_, /*provisional=*/false);
      if (fit_.options.validate_every_updates == 0) validate();
      record_late_means(trainer_, /*provisional=*/false);
    } catch (...) {
      trainer_.records().resize(recorded);  // a later fit ends this epoch again
      throw;
    }
    ++counters_.position.epoch;
    start_epoch_afresh();
    for (const auto hook : {&Callback::on_epoch_end, &Callback::after_epoch}) {
      trainer_.notify(hook);
      record_late_means(trainer_, /*provisional=*/false);
      record_any_given_values(trainer_);
    }
    fit_.late.recorded_means.reset();
    act_on_requests(trainer_);
  }

  /// Forgets how far the current epoch has come.
  void start_epoch_afresh() {
    counters_.position = {.epoch = counters_.position.epoch};
    counters_.epoch_is_complete = false;
    counters_.means = {};
    trainer_.commit();
  }

  /// Runs the step on each set in eval mode. `use` gets the means while any weights that callbacks
  /// put in place for the evaluation are still there.
  void evaluate(const std::vector<ValidationSet>& sets, const EvaluateOptions& options,
                const std::function<void(const Means&)>& use) {
    require(options.batches >= 0, "evaluate: batches must not be negative, got ", options.batches);
    MicroBatcher micro_batcher(options.micro_batch);
    trainer_.replica().align_once();
    try {
      trainer_.callbacks.notify(&Callback::on_evaluation_begin, *trainer_.run);
      Means means;
      for (const auto& [prefix, data] : sets)
        evaluate_on(*data, micro_batcher, step_state(means, prefix), options.batches);
      use(means);
    } catch (...) {
      trainer_.callbacks.undo(&Callback::on_evaluation_end, *trainer_.run);
      throw;
    }
    trainer_.callbacks.undo(&Callback::on_evaluation_end, *trainer_.run);
  }

  void validate() {
    if (fit_.valid.empty()) return;
    trainer_.timer.enter(&Timings::validation);
    evaluate(fit_.valid, {fit_.options.micro_batch, fit_.options.validation_batches},
             [&](const Means& means) {
               record(trainer_, means, fit_.late.provisional);
               trainer_.notify(&Callback::on_validation_end);
               record_any_given_values(trainer_);
             });
  }

 private:
  static constexpr std::string_view training_prefix = "train/";

  /// Until a fit's first update, which shows the optimizers that it uses.
  bool first_step_and_update(const AnyBatch& batch, bool update_is_due) {
    const auto& runtime = trainer_.runtime_state();
    require_a_rate(runtime.optimizers);
    const auto before = runtime.update_counts();
    Updaters unspent;
    std::ranges::copy_if(runtime.optimizers, std::back_inserter(unspent), [](const auto& updater) {
      return updater->descent.rates.factor_at(updater->descent.updates) != 0;
    });
    if (!step_and_update(trainer_.micro_batcher, batch, in_fit(), update_is_due)) return false;
    Updaters used;
    for (std::size_t i = 0; i < before.size(); ++i) {
      if (runtime.optimizers[i]->descent.updates > before[i]) used.push_back(runtime.optimizers[i]);
    }
    if (std::ranges::find_first_of(used, unspent) == used.end()) require_a_rate(used);

    return fit_.has_a_rate = true;
  }

  void evaluate_on(BatchStream& data, MicroBatcher& micro_batcher, const StepState& state,
                   std::int64_t most_batches) {
    const auto scope = trainer_.runtime.evaluating();
    const auto feed = data.feed();
    const auto before = feed ? host_copy(feed->saved()) : State();
    if (feed) feed->is_held_out = true;
    const auto ended = c10::make_scope_exit([&] {
      if (feed) feed->is_held_out = false;
    });
    std::int64_t batches = 0;
    DeviceBatches pass(data, {}, trainer_.replica());
    for_each_batch(pass, [&](const AnyBatch& batch) {
      micro_batcher.run(trainer_.step, state, batch, false);
      micro_batcher.forget_batches();
      return ++batches != most_batches;
    });
    if (feed) feed->load(before);  // so that each evaluation has the same samples
    require(batches > 0, "evaluate: the data has no batches",
            feed ? "; a stream for validation must start over after its end, or have save and load"
                 : "");
  }
  /// Opens the training data at the current position. Returns whether the data reaches that far.
  bool open(std::optional<DeviceBatches>& batches) {
    trainer_.timer.enter(&Timings::data);
    fit_.epoch_size = fit_.train->size();
    fit_.train->load(counters_.stream);
    return batches.emplace(*fit_.train, counters_.position, trainer_.replica()).reached_position();
  }

  /// Hands `take` the batches until it returns false. Returns whether they ran out first.
  template <class Take>
  bool for_each_batch(DeviceBatches& batches, const Take& take) const {
    while (const auto batch = batches.next(/*lends=*/trainer_.step_spares_batch)) {
      if (!take(*batch)) return false;
    }
    return true;
  }

  StepState step_state(Means& means, std::string_view prefix) const {
    return {.runtime = &trainer_.runtime_state(),
            .tally = &Access::state(means),
            .training = prefix == training_prefix,
            .prefix = prefix};
  }

  StepState in_fit() const {
    auto state = step_state(counters_.means, training_prefix);
    state.accumulates = fit_.options.accumulate > 1;
    if (fit_.options.log_every_updates > 0) state.recent = &Access::state(counters_.recent);
    return state;
  }

  void count(const AnyBatch& batch) {
    ++counters_.batches;
    counters_.samples += batch.info.group_samples;
  }

  void after_update() {
    fit_.updates.accumulated = 0;
    fit_.updates.earlier = std::exchange(fit_.updates.latest, counters_.updates);
    trainer_.commit();
    if (fit_.updates.latest > fit_.updates.earlier) trainer_.notify(&Callback::on_update_end);
    if (trainer_.reached_multiple_of(fit_.options.log_every_updates)) {
      record_curves(trainer_);
      trainer_.commit();
      trainer_.notify(&Callback::on_record);
    }
    if (trainer_.reached_multiple_of(fit_.options.validate_every_updates)) validate();
    act_on_requests(trainer_);
  }

  TrainerState& trainer_;
  Counters& counters_;
  CurrentFit& fit_;
};

}}}  // namespace torchloop::v1::detail
