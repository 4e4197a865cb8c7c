#pragma once

#include <concepts>
#include <initializer_list>
#include <torchloop/core/state.hpp>

namespace torchloop { inline namespace v1 {

class Run;

/// Extends `fit`. Override the hooks you need, with `override`. Every process runs them.
class Callback {
 public:
  virtual ~Callback() = default;

  /// First in `fit`, before the state is final: `Checkpointing` resumes here.
  virtual void on_setup(Run&) {}
  /// Before the first batch, with any checkpoint loaded.
  virtual void on_fit_begin(Run&) {}
  /// Before an epoch's first batch, and not again when a run resumes inside it.
  virtual void on_epoch_begin(Run&) {}
  /// After each training batch, and after the update if this batch closed one.
  virtual void on_batch_end(Run&) {}
  /// After each update that was taken, or once after a step that took several.
  virtual void on_update_end(Run&) {}
  /// Before a validation or `evaluate`. It may put other weights in place.
  virtual void on_evaluation_begin(Run&) {}
  /// After a validation, with its metrics in the history and its weights still in place.
  virtual void on_validation_end(Run&) {}
  /// Undoes `on_evaluation_begin`, also after an exception. The last callback's runs first.
  virtual void on_evaluation_end(Run&) {}
  /// After an epoch and its validation.
  virtual void on_epoch_end(Run&) {}
  /// After all `on_epoch_end` hooks, with what they reported in the history: the place for a log.
  virtual void after_epoch(Run&) {}
  /// When values of `Run::record` or of `log_every_updates` have entered the history.
  virtual void on_record(Run&) {}
  /// When a save was asked for. It may call `Run::abandon_save`.
  virtual void before_save(Run&) {}
  /// The moment to call `Runtime::save`: between updates, with all hooks run.
  virtual void on_save(Run&) {}
  /// Last in `fit`, after the final save.
  virtual void on_fit_end(Run&) {}
  /// In place of `on_fit_end`, however far `fit` came: after an exception, or where training was
  /// already past this fit. The last callback's runs first.
  virtual void on_fit_abort(Run&) noexcept {}

  /// Puts the callback's own state into a checkpoint.
  virtual void save(State&) const {}
  /// Takes back what `save` saved.
  virtual void load(const State&) {}
};

namespace detail {

template <class T>
constexpr bool overrides_a_hook() {
  // A member that is not overridden has Callback as its class.
  using Hook = void (Callback::*)(Run&);
  return !requires(void (*inherited)(std::initializer_list<Hook>)) {
    inherited({&T::on_setup, &T::on_fit_begin, &T::on_epoch_begin, &T::on_batch_end,
               &T::on_update_end, &T::on_evaluation_begin, &T::on_validation_end,
               &T::on_evaluation_end, &T::on_epoch_end, &T::after_epoch, &T::on_record,
               &T::before_save, &T::on_save, &T::on_fit_end, &T::on_fit_abort});
    requires std::same_as<decltype(&T::save), decltype(&Callback::save)>;
  };
}

}  // namespace detail

}}  // namespace torchloop::v1
