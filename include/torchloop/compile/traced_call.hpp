#pragma once

#include <optional>
#include <string_view>
#include <torchloop/compile/obstacles.hpp>
#include <torchloop/compile/trace.hpp>

namespace torchloop { inline namespace v1 { namespace detail {

/// The arguments and the results of one call in a trace, by their places in its schema.
class TracedCall {
 public:
  TracedCall() = default;
  TracedCall(const Trace& trace, const Node& node) : trace_(&trace), node_(&node) {}

  const Node& node() const { return *node_; }
  const c10::FunctionSchema& schema() const { return node_->op()->schema(); }
  bool is_in_place() const { return schema().name().ends_with('_'); }
  std::size_t arguments() const { return node_->inputs.size(); }

  /// Without "aten::" and the underscore of an in-place operator, or empty for another library's.
  std::string_view name() const {
    const std::string_view name = schema().name();
    return name.starts_with("aten::") ? name.substr(6, name.size() - (is_in_place() ? 7 : 6)) : "";
  }

  /// Null where the argument is no tensor.
  const View* view(std::size_t argument) const {
    const auto& operand = node_->inputs[argument];
    return operand.kind == Operand::Kind::value ? &trace_->views[operand.slot] : nullptr;
  }

  /// Null where the result is undefined, or is one of the arguments.
  const View* result(std::size_t number = 0) const {
    return number < node_->outputs.size() && node_->outputs[number] != Trace::no_slot
               ? &trace_->views[node_->outputs[number]]
               : nullptr;
  }

  const c10::IValue& constant(std::size_t argument) const {
    return node_->inputs[argument].constant;
  }

  bool is_absent(std::size_t argument) const {
    const auto& value = constant(argument);
    return node_->inputs[argument].kind == Operand::Kind::constant &&
           (value.isNone() || (value.isTensor() && !value.toTensor().defined()));
  }

  std::optional<double> number(std::size_t argument) const {
    const auto& value = constant(argument);
    const bool is_wrapped = value.isTensor() && !has_no_values(value.toTensor());
    if (!is_wrapped && !value.isScalar()) return std::nullopt;
    const auto scalar = is_wrapped ? value.toTensor().item() : value.toScalar();
    return scalar.isComplex() ? std::nullopt : std::optional(scalar.toDouble());
  }

  std::int64_t integer(std::size_t argument) const { return constant(argument).toInt(); }

  /// Those of a list, or one, or none.
  std::vector<std::int64_t> integers(std::size_t argument) const {
    std::vector<std::int64_t> all;
    if (constant(argument).isInt()) all.push_back(integer(argument));
    for (const auto& item : node_->inputs[argument].items) all.push_back(item.constant.toInt());
    return all;
  }

  /// An argument that names a dimension of `of`.
  std::size_t dimension(std::size_t argument, const View& of) const {
    return static_cast<std::size_t>(c10::maybe_wrap_dim(integer(argument), std::ssize(of.sizes)));
  }

 private:
  const Trace* trace_ = nullptr;
  const Node* node_ = nullptr;
};

}}}  // namespace torchloop::v1::detail
