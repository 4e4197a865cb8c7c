#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <torchloop/core/batch_operations.hpp>
#include <torchloop/core/definitions.hpp>
#include <torchloop/executors/cuda/capturer.hpp>
#include <torchloop/train/step.hpp>

namespace torchloop { inline namespace v1 {

namespace detail {

class StepCompiler;
using StepOnTensors = std::function<void(Step&, const std::vector<torch::Tensor>&)>;

std::shared_ptr<StepCompiler> make_compiler(FindCapturer find);

/// Does what the step does on a batch's tensors. `make_body` is called only where the step must
/// run.
void run_compiled(StepCompiler& compiler, Step& step, const std::vector<torch::Tensor>& batch,
                  c10::function_ref<StepOnTensors()> make_body);

/// For tests: the calls of LibTorch in the latest plan, or nothing if there is none.
std::optional<std::size_t> calls_in_plan(const StepCompiler& compiler);

}  // namespace detail

/// The step function that `compiled` returns. Copies share the function and its plans.
template <class Function>
class CompiledStep {
 public:
  /// Runs, records or replays the step.
  template <BatchLike B>
    requires std::invocable<Function&, Step&, B>
  void operator()(Step& step, B batch) {
    detail::run_compiled(*state_, step, detail::slots_of(batch), [&] {
      return [function = function_, batch](Step& inner, const std::vector<torch::Tensor>& tensors) {
        (*function)(inner, detail::with_slots(batch, tensors));
      };
    });
  }

 private:
  friend detail::Access;

  CompiledStep(Function function, detail::FindCapturer find)
      : function_(std::make_shared<Function>(std::move(function))),
        state_(detail::make_compiler(std::move(find))) {}

  std::shared_ptr<Function> function_;
  std::shared_ptr<detail::StepCompiler> state_;
};

namespace detail {
template <class Function>
inline constexpr bool spares_batch<CompiledStep<Function>> = true;
}  // namespace detail

}}  // namespace torchloop::v1

#if TORCHLOOP_DEFINITIONS

#include <torchloop/train/step_compiler.hpp>

namespace torchloop { inline namespace v1 { namespace detail {

TORCHLOOP_INLINE std::shared_ptr<StepCompiler> make_compiler(FindCapturer find) {
  return std::make_shared<StepCompiler>(std::move(find));
}

TORCHLOOP_INLINE void run_compiled(StepCompiler& compiler, Step& step, const Tensors& batch,
                                   c10::function_ref<StepOnTensors()> make_body) {
  compiler.run(step, batch, make_body);
}

TORCHLOOP_INLINE std::optional<std::size_t> calls_in_plan(const StepCompiler& compiler) {
  return compiler.calls();
}

}}}  // namespace torchloop::v1::detail

#endif
