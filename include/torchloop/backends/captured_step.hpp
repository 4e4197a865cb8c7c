#pragma once

#include <functional>
#include <memory>
#include <torchloop/core/batch_operations.hpp>
#include <torchloop/core/definitions.hpp>
#include <torchloop/executors/cuda/capturer.hpp>
#include <torchloop/train/step.hpp>

namespace torchloop { inline namespace v1 {

namespace detail {

class Replayer;

std::shared_ptr<Replayer> make_replayer(FindCapturer find);

/// Runs `body` on a batch's tensors, or does the same by a replay.
void run_or_replay(Replayer& replayer, Step& step, const std::vector<torch::Tensor>& batch,
                   const std::function<void(Step&, const std::vector<torch::Tensor>&)>& body);

}  // namespace detail

/// The step function that `captured` returns. Copies share their recordings.
template <class Function>
class CapturedStep {
 public:
  /// Runs, records or replays the step.
  template <BatchLike B>
    requires std::invocable<Function&, Step&, B>
  void operator()(Step& step, B batch) {
    detail::run_or_replay(*replayer_, step, detail::slots_of(batch),
                          [&](Step& inner, const std::vector<torch::Tensor>& tensors) {
                            function_(inner, detail::with_slots(batch, tensors));
                          });
  }

 private:
  friend detail::Access;

  CapturedStep(Function function, detail::FindCapturer find)
      : function_(std::move(function)), replayer_(detail::make_replayer(std::move(find))) {}

  Function function_;
  std::shared_ptr<detail::Replayer> replayer_;
};

}}  // namespace torchloop::v1

#if TORCHLOOP_DEFINITIONS

#include <torchloop/backends/replayer.hpp>

namespace torchloop { inline namespace v1 { namespace detail {

TORCHLOOP_INLINE std::shared_ptr<Replayer> make_replayer(FindCapturer find) {
  return std::make_shared<Replayer>(std::move(find));
}

TORCHLOOP_INLINE void run_or_replay(Replayer& replayer, Step& step, const Tensors& batch,
                                    const Replayer::Body& body) {
  replayer.run(step, batch, body);
}

}}}  // namespace torchloop::v1::detail

#endif
