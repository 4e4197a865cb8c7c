#pragma once

#include <ATen/EmptyTensor.h>
#include <torch/utils.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <torchloop/core/batch.hpp>
#include <torchloop/core/failure.hpp>
#include <vector>

namespace torchloop { inline namespace v1 { namespace detail {

template <BatchLike B, class Function>
B map_tensors(B batch, const Function& function) {
  for_each_tensor(batch, [&](torch::Tensor& tensor) { tensor = function(tensor); });
  return batch;
}

template <BatchLike B>
std::vector<torch::Tensor> slots_of(B& batch) {
  std::vector<torch::Tensor> slots;
  for_each_slot(batch, [&](const torch::Tensor& tensor) { slots.push_back(tensor); });
  return slots;
}

template <BatchLike B>
B with_slots(B batch, const std::vector<torch::Tensor>& slots) {
  std::size_t count = 0;
  for_each_slot(batch, [&](torch::Tensor& tensor) {
    if (count < slots.size()) tensor = slots[count];
    ++count;
  });
  // Only the default batch may be short: data for `predict` has no target.
  require(count == slots.size() || (std::same_as<B, Batch> && slots.size() == 1),
          "batch: the data has ", slots.size(), " tensors, but the batch type has ", count);
  return batch;
}

/// A batch of saved tensors. Its other members have their default values.
template <BatchLike B>
B from_slots(const std::vector<torch::Tensor>& slots) {
  if constexpr (std::same_as<B, std::vector<torch::Tensor>>) return slots;
  else return with_slots(B{}, slots);
}

/// The length of the first tensor that has a dimension.
template <BatchLike B>
std::int64_t sample_count(B& batch) {
  std::int64_t count = -1;
  for_each_tensor(batch, [&](const torch::Tensor& tensor) {
    if (count < 0 && tensor.dim() > 0) count = tensor.size(0);
  });
  return count < 0 ? 1 : count;
}

template <BatchLike B>
B slice_batch(B batch, std::int64_t samples, std::int64_t first, std::int64_t count) {
  return map_tensors(std::move(batch), [&](const torch::Tensor& tensor) {
    if (tensor.dim() == 0) return tensor;
    require(tensor.size(0) == samples, "micro_batch: a batch of ", samples,
            " samples has a tensor of shape ", tensor.sizes(), ", which cannot be sliced with it");
    return tensor.narrow(0, first, count);
  });
}

/// Joins the parts' tensors, slot by slot, with `join(std::vector<torch::Tensor>)`.
template <BatchLike B, class Join>
B join_batches(std::vector<B> parts, const Join& join) {
  std::vector<std::vector<torch::Tensor>> columns(slots_of(parts.front()).size());
  for (auto& part : parts) {
    auto slots = slots_of(part);
    require(slots.size() == columns.size(), "batch: cannot join parts of ", columns.size(),
            " and of ", slots.size(), " tensors");
    for (std::size_t i = 0; i < slots.size(); ++i) {
      require(columns[i].empty() || columns[i].front().defined() == slots[i].defined(),
              "batch: tensor ", i, " is defined in some parts only");
      columns[i].push_back(std::move(slots[i]));
    }
  }
  std::vector<torch::Tensor> joined;
  joined.reserve(columns.size());
  for (const auto& column : columns) {
    joined.push_back(column.front().defined() ? join(column) : torch::Tensor());
  }
  return with_slots(std::move(parts.front()), joined);
}

/// Whether copying its bytes is all that copying it takes. For a small sample, that is several
/// times as fast as an operation through the dispatcher.
inline bool is_plain_memory(const torch::Tensor& tensor) {
  return tensor.is_cpu() && tensor.layout() == torch::kStrided && !tensor.is_quantized() &&
         tensor.is_contiguous() && !tensor.requires_grad() && !tensor.is_conj() &&
         !tensor.is_neg() && tensor.numel() > 0;
}

/// Replaces the tensor by a copy, where anything else refers to its memory. A copy keeps the layout
/// of a dense tensor, and its graph. A parameter stays, since autograd guards it.
inline void make_private(torch::Tensor& tensor) {
  const bool alone = tensor.use_count() == 1 && tensor.has_storage() &&
                     tensor.storage().use_count() == 1 && tensor.storage().resizable();
  if (alone || (tensor.requires_grad() && tensor.is_leaf() && !tensor.is_view())) return;
  const auto given = std::move(tensor);
  // A large one is worth LibTorch's threads.
  if (is_plain_memory(given) && given.nbytes() < 1 << 18) {
    tensor = at::detail::empty_strided_cpu(given.sizes(), given.strides(), given.scalar_type());
    std::memcpy(tensor.data_ptr(), given.const_data_ptr(), given.nbytes());
  } else {
    const torch::AutoGradMode with_graph(given.requires_grad());
    tensor = given.clone();
  }
}

/// The tensors have one shape.
inline torch::Tensor stacked(const std::vector<torch::Tensor>& column) {
  const auto& first = column.front();
  const auto is_plain = [&](const torch::Tensor& tensor) {
    return tensor.dtype() == first.dtype() && is_plain_memory(tensor);
  };
  if (!std::ranges::all_of(column, is_plain)) return at::stack(column);
  auto shape = first.sizes().vec();
  shape.insert(shape.begin(), std::ssize(column));
  auto all = at::empty(shape, first.options());
  for (std::size_t i = 0; i < column.size(); ++i) {
    std::memcpy(static_cast<char*>(all.data_ptr()) + i * first.nbytes(), column[i].const_data_ptr(),
                first.nbytes());
  }
  return all;
}

template <BatchLike B>
B stack_samples(std::vector<B> samples) {
  require(!samples.empty(), "batch: there are no samples to stack");
  return join_batches(std::move(samples), [](const std::vector<torch::Tensor>& column) {
    for (const auto& tensor : column) {
      require(tensor.sizes() == column.front().sizes(), "batch: cannot stack samples of shapes ",
              column.front().sizes(), " and ", tensor.sizes(),
              "; give the source a collate() that pads them");
    }
    return stacked(column);
  });
}

/// A LibTorch loader without the `Stack` transform gives its samples one by one.
template <class T>
concept Unstacked =
    is_instance<T, std::vector> && is_instance<typename T::value_type, torch::data::Example>;

template <BatchLike To, BatchLike From>
To convert_batch(From batch) {
  if constexpr (std::convertible_to<From, To>) return batch;
  else if constexpr (Unstacked<From>) return convert_batch<To>(stack_samples(std::move(batch)));
  else return with_slots(To{}, slots_of(batch));
}

}}}  // namespace torchloop::v1::detail
