#pragma once

#include <map>
#include <string>
#include <torchloop/graph/graph.hpp>
#include <torchloop/models/codes.hpp>

namespace torchloop { inline namespace v1 { namespace detail {

/// Turns the arguments of one exported graph into operands. It knows the graph's values by name.
class OperandReader {
 public:
  /// The members of a list, each as it would be written alone. Anything else comes back as it is.
  template <class Visit>
  static void for_each_item(std::string_view tag, const Json& value, const Visit& visit) {
    if (!value.is_array()) return visit(tag, value);
    for (const auto& item : value) visit(tag_of_item(tag), item);
  }

  /// Gives a graph's input or a node's output its slot. One that is a constant has no name.
  void define(std::string_view tag, const Json& value, Slot slot) {
    if (tag == "as_tensor") values_[string_in(value.at("name"))] = {slot, true};
    else if (tag.starts_with("as_sym_") && value.contains("as_name"))
      values_[string_in(value.at("as_name"))] = {slot, false};
    else
      require(tag != "as_custom_obj" && tag != "as_graph",
              "it has a custom object or a graph as a value");
  }

  /// A value that is no list, with the type that it was written with.
  Operand plain(std::string_view tag, const Json& value) const {
    if (tag == "as_tensor") return named(value.at("name"), true);
    if (tag == "as_name") return named(value, false);
    if (tag.starts_with("as_sym_") || tag == "as_optional_tensor") {
      const Tagged inner(value);
      require(!inner.tag.starts_with("as_sym_") && inner.tag != tag, "it is damaged: ", tag,
              " holds ", inner.tag);
      return plain(inner.tag, inner.value);
    }
    // Whichever device the model was exported on.
    if (tag == "as_device") return {.kind = Operand::Kind::device};
    return Operand::of(constant(tag, value));
  }

  /// An argument as an operator's schema wants it.
  Operand typed(std::string_view tag, const Json& value, c10::TypePtr type,
                std::int32_t list_length = 1) const {
    if (const auto optional = type->cast<c10::OptionalType>()) {
      if (tag == "as_none" || (tag == "as_optional_tensor" && value.contains("as_none"))) return {};
      type = optional->getElementType();
    }
    if (const auto list = type->cast<c10::ListType>())
      return list_of(tag, value, list->getElementType(), list_length);
    auto operand = plain(tag, value);
    const bool wants_tensor = type->kind() == c10::TypeKind::TensorType,
               wants_float = type->kind() == c10::TypeKind::FloatType;
    if (operand.kind == Operand::Kind::value) {
      const bool is_tensor = tag.ends_with("tensor");
      require(wants_tensor || !is_tensor, "it is a tensor, and must be ", type->str());
      if (wants_tensor && !is_tensor) operand.kind = Operand::Kind::value_as_tensor;
      if (wants_float) operand.kind = Operand::Kind::value_as_float;
    } else if (operand.kind == Operand::Kind::constant) {
      auto& given = operand.constant;
      if (wants_tensor && given.isScalar()) given = wrapped_number(given);
      else if (wants_float && given.isInt()) given = static_cast<double>(given.toInt());
      else if (type->kind() != c10::TypeKind::NumberType || !given.isScalar())
        require(given.type()->isSubtypeOf(*type), "it is ", given.tagKind(), ", and must be ",
                type->str());
    }
    return operand;
  }

 private:
  struct Value {
    Slot slot;
    bool is_tensor;
  };

  static std::string_view tag_of_item(std::string_view tag) {
    if (tag == "as_nested_tensors") return "as_tensors";
    if (tag == "as_int_lists") return "as_ints";
    return tag == "as_float_lists" ? "as_floats" : tag.substr(0, tag.size() - 1);
  }

  static c10::IValue constant(std::string_view tag, const Json& value) {
    if (tag == "as_none") return {};
    if (tag == "as_int") return integer_in(value);
    if (tag == "as_float") return float_in(value);
    if (tag == "as_bool") return value.get<bool>();
    if (tag == "as_string") return string_in(value);
    if (tag == "as_scalar_type") return dtype_in(value);
    if (tag == "as_layout") return layout_in(value);
    if (tag == "as_memory_format") return memory_format_in(value);
    require(tag == "as_complex", "torchloop does not read an argument of the kind ", tag);
    return c10::complex<double>(float_in(value.at("real")), float_in(value.at("imag")));
  }

  Operand named(const Json& name, bool is_tensor) const {
    const auto found = values_.find(string_in(name));
    require(found != values_.end() && found->second.is_tensor == is_tensor,
            "it is damaged: nothing makes the value ", string_in(name));
    return Operand::in(found->second.slot);
  }

  /// One number stands for a list of `length` equal ones, as in `kernel_size=3`.
  Operand list_of(std::string_view tag, const Json& value, const c10::TypePtr& item_type,
                  std::int32_t length) const {
    Operand list{.kind = Operand::Kind::list, .item_type = item_type};
    for_each_item(tag, value, [&](std::string_view item_tag, const Json& item) {
      list.items.push_back(typed(item_tag, item, item_type));
    });
    if (!value.is_array())
      list.items.assign(static_cast<std::size_t>(length), Operand(list.items[0]));
    c10::impl::GenericList constants(item_type);
    for (const auto& item : list.items) {
      if (item.kind != Operand::Kind::constant) return list;
      constants.push_back(item.constant);
    }
    return Operand::of(constants);
  }

  std::map<std::string, Value> values_;
};

}}}  // namespace torchloop::v1::detail
