#pragma once

#include <cstdint>
#include <torchloop/core/access.hpp>
#include <torchloop/core/batch_operations.hpp>
#include <torchloop/data/identity.hpp>
#include <torchloop/data/order.hpp>

namespace torchloop { inline namespace v1 {

/// A source whose samples are the rows of some tensors, on any device. Made by `tensors`.
template <BatchLike B>
class TensorSource {
 public:
  /// Takes all the data as one batch, whose tensors have the same number of rows.
  explicit TensorSource(B data) : state_{std::move(data)} {
    state_.size = detail::sample_count(state_.data);
    bool any = false;
    detail::for_each_tensor(state_.data, [&](const torch::Tensor& tensor) {
      detail::require(tensor.dim() > 0, "tensors: a scalar has no rows");
      detail::require(tensor.size(0) == size(), "tensors: the first tensor has ", size(),
                      " rows, but another has shape ", tensor.sizes());
      any = true;
    });
    detail::require(any, "tensors: no tensor is defined");
  }

  /// The number of rows.
  std::int64_t size() const { return state_.size; }

  /// One row of each tensor.
  B get(std::int64_t index, const torch::Generator&) const {
    const auto row =
        state_.rows.defined() ? state_.rows[index].template item<std::int64_t>() : index;
    return detail::map_tensors(state_.data,
                               [&](const torch::Tensor& tensor) { return tensor[row]; });
  }

 private:
  friend detail::Access;

  struct {
    B data;
    std::int64_t size = 0;
    /// In a subset, its rows of `data`.
    torch::Tensor rows{};
  } state_;
};

/// A source over `columns`, which become the tensors of a `B` in order.
template <BatchLike B = Batch, std::same_as<torch::Tensor>... Columns>
TensorSource<B> tensors(const torch::Tensor& first, const Columns&... columns) {
  static_assert(!std::same_as<B, Batch> || sizeof...(Columns) < 2,
                "tl::Batch has two tensors; name a batch type for more: tl::tensors<MyBatch>(...)");
  return TensorSource<B>(detail::with_slots(B{}, {first, columns...}));
}

namespace detail {

/// Its columns, and then a subset's rows.
template <class B>
std::vector<torch::Tensor> tensors_of(const TensorSource<B>& source) {
  auto state = Access::state(source);
  auto all = slots_of(state.data);
  all.push_back(state.rows);
  return all;
}

/// Reads whole batches of a `TensorSource`: one gather a tensor, or a slice when unshuffled.
template <class B>
struct TensorRows {
  TensorRows(const TensorSource<B>& source, EpochOrder given)
      : data(Access::state(source).data), order(std::move(given)) {
    if (const auto& rows = Access::state(source).rows; rows.defined()) {
      order.table = order.table.defined() ? rows.index_select(0, order.table)
                    : order.computed_size > 0
                        ? rows.index_select(0, order.indices(0, source.size()))
                        : rows;
      order.computed_size = 0;
    }
    if (!order.table.defined()) return;
    for_each_tensor(data, [&](const torch::Tensor& tensor) {
      // The order goes to each device once an epoch, and not once a batch.
      const bool reuse = !orders.empty() && orders.back().device() == tensor.device();
      orders.push_back(reuse ? orders.back() : order.table.to(tensor.device()));
    });
  }

  B operator()(std::int64_t first, std::int64_t count) const {
    std::size_t column = 0;
    const auto computed = order.computed_size > 0 ? order.indices(first, count) : torch::Tensor();
    return map_tensors(data, [&](const torch::Tensor& tensor) {
      if (computed.defined()) return tensor.index_select(0, computed.to(tensor.device()));
      if (orders.empty()) return tensor.narrow(0, first, count);
      return tensor.index_select(0, orders[column++].narrow(0, first, count));
    });
  }

  B data;
  EpochOrder order;
  std::vector<torch::Tensor> orders;
};

}  // namespace detail

}}  // namespace torchloop::v1
