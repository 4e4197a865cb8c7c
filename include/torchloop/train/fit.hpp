#pragma once

#include <string>
#include <torchloop/train/passes.hpp>
#include <utility>

namespace torchloop { inline namespace v1 { namespace detail {

inline void check(const FitOptions& options, bool validates) {
  require_positive("fit", "accumulate", options.accumulate);
  for (const auto& [name, value] : {std::pair{"epochs", options.epochs.value_or(0)},
                                    {"updates", options.updates.value_or(0)},
                                    {"validate_every_updates", options.validate_every_updates},
                                    {"validation_batches", options.validation_batches}}) {
    require(value >= 0, "fit: ", name, " must not be negative, got ", value);
  }
  require(validates || options.validate_every_updates == 0,
          "fit: validate_every_updates needs validation data");
}

/// One call of `fit`, all but its loop: how it begins, validates, saves and ends. If it is
/// destroyed before `end`, the trainer goes back to its last update.
class Fit {
 public:
  Fit(Training& training, const Feed& train, const Feed* valid, const FitOptions& options)
      : training_(training),
        state_(training.state()),
        course_(state_.course),
        train_(train),
        valid_(valid) {
    require(!training_.fitting, "fit: this trainer is already in fit, or between begin and end");
    check(options, valid != nullptr);
    training_.slicer.set(options.micro_batch);
    state_.options = options;
    if (!options.epochs && !options.updates) state_.options.epochs = course_.epochs + 1;
    state_.validates = valid != nullptr;
    state_.epoch_size = train.size ? std::optional(train.size()) : std::nullopt;
    state_.stop_asked.clear();
    state_.save_asked = false;
    std::erase_if(Access::state(state_.history).list,
                  [](const Record& record) { return record.provisional; });
    training_.settled = course_;
    training_.fitting = true;
  }

  ~Fit() {
    if (!std::exchange(training_.fitting, false)) return;
    state_.parts().discard_pending();
    training_.slicer.close();
    course_ = training_.settled;
    training_.callbacks.notify(&Callback::on_fit_abort, training_.run);
  }

  Fit(const Fit&) = delete;
  Fit& operator=(const Fit&) = delete;

  void begin() {
    notify(&Callback::on_setup);
    const auto& options = state_.options;
    const auto begun = course_.epochs + (course_.position.batches > 0 ? 1 : 0);
    overtaken_ = begun > options.epochs.value_or(begun) ||
                 course_.updates > options.updates.value_or(course_.updates);
    if (overtaken_) return;
    training_.callbacks.forget_loaded();
    if (state_.site().collectives.several()) state_.site().align(settings());
    notify(&Callback::on_fit_begin);
    settle();
  }

  bool finished() const {
    const auto& options = state_.options;
    return state_.stopped() || (options.epochs && course_.epochs >= *options.epochs) ||
           (options.updates && course_.updates >= *options.updates);
  }

  History end() {
    if (overtaken_) return state_.history;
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
    training_.fitting = false;
    return state_.history;
  }

 protected:
  bool overtaken() const { return overtaken_; }
  void notify(void (Callback::*hook)(Run&)) {
    state_.stopwatch.enter(Phase::callbacks);
    training_.callbacks.notify(hook, training_.run);
  }

  void validate(bool provisional = false) {
    if (valid_ == nullptr) return;
    state_.stopwatch.enter(Phase::validation);
    const auto& options = state_.options;
    evaluate(training_, *valid_, {options.micro_batch, options.validation_batches},
             [&](const Means& means) {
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
    if (!state_.site().collectives.any(state_.save_abandoned)) notify(&Callback::on_save);
    state_.save_asked = false;
    state_.agree();
  }

  Training& training_;
  RunState& state_;
  Course& course_;
  Feed train_;

 private:
  /// What must be the same on all processes.
  std::string settings() const {
    const auto& options = state_.options;
    auto text =
        c10::str("epochs ", options.epochs.value_or(-1), ", updates ", options.updates.value_or(-1),
                 " and accumulate ", options.accumulate, "\nvalidate_every_updates ",
                 options.validate_every_updates, " and validation_batches ",
                 options.validation_batches, "\nfor training ", train_.description,
                 "\nfor validation ", valid_ != nullptr ? valid_->description : "nothing", '\n');
    for (const auto& optimizer : state_.parts().optimizers) text += optimizer->description();
    return text;
  }

  const Feed* valid_;
  /// Training is already past the limit, as when a program with several fits resumes in a later
  /// one. This one must then leave all as it is.
  bool overtaken_ = false;
};

}}}  // namespace torchloop::v1::detail
