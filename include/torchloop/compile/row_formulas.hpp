#pragma once

#include <map>
#include <string_view>
#include <torchloop/compile/program.hpp>
#include <torchloop/compile/row_value.hpp>
#include <torchloop/compile/traced_call.hpp>

namespace torchloop { inline namespace v1 { namespace detail {

/// The operators that work along a tensor's last dimensions: softmax, LayerNorm, and those that
/// pick a column. Each row of those dimensions is a row of the tiles.
class RowFormulas {
 public:
  using Write = bool (RowFormulas::*)();

  static Write named(std::string_view name) {
    static const std::map<std::string_view, Write> all{
        {"_softmax", &RowFormulas::softmax},
        {"_log_softmax", &RowFormulas::softmax},
        {"_softmax_backward_data", &RowFormulas::softmax_backward},
        {"_log_softmax_backward_data", &RowFormulas::softmax_backward},
        {"native_layer_norm", &RowFormulas::layer_norm},
        {"native_layer_norm_backward", &RowFormulas::layer_norm_backward},
        {"nll_loss_forward", &RowFormulas::likelihood},
        {"nll_loss_backward", &RowFormulas::likelihood_backward},
        {"gather", &RowFormulas::gather},
        {"scatter_add", &RowFormulas::scatter_add},
        {"amax", &RowFormulas::extreme},
        {"amin", &RowFormulas::extreme},
        {"argmax", &RowFormulas::extreme},
        {"argmin", &RowFormulas::extreme},
        {"max", &RowFormulas::extreme},
        {"min", &RowFormulas::extreme}};
    const auto found = all.find(name);
    return found == all.end() ? nullptr : found->second;
  }

  RowFormulas(const TracedCall& call, RowBuilder& rows) : call_(call), rows_(rows) {}

  bool write(Write how) { return (this->*how)() && fits_; }

  /// What must be checked before its operations run.
  std::optional<IndexCheck> check;

 private:
  /// Whether no dimension after this one has more than one element.
  bool begin_along(const View& shape, std::size_t dimension) {
    return !shape.sizes.empty() && rows_.begin_rows(shape, dimension) &&
           c10::multiply_integers(c10::IntArrayRef(shape.sizes).slice(dimension + 1)) == 1;
  }

  RowValue value_of(const View* view, bool is_shared = false) {
    const auto region = view != nullptr ? rows_.as_rows(*view, is_shared) : std::nullopt;
    fits_ = fits_ && region.has_value();
    return {rows_, region.value_or(Region())};
  }

  RowValue input(std::size_t argument) { return value_of(call_.view(argument)); }

  /// One row for all, such as a weight, or `otherwise` where the argument is absent.
  RowValue shared(std::size_t argument, double otherwise) {
    return call_.is_absent(argument) ? RowValue(rows_, Region::of(otherwise))
                                     : value_of(call_.view(argument), true);
  }

  /// Returns the result, for further use.
  RowValue give(const RowValue& value, const View* out) {
    const auto result = value_of(out);
    fits_ = fits_ && rows_.give(value.region, result.region);
    return result;
  }

  RowValue is_at(const RowValue& index) { return equal({rows_, rows_.column_numbers()}, index); }

  /// (x, dimension)
  bool softmax() {
    if (!begin_along(*call_.view(0), call_.dimension(1, *call_.view(0)))) return false;
    const auto x = input(0), shifted = x - x.largest(), terms = shifted.exp();
    give(call_.name() == "_softmax" ? terms * (1 / terms.sum()) : shifted - terms.sum().log(),
         call_.result());
    return true;
  }

  /// (gradient, result, dimension)
  bool softmax_backward() {
    if (!begin_along(*call_.result(), call_.dimension(2, *call_.result()))) return false;
    const auto given = input(0), y = input(1);
    const bool of_logarithm = call_.name().starts_with("_log");
    give(of_logarithm ? multiply_add(y.exp(), given.sum(-1), given)
                      : (given - (given * y).sum()) * y,
         call_.result());
    return true;
  }

  /// Returns one over the number of columns, or 0.
  double begin_norm(const View& x, std::size_t shape) {
    const auto sizes = call_.integers(shape);
    return rows_.begin_rows(x, x.sizes.size() - sizes.size())
               ? 1 / static_cast<double>(c10::multiply_integers(sizes))
               : 0;
  }

  /// (x, shape, weight, bias, epsilon) to (result, mean, inverse deviation)
  bool layer_norm() {
    const double share = begin_norm(*call_.view(0), 1);
    if (share == 0) return false;
    const auto x = input(0), centred = x - give(x.sum(share), call_.result(1));
    const auto normed =
        centred * give(1 / (centred.square().sum(share) + call_.number(4).value_or(0)).sqrt(),
                       call_.result(2));
    give(call_.is_absent(3) ? normed * shared(2, 1)
                            : multiply_add(normed, shared(2, 1), shared(3, 0)),
         call_.result());
    return true;
  }

  /// (gradient, x, shape, mean, inverse deviation, weight) to the gradients of (x, weight, bias)
  bool layer_norm_backward() {
    const double share = call_.view(1) != nullptr ? begin_norm(*call_.view(1), 2) : 0;
    if (share == 0) return false;
    const auto given = input(0), normed = (input(1) - input(3)) * input(4);
    if (const auto* out = call_.result(0)) {
      const auto scaled = given * shared(5, 1);
      give(multiply_add(normed, (scaled * normed).sum(-share), scaled - scaled.sum(share)) *
               input(4),
           out);
    }
    return (call_.result(1) == nullptr ||
            rows_.sum_over_rows((given * normed).region, *call_.result(1))) &&
           (call_.result(2) == nullptr || rows_.sum_over_rows(given.region, *call_.result(2)));
  }

  /// (log-probabilities, target, classes' weights, reduction, ignored) to (loss, total weight)
  bool likelihood() {
    const auto &x = *call_.view(0), &loss = *call_.result();
    if (!begin_targets(x, 1, 4)) return false;
    check = IndexCheck{*call_.view(1), x.sizes[1], call_.integer(4)};
    check->total = *call_.result(1);
    if (call_.view(2) != nullptr) check->weights = *call_.view(2);
    const auto each = where(is_target(1, 4), input(0) * shared(2, 1), 0).sum(-1);
    if (call_.integer(3) == at::Reduction::None) {
      give(each, &loss);
      return true;
    }
    if (!rows_.sum_over_rows(each.region, loss)) return false;
    if (call_.integer(3) == at::Reduction::Sum) return true;
    rows_.begin_rows(loss, 0);
    give(value_of(&loss) / value_of(call_.result(1)), &loss);
    return true;
  }

  /// (gradient, log-probabilities, target, classes' weights, reduction, ignored, total weight)
  bool likelihood_backward() {
    if (!begin_targets(*call_.result(), 2, 5)) return false;
    const auto reduction = call_.integer(4);
    auto slope = -(reduction == at::Reduction::None ? input(0) : shared(0, 1));
    if (reduction == at::Reduction::Mean) slope = slope / shared(6, 1);
    give(where(is_target(2, 5), slope * shared(3, 1), 0), call_.result());
    return true;
  }

  bool begin_targets(const View& x, std::size_t target, std::size_t ignored) {
    return x.sizes.size() == 2 && call_.view(target)->dtype == at::kLong &&
           std::abs(call_.integer(ignored)) < 1 << 24 && rows_.begin_rows(x, 1);
  }

  RowValue is_target(std::size_t target, std::size_t ignored) {
    const auto number = static_cast<double>(call_.integer(ignored));
    const auto index = input(target);
    return is_at(number < 0 ? index : where(equal(index, number), -1, index));
  }

  /// Whether the indices in argument 2 pick one column of each row of argument 0.
  bool begin_picking() {
    const auto &x = *call_.view(0), &index = *call_.view(2);
    if (call_.view(1) != nullptr || !call_.constant(1).isInt() || x.sizes.empty()) return false;
    const auto dimension = call_.dimension(1, x);
    auto sizes = x.sizes;
    sizes[dimension] = 1;
    check = IndexCheck{index, x.sizes[dimension]};
    return index.dtype == at::kLong && index.sizes == sizes && x.dtype == rows_.dtype() &&
           rows_.pays(x, index.numel()) && begin_along(x, dimension);
  }

  /// (x, dimension, index)
  bool gather() {
    if (!begin_picking()) return false;
    give(where(is_at(input(2)), input(0), 0).sum(), call_.result());
    return true;
  }

  /// (x, dimension, index, values)
  bool scatter_add() {
    if (!begin_picking() || call_.view(3)->sizes != call_.view(2)->sizes) return false;
    give(input(0) + where(is_at(input(2)), input(3), 0),
         call_.is_in_place() ? call_.view(0) : call_.result());
    return true;
  }

  /// (x, dimensions) to the values, their first places, or both. A NaN beats all.
  bool extreme() {
    const auto& x = *call_.view(0);
    const auto dimensions = call_.arguments() > 1 ? call_.integers(1) : std::vector<std::int64_t>();
    const bool of_all = dimensions.empty() && call_.name().starts_with('a') && x.sizes.size() < 3 &&
                        x.numel() == (x.sizes.empty() ? 1 : x.sizes.back());
    if (x.dtype != rows_.dtype() || x.sizes.empty() || (dimensions.size() != 1 && !of_all))
      return false;
    const auto dimension = static_cast<std::size_t>(
        c10::maybe_wrap_dim(of_all ? -1 : dimensions[0], std::ssize(x.sizes)));
    if (!rows_.pays(x, x.numel() / x.sizes[dimension]) || !begin_along(x, dimension)) return false;
    const auto values = input(0);
    auto best = call_.name().ends_with("min") ? -(-values).largest() : values.largest();
    const bool only_places = call_.name().starts_with("arg");
    if (!only_places) best = give(best, call_.result());
    if (const auto* places = call_.result(only_places ? 0 : 1)) {
      const auto is_best = maximum(equal(values, best), unequal(values, values));
      give(0 - where(is_best, 0 - RowValue(rows_, rows_.column_numbers()), -most_columns).largest(),
           places);
    }
    return true;
  }

  const TracedCall& call_;
  RowBuilder& rows_;
  /// Whether each tensor so far could be taken as a matrix of these rows.
  bool fits_ = true;
};

}}}  // namespace torchloop::v1::detail
