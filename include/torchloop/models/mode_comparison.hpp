#pragma once

#include <map>
#include <string>
#include <torchloop/models/modes.hpp>
#include <vector>

namespace torchloop { inline namespace v1 { namespace detail {

/// What each module does in a graph, in words, with every switch of the mode set to evaluation.
/// Where the graphs of the two modes agree on a module, that for training can also evaluate it.
class ModuleTexts {
 public:
  static std::map<std::size_t, std::string> of(const Graph& graph) {
    ModuleTexts texts;
    texts.add(graph);
    return std::move(texts.texts_);
  }

 private:
  /// A value's module, and where in that module's text it is made.
  using Origins = std::map<Slot, std::pair<std::size_t, std::size_t>>;

  void add(const Graph& graph) {
    Origins origins;
    for (const auto& node : graph.nodes) {
      if (const auto* block = std::get_if<Block>(&node.action)) {
        for (const auto& body : block->bodies) add(body);
      }
      if (node.op() == nullptr || is_bookkeeping(node)) continue;
      const auto& schema = node.op()->schema();
      auto& text = texts_[node.module];
      for (const auto slot : node.outputs) origins[slot] = {node.module, text.size()};
      text += schema.name();
      const auto mode = mode_argument(node);
      for (std::size_t i = 0; i < node.inputs.size(); ++i) {
        const bool is_on = mode && mode->training && node.inputs[i].kind != Operand::Kind::by_mode;
        text += is_mode_switch(schema.arguments()[i]) ? (is_on ? " on" : " off")
                                                      : words(node.inputs[i], node.module, origins);
      }
    }
  }

  /// Questions about sizes, which an export puts where it likes, and the count of a norm's batches.
  static bool is_bookkeeping(const Node& node) {
    const auto& name = node.op()->schema().name();
    return node.outputs.empty() || name.starts_with("aten::sym_") ||
           (name.starts_with("aten::add") && node.inputs.size() > 1 &&
            node.inputs[1].kind == Operand::Kind::by_mode);
  }

  static std::string words(const Operand& operand, std::size_t module, const Origins& origins) {
    std::string text = " ";
    if (const auto origin = origins.find(operand.slot); operand.has_slot())
      return origin != origins.end() && origin->second.first == module
                 ? text_of(" %", origin->second.second)
                 : " %";
    for (const auto& item : operand.items) text += words(item, module, origins);
    const auto& constant = operand.constant;
    return text + (constant.isTensor() ? text_of(constant.toTensor().item()) : text_of(constant));
  }

  std::map<std::size_t, std::string> texts_;
};

}}}  // namespace torchloop::v1::detail
