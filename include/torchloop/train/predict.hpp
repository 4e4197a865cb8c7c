#pragma once

#include <torchloop/runtime/runtime.hpp>
#include <type_traits>
#include <vector>

namespace torchloop { inline namespace v1 {

namespace detail {

/// A stream of the data's own batch type, in which a `Loader` has all its samples in their order.
template <class Data>
auto in_source_order(Data& data) {
  if constexpr (is_loader<Data>) {
    auto options = Access::state(data)->options;
    options.shuffle = options.drop_last = false;
    options.weights = {};
    const std::remove_cvref_t<Data> ordered(Access::state(data)->source, options);
    return stream_of<BatchOf<Data>>(ordered);
  } else {
    return stream_of<BatchOf<Data>>(data);
  }
}

/// Hands `use` every batch on the device, whatever other processes do.
void read_alone(BatchStream& data, torch::Device device,
                c10::function_ref<void(const AnyBatch&)> use);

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
template <class Function, BatchRange Data>
auto predict(const Runtime& runtime, Function net, Data&& data) {
  const auto scope = runtime.evaluating();
  std::vector<decltype(detail::output_of(net, std::declval<detail::BatchOf<Data>>()))> outputs;
  auto stream = detail::in_source_order(data);
  detail::read_alone(stream, runtime.device(), [&](const detail::AnyBatch& batch) {
    outputs.push_back(
        detail::map_tensors(detail::output_of(net, std::move(batch.as<detail::BatchOf<Data>>())),
                            [](const torch::Tensor& tensor) { return tensor.detach().cpu(); }));
  });
  detail::require(!outputs.empty(), "predict: the data has no batches");
  return detail::join_batches(std::move(outputs), [](const auto& parts) { return at::cat(parts); });
}

}}  // namespace torchloop::v1

#if TORCHLOOP_DEFINITIONS

#include <torchloop/runtime/device_batches.hpp>

namespace torchloop { inline namespace v1 { namespace detail {

TORCHLOOP_INLINE void read_alone(BatchStream& data, torch::Device device,
                                 c10::function_ref<void(const AnyBatch&)> use) {
  for (DeviceBatches batches(data, {}, device, Collectives({}, nullptr));
       const auto batch = batches.next();) {
    use(*batch);
  }
}

}}}  // namespace torchloop::v1::detail

#endif
