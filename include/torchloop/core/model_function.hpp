#pragma once

#include <functional>
#include <torchloop/core/batch_operations.hpp>
#include <torchloop/core/modes.hpp>
#include <torchloop/core/weights.hpp>

namespace torchloop { inline namespace v1 { namespace detail {

using ModelFunction = std::function<Tensors(const Tensors&)>;

template <class Result>
Tensors tensors_in(Result result) {
  static_assert(BatchLike<Result>,
                "the model must return a tensor, or a tuple, vector, map or batch of tensors");
  auto tensors = slots_of(result);
  std::erase_if(tensors, [](const torch::Tensor& tensor) { return !tensor.defined(); });
  return tensors;
}

/// Calls `function` with the tensors as its arguments or, if it takes no such call, as a vector.
template <class Function, class... Given>
Tensors call_with_tensors(Function& function, const Tensors& inputs, const Given&... given) {
  constexpr std::size_t count = sizeof...(Given), most_arguments = 6;
  if constexpr (count > 0 && std::invocable<Function&, const Given&...>) {
    if (inputs.size() == count) return tensors_in(function(given...));
  }
  if constexpr (count < most_arguments) {
    if (count < inputs.size()) return call_with_tensors(function, inputs, given..., inputs[count]);
  }
  if constexpr (std::invocable<Function&, const Tensors&> &&
                !std::invocable<Function&, torch::Tensor>)
    return tensors_in(function(inputs));
  else
    fail("the example has ", inputs.size(),
         " tensors, and the model cannot be called with that many");
}

/// A module's `forward`, with all its outputs. The module must outlive the result.
template <std::derived_from<torch::nn::Module> Module>
ModelFunction forward_of(Module& module) {
  return [&module](const Tensors& inputs) {
    if constexpr (std::derived_from<Module, LoadedModule>) {
      return module.forward(inputs);
    } else {
      // As copies, since `Sequential` tells a tensor from a reference to one.
      const auto forward =
          [&module](auto... given) -> decltype(module.forward(std::move(given)...)) {
        return module.forward(std::move(given)...);
      };
      return call_with_tensors(forward, inputs);
    }
  };
}

}}}  // namespace torchloop::v1::detail
