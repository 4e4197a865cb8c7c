#pragma once

#include <map>
#include <string>
#include <torchloop/models/arithmetic.hpp>
#include <torchloop/models/call_tracer.hpp>
#include <torchloop/models/codes.hpp>
#include <vector>

namespace torchloop { inline namespace v1 { namespace detail {

/// An object with one key, as the schema writes a member of a union.
inline Json tagged(const std::string& tag, Json value) {
  auto json = Json::object();
  json[tag] = std::move(value);
  return json;
}

/// How an archive describes a contiguous tensor on the CPU.
inline Json about_tensor(torch::Dtype dtype, c10::IntArrayRef shape, bool trains = false) {
  auto sizes = Json::array(), strides = Json::array();
  for (const auto size : shape) sizes.push_back(tagged("as_int", size));
  for (const auto stride : c10::contiguous_strides(shape))
    strides.push_back(tagged("as_int", stride));
  return {{"dtype", encoded(dtype_codes(), dtype)},
          {"sizes", sizes},
          {"requires_grad", trains},
          {"device", {{"type", "cpu"}, {"index", nullptr}}},
          {"strides", strides},
          {"storage_offset", tagged("as_int", 0)},
          {"layout", encoded(layout_codes(), at::kStrided)}};
}

/// Writes a trace as `GraphReader` and `torch.export.load` read it.
class GraphWriter {
 public:
  /// A value with no entry in `names` is named after its slot.
  GraphWriter(const CallTrace& trace, std::map<Slot, std::string> names)
      : trace_(trace), names_(std::move(names)) {}

  std::string name_of(Slot slot) const {
    const auto found = names_.find(slot);
    return found != names_.end() ? found->second : text_of("v", slot);
  }

  Json argument_in(Slot slot) const {
    return trace_.values[slot].sizes ? tagged("as_tensor", tagged("name", name_of(slot)))
                                     : tagged("as_sym_int", tagged("as_name", name_of(slot)));
  }

  Json graph(const std::vector<Slot>& inputs) const {
    Json json{{"inputs", Json::array()},
              {"outputs", Json::array()},
              {"nodes", Json::array()},
              {"is_single_tensor_return", false}};
    for (const auto* table : {"tensor_values", "sym_int_values", "sym_bool_values",
                              "sym_float_values", "custom_obj_values"})
      json[table] = Json::object();
    for (const auto slot : inputs) json["inputs"].push_back(argument_in(slot));
    for (const auto& node : trace_.graph.nodes)
      json["nodes"].push_back(node.op() != nullptr ? call(node) : arithmetic(node));
    for (const auto& output : trace_.graph.outputs)
      json["outputs"].push_back(argument_in(output.slot));
    for (Slot slot = 0; slot < trace_.values.size(); ++slot) {
      const auto& [dtype, sizes, number] = trace_.values[slot];
      if (sizes) json["tensor_values"][name_of(slot)] = about_tensor(dtype, *sizes);
      else json["sym_int_values"][name_of(slot)] = tagged("as_int", number);
    }
    return json;
  }

 private:
  static Json node_of(const std::string& target, const Json& inputs, const Json& outputs) {
    return {
        {"target", target}, {"inputs", inputs}, {"outputs", outputs}, {"metadata", Json::object()}};
  }

  static Json named(const std::string& name, const Json& value, bool by_keyword = false) {
    return {{"name", name}, {"arg", value}, {"kind", by_keyword ? 2 : 1}};
  }

  Json arithmetic(const Node& node) const {
    std::string target = "_operator.";
    for (const auto* name : {"mul", "add", "floordiv"}) {
      if (arithmetic_named(name)->function == std::get<Function>(node.action)) target += name;
    }
    const auto type = c10::IntType::get();
    return node_of(target,
                   Json::array({named("a", argument(node.inputs[0], type)),
                                named("b", argument(node.inputs[1], type))}),
                   Json::array({argument_in(node.outputs[0])}));
  }

  Json call(const Node& node) const {
    const auto& schema = node.op()->schema();
    auto inputs = Json::array(), outputs = Json::array();
    for (std::size_t i = 0; i < node.inputs.size(); ++i) {
      const auto& wanted = schema.arguments()[i];
      auto given = node.inputs[i];
      // LibTorch takes one number for a kernel's two or three sides, and ONNX does not.
      if (given.items.size() == 1 && wanted.name() != "dim")
        given.items.resize(static_cast<std::size_t>(wanted.N().value_or(1)),
                           Operand(given.items[0]));
      if (wanted.kwarg_only() && wanted.default_value() && given.kind == Operand::Kind::constant &&
          text_of(*wanted.default_value()) == text_of(given.constant))
        continue;
      inputs.push_back(
          named(wanted.name(), argument(given, wanted.real_type()), wanted.kwarg_only()));
    }
    const auto is_list = [](const c10::Argument& result) {
      return result.type()->kind() == c10::TypeKind::ListType;
    };
    for (const auto slot : node.outputs) outputs.push_back(argument_in(slot));
    if (std::ranges::any_of(schema.returns(), is_list)) {
      require(schema.returns().size() == 1, "it calls ", schema.name(),
              ", which returns several lists");
      for (auto& output : outputs) output = Json(output.front());
      outputs = Json::array({tagged("as_tensors", outputs)});
    }
    auto name = schema.name();
    name.replace(name.find("::"), 2, ".");
    const auto& overload = schema.overload_name();
    return node_of(text_of("torch.ops.", name, '.', overload.empty() ? "default" : overload),
                   inputs, outputs);
  }

  static c10::TypePtr without_optional(const c10::TypePtr& type) {
    const auto optional = type->cast<c10::OptionalType>();
    return optional ? optional->getElementType() : type;
  }

  Json argument(const Operand& operand, const c10::TypePtr& type) const {
    if (operand.has_slot()) return argument_in(operand.slot);
    if (operand.kind == Operand::Kind::device)
      return tagged("as_device", {{"type", "cpu"}, {"index", nullptr}});
    if (operand.kind == Operand::Kind::list)
      return list(operand.items, without_optional(type)->containedType(0));
    const auto& value = operand.constant;
    if (value.isNone()) return tagged("as_none", true);
    if (value.isBool()) return tagged("as_bool", value.toBool());
    if (value.isString()) return tagged("as_string", value.toStringRef());
    if (value.isDouble()) return tagged("as_float", float_as_json(value.toDouble()));
    if (value.isComplexDouble()) {
      const auto number = value.toComplexDouble();
      return tagged("as_complex", {{"real", number.real()}, {"imag", number.imag()}});
    }
    require(value.isInt(), "it passes an operation a ", value.tagKind(),
            ", which an archive cannot hold");
    const auto kind = without_optional(type)->kind();
    if (kind == c10::TypeKind::ScalarTypeType)
      return tagged("as_scalar_type", encoded(dtype_codes(), value.toScalarType()));
    if (kind == c10::TypeKind::LayoutType)
      return tagged("as_layout", encoded(layout_codes(), value.toLayout()));
    if (kind == c10::TypeKind::MemoryFormatType)
      return tagged("as_memory_format", encoded(memory_format_codes(), value.toMemoryFormat()));
    return tagged("as_int", value.toInt());
  }

  Json list(const std::vector<Operand>& operands, const c10::TypePtr& type) const {
    const bool of_tensors = without_optional(type)->kind() == c10::TypeKind::TensorType,
               are_optional = of_tensors && type->kind() == c10::TypeKind::OptionalType,
               are_sizes = !of_tensors && std::ranges::any_of(operands, &Operand::has_slot);
    std::string tag = of_tensors ? "as_tensor" : "as_int";
    auto items = Json::array();
    for (const auto& operand : operands) {
      const auto item = argument(operand, type);
      tag = item.begin().key();
      items.push_back(are_optional || (are_sizes && !operand.has_slot()) ? item : item.front());
    }
    return tagged(are_optional ? "as_optional_tensors"
                  : are_sizes  ? "as_sym_ints"
                               : tag + 's',
                  items);
  }

  static Json float_as_json(double number) {
    if (std::isnan(number)) return "NaN";
    return std::isinf(number) ? Json(number > 0 ? "Infinity" : "-Infinity") : Json(number);
  }

  const CallTrace& trace_;
  std::map<Slot, std::string> names_;
};

}}}  // namespace torchloop::v1::detail
