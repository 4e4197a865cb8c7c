#pragma once

#include <concepts>
#include <memory>
#include <torchloop/train/loop.hpp>

namespace torchloop { inline namespace v1 {

/// Runs a step function `void(Step&, B)` over data, for training and for evaluation.
template <class B = Batch>
class Trainer {
  static_assert(BatchLike<B>,
                "this is no batch type: give it `auto tensors() { return std::tie(a, b); }`");

 public:
  /// The trainer's progress and callbacks become part of the runtime's checkpoints.
  template <class Function>
  Trainer(const Runtime& runtime, Function step)
      : state_(std::make_shared<detail::Training>(runtime)) {
    constexpr bool by_value = std::invocable<Function&, Step&, B>;
    static_assert(by_value || std::invocable<Function&, Step&, B&>,
                  "a step must be callable as step(tl::Step&, Batch), where Batch is the type in "
                  "tl::Trainer<Batch>");
    if constexpr (by_value) {
      step_ = std::move(step);
    } else if constexpr (std::invocable<Function&, Step&, B&>) {
      step_ = [step = std::move(step)](Step& context, B batch) mutable { step(context, batch); };
    }
    state_->state().parts().add_trainer(state_);
  }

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
    state_->callbacks.add(callback);
    return *callback;
  }

  /// Trains on a `Loader`, a LibTorch data loader or any range of batches. A later call goes on
  /// where this one ended. It returns the whole history.
  template <detail::BatchRange Data>
  History fit(Data&& train, const FitOptions& options = {}) {
    return detail::Loop(*state_, feed(train), nullptr, options).run();
  }

  /// The same, with validation.
  template <detail::BatchRange Data, detail::BatchRange Validation>
  History fit(Data&& train, Validation&& valid, const FitOptions& options = {}) {
    const auto validation = feed(valid);
    return detail::Loop(*state_, feed(train), &validation, options).run();
  }

  /// Runs the step in eval mode. The result has one value of each "valid/..." metric.
  template <detail::BatchRange Data>
  History evaluate(Data&& data, const EvaluateOptions& options = {}) {
    History result;
    detail::evaluate(*state_, feed(data), options,
                     [&](const Means& means) { state_->state().record(means, result); });
    return result;
  }

  /// Takes one update on one batch, for online use, and returns its "train/..." metrics on this
  /// process, unread. Between `begin` and `end` it is a batch of that fit, and returns the epoch's
  /// metrics so far. Otherwise no callback runs.
  Means step(B batch) {
    const auto samples = detail::sample_count(batch);
    batch = detail::to_device(std::move(batch), state_->state().site().device);
    auto work = detail::bind_work(step_, {std::move(batch), {samples, samples}});
    if (!driven_) return detail::single_step(*state_, work);
    auto loop = std::move(driven_);  // so that an exception ends the fit
    loop->step(std::move(work));
    driven_ = std::move(loop);
    return state_->run.means();
  }

  /// Begins a fit whose batches come from `step`, so that a loop of one's own has progress, logs,
  /// checkpoints and signals. Every `epoch_steps` steps count as an epoch.
  void begin(std::int64_t epoch_steps, const FitOptions& options) {
    detail::require_positive("begin", "epoch_steps", epoch_steps);
    const detail::Feed steps{.size = [epoch_steps] { return epoch_steps; }};
    auto loop = std::make_shared<detail::Loop>(*state_, steps, nullptr, options);
    loop->begin();
    loop->end_epoch_if_full();
    driven_ = std::move(loop);
  }

  /// After `begin`: whether a limit is reached, or a callback has asked to stop.
  bool finished() const { return !driven_ || driven_->finished(); }

  /// Ends the fit that `begin` began, and returns the whole history.
  History end() {
    detail::require(driven_ != nullptr, "end: there was no begin");
    const auto loop = std::move(driven_);
    loop->flush();
    return loop->end();
  }

 private:
  friend detail::Access;

  template <class Data>
  detail::Feed feed(Data& data) const {
    return detail::feed_of(state_->state().site(), step_, data);
  }

  std::shared_ptr<detail::Training> state_;
  detail::StepFunction<B> step_;
  std::shared_ptr<detail::Loop> driven_;
};

}}  // namespace torchloop::v1
