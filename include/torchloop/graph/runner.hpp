#pragma once

#include <functional>
#include <map>
#include <torchloop/graph/graph.hpp>
#include <torchloop/recompute/recompute.hpp>

namespace torchloop { inline namespace v1 { namespace detail {

/// What one run of a graph depends on, besides its inputs.
struct GraphSetting {
  torch::Device device = torch::kCPU;
  std::function<bool(std::size_t module)> is_training{};
};

class GraphRun {
 public:
  using Values = std::vector<c10::IValue>;

  static Values outputs_of(const Graph& graph, Values inputs, const GraphSetting& setting) {
    inputs.resize(graph.slots);
    GraphRun run(std::move(inputs), setting);
    for (const auto& node : graph.nodes) run.call(node);
    Values outputs;
    for (const auto& output : graph.outputs) outputs.push_back(run.value_of(output, 0));
    return outputs;
  }

 private:
  GraphRun(Values values, const GraphSetting& setting)
      : values_(std::move(values)), setting_(setting) {}

  void call(const Node& node) {
    for (const auto& input : node.inputs) stack_.push_back(value_of(input, node.module));
    if (const auto* op = node.op()) op->callBoxed(stack_);
    else if (const auto* block = std::get_if<Block>(&node.action)) stack_ = outputs_of(*block);
    else std::get<Function>(node.action)(stack_);
    keep_results(node);
    for (const auto slot : node.freed) values_[slot] = c10::IValue();
  }

  Values outputs_of(const Block& block) {
    if (block.kind == Block::Kind::recomputed)
      return recomputed(block.shared_body, std::exchange(stack_, {}));
    std::optional<torch::AutoGradMode> gradients;
    std::optional<AutocastScope> autocast;
    std::size_t body = 0;
    if (block.kind == Block::Kind::cond) {
      const auto& condition = stack_.front();
      body =
          (condition.isTensor() ? condition.toTensor().is_nonzero() : condition.toBool()) ? 0 : 1;
      stack_.erase(stack_.begin());
    } else if (block.kind == Block::Kind::autocast) {
      autocast.emplace(setting_.device.type(), block.precision);
    } else {
      gradients.emplace(block.kind == Block::Kind::with_gradients);
    }
    return outputs_of(block.bodies[body], std::exchange(stack_, {}), setting_);
  }

  Values recomputed(const std::shared_ptr<const Graph>& body, Values inputs) const {
    std::vector<torch::Tensor> tensors;
    auto others = inputs;
    for (auto& value : others) {
      if (value.isTensor()) tensors.push_back(std::exchange(value, torch::Tensor()).toTensor());
    }
    // The second run gets the modes that the first one found.
    const auto modes = std::make_shared<std::map<std::size_t, bool>>();
    const GraphSetting first{
        setting_.device,
        [&](std::size_t module) { return (*modes)[module] = setting_.is_training(module); }},
        second{setting_.device, [modes](std::size_t module) { return modes->at(module); }};
    Values outputs;
    run_to_recompute(
        tensors,
        [&] {
          outputs = outputs_of(*body, std::move(inputs), first);
          return std::vector<torch::Tensor>();
        },
        [body, others, second](const std::vector<torch::Tensor>& saved) {
          auto again = others;
          auto next = saved.begin();
          for (auto& value : again) {
            if (value.isTensor()) value = *next++;
          }
          outputs_of(*body, std::move(again), second);
          return std::vector<torch::Tensor>();  // a graph has no variable that could have changed
        });
    return outputs;
  }

  void keep_results(const Node& node) {
    std::size_t count = 0;
    const auto keep = [&](c10::IValue result) {
      if (count < node.outputs.size()) values_[node.outputs[count]] = std::move(result);
      ++count;
    };
    for (auto& result : stack_) {
      if (!result.isList()) keep(std::move(result));
      else
        for (const auto& item : result.toListRef()) keep(item);
    }
    stack_.clear();
    if (count != node.outputs.size()) {
      fail("graph: ", node.op() != nullptr ? node.op()->schema().name() : "a block", " gave ",
           count, " results for these inputs, where the graph was made for ", node.outputs.size());
    }
  }

  c10::IValue value_of(const Operand& operand, std::size_t module) const {
    switch (operand.kind) {
      case Operand::Kind::constant:
        return operand.constant;
      case Operand::Kind::value:
        return values_[operand.slot];
      case Operand::Kind::value_as_tensor:
        return wrapped_number(values_[operand.slot]);
      case Operand::Kind::value_as_float:
        return values_[operand.slot].toScalar().toDouble();
      case Operand::Kind::device:
        return setting_.device;
      case Operand::Kind::by_mode:
        return value_of(operand.items[setting_.is_training(module) ? 0 : 1], module);
      case Operand::Kind::list:
        break;
    }
    c10::impl::GenericList list(operand.item_type);
    list.reserve(operand.items.size());
    for (const auto& item : operand.items) list.push_back(value_of(item, module));
    return list;
  }

  Values values_, stack_;
  const GraphSetting& setting_;
};

}}}  // namespace torchloop::v1::detail
