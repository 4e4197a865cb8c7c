#pragma once

#include <set>
#include <string>
#include <torchloop/graph/graph.hpp>
#include <torchloop/hooks/batch_norm_override.hpp>
#include <torchloop/models/recorded_mode.hpp>

namespace torchloop { inline namespace v1 { namespace detail {

/// What a graph shows of the mode that it was recorded in.
struct ModeFindings {
  bool training = false, evaluation = false;
  /// The operators that draw random numbers, or update a norm's statistics, as it was recorded.
  std::set<std::string> acting{};
  /// The modules that were recorded in eval mode.
  std::set<std::size_t> evaluating_modules{};
};

inline bool is_mode_switch(const c10::Argument& argument) {
  const auto& name = argument.name();
  return name.starts_with("train") || name == "dropout_p" || name == "use_input_stats";
}

inline std::optional<ModeArgument> mode_argument(const Node& node) {
  return mode_argument(node.op()->schema(), [&](std::size_t i) {
    return node.inputs[i].kind == Operand::Kind::constant ? std::optional(node.inputs[i].constant)
                                                          : std::nullopt;
  });
}

/// LibTorch checks this in `torch::nn`, and not in the operator, which would store NaN.
inline void require_several_values(torch::jit::Stack& stack) {
  const auto& input = stack[0].toTensor();
  const auto given = [&](std::size_t i) {
    return stack[i].isTensor() ? stack[i].toTensor() : torch::Tensor();
  };
  TORCH_CHECK(!stack[1].toBool() || input.dim() < 2 || input.numel() != input.size(1) ||
                  BatchNormOverride::find(given(2), given(3)),
              "Expected more than 1 value per channel when training, got input size ",
              input.sizes());
  stack.clear();
}

/// Makes a graph that was recorded in training mode follow the modes of its modules: dropout, the
/// statistics of norms, and BatchNorm's counter. With `switches` false it only looks.
class ModePass {
 public:
  /// `counters` says which inputs are a `num_batches_tracked`.
  static ModeFindings over(Graph& graph, const std::vector<bool>& counters, bool switches) {
    ModePass pass(switches);
    pass.visit(graph, counters);
    return pass.found_;
  }

 private:
  explicit ModePass(bool switches) : switches_(switches) {}

  void visit(Graph& graph, std::vector<bool> counters) {
    counters.resize(graph.slots);
    const auto is_counter = [&](const Operand& operand) {
      return operand.kind == Operand::Kind::value && counters[operand.slot];
    };
    for (auto& node : std::exchange(graph.nodes, {})) {
      if (auto* block = std::get_if<Block>(&node.action)) {
        std::vector<bool> inside;
        for (auto i = block->own_inputs(); i < node.inputs.size(); ++i)
          inside.push_back(is_counter(node.inputs[i]));
        for (auto& body : block->bodies) visit(body, inside);
      } else if (node.op() != nullptr) {
        const auto& name = node.op()->schema().name();
        if ((name == "aten::add_" || name == "aten::add") && is_counter(node.inputs[0]) &&
            node.inputs[1].constant.isTensor()) {
          use_in_evaluation(node.inputs[1], wrapped_number(0));
          for (const auto output : node.outputs) counters[output] = true;  // a norm may run twice
        } else if (const auto index = follow_mode(node); index && name == "aten::batch_norm") {
          graph.nodes.push_back(
              {.action = require_several_values,
               .inputs = {node.inputs[0], node.inputs[*index], node.inputs[1], node.inputs[3]},
               .module = node.module});
        }
      }
      graph.nodes.push_back(std::move(node));
    }
  }

  /// Returns the index of the argument that holds the mode.
  std::optional<std::size_t> follow_mode(Node& node) {
    const auto& schema = node.op()->schema();
    const auto mode = mode_argument(node);
    if (!mode) {
      const bool has_switch = std::ranges::any_of(schema.arguments(), is_mode_switch);
      if (!has_switch && node.op()->hasTag(at::Tag::nondeterministic_seeded))
        found_.acting.insert(schema.name());
      return std::nullopt;
    }
    (mode->training ? found_.training : found_.evaluation) = true;
    // A recurrent layer's mode acts only through its dropout.
    const auto rate = schema.argumentIndexWithName("dropout");
    if (mode->training && !(rate && node.inputs[static_cast<std::size_t>(*rate)].constant == 0.0))
      found_.acting.insert(schema.name());
    if (mode->training) use_in_evaluation(node.inputs[mode->index], mode->in_evaluation);
    else found_.evaluating_modules.insert(node.module);
    return mode->index;
  }

  void use_in_evaluation(Operand& operand, const c10::IValue& value) const {
    if (switches_)
      operand = {.kind = Operand::Kind::by_mode, .items = {operand, Operand::of(value)}};
  }

  bool switches_;
  ModeFindings found_;
};

}}}  // namespace torchloop::v1::detail
