#pragma once

#include <map>
#include <string>
#include <torchloop/models/arithmetic.hpp>
#include <torchloop/models/baked_values.hpp>
#include <torchloop/models/operands.hpp>

namespace torchloop { inline namespace v1 { namespace detail {

/// The numbers of a model's modules by their paths, such as "encoder.0". The model itself is 0.
using ModuleNumbers = std::map<std::string, std::size_t, std::less<>>;

/// Reads an exported graph, and looks its operators up.
class GraphReader {
 public:
  static Graph read(const Json& json, const ModuleNumbers& modules, int depth = 0) {
    require(depth < 32, "its blocks are nested too deeply");
    GraphReader reader(modules, depth);
    auto& graph = reader.graph_;
    graph.inputs = reader.define_all(json.at("inputs")).size();
    for (const auto& node : array_in(json.at("nodes"))) reader.add(node, json.at("tensor_values"));
    for (const auto& output : array_in(json.at("outputs")))
      reader.append_flat(output, graph.outputs);
    return std::move(graph);
  }

 private:
  GraphReader(const ModuleNumbers& modules, int depth) : modules_(modules), depth_(depth) {}

  void add(const Json& json, const Json& tensors) {
    const std::string_view target = string_in(json.at("target"));
    // It holds the exporting machine's device, and a dtype that autocast changes.
    if (target == "torch.ops.aten._assert_tensor_metadata.default") return;
    const auto& inputs = array_in(json.at("inputs"));
    auto node = target.starts_with("torch.ops.higher_order.") ? block(target, inputs)
                : target.starts_with("torch.ops.")            ? call(target, inputs)
                                                              : arithmetic(target, inputs);
    if (node.op() == nullptr || !node.op()->schema().returns().empty())
      node.outputs = define_all(json.at("outputs"));
    node.module = module_of(json.at("metadata"));
    if (node.op() != nullptr) follow_extremes(node);
    if (target.starts_with("torch.ops.aten.as_strided.")) {
      const auto& name = string_in(inputs.at(0).at("arg").at("as_tensor").at("name"));
      if (const auto order = order_in_memory(tensors.at(name)))
        pass_through(laid_out_in_order, node.inputs[0], Operand::of(*order), node.module);
    }
    graph_.nodes.push_back(std::move(node));
  }

  void follow_extremes(Node& node) {
    const auto& arguments = node.op()->schema().arguments();
    std::optional<Operand> last_tensor;
    bool has_own_type = false;
    for (std::size_t i = 0; i < arguments.size(); ++i) {
      if (node.inputs[i].kind == Operand::Kind::value &&
          arguments[i].type()->kind() == c10::TypeKind::TensorType &&
          arguments[i].name() != "mask" && arguments[i].name() != "condition")
        last_tensor = node.inputs[i];
      has_own_type |= arguments[i].name() == "dtype" && !node.inputs[i].constant.isNone();
    }
    for (auto& input : node.inputs) {
      if (last_tensor && !has_own_type && input.constant.isDouble() &&
          std::abs(input.constant.toDouble()) == FLT_MAX)
        pass_through(extreme_like, input, *last_tensor, node.module);
    }
  }

  /// Replaces `operand` by `function(operand, second)`.
  void pass_through(Function function, Operand& operand, const Operand& second,
                    std::size_t module) {
    const auto slot = graph_.new_slot();
    graph_.nodes.push_back({function, {operand, second}, {slot}, module});
    operand = Operand::in(slot);
  }

  static c10::OperatorHandle operator_named(std::string_view target) {
    auto name = std::string(target.substr(std::string_view("torch.ops.").size()));
    const auto first = name.find('.'), last = name.rfind('.');
    require(first != last, "it has the unknown operator ", target);
    const auto overload = name.substr(last + 1);
    name = name.substr(0, last).replace(first, 1, "::");
    const auto op =
        c10::Dispatcher::singleton().findSchema({name, overload == "default" ? "" : overload});
    require(name != "aten::save" && !(op && op->schema().argumentIndexWithName("filename")),
            "it has the operator ", name, ", which touches files");
    if (!op) {
      fail("it has the unknown operator ", name, '.', overload,
           name.starts_with("aten::")
               ? ". Export with the version of PyTorch that this program's LibTorch has"
               : ". Link the library that registers it in C++");
    }
    return *op;
  }

  Node call(std::string_view target, const Json::array_t& inputs) const {
    const auto op = operator_named(target);
    Node node{.action = op};
    std::map<std::string, const Json*> given;
    for (const auto& input : inputs) given[string_in(input.at("name"))] = &input.at("arg");
    for (const auto& argument : op.schema().arguments()) {
      const auto found = given.extract(argument.name());
      try {
        node.inputs.push_back(operand_for(argument, found ? found.mapped() : nullptr));
      } catch (const Failure& failure) {
        fail("in the argument ", argument.name(), " of ", op.schema().name(), ", ", failure.what());
      }
    }
    if (!given.empty())
      fail(op.schema().name(), " has no argument ", given.begin()->first, " in this LibTorch");
    return node;
  }

  Operand operand_for(const c10::Argument& argument, const Json* given) const {
    // PyTorch turns cuDNN off while it exports.
    if (argument.name().starts_with("cudnn_enable"))
      return Operand::of(at::globalContext().userEnabledCuDNN());
    if (given != nullptr) {
      const Tagged value(*given);
      return operands_.typed(value.tag, value.value, argument.type(), argument.N().value_or(1));
    }
    const auto& fallback = argument.default_value();
    if (!fallback) fail("no value is given");
    return Operand::of(*fallback);
  }

  Node arithmetic(std::string_view target, const Json::array_t& inputs) const {
    const auto* found = arithmetic_named(target.substr(target.rfind('.') + 1));
    if (found == nullptr) fail("it has the unknown operator ", target);
    Node node{.action = found->function};
    for (const auto& input : inputs) append_flat(input.at("arg"), node.inputs);
    require(node.inputs.size() == found->arguments, "it is damaged: ", target, " has ",
            node.inputs.size(), " arguments");
    return node;
  }

  /// A block's arguments are its settings, then its bodies, and then the bodies' inputs.
  Node block(std::string_view target, const Json::array_t& inputs) const {
    std::size_t next = 0;
    const auto take = [&]() -> const Json& {
      require(next < inputs.size(), "it is damaged: ", target, " lacks an argument");
      return inputs[next++].at("arg");
    };
    Node node;
    Block block{Block::Kind::cond, {}};
    if (target.ends_with(".wrap_with_set_grad_enabled")) {
      block.kind = take().at("as_bool").get<bool>() ? Block::Kind::with_gradients
                                                    : Block::Kind::without_gradients;
    } else if (target.ends_with(".wrap_with_autocast")) {
      const auto &device = take(), &dtype = take(), &enabled = take();
      take();  // whether casts are cached
      block = {Block::Kind::autocast, {}, precision_of(device, dtype, enabled)};
    } else {
      require(target.ends_with(".cond"), "it has the unknown operator ", target,
              ". Of the blocks, torchloop runs no_grad, autocast and cond");
      const Tagged condition(take());
      node.inputs.push_back(operands_.plain(condition.tag, condition.value));
    }
    while (block.bodies.size() <= block.own_inputs())
      block.bodies.push_back(read(take().at("as_graph").at("graph"), modules_, depth_ + 1));
    while (next < inputs.size()) append_flat(take(), node.inputs);
    for (const auto& body : block.bodies) {
      require(body.inputs + block.own_inputs() == node.inputs.size(), "it is damaged: ", target,
              " has other inputs than its body");
    }
    node.action = std::move(block);
    return node;
  }

  static Precision precision_of(const Json& device, const Json& dtype, const Json& enabled) {
    if (!enabled.at("as_bool").get<bool>()) return Precision::fp32;
    if (dtype.contains("as_none"))
      return device.at("as_string") == "cpu" ? Precision::bf16 : Precision::fp16;
    const auto type = dtype_in(dtype.at("as_scalar_type"));
    return type == at::kBFloat16 ? Precision::bf16
           : type == at::kHalf   ? Precision::fp16
                                 : Precision::fp32;
  }

  std::vector<Slot> define_all(const Json& arguments) {
    std::vector<Slot> slots;
    for (const auto& argument : array_in(arguments)) {
      const Tagged given(argument);
      OperandReader::for_each_item(
          given.tag, given.value, [&](std::string_view tag, const Json& item) {
            operands_.define(tag, item, slots.emplace_back(graph_.new_slot()));
          });
    }
    return slots;
  }

  void append_flat(const Json& argument, std::vector<Operand>& list) const {
    const Tagged given(argument);
    OperandReader::for_each_item(given.tag, given.value,
                                 [&](std::string_view tag, const Json& item) {
                                   list.push_back(operands_.plain(tag, item));
                                 });
  }

  /// The innermost module of a stack that is written as "KEY,PATH,CLASS;KEY,PATH,CLASS".
  std::size_t module_of(const Json& metadata) const {
    std::size_t number = 0;
    if (!metadata.contains("nn_module_stack")) return number;
    std::istringstream stack(string_in(metadata.at("nn_module_stack")));
    for (std::string entry; std::getline(stack, entry, ';');) {
      const auto start = entry.find(',') + 1;
      const auto found = modules_.find(entry.substr(start, entry.rfind(',') - start));
      if (found != modules_.end()) number = found->second;
    }
    return number;
  }

  const ModuleNumbers& modules_;
  int depth_;
  Graph graph_;
  OperandReader operands_;
};

}}}  // namespace torchloop::v1::detail
