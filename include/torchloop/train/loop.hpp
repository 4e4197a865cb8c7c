#pragma once

#include <torchloop/train/fit.hpp>

namespace torchloop { inline namespace v1 { namespace detail {

/// The loop: the same for one device and many, and for every kind of data.
class Loop : public Fit {
 public:
  using Fit::Fit;

  History run() {
    begin();
    while (!finished()) train_epoch();
    return end();
  }

  /// The same loop, driven by the caller with one batch at a time.
  void step(Work work) {
    if (course_.position.batches == 0) notify(&Callback::on_epoch_begin);
    work.extent.last = course_.position.batches + 1 == state_.epoch_size;
    take(work);
    end_epoch_if_full();
  }

  void end_epoch_if_full() {
    if (!overtaken() && !state_.stopped() && course_.position.batches >= state_.epoch_size) {
      end_epoch();
    }
  }

  /// Updates with what has been accumulated, when no more batches will come.
  void flush() {
    if (open_batches_ > 0) {
      after_update(train_on(training_, training_.slicer, {}, course_.means, true));
    }
  }

 private:
  void train_epoch() {
    const bool from_start = course_.position.batches == 0;
    const auto updates_before = course_.updates;
    if (from_start) notify(&Callback::on_epoch_begin);
    state_.stopwatch.enter(Phase::data);
    for (const auto next = training_.open(train_); const auto work = next();) {
      take(*work);
      if (state_.stopped() || (finished() && !work->extent.last)) return;
      state_.stopwatch.enter(Phase::data);
    }
    flush();  // a plain range does not say which batch is its last
    if (state_.stopped()) return;
    require(course_.position.batches > 0,
            "fit: the epoch is empty, because the data has no batches",
            course_.epochs > 0 ? "; a range must be able to start again for each epoch" : "");
    require(state_.options.epochs || !from_start || course_.updates > updates_before,
            "fit: a whole epoch took no update, so the limit on updates would never be reached");
    end_epoch();
  }

  void take(const Work& work) {
    const bool closing = ++open_batches_ == state_.options.accumulate || work.extent.last;
    const bool updated = train_on(training_, training_.slicer, work, course_.means, closing);
    ++course_.batches;
    ++course_.position.batches;
    course_.position.samples += work.extent.group_samples;
    if (updated) training_.settled = course_;
    notify(&Callback::on_batch_end);
    if (closing) after_update(updated);
  }

  void after_update(bool updated) {
    open_batches_ = 0;
    training_.settled = course_;
    if (updated) notify(&Callback::on_update_end);
    const auto every = state_.options.validate_every_updates;
    if (updated && every > 0 && course_.updates % every == 0) validate();
    settle();
  }

  void end_epoch() {
    const auto recorded = state_.history.records().size();
    try {
      state_.record(course_.means, state_.history);
      if (state_.options.validate_every_updates == 0) validate();
    } catch (...) {
      Access::state(state_.history).list.resize(recorded);  // a later fit ends this epoch again
      throw;
    }
    ++course_.epochs;
    course_.position = {};
    course_.means = {};
    training_.settled = course_;
    notify(&Callback::on_epoch_end);
    settle();
  }

  std::int64_t open_batches_ = 0;  // since the last update
};

}}}  // namespace torchloop::v1::detail
