#pragma once

#include <concepts>
#include <memory>
#include <torchloop/core/definitions.hpp>
#include <torchloop/train/callback.hpp>

namespace torchloop { inline namespace v1 {

namespace detail {

class DrivenFit;

/// The part of `Trainer` that does not depend on the batch type.
class UntypedTrainer {
 public:
  UntypedTrainer(const Runtime& runtime, StepFunction step, bool step_spares_batch);

  void add(std::shared_ptr<Callback> callback) const;
  History fit(BatchStream& train, BatchStream* valid, const FitOptions& options) const;
  void validate_on(const std::string& name, std::shared_ptr<BatchStream> data) const;
  History evaluate(BatchStream& data, const EvaluateOptions& options) const;
  Means step(AnyBatch batch);
  void begin(std::int64_t epoch_steps, const FitOptions& options);
  bool finished() const;
  History end();

  TrainerState& state() const { return *state_; }

 private:
  std::shared_ptr<TrainerState> state_;
  /// Between `begin` and `end`.
  mutable std::shared_ptr<DrivenFit> driven_;
};

}  // namespace detail

/// Runs a step function `void(Step&, B)` over data, for training and for evaluation. Its counts and
/// its history go on from one `fit` to the next. Copies share them.
template <class B = Batch>
class Trainer {
  static_assert(BatchLike<B>,
                "this is no batch type: give it `auto tensors() { return std::tie(a, b); }`");

 public:
  /// The trainer's progress and callbacks become part of the runtime's checkpoints.
  template <class Function>
  Trainer(const Runtime& runtime, Function step)
      : state_(runtime, on_any_batch(std::move(step)), detail::spares_batch<Function>) {}

  /// Takes a callback over, and returns it in its new place.
  template <class T>
  T& add(T callback) {
    return add(std::make_shared<T>(std::move(callback)));
  }

  /// Shares a callback with the caller.
  template <class T>
  T& add(std::shared_ptr<T> callback) {
    static_assert(std::derived_from<T, Callback>, "a callback must derive from tl::Callback");
    static_assert(std::same_as<T, Callback> || detail::overrides_a_hook<T>(),
                  "this callback overrides no hook of tl::Callback: check the spelling, and write "
                  "`override` after each hook");
    state_.add(callback);
    return *callback;
  }

  /// Trains on a `Loader`, a LibTorch data loader or any range of batches. A later call goes on
  /// where this one ended. It returns the whole history. After an interruption, only the same call
  /// goes on, and any other returns at once.
  template <BatchRange Data>
  History fit(Data&& train, const FitOptions& options = {}) {
    auto stream = detail::stream_of<B>(train, std::is_lvalue_reference_v<Data>);
    return state_.fit(stream, nullptr, options);
  }

  /// The same, with validation.
  template <BatchRange Data, BatchRange Validation>
  History fit(Data&& train, Validation&& valid, const FitOptions& options = {}) {
    auto stream = detail::stream_of<B>(train, std::is_lvalue_reference_v<Data>);
    auto validation = detail::stream_of<B>(valid, std::is_lvalue_reference_v<Validation>);
    return state_.fit(stream, &validation, options);
  }

  /// Has each validation of later fits also run on `data`, and report it as "NAME/...". That holds
  /// between `begin` and `end` too. A named range that is no loader must outlive those fits.
  template <BatchRange Data>
  void validate_on(const std::string& name, Data&& data) {
    state_.validate_on(name, detail::shared_stream_of<B>(std::forward<Data>(data)));
  }

  /// Runs the step in eval mode. The result has one value of each "valid/..." metric.
  template <BatchRange Data>
  History evaluate(Data&& data, const EvaluateOptions& options = {}) {
    auto stream = detail::stream_of<B>(data);
    return state_.evaluate(stream, options);
  }

  /// Takes one update on one batch, for online use, and returns its "train/..." metrics on this
  /// process, unread. Between `begin` and `end` it is a batch of that fit, and returns the epoch's
  /// metrics so far. Otherwise no callback runs.
  Means step(B batch) {
    const auto samples = detail::sample_count(batch);
    return state_.step({std::move(batch), {samples, samples}});
  }

  /// Begins a fit whose batches come from `step`, so that a loop of one's own has progress, logs,
  /// checkpoints and signals. Every `epoch_steps` steps count as an epoch.
  void begin(std::int64_t epoch_steps, const FitOptions& options) {
    state_.begin(epoch_steps, options);
  }

  /// After `begin`: whether a limit is reached, or a callback has asked to stop. Checkpoints are
  /// written here, so call it on all processes once a round, before its batch is drawn.
  bool finished() const { return state_.finished(); }

  /// Ends the fit that `begin` began, and returns the whole history.
  History end() { return state_.end(); }

 private:
  friend detail::Access;

  template <class Function>
  static detail::StepFunction on_any_batch(Function function) {
    constexpr bool by_value = std::invocable<Function&, Step&, B>;
    static_assert(by_value || std::invocable<Function&, Step&, B&>,
                  "a step must be callable as step(tl::Step&, Batch), where Batch is the type in "
                  "tl::Trainer<Batch>");
    return [function = std::move(function)](Step& step, const detail::AnyBatch& any,
                                            std::int64_t first, std::int64_t count) mutable {
      B batch = any.as<B>();
      if (count != any.info.samples) {
        batch = detail::slice_batch(std::move(batch), any.info.samples, first, count);
      }
      if constexpr (by_value) std::invoke(function, step, std::move(batch));
      else if constexpr (std::invocable<Function&, Step&, B&>) std::invoke(function, step, batch);
    };
  }

  detail::UntypedTrainer state_;
};

}}  // namespace torchloop::v1

#if TORCHLOOP_DEFINITIONS

#include <torchloop/train/driven_fit.hpp>

namespace torchloop { inline namespace v1 { namespace detail {

TORCHLOOP_INLINE UntypedTrainer::UntypedTrainer(const Runtime& runtime, StepFunction step,
                                                bool step_spares_batch)
    : state_(std::make_shared<TrainerState>(runtime, std::move(step))) {
  state_->step_spares_batch = step_spares_batch;
  state_->run = std::make_shared<Run>(Access::make<Run>(*state_));
  state_->number = static_cast<std::int64_t>(state_->runtime_state().add_trainer(state_));
}

TORCHLOOP_INLINE void UntypedTrainer::add(std::shared_ptr<Callback> callback) const {
  state_->callbacks.add(std::move(callback));
}

TORCHLOOP_INLINE History UntypedTrainer::fit(BatchStream& train, BatchStream* valid,
                                             const FitOptions& options) const {
  return Fit(state_, train, valid, options).run();
}

TORCHLOOP_INLINE void UntypedTrainer::validate_on(const std::string& name,
                                                  std::shared_ptr<BatchStream> data) const {
  auto& sets = state_->validation_sets;
  require(!state_->fitting, "validate_on: call it before fit or begin");
  require_new_name("validate_on", name,
                   name == "train" || name == "update" ||
                       std::ranges::count(sets, name + '/', &ValidationSet::prefix) > 0);
  sets.push_back({name + '/', std::move(data)});
}

TORCHLOOP_INLINE History UntypedTrainer::evaluate(BatchStream& data,
                                                  const EvaluateOptions& options) const {
  History result;
  if (!state_->fitting) state_->runtime_state().on_compilers(&Compiler::allow_a_change);
  const auto run = [&] {
    Loop(*state_).evaluate({plain_validation(data)}, options, [&](const Means& means) {
      state_->runtime_state().read_checks();
      state_->runtime_state().check_steps();
      Access::state(result).list = state_->records_of(means);
    });
  };
  const auto& loaded = state_->runtime_state().callbacks_for_evaluation;
  const auto own = loaded.find(static_cast<std::size_t>(state_->number));
  if (own == loaded.end()) run();
  else state_->callbacks.with_state(own->second, run);
  return result;
}

TORCHLOOP_INLINE Means UntypedTrainer::step(AnyBatch batch) {
  batch = to_device(std::move(batch), state_->replica().device);
  guard(batch, state_->step_spares_batch && state_->replica().device.is_cpu());
  if (!driven_) {
    state_->runtime_state().note_own_update();
    return Loop(*state_).train_alone(batch);
  }
  auto driven = std::move(driven_);  // so that an exception aborts the fit
  driven->step(std::move(batch));
  driven_ = std::move(driven);
  return state_->counters.means;
}

TORCHLOOP_INLINE void UntypedTrainer::begin(std::int64_t epoch_steps, const FitOptions& options) {
  require_positive("begin", "epoch_steps", epoch_steps);
  auto driven = std::make_shared<DrivenFit>(state_, epoch_steps, options);
  driven->begin();
  driven_ = std::move(driven);
}

TORCHLOOP_INLINE bool UntypedTrainer::finished() const {
  if (!driven_) return true;
  auto driven = std::move(driven_);
  const bool is_finished = driven->finished();
  driven_ = std::move(driven);
  return is_finished;
}

TORCHLOOP_INLINE History UntypedTrainer::end() {
  require(driven_ != nullptr, "end: there was no begin");
  return std::exchange(driven_, nullptr)->end();
}

}}}  // namespace torchloop::v1::detail

#endif
