#pragma once

#include <functional>
#include <memory>
#include <torchloop/core/batch_layout.hpp>
#include <torchloop/core/batch_operations.hpp>
#include <torchloop/core/definitions.hpp>
#include <torchloop/executors/cuda/capturer.hpp>
#include <torchloop/train/step.hpp>

namespace torchloop { inline namespace v1 {

namespace detail {

class StepCompiler;
std::shared_ptr<StepCompiler> make_compiler(FindCapturer find, bool on_cpu_too);
void run_compiled(StepCompiler& compiler, Step& step, const StepCall& call);

}  // namespace detail

/// The step function that `compiled` and `captured` return. Copies share the function and its
/// plans.
template <class Function>
class CompiledStep {
 public:
  /// Runs, records or replays the step.
  template <BatchLike B>
    requires std::invocable<Function&, Step&, B>
  void operator()(Step& step, B batch) {
    const auto layout = detail::LayoutWalk::write(batch);
    auto tensors = std::move(spare_list_);
    detail::for_each_slot(
        batch, [&](torch::Tensor& tensor) { tensors.push_back(std::exchange(tensor, {})); });
    const auto make_body = [&] {
      return [function = function_, batch](Step& inner, const std::vector<torch::Tensor>& given) {
        (*function)(inner, detail::with_slots(batch, given));
      };
    };
    detail::run_compiled(*state_, step,
                         {tensors, typeid(B), layout.written, layout.left_out, make_body});
    tensors.clear();
    spare_list_ = std::move(tensors);
  }

 private:
  friend detail::Access;
  CompiledStep(Function function, detail::FindCapturer find, bool on_cpu_too)
      : function_(std::make_shared<Function>(std::move(function))),
        state_(detail::make_compiler(std::move(find), on_cpu_too)) {}

  std::shared_ptr<Function> function_;
  std::shared_ptr<detail::StepCompiler> state_;
  /// Empty between calls. Its memory serves again.
  std::vector<torch::Tensor> spare_list_;
};

namespace detail {
template <class Function>
inline constexpr bool spares_batch<CompiledStep<Function>> = true;
}  // namespace detail

}}  // namespace torchloop::v1

#if TORCHLOOP_DEFINITIONS
#include <torchloop/train/step_compiler.hpp>

namespace torchloop { inline namespace v1 { namespace detail {

TORCHLOOP_INLINE std::shared_ptr<StepCompiler> make_compiler(FindCapturer find, bool on_cpu_too) {
  return std::make_shared<StepCompiler>(std::move(find), on_cpu_too);
}

TORCHLOOP_INLINE void run_compiled(StepCompiler& compiler, Step& step, const StepCall& call) {
  compiler.run(step, call);
}

}}}  // namespace torchloop::v1::detail
#endif
