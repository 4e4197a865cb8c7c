#pragma once

#include <torchloop/compile/row_op.hpp>
#include <variant>
#include <vector>

namespace torchloop { inline namespace v1 { namespace detail {

/// Writes one recorded call as operations on rows. It chooses what the rows are, so that a call
/// continues on the rows of those that made its inputs.
class RowBuilder {
 public:
  /// A tensor, or a number.
  using Term = std::variant<double, View>;
  using Regions = std::vector<Region>;

  /// It adds its temporary buffers to `buffers`.
  explicit RowBuilder(std::vector<Buffer>& buffers) : buffers_(buffers) {}

  /// Starts on a call that computes in `dtype`.
  void compute_in(torch::Dtype dtype) {
    dtype_ = dtype;
    first_temporary_ = buffers_.size();
  }

  torch::Dtype dtype() const { return dtype_; }

  /// That of the operation which wrote a view's buffer, or else of the latest product.
  torch::Dtype dtype_behind(const View& view) const {
    return rows_of(view) > 0 ? origins_[view.buffer].dtype : product_dtype_;
  }

  /// The operations since `compute_in`, which are to be used if `keep`.
  std::vector<RowOp> take(bool keep) {
    auto ops = std::exchange(ops_, {});
    if (!keep) return {};
    origins_.resize(buffers_.size());
    for (const auto& op : ops) {
      origins_[op.out.buffer()] = {op.kind == RowOp::Kind::sum ? 0 : op.rows, op.dtype};
      if (op.kind == RowOp::Kind::product)
        std::tie(product_rows_, product_dtype_) = std::pair(op.rows, op.dtype);
    }
    return ops;
  }

  /// Whether those operations are one on each element, of inputs that no tile has.
  bool is_one_pass_over_memory() const {
    return ops_.size() == 1 && ops_[0].kind == RowOp::Kind::map &&
           std::ranges::none_of(ops_[0].in, [&](const Region& in) {
             return !in.is_constant() && in.buffer() < origins_.size() &&
                    origins_[in.buffer()].rows == ops_[0].rows;
           });
  }

  /// Begins on the elements of `shape`, and returns the terms as matrices over them, or nothing.
  /// With `writes`, the last one is `shape` itself, as a result.
  std::optional<Regions> begin(const View& shape, const std::vector<Term>& terms, bool writes) {
    const auto order = memory_order(shape);
    for (const auto rows : row_choices(shape, terms)) {
      if (!start(shape, rows)) continue;
      Regions regions;
      for (const auto& term : terms) {
        const auto* view = std::get_if<View>(&term);
        const auto region = view != nullptr
                                ? as_matrix(broadcast(*view, shape.sizes), order, columns_)
                                : Region::of(std::get<double>(term), columns_);
        if (region) regions.push_back(*region);
      }
      if (regions.size() < terms.size()) continue;
      if (!writes) return regions;
      if (const auto out = as_matrix(shape, order, columns_); out && can_write(*out))
        return regions.push_back(*out), regions;
    }
    return std::nullopt;
  }

  /// Begins on rows that are each the dimensions of `shape` from `split` on.
  bool begin_rows(const View& shape, std::size_t split) {
    return start(shape, c10::multiply_integers(c10::IntArrayRef(shape.sizes).slice(0, split)));
  }

  /// After `begin_rows`: a view that has as many rows, or with `is_shared` one that is a single
  /// row.
  std::optional<Region> as_rows(const View& view, bool is_shared = false) const {
    if (!is_shared && view.numel() % rows_ != 0) return std::nullopt;
    auto region = as_matrix(view, last_first(view), view.numel() / (is_shared ? 1 : rows_));
    if (region && is_shared) region->at.row = 0;
    return region;
  }

  /// 0, 1, 2 and so on, in each row.
  Region column_numbers() {
    const auto numbers = at::arange(columns_, dtype_);
    buffers_.push_back({Buffer::Kind::constant, numbers.nbytes(), numbers.storage()});
    return {{std::ssize(buffers_) - 1, 0, 0, 1, 0, dtype_}, columns_};
  }

  /// Into a new buffer. An input of one column stands in each of the others' columns.
  Region map(Primitive primitive, std::array<Region, 3> in) {
    std::int64_t columns = 1;
    for (auto& one : in) {
      if (one.columns == 1) one.at.column = 0;
      if (one.at.column != 0) columns = std::max(columns, one.columns);
    }
    for (auto& one : in) one.columns = columns;
    return ops_
        .emplace_back(RowOp{RowOp::Kind::map, dtype_, rows_, temporary(columns), in, primitive})
        .out;
  }

  /// `in` counts as having all the columns that were begun on.
  Region reduce(Primitive primitive, Region in, double scale = 1) {
    if (columns_ == 1) return scale == 1 ? in : map(Primitive::multiply, {in, Region::of(scale)});
    if (in.columns == 1)
      in = {{in.at.base, in.at.offset, in.at.row, 0, in.at.value, in.at.dtype}, columns_};
    return ops_
        .emplace_back(
            RowOp{RowOp::Kind::reduce, dtype_, rows_, temporary(1), {in}, primitive, scale})
        .out;
  }

  /// Has `value` end up in `out`. It is not to be used after that, but `out` may be.
  bool give(Region value, const Region& out) {
    if (!can_write(out)) return false;
    if (!ops_.empty() && !value.is_constant() && value.buffer() >= first_temporary_ &&
        ops_.back().out.at.base == value.at.base && value.columns == out.columns) {
      ops_.back().out = out;
      return true;
    }
    if (value.columns == 1) value.at.column = 0;
    value.columns = out.columns;
    ops_.push_back({RowOp::Kind::map, dtype_, rows_, out, {value}});
    return true;
  }

  bool copy(const View& to, const Term& from) {
    const auto regions = begin(to, {from}, /*writes=*/true);
    return regions && give((*regions)[0], (*regions)[1]);
  }

  /// Fills `whole` with zeros, and its `part` with `from`.
  bool copy_into_zeros(const View& whole, const View& part, const View& from) {
    if (!copy(part, from)) return false;
    const auto width = width_of(ops_.back().out, buffers_, rows_);
    const Region all{{static_cast<std::int64_t>(whole.buffer), 0, width, 1, 0, whole.dtype}, width};
    if (width > columns_) ops_.insert(ops_.end() - 1, {RowOp::Kind::map, dtype_, rows_, all});
    return true;
  }

  /// out = scale * the sum of all that was begun on.
  void sum_all(const Region& in, const View& out, double scale) {
    sum_over_rows(reduce(Primitive::add, in), out, scale);
  }

  /// `out` has an element for each column of `in`.
  bool sum_over_rows(const Region& in, const View& out, double scale = 1) {
    const auto result = as_matrix(out, last_first(out), 1);
    if (!result || out.dtype != dtype_ || out.numel() != in.columns) return false;
    add_sum(in, Region::of(1), *result, scale);
    return true;
  }

  /// The rows on which a view's buffer was written, or 0.
  std::int64_t rows_of(const View& view) const {
    return view.buffer < origins_.size() ? origins_[view.buffer].rows : 0;
  }

  /// Whether it gains to bring a view into tiles of so many rows.
  bool pays(const View& view, std::int64_t rows) const {
    return rows_of(view) == rows || (rows == product_rows_ && view.is_contiguous()) ||
           view.numel() <= largest_alone || view.numel() <= 4 * rows;
  }

  /// out = left * right + bias, where the bias may be missing.
  bool multiply(const View& left, const View& right, const View* bias, const View& out) {
    const auto height = left.sizes[0], depth = left.sizes[1], length = right.sizes[1];
    if (!is_row_major(out)) return false;
    const bool over_rows = bias == nullptr && sums_over_rows(left, right);

    rows_ = over_rows ? depth : height;
    columns_ = length;
    const auto other = over_rows ? height : depth;
    // A tile goes through the whole matrix, so that must stay in the cache, and serve enough rows.
    if (std::max(other, length) > most_columns ||
        other * length > largest_matrix / (rows_ < 8 ? 16 : 1))
      return false;
    if (over_rows) {
      auto transposed = matrix_of(left);
      std::swap(transposed.at.row, transposed.at.column);
      transposed.columns = height;
      add_sum(transposed, matrix_of(right), matrix_of(out), 1);
      return true;
    }
    if (!can_write(matrix_of(out))) return false;
    ops_.push_back(
        {RowOp::Kind::product, dtype_, rows_, matrix_of(out), {matrix_of(left), matrix_of(right)}});
    return bias == nullptr ||
           give(map(Primitive::add, {matrix_of(out), matrix_of(broadcast(*bias, out.sizes))}),
                matrix_of(out));
  }

 private:
  static constexpr std::int64_t largest_matrix = 1 << 17;
  /// Past so many elements, bringing a matrix into tiles costs more than a call of LibTorch does.
  static constexpr std::int64_t largest_alone = 1 << 14;

  static bool is_row_major(const View& matrix) {
    return (matrix.sizes[1] == 1 || matrix.strides[1] == 1) &&
           (matrix.sizes[0] == 1 || matrix.strides[0] >= matrix.sizes[1]);
  }

  static Region matrix_of(const View& view) {
    return {{static_cast<std::int64_t>(view.buffer), view.offset, view.strides[0], view.strides[1],
             0, view.dtype},
            view.sizes[1]};
  }

  /// As a weight's gradient does, whose left side is a transposed batch.
  bool sums_over_rows(const View& left, const View& right) const {
    const auto height = left.sizes[0], depth = left.sizes[1];
    if (depth == 1) return false;
    if (height == 1)
      return rows_of(left) == depth || rows_of(right) == depth ||
             (depth >= 16 && is_row_major(right));
    return (left.strides[0] == 1 && left.strides[1] > 1) ||
           (rows_of(right) == depth && !is_row_major(left));
  }

  /// The best first.
  std::vector<std::int64_t> row_choices(const View& shape, const std::vector<Term>& terms) const {
    std::vector<std::int64_t> choices;
    const auto order = memory_order(shape);
    const auto outermost = std::find_if(order.rbegin(), order.rend(),
                                        [&](std::size_t i) { return shape.sizes[i] > 1; });
    const auto first_size = outermost == order.rend() ? 1 : shape.sizes[*outermost];
    bool is_filled = true, reads_weights = false;
    for (const auto& term : terms) {
      const auto* view = std::get_if<View>(&term);
      if (view == nullptr || std::ranges::count(view->strides, 0) == std::ssize(view->strides))
        continue;
      is_filled = false;
      reads_weights |= buffers_[view->buffer].kind == Buffer::Kind::external;
      if (rows_of(*view) == 1
              ? view->numel() == shape.numel()
              : rows_of(*view) > 1 &&
                    broadcast(*view, shape.sizes)
                            .strides[outermost == order.rend() ? 0 : *outermost] != 0)
        choices.push_back(rows_of(*view));
    }
    if (rows_of(shape) > 1) choices.push_back(rows_of(shape));
    // What no tile has made, such as noise or a mask, most likely goes on to the batch's rows.
    const bool is_new = buffers_[shape.buffer].kind == Buffer::Kind::made &&
                        shape.numel() <= 4 * largest_alone && !reads_weights;
    if ((is_filled || is_new) && first_size == product_rows_) choices.push_back(first_size);
    choices.push_back(shape.numel());
    for (std::int64_t columns = 1; const auto dimension : order) {
      columns *= shape.sizes[dimension];
      if (pays(shape, shape.numel() / columns)) choices.push_back(shape.numel() / columns);
    }
    return choices;
  }

  bool start(const View& shape, std::int64_t rows) {
    rows_ = rows;
    columns_ = shape.numel() / rows;
    return shape.numel() % rows == 0 && columns_ <= most_columns;
  }

  bool can_write(const Region& region) const {
    return follows_rows(region, width_of(region, buffers_, rows_), rows_);
  }

  Region temporary(std::int64_t columns) {
    buffers_.push_back(
        {Buffer::Kind::made, static_cast<std::size_t>(rows_ * columns) * c10::elementSize(dtype_)});
    return {{std::ssize(buffers_) - 1, 0, columns, 1, 0, dtype_}, columns};
  }

  void add_sum(const Region& left, const Region& right, const Region& out, double scale) {
    ops_.push_back({.kind = RowOp::Kind::sum,
                    .dtype = dtype_,
                    .rows = rows_,
                    .out = out,
                    .in = {left, right},
                    .scale = scale});
  }

  std::vector<Buffer>& buffers_;
  std::vector<RowOp> ops_;
  /// For each buffer, what the operation that last wrote it had.
  struct Origin {
    std::int64_t rows = 0;
    torch::Dtype dtype = at::kFloat;
  };
  std::vector<Origin> origins_;
  std::size_t first_temporary_ = 0;
  /// Those of the latest product, which are most likely the batch's.
  std::int64_t product_rows_ = 0;
  torch::Dtype product_dtype_ = at::kFloat, dtype_ = at::kFloat;
  std::int64_t rows_ = 0, columns_ = 0;
};

}}}  // namespace torchloop::v1::detail
