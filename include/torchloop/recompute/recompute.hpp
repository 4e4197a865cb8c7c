#pragma once

#include <torch/utils.h>

#include <concepts>
#include <functional>
#include <optional>
#include <torchloop/core/batch_operations.hpp>
#include <torchloop/core/definitions.hpp>
#include <tuple>
#include <vector>

namespace torchloop { inline namespace v1 {

namespace detail {
/// Calls `first` now, and `again`, on the same inputs, when a backward pass needs what it saved.
/// Both return the results that must be the same.
void run_to_recompute(
    const std::vector<torch::Tensor>& inputs,
    const std::function<std::vector<torch::Tensor>()>& first,
    std::function<std::vector<torch::Tensor>(const std::vector<torch::Tensor>&)> again);
}  // namespace detail

/// Returns `function(inputs...)`, but keeps only the inputs for the backward pass, which runs a
/// copy of the function again. So it must capture by value whatever may be gone or changed by then.
template <std::copy_constructible Function, BatchLike... Inputs>
  requires BatchLike<std::invoke_result_t<Function&, Inputs&...>>
auto recompute(Function function, Inputs... inputs) {
  if (!torch::GradMode::is_enabled()) return function(inputs...);
  std::tuple<Inputs...> given(inputs...);
  std::vector<torch::Tensor> tensors;
  detail::for_each_slot(
      given, [&](torch::Tensor& tensor) { tensors.push_back(std::exchange(tensor, {})); });
  auto again = [function, given](const std::vector<torch::Tensor>& saved) {
    auto arguments = given;
    auto next = saved.begin();
    detail::for_each_slot(arguments, [&](torch::Tensor& tensor) { tensor = *next++; });
    auto fresh = function;
    auto repeated = std::apply(fresh, arguments);
    return detail::slots_of(repeated);
  };
  std::optional<std::decay_t<decltype(function(inputs...))>> result;
  detail::run_to_recompute(
      tensors, [&] { return detail::slots_of(result.emplace(function(inputs...))); },
      std::move(again));
  // NOLINTNEXTLINE(bugprone-unchecked-optional-access): the first run has set it
  return *std::move(result);
}

}}  // namespace torchloop::v1

#if TORCHLOOP_DEFINITIONS

#include <torchloop/recompute/recomputation.hpp>

namespace torchloop { inline namespace v1 { namespace detail {

TORCHLOOP_INLINE void run_to_recompute(const Tensors& inputs, const std::function<Tensors()>& first,
                                       Recomputation::Work again) {
  std::make_shared<Recomputation>(inputs, std::move(again))->run_first(inputs, first);
}

}}}  // namespace torchloop::v1::detail

#endif
