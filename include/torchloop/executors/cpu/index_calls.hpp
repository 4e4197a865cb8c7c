#pragma once

#include <cstring>
#include <torchloop/compile/program.hpp>
#include <torchloop/compile/traced_call.hpp>
#include <torchloop/executors/cpu/direct_call.hpp>
#include <torchloop/executors/cpu/lane_targets.hpp>

namespace torchloop { inline namespace v1 { namespace detail {

// The kernels that go by indices: their check, and the rows of an embedding.

/// Calls `visit` on each element of a view of integers, in their order.
template <class Visit>
void for_each_index(const View& view, const std::int64_t* first, const Visit& visit,
                    std::size_t dimension = 0) {
  if (view.sizes.empty()) return visit(*first);
  for (std::int64_t i = 0, size = view.sizes[dimension], stride = view.strides[dimension]; i < size;
       ++i) {
    if (dimension + 1 == view.sizes.size()) visit(first[i * stride]);
    else for_each_index(view, first + i * stride, visit, dimension + 1);
  }
}

/// It throws what LibTorch would have.
template <class T>
void check_indices(const IndexCheck& check, void* const* bases) {
  const T* weights = first_of<T>(check.weights, bases);
  const auto stride = check.weights ? check.weights->strides[0] : 0;
  double total = 0;
  for_each_index(
      check.indices, first_of<std::int64_t>(check.indices, bases), [&](std::int64_t index) {
        if (index == check.ignored) return;
        const bool fits = index >= 0 && index < check.size;
        TORCH_CHECK_INDEX(fits || !check.ignored, "Target ", index, " is out of bounds.");
        TORCH_CHECK(fits, "index ", index, " is out of bounds for a dimension with size ",
                    check.size);
        total += weights != nullptr ? weights[index * stride] : 1;
      });
  if (check.total) *first_of<T>(check.total, bases) = static_cast<T>(total);
}

inline DirectCall check_call(const IndexCheck& check) {
  return std::bind_front(check.total && check.total->dtype == at::kDouble ? check_indices<double>
                                                                          : check_indices<float>,
                         check);
}

/// The rows of a table by their indices or, `Backward`, the sums of rows into a table.
template <class T, bool Backward>
void look_rows_up(const View& table, const View& indices, const View& rows, std::int64_t padding,
                  void* const* bases) {
  const auto width = table.sizes[1];
  T *all = first_of<T>(table, bases), *row = first_of<T>(rows, bases);
  if (Backward) std::fill_n(all, table.numel(), 0);
  for_each_index(indices, first_of<std::int64_t>(indices, bases), [&](std::int64_t index) {
    TORCH_CHECK_INDEX(index >= 0 && index < table.sizes[0], "index out of range in self");
    if (!Backward) std::copy_n(all + index * width, width, row);
    else if (index != padding) lane_kernels(table.dtype).add_to(all + index * width, row, width);
    row += width;
  });
}

/// Empty for any other call than an embedding's, forward or backward.
inline DirectCall embedding_call(const TracedCall& call) {
  const bool is_backward = call.name() == "embedding_dense_backward";
  if (!is_backward && call.name() != "embedding" &&
      !(call.name() == "index_select" && call.integer(1) == 0))
    return {};
  const auto *table = is_backward ? call.result() : call.view(0),
             *rows = is_backward ? call.view(0) : call.result(),
             *indices = call.view(call.name() == "index_select" ? 2 : 1);
  const auto is_plain = [](const View* view) {
    return view != nullptr && view->is_contiguous() && !view->negated && view->numel() > 0;
  };
  // LibTorch's threads are the faster on much memory.
  if (!is_plain(table) || !is_plain(rows) || table->sizes.size() != 2 ||
      indices->dtype != at::kLong || rows->numel() > 1 << 20 ||
      (is_backward && (call.constant(4).toBool() || table->numel() > 1 << 22)) ||
      (table->dtype != at::kFloat && table->dtype != at::kDouble))
    return {};
  const auto kernel =
      table->dtype == at::kFloat
          ? (is_backward ? look_rows_up<float, true> : look_rows_up<float, false>)
          : (is_backward ? look_rows_up<double, true> : look_rows_up<double, false>);
  return std::bind_front(kernel, *table, *indices, *rows, is_backward ? call.integer(3) : -1);
}

}}}  // namespace torchloop::v1::detail
