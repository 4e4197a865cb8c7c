#pragma once

#include <torchloop/compile/formulas.hpp>
#include <variant>
#include <vector>

namespace torchloop { inline namespace v1 { namespace detail {

/// An operation that can be done on any of its rows without the others.
struct RowOp {
  enum class Kind : std::uint8_t {
    /// out = primitive(in...), for each element.
    map,
    /// out = in[0] * in[1], where all rows use the same matrix in[1].
    product,
    /// out = scale * in[0]^T * in[1], a sum over all rows.
    sum
  };

  /// Calls `visit(region, is_written, has_rows)`, for the inputs first. One that does not have the
  /// operation's rows is needed, or is complete, only as a whole.
  template <class Visit>
  void for_each_region(const Visit& visit) const {
    for (std::size_t i = 0; i < in.size(); ++i) {
      if (!in[i].is_constant()) visit(in[i], false, kind != Kind::product || i == 0);
    }
    visit(out, true, kind != Kind::sum);
  }

  Kind kind;
  torch::Dtype dtype;
  std::int64_t rows;
  Region out;
  std::array<Region, 3> in{};
  Primitive primitive = Primitive::copy;
  double scale = 1;
  /// The call that it is part of.
  const Node* source = nullptr;
};

/// Writes one recorded call as operations on rows. It chooses what the rows are, so that a call
/// continues on the rows of those that made its inputs.
class RowBuilder {
 public:
  /// A tensor, or a number.
  using Term = std::variant<double, View>;
  using Regions = std::vector<Region>;

  /// It adds its temporary buffers to `buffers`.
  explicit RowBuilder(std::vector<Buffer>& buffers) : buffers_(buffers) {}

  /// The operations since the last call, which are to be used if `keep`.
  std::vector<RowOp> take(bool keep) {
    auto ops = std::exchange(ops_, {});
    if (!keep) return {};
    rows_of_.resize(buffers_.size());
    for (const auto& op : ops) {
      rows_of_[op.out.buffer()] = op.kind == RowOp::Kind::sum ? 0 : op.rows;
      if (op.kind == RowOp::Kind::product) product_rows_ = op.rows;
    }
    return ops;
  }

  /// Whether those operations are one on each element, of inputs that no tile has.
  bool is_one_pass_over_memory() const {
    return ops_.size() == 1 && ops_[0].kind == RowOp::Kind::map &&
           std::ranges::none_of(ops_[0].in, [&](const Region& in) {
             return !in.is_constant() && in.buffer() < rows_of_.size() &&
                    rows_of_[in.buffer()] == ops_[0].rows;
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

  /// Without `out`, into a new buffer.
  Region map(Primitive primitive, std::array<Region, 3> in,
             const std::optional<Region>& out = std::nullopt) {
    return ops_
        .emplace_back(
            RowOp{RowOp::Kind::map, dtype_, rows_, out ? *out : temporary(columns_), in, primitive})
        .out;
  }

  Formula formula_on(const Regions& regions) {
    return {std::bind_front(&RowBuilder::map, this), regions};
  }

  bool copy(const View& to, const Term& from) {
    const auto regions = begin(to, {from}, /*writes=*/true);
    if (regions) map(Primitive::copy, {(*regions)[0]}, (*regions)[1]);
    return regions.has_value();
  }

  /// Fills `whole` with zeros, and its `part` with `from`.
  bool copy_into_zeros(const View& whole, const View& part, const View& from) {
    if (!copy(part, from)) return false;
    const auto width = width_of(buffers_[whole.buffer], dtype_, rows_);
    const Region all{{static_cast<std::int64_t>(whole.buffer), 0, width, 1}, width};
    if (width > columns_) ops_.insert(ops_.end() - 1, {RowOp::Kind::map, dtype_, rows_, all});
    return true;
  }

  /// out = scale * the sum of all that was begun on.
  void sum_all(Region in, const View& out, double scale) {
    if (columns_ > 1)
      in = ops_.emplace_back(
                   RowOp{RowOp::Kind::product, dtype_, rows_, temporary(1), {in, Region::of(1)}})
               .out;
    add_sum(in, Region::of(1), {{static_cast<std::int64_t>(out.buffer), out.offset}}, scale);
  }

  /// out = scale * the sum over the first `split` dimensions of `in` or, with `of_each_row`, over
  /// the others.
  bool sum_part(const View& in, std::size_t split, bool of_each_row, const View& out,
                double scale) {
    const auto rows = c10::multiply_integers(c10::IntArrayRef(in.sizes).slice(0, split));
    if (!pays(in, rows) || !start(in, rows)) return false;
    const auto matrix = as_matrix(in, last_first(in), columns_),
               result = as_matrix(out, last_first(out), 1);
    if (!matrix || !result || (of_each_row && !can_write(*result))) return false;
    if (of_each_row)
      ops_.push_back({RowOp::Kind::product, dtype_, rows_, *result, {*matrix, Region::of(scale)}});
    else add_sum(*matrix, Region::of(1), *result, scale);
    return true;
  }

  /// out = left * right + bias, where the bias may be missing.
  bool multiply(const View& left, const View& right, const View* bias, const View& out) {
    const auto height = left.sizes[0], depth = left.sizes[1], length = right.sizes[1];
    if (!is_row_major(out)) return false;
    const bool over_rows = bias == nullptr && sums_over_rows(left, right);
    dtype_ = out.dtype;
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
    if (bias != nullptr)
      map(Primitive::add, {matrix_of(out), matrix_of(broadcast(*bias, out.sizes))}, matrix_of(out));
    return true;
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
    return {{static_cast<std::int64_t>(view.buffer), view.offset, view.strides[0], view.strides[1]},
            view.sizes[1]};
  }

  /// The rows on which a view's buffer was written, or 0.
  std::int64_t rows_of(const View& view) const {
    return view.buffer < rows_of_.size() ? rows_of_[view.buffer] : 0;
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

  bool pays(const View& view, std::int64_t rows) const {
    return rows_of(view) == rows || view.numel() <= largest_alone || view.numel() <= 4 * rows;
  }

  /// The best first.
  std::vector<std::int64_t> row_choices(const View& shape, const std::vector<Term>& terms) const {
    std::vector<std::int64_t> choices;
    const auto order = memory_order(shape);
    const auto outermost = std::find_if(order.rbegin(), order.rend(),
                                        [&](std::size_t i) { return shape.sizes[i] > 1; });
    const auto first_size = outermost == order.rend() ? 1 : shape.sizes[*outermost];
    bool is_filled = true;
    for (const auto& term : terms) {
      const auto* view = std::get_if<View>(&term);
      if (view == nullptr || std::ranges::count(view->strides, 0) == std::ssize(view->strides))
        continue;
      is_filled = false;
      if (rows_of(*view) > 1 &&
          broadcast(*view, shape.sizes).strides[outermost == order.rend() ? 0 : *outermost] != 0)
        choices.push_back(rows_of(*view));
    }
    if (rows_of(shape) > 1) choices.push_back(rows_of(shape));
    if (is_filled && first_size == product_rows_) choices.push_back(first_size);
    choices.push_back(shape.numel());
    for (std::int64_t columns = 1; const auto dimension : order) {
      columns *= shape.sizes[dimension];
      if (pays(shape, shape.numel() / columns)) choices.push_back(shape.numel() / columns);
    }
    return choices;
  }

  bool start(const View& shape, std::int64_t rows) {
    dtype_ = shape.dtype;
    rows_ = rows;
    columns_ = shape.numel() / rows;
    return shape.numel() % rows == 0 && columns_ <= most_columns;
  }

  bool can_write(const Region& region) const {
    return follows_rows(region, width_of(buffers_[region.buffer()], dtype_, rows_), rows_);
  }

  Region temporary(std::int64_t columns) {
    buffers_.push_back(
        {Buffer::Kind::made, static_cast<std::size_t>(rows_ * columns) * c10::elementSize(dtype_)});
    return {{std::ssize(buffers_) - 1, 0, columns, 1}, columns};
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
  std::vector<std::int64_t> rows_of_;
  /// Those of the latest product, which are most likely the batch's.
  std::int64_t product_rows_ = 0;
  torch::Dtype dtype_ = at::kFloat;
  std::int64_t rows_ = 0, columns_ = 0;
};

}}}  // namespace torchloop::v1::detail
