#pragma once

#include <set>
#include <string_view>
#include <torchloop/compile/obstacles.hpp>
#include <torchloop/compile/program.hpp>

namespace torchloop { inline namespace v1 { namespace detail {

/// Writes the calls of a trace as operations on rows, where there are kernels for them: for
/// matrix products, sums, copies and `formula_named`, in float and double.
class Lowering {
 public:
  explicit Lowering(Program& program) : trace_(program.trace), builder_(program.buffers) {}

  /// Nothing for a call that is left to LibTorch. Calls must come in their order.
  std::vector<RowOp> of(const Node& node) {
    node_ = &node;
    reason = "it has no kernel";
    const bool in_place = node.op()->schema().name().ends_with('_');
    if (node.outputs.size() != 1 || in_place == (node.outputs[0] != Trace::no_slot)) return {};
    out_ = in_place ? view(0) : &trace_.views[node.outputs[0]];
    if (out_ == nullptr) return {};
    bool plain = out_->dtype == at::kFloat || out_->dtype == at::kDouble;
    trace_.for_each_use(node, [&](const View& used, bool) {
      plain = plain && used.dtype == out_->dtype && used.numel() > 0 && !used.negated;
    });
    reason = plain ? "its kernel does not take these sizes or arguments"
                   : "its tensors are not all float or all double";
    return builder_.take(plain && write(plain_name(node)) && !stands_alone());
  }

  /// Why the latest call is left to LibTorch.
  std::string_view reason;

 private:
  using Term = RowBuilder::Term;
  using enum Primitive;

  /// One pass over much memory gains nothing from tiles, unless a neighbour shares them.
  bool stands_alone() {
    reason = "it is a single pass over much memory";
    if (out_->numel() < 1 << 18 || !builder_.is_one_pass_over_memory()) return false;
    if (node_ == &trace_.graph.nodes.back()) return true;
    const auto next = plain_name(*std::next(node_));
    return formula_named(next) == nullptr && next != "sum" && next != "mean" && next != "dot";
  }

  /// Without "aten::" and the underscore of an in-place operator, or empty for another library's.
  static std::string_view plain_name(const Node& node) {
    const std::string_view name = node.op()->schema().name();
    return name.starts_with("aten::") ? name.substr(6, name.size() - (name.ends_with('_') ? 7 : 6))
                                      : "";
  }

  bool write(std::string_view name) {
    if (const auto* formula = formula_named(name)) return elementwise(*formula, name == "clamp");
    if (name == "mm") return builder_.multiply(*view(0), *view(1), nullptr, *out_);
    if (name == "addmm")
      return out_ != view(0) && number(3) == 1 &&
             number(4) == 1 &&  // in place, it would lose the bias

             builder_.multiply(*view(1), *view(2), view(0), *out_);
    if (name == "sum" || name == "mean") return sum(name == "mean");
    if (name == "dot" || name == "mse_loss") return sum_of_products(name == "mse_loss");
    if (name == "mse_loss_backward") return squared_error_slope();
    if (name == "clone" || name == "_to_copy") return assign(*out_, 0);
    if (name == "copy" || name == "fill" || name == "full" || name == "full_like")
      return assign(*out_, 1);
    if (name == "scalar_tensor") return assign(*out_, 0);
    if (name == "zero" || name == "zeros" || name == "zeros_like" || name == "new_zeros")
      return builder_.copy(*out_, 0.);
    if (name == "ones" || name == "ones_like" || name == "new_ones")
      return builder_.copy(*out_, 1.);
    if (name == "slice_backward" || name == "select_backward")
      return scatter(name == "select_backward");
    if (name == "cat") return concatenate();
    reason = "it has no kernel";
    return false;
  }

  const View* view(std::size_t argument) const {
    const auto& operand = node_->inputs[argument];
    return operand.kind == Operand::Kind::value ? &trace_.views[operand.slot] : nullptr;
  }

  bool is_absent(std::size_t argument) const {
    const auto& operand = node_->inputs[argument];
    return operand.kind == Operand::Kind::constant && operand.constant.isNone();
  }

  std::optional<double> number(std::size_t argument) const {
    const auto& value = node_->inputs[argument].constant;
    const bool is_wrapped = value.isTensor() && !has_no_values(value.toTensor());
    if (!is_wrapped && !value.isScalar()) return std::nullopt;
    const auto scalar = is_wrapped ? value.toTensor().item() : value.toScalar();
    return scalar.isComplex() ? std::nullopt : std::optional(scalar.toDouble());
  }

  std::int64_t integer(std::size_t argument) const {
    return node_->inputs[argument].constant.toInt();
  }

  std::size_t dimension_in(std::size_t argument) const {
    return static_cast<std::size_t>(
        c10::maybe_wrap_dim(integer(argument), std::ssize(out_->sizes)));
  }

  std::optional<Term> term(std::size_t argument) const {
    if (view(argument) != nullptr) return *view(argument);
    return number(argument);
  }

  bool elementwise(const FormulaEntry& formula, bool has_optional_bounds) {
    std::vector<Term> terms;
    for (std::size_t i = 0; i < node_->inputs.size(); ++i) {
      const auto given =
          has_optional_bounds && is_absent(i) ? Term(i == 1 ? -INFINITY : INFINITY) : term(i);
      if (i < formula.arguments ? !given : !is_absent(i)) return false;
      if (given) terms.push_back(*given);
    }
    if (terms.size() != formula.arguments) return false;
    const auto regions = builder_.begin(*out_, terms, /*writes=*/true);
    return regions && formula.write(builder_.formula_on(*regions));
  }

  bool assign(const View& to, std::size_t argument) {
    const auto from = term(argument);
    return from && builder_.copy(to, *from);
  }

  bool sum(bool mean) {
    const auto& in = *view(0);
    const auto dimensions = std::ssize(in.sizes);
    const double scale =
        mean ? static_cast<double>(out_->numel()) / static_cast<double>(in.numel()) : 1;
    if (out_->numel() == 1) {
      const auto regions = builder_.begin(in, {in}, /*writes=*/false);
      if (regions) builder_.sum_all(regions->front(), *out_, scale);
      return regions.has_value();
    }
    std::set<std::int64_t> summed;
    for (const auto& item : node_->inputs[1].items)
      summed.insert((item.constant.toInt() + dimensions) % dimensions);
    const auto first = *summed.begin(), last = *summed.rbegin();
    if (last - first + 1 != std::ssize(summed) || (first > 0 && last + 1 < dimensions))
      return false;
    return builder_.sum_part(in, static_cast<std::size_t>(first > 0 ? first : last + 1),
                             /*of_each_row=*/first > 0, *out_, scale);
  }

  /// The divisor of a loss whose reduction is in this argument.
  double divisor(std::size_t argument, const View& of) const {
    return integer(argument) == at::Reduction::Mean ? static_cast<double>(of.numel()) : 1;
  }

  bool sum_of_products(bool of_differences) {
    const auto *a = view(0), *b = view(1);
    if (a == nullptr || b == nullptr || a->sizes != b->sizes || out_->numel() != 1) return false;
    const auto regions = builder_.begin(*a, {*a, *b}, /*writes=*/false);
    if (!regions) return false;
    auto left = (*regions)[0], right = (*regions)[1];
    if (of_differences) left = right = builder_.map(subtract, {left, right});
    builder_.sum_all(builder_.map(multiply, {left, right}), *out_,
                     of_differences ? 1 / divisor(2, *a) : 1);
    return true;
  }

  bool squared_error_slope() {
    if (view(0) == nullptr || view(1) == nullptr || view(2) == nullptr) return false;
    const auto regions = builder_.begin(*out_, {*view(0), *view(1), *view(2)}, /*writes=*/true);
    if (!regions) return false;
    const auto f = builder_.formula_on(*regions);
    return f.give(multiply,
                  f(multiply, f(subtract, f[1], f[2]), Region::of(2 / divisor(3, *view(1)))), f[0]);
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
    if (view(0) == nullptr) return false;
    auto given = *view(0);
    const auto dimension = dimension_in(2);
    if (dimension_is_gone) {
      given.sizes.insert(given.sizes.begin() + dimension, 1);
      given.strides.insert(given.strides.begin() + dimension, 0);
    }
    const auto place = part_of_result(dimension, integer(3), given.sizes[dimension],
                                      dimension_is_gone ? 1 : integer(5));
    return builder_.copy_into_zeros(*out_, place, given);
  }

  bool concatenate() {
    const auto dimension = dimension_in(1);
    std::int64_t start = 0;
    return std::ranges::all_of(node_->inputs[0].items, [&](const Operand& item) {
      if (item.kind != Operand::Kind::value) return false;
      const auto& part = trace_.views[item.slot];
      return builder_.copy(
          part_of_result(dimension, std::exchange(start, start + part.sizes[dimension]),
                         part.sizes[dimension], 1),
          part);
    });
  }

  const Trace& trace_;
  RowBuilder builder_;
  const Node* node_ = nullptr;
  const View* out_ = nullptr;
};

/// Replaces each call that has a kernel by a stage for each of its operations on rows.
inline void lower_to_rows(Program& program) {
  Lowering lowering(program);
  for (auto& stage : std::exchange(program.stages, {})) {
    const auto ops = lowering.of(*stage.call);
    for (const auto& op : ops) {
      auto& piece = program.stages.emplace_back(Stage{.ops = {op}});
      piece.ops.front().source = stage.call;
      op.for_each_region([&](const Region& region, bool is_written, bool has_rows) {
        const auto width = width_of(program.buffers[region.buffer()], op.dtype, op.rows);
        piece.add_use(region.buffer(),
                      {is_written, !has_rows || !follows_rows(region, width, op.rows)});
      });
    }
    if (ops.empty()) program.stages.emplace_back(std::move(stage)).reason = lowering.reason;
  }
}

}}}  // namespace torchloop::v1::detail
