#pragma once

#include <torch/csrc/jit/api/module.h>
#include <torch/csrc/jit/ir/constants.h>
#include <torch/csrc/jit/passes/inliner.h>
#include <torch/csrc/jit/runtime/graph_iterator.h>
#include <torch/csrc/jit/serialization/import.h>

#include <memory>
#include <torchloop/models/recorded_mode.hpp>
#include <torchloop/runtime/model.hpp>

namespace torchloop { inline namespace v1 {

namespace detail {

/// Why a recorded module's graph is wrong in each mode. An empty text means that it is right.
struct ModeFaults {
  /// A module that learns nothing, such as a frozen teacher, may stand in training mode.
  void check(const torch::nn::Module& module) const {
    require(module.is_training() || in_evaluation.empty(), in_evaluation);
    if (in_training.empty() || !module.is_training() || !torch::GradMode::is_enabled()) return;
    require(std::ranges::none_of(module.parameters(), &torch::Tensor::requires_grad), in_training);
  }

  std::string in_training, in_evaluation;
};

/// A traced module never reads its mode: its calls hold the one that it was traced in.
inline std::shared_ptr<ModeFaults> mode_faults_of(const torch::jit::Module& script) {
  auto faults = std::make_shared<ModeFaults>();
  const auto method = script.find_method("forward");
  if (!method) return faults;
  auto graph = method->graph()->copy();
  torch::jit::Inline(*graph);
  bool training = false, evaluation = false;
  torch::jit::DepthFirstGraphNodeIterator nodes(graph);
  while (const auto* node = nodes.next()) {
    if (node->kind() == c10::prim::GetAttr && node->s(c10::attr::name) == "training") return faults;
    const auto* schema = node->kind().is_aten() ? node->maybeSchema() : nullptr;
    if (schema == nullptr) continue;
    const auto mode = mode_argument(
        *schema, [&](std::size_t i) { return torch::jit::toIValue(node->inputs()[i]); });
    if (mode) (mode->training ? training : evaluation) = true;
  }
  const std::string advice = ". Use torchloop.export and tl::Exported, or torch.jit.script";
  if (training) {
    faults->in_evaluation =
        "model: this TorchScript module was traced in training mode, and ignores eval(): "
        "validation has dropout, and changes its norms' statistics" +
        advice;
  } else if (evaluation) {
    faults->in_training =
        "model: this TorchScript module was traced in eval mode, so it trains with no dropout, and "
        "its norms keep their statistics" +
        advice + ". If that is meant, leave it in eval mode";
  }
  return faults;
}

}  // namespace detail

/// A TorchScript module as a `torch::nn::Module` that shares its weights and their names.
/// `Runtime::model` makes one of a `torch::jit::Module`.
class ScriptModule : public torch::nn::Module {
 public:
  /// Starts in the mode that the module was saved in.
  explicit ScriptModule(const torch::jit::Module& script)
      : ScriptModule(script, detail::mode_faults_of(script)) {}

  /// Runs a `forward` that returns one tensor. For any other, call `script().forward`.
  template <class... Arguments>
  torch::Tensor forward(Arguments&&... arguments) {
    if (faults_) faults_->check(*this);
    const auto output = script_.forward({c10::IValue(std::forward<Arguments>(arguments))...});
    detail::require(output.isTensor(), "model: this TorchScript forward returns a ",
                    output.tagKind(), " and not a tensor; call net->script().forward(...)");
    return output.toTensor();
  }

  /// The TorchScript module, for its other methods and for `save`.
  torch::jit::Module& script() { return script_; }

  void train(bool on = true) override {
    Module::train(on);
    if (script_.hasattr("training")) script_.setattr("training", on);
  }

 private:
  /// A submodule has no faults of its own.
  ScriptModule(const torch::jit::Module& script, std::shared_ptr<detail::ModeFaults> faults)
      : Module(script.type()->name().value_or("ScriptModule").name()),
        script_(script),
        faults_(std::move(faults)) {
    Module::train(script.is_training());
    for (const auto& item : script.named_parameters(/*recurse=*/false)) {
      register_parameter(item.name, item.value, item.value.requires_grad());
    }
    for (const auto& item : script.named_buffers(/*recurse=*/false)) {
      register_buffer(item.name, item.value);
    }
    for (const auto& item : script.named_children()) {
      register_module(item.name, std::make_shared<ScriptModule>(ScriptModule(item.value, nullptr)));
    }
  }

  torch::jit::Module script_;
  std::shared_ptr<detail::ModeFaults> faults_;
};

template <>
struct detail::Adopt<torch::jit::Module> {
  static auto shared(const torch::jit::Module& given) {
    return std::make_shared<ScriptModule>(given);
  }
  static constexpr bool possible = true;
};

}}  // namespace torchloop::v1
