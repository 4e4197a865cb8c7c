#pragma once

#include <optional>
#include <torchloop/compile/trace.hpp>

namespace torchloop { inline namespace v1 { namespace detail {

/// Where a kernel finds a matrix. All is in elements.
struct Address {
  /// `base` is the number of a buffer, an executor's own memory, or `value` in every place.
  static constexpr std::int64_t scratch = -1, constant = -2;

  bool operator==(const Address&) const = default;

  std::int64_t base = constant;
  std::int64_t offset = 0;
  /// The strides.
  std::int64_t row = 0, column = 0;
  double value = 0;
  /// Of a buffer's elements. An operation converts them to its own type, with 1 for true.
  torch::Dtype dtype = at::kFloat;
};

/// A matrix in a buffer, or one that is all one number. Its operation knows its rows.
struct Region {
  static Region of(double value, std::int64_t columns = 1) { return {{.value = value}, columns}; }

  bool is_constant() const { return at.base == Address::constant; }
  std::size_t buffer() const { return static_cast<std::size_t>(at.base); }

  Address at{};
  std::int64_t columns = 1;
};

/// The widest matrix that a tile holds.
inline constexpr std::int64_t most_columns = 2048;

/// The columns of a region's buffer when that is cut into so many rows, or 0 where it cannot be.
inline std::int64_t width_of(const Region& region, const std::vector<Buffer>& buffers,
                             std::int64_t rows) {
  const auto row_bytes = rows * static_cast<std::int64_t>(c10::elementSize(region.at.dtype)),
             bytes = static_cast<std::int64_t>(buffers[region.buffer()].bytes);
  return bytes % row_bytes == 0 && bytes / row_bytes <= most_columns ? bytes / row_bytes : 0;
}

/// Whether each row of a region lies in the same row of its buffer. Tiles then never share memory.
inline bool follows_rows(const Region& region, std::int64_t width, std::int64_t rows) {
  return (region.at.row == width || rows == 1) &&
         region.at.offset + (region.columns - 1) * region.at.column < width;
}

using Dimensions = c10::SmallVector<std::size_t, 5>;

/// A view as a matrix of `columns`, with its dimensions taken in `order` from the innermost.
inline std::optional<Region> as_matrix(const View& view, const Dimensions& order,
                                       std::int64_t columns) {
  c10::SmallVector<std::pair<std::int64_t, std::int64_t>, 4> runs;  // sizes and strides
  for (const auto dimension : order) {
    const auto size = view.sizes[dimension], stride = view.strides[dimension];
    if (size == 1) continue;
    if (!runs.empty() && runs.back().first * runs.back().second == stride)
      runs.back().first *= size;
    else runs.emplace_back(size, stride);
  }
  if (runs.size() > 2 || (runs.size() == 2 && runs[0].first != columns)) return std::nullopt;
  const auto step = runs.empty() ? 0 : runs[0].second;
  return Region{
      {static_cast<std::int64_t>(view.buffer), view.offset,
       runs.size() == 2 ? runs[1].second : step * columns, columns == 1 ? 0 : step, 0, view.dtype},
      columns};
}

/// The dimensions from the last to the first.
inline Dimensions last_first(const View& view) {
  Dimensions order;
  for (auto dimension = view.sizes.size(); dimension-- > 0;) order.push_back(dimension);
  return order;
}

/// The dimensions as they lie in memory, from the innermost.
inline Dimensions memory_order(const View& view) {
  auto order = last_first(view);
  std::ranges::stable_sort(order, {},
                           [&](std::size_t dimension) { return view.strides[dimension]; });
  return order;
}

inline View broadcast(View view, const c10::DimVector& sizes) {
  view.strides.insert(view.strides.begin(), sizes.size() - view.sizes.size(), 0);
  view.sizes.insert(view.sizes.begin(), sizes.size() - view.sizes.size(), 1);
  for (std::size_t i = 0; i < sizes.size(); ++i) {
    if (view.sizes[i] != sizes[i]) view.strides[i] = 0;
  }
  view.sizes = sizes;
  return view;
}

}}}  // namespace torchloop::v1::detail
