#pragma once

#include <numeric>
#include <torchloop/graph/graph.hpp>

namespace torchloop { inline namespace v1 { namespace detail {

/// Has each value freed by the last node that uses it.
inline void free_after_last_use(Graph& graph) {
  std::vector<bool> needed_later(graph.slots);
  for (const auto& output : graph.outputs)
    output.for_each_slot([&](Slot slot) { needed_later[slot] = true; });
  for (auto node = graph.nodes.rbegin(); node != graph.nodes.rend(); ++node) {
    node->freed.clear();
    const auto use = [&](Slot slot) {
      if (!needed_later[slot]) node->freed.push_back(slot);
      needed_later[slot] = true;
    };
    std::ranges::for_each(node->outputs, use);
    for (const auto& input : node->inputs) input.for_each_slot(use);
    if (auto* block = std::get_if<Block>(&node->action))
      std::ranges::for_each(block->bodies, free_after_last_use);
  }
}

/// For each value, the first one whose memory it may share.
inline std::vector<Slot> bases_of(const Graph& graph) {
  std::vector<Slot> bases(graph.slots);
  std::iota(bases.begin(), bases.end(), Slot{0});
  for (const auto& node : graph.nodes) {
    if (std::holds_alternative<Block>(node.action) || node.inputs.empty() ||
        node.inputs[0].kind != Operand::Kind::value)
      continue;
    if (const auto* op = node.op()) {
      const auto& results = op->schema().returns();
      if (results.empty() || results[0].alias_info() == nullptr) continue;
    }
    for (const auto output : node.outputs) bases[output] = bases[node.inputs[0].slot];
  }
  return bases;
}

/// Turns each `view` into `reshape`, unless its memory is written later. Returns which of the
/// graph's inputs are written.
///
/// An export drops `contiguous()` where the tensor already was so. With another device or
/// channels-last it may not be, and the `view` that follows would fail.
inline std::vector<bool> relax_views(Graph& graph) {
  static const auto view = c10::Dispatcher::singleton().findSchemaOrThrow("aten::view", ""),
                    reshape = c10::Dispatcher::singleton().findSchemaOrThrow("aten::reshape", "");
  const auto bases = bases_of(graph);
  std::vector<bool> written(graph.slots);
  const auto write = [&](Slot slot) { written[bases[slot]] = true; };
  for (auto node = graph.nodes.rbegin(); node != graph.nodes.rend(); ++node) {
    if (auto* block = std::get_if<Block>(&node->action)) {
      for (auto& body : block->bodies) {
        const auto inside = relax_views(body);
        for (std::size_t i = 0; i < inside.size(); ++i) {
          if (inside[i]) node->inputs[i + block->own_inputs()].for_each_slot(write);
        }
      }
    } else if (node->op() != nullptr) {
      const auto& arguments = node->op()->schema().arguments();
      for (std::size_t i = 0; i < arguments.size(); ++i) {
        const auto* alias = arguments[i].alias_info();
        if (alias != nullptr && alias->isWrite()) node->inputs[i].for_each_slot(write);
      }
      if (*node->op() == view && !written[bases[node->inputs[0].slot]]) node->action = reshape;
    }
  }
  written.resize(graph.inputs);
  return written;
}

}}}  // namespace torchloop::v1::detail
