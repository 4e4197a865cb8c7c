#pragma once

#include <torchloop/train/passes.hpp>

namespace torchloop::inline v1::detail {

/// One call of `fit`.
class Loop {
 public:
  Loop(Training& training, const Feed& train, const Feed* valid)
      : training_(training), state_(training.state()), course_(state_.course), train_(train), valid_(valid) {}

  History run(const FitOptions& options) {
    prepare(options);
    try {
      notify(&Callback::on_setup);
      begin();
      while (!finished()) train_epoch();
      end();
    } catch (...) {
      abort();
      throw;
    }
    training_.fitting = false;
    return state_.history;
  }

 private:
  void train_epoch() {
    if (course_.position.batches == 0) notify(&Callback::on_epoch_begin);
    const auto updates_before = course_.position.batches == 0 ? course_.updates : -1;
    std::int64_t open = 0;  // batches since the last update
    state_.stopwatch.enter(Phase::data);
    for (const auto next = training_.open(train_); const auto work = next();) {
      const bool closing = ++open == state_.options.accumulate || work->extent.last;
      const bool updated = train_on(training_, training_.slicer, *work, course_.means, closing);
      ++course_.batches;
      ++course_.position.batches;
      course_.position.samples += work->extent.group_samples;
      if (closing) training_.settled = course_;
      notify(&Callback::on_batch_end);
      if (closing) {
        open = 0;
        after_update(updated);
        if (state_.stopped() || (finished() && !work->extent.last)) return;
      }
      state_.stopwatch.enter(Phase::data);
    }
    // A plain range does not say which batch is its last.
    if (open > 0) after_update(train_on(training_, training_.slicer, {{}, [](auto&&...) {}}, course_.means, true));
    if (state_.stopped()) return;
    require(course_.position.batches > 0, "fit: the epoch is empty, because the data has no batches",
            course_.epochs > 0 ? "; a range must be able to start again for each epoch" : "");
    require(state_.options.epochs || course_.updates != updates_before,
            "fit: a whole epoch took no update, so the limit on updates would never be reached");
    end_epoch();
  }

  void after_update(bool updated) {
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
      Access::state(state_.history).list.resize(recorded);
      throw;
    }
    ++course_.epochs;
    course_.position = {};
    course_.means = {};
    training_.settled = course_;
    notify(&Callback::on_epoch_end);
    settle();
  }

  void validate(bool provisional = false) {
    if (valid_ == nullptr) return;
    state_.stopwatch.enter(Phase::validation);
    const auto& options = state_.options;
    evaluate(training_, *valid_, {options.micro_batch, options.validation_batches}, [&](const Means& means) {
      state_.record(means, state_.history, provisional);
      notify(&Callback::on_validation_end);
    });
  }

  /// Does what the callbacks of any process have asked for.
  void settle() {
    state_.agree();
    if (!state_.save_asked) return;
    state_.save_abandoned = false;
    notify(&Callback::before_save);
    if (!state_.site().peers.any(state_.save_abandoned)) notify(&Callback::on_save);
    state_.save_asked = false;
    state_.agree();
  }

  bool finished() const {
    const auto& options = state_.options;
    return state_.stopped() || (options.epochs && course_.epochs >= *options.epochs) ||
           (options.updates && course_.updates >= *options.updates);
  }

  void prepare(const FitOptions& options) {
    require(!training_.fitting, "fit: this trainer is already in fit");
    require_positive("fit", "accumulate", options.accumulate);
    for (const auto& [name, value] : {std::pair{"epochs", options.epochs.value_or(0)},
                                      {"updates", options.updates.value_or(0)},
                                      {"validate_every_updates", options.validate_every_updates},
                                      {"validation_batches", options.validation_batches}}) {
      require(value >= 0, "fit: ", name, " must not be negative, got ", value);
    }
    require(valid_ != nullptr || options.validate_every_updates == 0,
            "fit: validate_every_updates needs validation data");
    training_.slicer.set(options.micro_batch);
    state_.options = options;
    if (!options.epochs && !options.updates) state_.options.epochs = course_.epochs + 1;
    state_.validates = valid_ != nullptr;
    state_.epoch_size = train_.size ? std::optional(train_.size()) : std::nullopt;
    state_.stop_asked.clear();
    state_.save_asked = false;
    std::erase_if(Access::state(state_.history).list, [](const Record& record) { return record.provisional; });
    training_.settled = course_;
    training_.fitting = true;
  }

  void begin() {
    training_.callbacks.forget_loaded();
    if (state_.site().peers.several()) state_.site().align(settings());
    notify(&Callback::on_fit_begin);
    settle();
  }

  std::string settings() const {
    const auto& options = state_.options;
    auto text = c10::str("epochs ", options.epochs.value_or(-1), ", updates ", options.updates.value_or(-1),
                         " and accumulate ", options.accumulate, "\nvalidate_every_updates ",
                         options.validate_every_updates, " and validation_batches ",
                         options.validation_batches, "\nfor training ", train_.description,
                         "\nfor validation ", valid_ != nullptr ? valid_->description : "nothing", '\n');
    for (const auto& optimizer : state_.parts().optimizers) text += optimizer->description();
    return text;
  }

  void end() {
    // Saved first: what follows is not part of a run that goes on.
    training_.run.save();
    settle();
    const bool validated = std::ranges::any_of(state_.history.records(), [&](const Record& record) {
      return record.updates == course_.updates && record.name.starts_with("valid/");
    });
    state_.record(course_.means, state_.history, /*provisional=*/true);
    if (!validated && !state_.stopped() && course_.updates > 0) {
      validate(/*provisional=*/true);
      state_.stop_asked.clear();  // the limit came first
      settle();
    }
    notify(&Callback::on_fit_end);
  }

  void abort() {
    state_.parts().discard_pending();
    training_.slicer.close();
    course_ = training_.settled;
    training_.fitting = false;
    training_.callbacks.notify(&Callback::on_fit_abort, training_.run);
  }

  void notify(void (Callback::*hook)(Run&)) {
    state_.stopwatch.enter(Phase::callbacks);
    training_.callbacks.notify(hook, training_.run);
  }

  Training& training_;
  RunState& state_;
  Course& course_;
  const Feed& train_;
  const Feed* valid_;
};

}  // namespace torchloop::inline v1::detail
