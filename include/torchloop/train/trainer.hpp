#pragma once

#include <concepts>
#include <memory>
#include <torchloop/train/loop.hpp>

namespace torchloop::inline v1 {

/// Runs a step function `void(Step&, B)` over data, for training and for evaluation.
template <class B = Batch>
class Trainer {
  static_assert(BatchLike<B>,
                "this is no batch type: give it `auto tensors() { return std::tie(a, b); }`");

 public:
  /// The trainer's progress and callbacks become part of the runtime's checkpoints.
  template <class Function>
  Trainer(const Runtime& runtime, Function step) : state_(std::make_shared<detail::Training>(runtime)) {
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
    const auto training = feed(train);
    return detail::Loop(*state_, training, nullptr).run(options);
  }

  /// The same, with validation.
  template <detail::BatchRange Data, detail::BatchRange Validation>
  History fit(Data&& train, Validation&& valid, const FitOptions& options = {}) {
    const auto training = feed(train);
    const auto validation = feed(valid);
    return detail::Loop(*state_, training, &validation).run(options);
  }

  /// Runs the step in eval mode. The result has one value of each "valid/..." metric.
  template <detail::BatchRange Data>
  History evaluate(Data&& data, const EvaluateOptions& options = {}) {
    History result;
    detail::evaluate(*state_, feed(data), options,
                     [&](const Means& means) { state_->state().record(means, result); });
    return result;
  }

  /// Takes one update on one batch, for online use. No callback runs. It returns this batch's
  /// "train/..." metrics on this process, unread.
  Means step(B batch) {
    const auto samples = detail::sample_count(batch);
    batch = detail::to_device(std::move(batch), state_->state().site().device);
    return detail::single_step(*state_, detail::bind_work(step_, {std::move(batch), {samples, samples}}));
  }

 private:
  friend detail::Access;
  

  template <class Data>
  detail::Feed feed(Data& data) const {
    return detail::feed_of(state_->state().site(), step_, data);
  }

  std::shared_ptr<detail::Training> state_;
  detail::StepFunction<B> step_;
};

}  // namespace torchloop::inline v1
