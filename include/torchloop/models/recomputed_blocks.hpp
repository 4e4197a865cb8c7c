#pragma once

#include <map>
#include <optional>
#include <set>
#include <span>
#include <torchloop/models/graph_passes.hpp>

namespace torchloop { inline namespace v1 { namespace detail {

inline void renumber(Operand& operand, const std::map<Slot, Slot>& numbers) {
  if (operand.has_slot()) operand.slot = numbers.at(operand.slot);
  for (auto& item : operand.items) renumber(item, numbers);
}

/// One node that runs `nodes` under `recompute`. Its outputs are the values that outlive them.
inline Node recomputed_block(std::span<const Node> nodes) {
  Node block;
  Graph body;
  std::map<Slot, Slot> numbers;
  std::set<Slot> made, freed;
  for (const auto& node : nodes) {
    for (const auto& input : node.inputs) {
      input.for_each_slot([&](Slot slot) {
        if (made.contains(slot) || numbers.contains(slot)) return;
        numbers[slot] = body.new_slot();
        block.inputs.push_back(Operand::in(slot));
      });
    }
    made.insert(node.outputs.begin(), node.outputs.end());
    freed.insert(node.freed.begin(), node.freed.end());
  }
  body.inputs = body.slots;
  for (auto node : nodes) {
    for (auto& input : node.inputs) renumber(input, numbers);
    for (auto& slot : node.outputs) {
      const auto inside = numbers[slot] = body.new_slot();
      if (!freed.contains(slot)) {
        block.outputs.push_back(slot);
        body.outputs.push_back(Operand::in(inside));
      }
      slot = inside;
    }
    body.nodes.push_back(std::move(node));
  }
  free_after_last_use(body);
  block.action = Block{.kind = Block::Kind::recomputed,
                       .bodies = {},
                       .shared_body = std::make_shared<Graph>(std::move(body))};
  return block;
}

/// The graph with each stretch of one region's nodes as a recomputed block. `regions` has, for each
/// module, its region or none.
inline Graph with_recomputed_blocks(const Graph& graph,
                                    const std::vector<std::optional<std::size_t>>& regions) {
  // An export puts these where it likes, and not always under the module that needs them.
  const auto is_about_sizes = [](const Node& node) {
    return node.op() != nullptr
               ? node.op()->schema().name().starts_with("aten::sym_") || node.outputs.empty()
               : !std::holds_alternative<Block>(node.action);
  };
  Graph result{.inputs = graph.inputs, .slots = graph.slots, .outputs = graph.outputs};
  for (auto first = graph.nodes.begin(); first != graph.nodes.end();) {
    const auto region = regions.at(first->module);
    auto end = std::next(first);
    for (auto node = end; region && node != graph.nodes.end(); ++node) {
      if (regions.at(node->module) == region) end = std::next(node);
      else if (!is_about_sizes(*node)) break;
    }
    auto& added = result.nodes.emplace_back(region ? recomputed_block({first, end}) : *first);
    if (auto* block = std::get_if<Block>(&added.action)) {
      for (auto& body : block->bodies) body = with_recomputed_blocks(body, regions);
    }
    first = end;
  }
  free_after_last_use(result);
  return result;
}

}}}  // namespace torchloop::v1::detail
