#pragma once

#include <ATen/ExpandUtils.h>

#include <set>
#include <string_view>
#include <torchloop/compile/formulas.hpp>
#include <torchloop/compile/row_formulas.hpp>

namespace torchloop { inline namespace v1 { namespace detail {

/// Writes the calls of a trace as operations on rows, where there are kernels for them: for matrix
/// products, sums, copies, `formula_named` and `RowFormulas`.
///
/// They compute in float or double. Bools are 1 or 0 there, and so are exact. Integers are
/// converted as well, so a call on those has a kernel only where that cannot change its result.
class Lowering {
 public:
  explicit Lowering(Program& program) : trace_(program.trace), builder_(program.buffers) {
    std::map<std::size_t, torch::Dtype> types;
    for (const auto& view : trace_.views) {
      if (types.try_emplace(view.buffer, view.dtype).first->second != view.dtype)
        retyped_.insert(view.buffer);
    }
  }

  /// Nothing for a call that is left to LibTorch. Calls must come in their order.
  std::vector<RowOp> of(const Node& node, const Node* next) {
    call_ = {trace_, node};
    check.reset();
    reason = "it has no kernel";
    out_ = call_.is_in_place() ? call_.view(0) : call_.result();
    for (std::size_t i = 1; out_ == nullptr && i < node.outputs.size(); ++i) out_ = call_.result(i);
    auto ops = builder_.take(out_ != nullptr && choose_dtype() && write(call_.name()) &&
                             !stands_alone(next));
    trace_.for_each_use(node, [&](const View& used, bool is_written) {
      if (!is_written) return;
      if (ops.empty() || used.dtype != at::kLong) small_.erase(used.buffer);
      else if (!call_.is_in_place()) small_.insert(used.buffer);
    });
    return ops;
  }

  /// Why the latest call is left to LibTorch.
  std::string_view reason;
  /// What must be checked before its operations run.
  std::optional<IndexCheck> check;

 private:
  using Term = RowBuilder::Term;

  static bool is_real(torch::Dtype dtype) { return dtype == at::kFloat || dtype == at::kDouble; }

  /// The result's or, as LibTorch promotes them, the inputs'.
  bool choose_dtype() {
    bool is_plain = true;
    const View *real = nullptr, *other = out_;
    trace_.for_each_use(call_.node(), [&](const View& used, bool is_written) {
      is_plain = is_plain &&
                 (is_real(used.dtype) || used.dtype == at::kBool || used.dtype == at::kLong) &&
                 used.numel() > 0 && !used.negated && !retyped_.contains(used.buffer);
      const auto rank = [](const View* view) {
        return std::pair(!view->sizes.empty(), view->dtype == at::kDouble);
      };
      if (is_real(used.dtype) && (real == nullptr || rank(&used) > rank(real))) real = &used;
      if (!is_written && other == out_) other = &used;
    });
    builder_.compute_in(is_real(out_->dtype) ? out_->dtype
                        : real != nullptr    ? real->dtype
                                             : builder_.dtype_behind(*other));
    has_reals_ = real != nullptr;
    reason = is_plain ? "its kernel does not take these sizes, types or arguments"
                      : "its tensors are not all float, double, bool or int64";
    return is_plain;
  }

  /// One pass over much memory gains nothing from tiles, unless a neighbour shares them.
  bool stands_alone(const Node* next) {
    reason = "it is a single pass over much memory";
    if (out_->numel() < 1 << 18 || !builder_.is_one_pass_over_memory()) return false;
    const auto name = next != nullptr ? TracedCall(trace_, *next).name() : "";
    return formula_named(name) == nullptr && RowFormulas::named(name) == nullptr && name != "sum" &&
           name != "mean" && name != "dot";
  }

  bool write(std::string_view name) {
    if (const auto* formula = formula_named(name)) return elementwise(*formula);
    if (const auto how = RowFormulas::named(name)) {
      RowFormulas formulas(call_, builder_);
      const bool is_written = has_reals_ && call_.view(0) != nullptr &&
                              call_.schema().is_mutable() == call_.is_in_place() &&
                              formulas.write(how);
      check = formulas.check;
      return is_written;
    }
    const std::set<std::string_view> zeros{"zero", "zeros", "zeros_like", "new_zeros"},
        ones{"ones", "ones_like", "new_ones"};
    if (name == "clone" || name == "_to_copy" || name == "scalar_tensor") return assign(0);
    if (name == "copy" || name == "fill" || name == "full" || name == "full_like") return assign(1);
    if (zeros.contains(name) || ones.contains(name))
      return is_real(out_->dtype) && builder_.copy(*out_, ones.contains(name) ? 1. : 0.);
    if (name == "mm")
      return is_real(out_->dtype) && has_views(2) &&
             builder_.multiply(*call_.view(0), *call_.view(1), nullptr, *out_);
    // In place, it would lose the bias.
    if (name == "addmm")
      return is_real(out_->dtype) && has_views(3) && !call_.is_in_place() && call_.number(3) == 1 &&
             call_.number(4) == 1 &&
             builder_.multiply(*call_.view(1), *call_.view(2), call_.view(0), *out_);
    if (name == "sum" || name == "mean")
      return is_real(out_->dtype) && has_views(1) && sum(name == "mean");
    if (name == "dot") return is_real(out_->dtype) && has_views(2) && dot();
    if (name == "slice_backward" || name == "select_backward")
      return is_real(out_->dtype) && scatter(name == "select_backward");
    if (name == "cat") return is_real(out_->dtype) && concatenate();
    if (name == "stack") return is_real(out_->dtype) && concatenate(/*adds_dimension=*/true);
    reason = "it has no kernel";
    return false;
  }

  /// Whether the first arguments are tensors with values.
  bool has_views(std::size_t count) const {
    return count == 0 || (call_.view(count - 1) != nullptr && has_views(count - 1));
  }

  std::optional<Term> term(std::size_t argument) const {
    if (call_.view(argument) != nullptr) return *call_.view(argument);
    return call_.number(argument);
  }

  /// As a formula takes it. `shape` has the elements that it works on.
  std::optional<Term> argument_of_formula(std::size_t i, const View& shape) const {
    const auto& name = call_.schema().arguments()[i].name();
    if (name == "reduction")
      return call_.integer(i) == at::Reduction::Mean ? 1 / static_cast<double>(shape.numel()) : 1.;
    if (name == "approximate") return call_.constant(i).toStringRef() == "none" ? 0. : 1.;
    if (!call_.is_absent(i)) return term(i);
    if (name == "min" || name == "max") return name == "min" ? -INFINITY : INFINITY;
    return name.ends_with("weight") ? std::optional<Term>(1.) : std::nullopt;
  }

  /// Whether a float holds it exactly.
  bool is_small(const Term& term) const {
    if (const auto* view = std::get_if<View>(&term))
      return view->dtype == at::kBool || small_.contains(view->buffer);
    return std::abs(std::get<double>(term)) < 1 << 24;
  }

  bool keeps_integers_exact(const Formula& formula, const std::vector<Term>& terms) const {
    if (out_->dtype == at::kLong)
      return call_.name() == "clamp" && is_small(terms[1]) && is_small(terms[2]);
    if (formula.kind != Formula::Kind::truth) return is_real(out_->dtype);
    // A large integer stays unequal to a small one when it is rounded.
    return has_reals_ ||
           std::ranges::any_of(terms, [&](const Term& one) { return is_small(one); }) ||
           terms.size() == 1;
  }

  bool elementwise(const Formula& formula) {
    const bool is_reduced = formula.kind == Formula::Kind::loss && out_->sizes.empty();
    if (call_.arguments() < formula.arguments || (is_reduced && !has_views(2))) return false;
    const auto& shape = is_reduced ? *call_.view(0) : *out_;
    std::vector<Term> terms;
    double factor = 1;
    for (std::size_t i = 0; i < call_.arguments(); ++i) {
      const auto given = i < formula.arguments ? argument_of_formula(i, shape) : std::nullopt;
      if (i < formula.arguments ? !given : !call_.is_absent(i)) return false;
      if (!given) continue;
      const auto* view = std::get_if<View>(&*given);
      if (view != nullptr && !at::is_expandable_to(view->sizes, shape.sizes)) return false;
      if (call_.schema().arguments()[i].name() == "reduction") factor = std::get<double>(*given);
      terms.push_back(*given);
    }
    const auto regions = keeps_integers_exact(formula, terms)
                             ? builder_.begin(shape, terms, !is_reduced)
                             : std::nullopt;
    if (!regions) return false;
    std::vector<RowValue> values;
    values.reserve(regions->size());
    for (const auto& region : *regions) values.emplace_back(builder_, region);
    const auto result = formula.write(values);
    if (result && is_reduced) builder_.sum_all(result->region, *out_, factor);
    return result && (is_reduced || builder_.give(result->region, regions->back()));
  }

  bool assign(std::size_t argument) {
    const auto from = term(argument);
    return from && is_real(out_->dtype) && builder_.copy(*out_, *from);
  }

  bool sum(bool mean) {
    const auto& in = *call_.view(0);
    const auto dimensions = std::ssize(in.sizes);
    const double scale =
        mean ? static_cast<double>(out_->numel()) / static_cast<double>(in.numel()) : 1;
    if (out_->numel() == 1) {
      // One row's sum is no sum over rows, and so ends no stage.
      if (builder_.rows_of(in) == 1) return sum_of_each_row(in, 0, scale);
      const auto regions = builder_.begin(in, {in}, /*writes=*/false);
      if (regions) builder_.sum_all(regions->front(), *out_, scale);
      return regions.has_value();
    }
    std::set<std::int64_t> summed;
    for (const auto dimension : call_.integers(1))
      summed.insert((dimension + dimensions) % dimensions);
    const auto first = *summed.begin(), last = *summed.rbegin();
    if (last - first + 1 != std::ssize(summed) || (first > 0 && last + 1 < dimensions))
      return false;
    if (first > 0)
      return builder_.pays(in, out_->numel()) &&
             sum_of_each_row(in, static_cast<std::size_t>(first), scale);
    if (!builder_.pays(in, in.numel() / out_->numel()) ||
        !builder_.begin_rows(in, static_cast<std::size_t>(last + 1)))
      return false;
    const auto rows = builder_.as_rows(in);
    return rows && builder_.sum_over_rows(*rows, *out_, scale);
  }

  bool sum_of_each_row(const View& in, std::size_t split, double scale) {
    if (!builder_.begin_rows(in, split)) return false;
    const auto rows = builder_.as_rows(in), result = builder_.as_rows(*out_);
    return rows && result && builder_.give(builder_.reduce(Primitive::add, *rows, scale), *result);
  }

  bool dot() {
    const auto regions =
        builder_.begin(*call_.view(0), {*call_.view(0), *call_.view(1)}, /*writes=*/false);
    if (regions)
      builder_.sum_all(builder_.map(Primitive::multiply, {(*regions)[0], (*regions)[1]}), *out_, 1);
    return regions.has_value();
  }

  /// `count` places along a dimension of the result.
  View part_of_result(std::size_t dimension, std::int64_t start, std::int64_t count,
                      std::int64_t step) const {
    auto part = *out_;
    part.offset += (start < 0 ? std::max<std::int64_t>(start + part.sizes[dimension], 0) : start) *
                   part.strides[dimension];
    part.sizes[dimension] = count;
    part.strides[dimension] *= step;
    return part;
  }

  /// The gradient of a slice: zeros, with the slice's own in its place.
  bool scatter(bool dimension_is_gone) {
    if (call_.view(0) == nullptr) return false;
    auto given = *call_.view(0);
    const auto dimension = call_.dimension(2, *out_);
    if (dimension_is_gone) add_dimension(given, dimension);
    const auto place = part_of_result(dimension, call_.integer(3), given.sizes[dimension],
                                      dimension_is_gone ? 1 : call_.integer(5));
    return builder_.copy_into_zeros(*out_, place, given);
  }

  bool concatenate(bool adds_dimension = false) {
    const auto dimension = call_.dimension(1, *out_);
    std::int64_t start = 0;
    return std::ranges::all_of(call_.node().inputs[0].items, [&](const Operand& item) {
      if (item.kind != Operand::Kind::value) return false;
      auto part = trace_.views[item.slot];
      if (adds_dimension) add_dimension(part, dimension);
      return builder_.copy(
          part_of_result(dimension, std::exchange(start, start + part.sizes[dimension]),
                         part.sizes[dimension], 1),
          part);
    });
  }

  static void add_dimension(View& view, std::size_t dimension) {
    view.sizes.insert(view.sizes.begin() + dimension, 1);
    view.strides.insert(view.strides.begin() + dimension, 0);
  }

  const Trace& trace_;
  RowBuilder builder_;
  TracedCall call_;
  const View* out_ = nullptr;
  bool has_reals_ = false;
  /// The buffers that are read as several types, and those of integers that are known to be small.
  std::set<std::size_t> retyped_, small_;
};

/// Replaces each call that has a kernel by a stage for each of its operations on rows.
inline void lower_to_rows(Program& program) {
  Lowering lowering(program);
  auto calls = std::exchange(program.stages, {});
  for (auto stage = calls.begin(); stage != calls.end(); ++stage) {
    const auto* next = std::next(stage) != calls.end() ? std::next(stage)->call : nullptr;
    const auto ops = !stage->image ? lowering.of(*stage->call, next) : std::vector<RowOp>();
    if (ops.empty()) {
      program.stages.emplace_back(std::move(*stage)).reason = lowering.reason;
      continue;
    }
    if (const auto& check = lowering.check) {
      auto& piece = program.stages.emplace_back(
          Stage{.call = stage->call, .position = stage->position, .check = check});
      piece.add_use(check->indices.buffer, {false, true});
      if (check->weights) piece.add_use(check->weights->buffer, {false, true});
      if (check->total) piece.add_use(check->total->buffer, {true, true});
    }
    for (const auto& op : ops) {
      auto& piece = program.stages.emplace_back(Stage{.ops = {op}});
      piece.ops.front().source = stage->call;
      op.for_each_region([&](const Region& region, bool is_written, bool has_rows) {
        const auto width = width_of(region, program.buffers, op.rows);
        piece.add_use(region.buffer(),
                      {is_written, !has_rows || !follows_rows(region, width, op.rows)});
      });
    }
  }
}

}}}  // namespace torchloop::v1::detail
