#pragma once

#include <torchloop/runtime/runtime.hpp>
#include <type_traits>
#include <vector>

namespace torchloop { inline namespace v1 {

namespace detail {

template <class Data>
auto in_source_order(Data& data) {
  if constexpr (is_loader<Data>) {
    auto loader = *Access::state(data);
    loader.options.shuffle = loader.options.drop_last = false;
    return loader.open(0, 0, {});
  } else {
    return portions_of_range(range_in(data), 0);
  }
}

/// A model takes the batch's first tensor, and any other function the whole batch.
template <class Function, class B>
auto output_of(Function& function, B batch) {
  if constexpr (!is_instance<std::remove_const_t<Function>, Model>) {
    return function(std::move(batch));
  } else if constexpr (Unstacked<B>) {
    return function(stack_samples(std::move(batch)).data);
  } else {
    return function(slots_of(batch).at(0));
  }
}

}  // namespace detail

/// The outputs for all of `data`, joined on the CPU, in eval mode. A `Loader` is read whole and in
/// its source's order, on every process. `net` is a model, which gets each batch's first tensor,
/// or a function of the whole batch.
template <class Function, detail::BatchRange Data>
auto predict(const Runtime& runtime, Function net, Data&& data) {
  const auto scope = runtime.evaluating();
  std::vector<decltype(detail::output_of(net, std::declval<detail::BatchOf<Data>>()))> outputs;
  for (const auto next = detail::on_device(detail::in_source_order(data), runtime.device());
       auto portion = next();) {
    outputs.push_back(
        detail::to_device(detail::output_of(net, std::move(portion->batch)), torch::kCPU));
  }
  detail::require(!outputs.empty(), "predict: the data has no batches");
  return detail::join_batches(std::move(outputs), [](const auto& parts) { return at::cat(parts); });
}

}}  // namespace torchloop::v1
