#pragma once

#include <torch/csrc/jit/api/module.h>
#include <torch/csrc/jit/serialization/import.h>

#include <memory>
#include <torchloop/runtime/model.hpp>

namespace torchloop { inline namespace v1 {

/// A TorchScript module as a `torch::nn::Module` that shares its weights and their names.
/// `Runtime::model` makes one of a `torch::jit::Module`.
class ScriptModule : public torch::nn::Module {
 public:
  /// Starts in the mode that the module was saved in.
  explicit ScriptModule(const torch::jit::Module& script)
      : Module(script.type()->name().value_or("ScriptModule").name()), script_(script) {
    Module::train(script.is_training());
    for (const auto& item : script.named_parameters(/*recurse=*/false)) {
      register_parameter(item.name, item.value, item.value.requires_grad());
    }
    for (const auto& item : script.named_buffers(/*recurse=*/false)) {
      register_buffer(item.name, item.value);
    }
    for (const auto& item : script.named_children()) {
      register_module(item.name, std::make_shared<ScriptModule>(item.value));
    }
  }

  /// Runs a `forward` that returns one tensor. For any other, call `script().forward`.
  template <class... Arguments>
  torch::Tensor forward(Arguments&&... arguments) {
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
  torch::jit::Module script_;
};

template <>
struct detail::Adopt<torch::jit::Module> {
  static auto shared(const torch::jit::Module& given) {
    return std::make_shared<ScriptModule>(given);
  }
  static constexpr bool possible = true;
};

}}  // namespace torchloop::v1
