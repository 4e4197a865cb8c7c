#pragma once

#include <torch/nn/module.h>

#include <memory>
#include <optional>
#include <string>
#include <torchloop/core/weights.hpp>
#include <torchloop/device/precision.hpp>
#include <torchloop/device/random.hpp>
#include <torchloop/distributed/collectives.hpp>
#include <vector>

namespace torchloop { inline namespace v1 { namespace detail {

/// Where training happens, and on which models. A runtime shares it with its handles.
struct Site {
  /// Does nothing in fp32, so that a scope of the user's own holds.
  std::optional<AutocastScope> autocast() const {
    if (precision == Precision::fp32) return std::nullopt;
    return std::optional<AutocastScope>(std::in_place, device.type(), precision);
  }

  /// All models' parameters and buffers, as "model/key".
  NamedTensors weights() const {
    NamedTensors all;
    for (const auto& [name, module] : models) {
      for (const auto& [key, tensor] : weights_of(*module)) {
        all.emplace_back((name + '/').append(key), tensor);
      }
    }
    return without_ties(std::move(all));
  }

  Tensors buffers() const {
    Tensors all;
    for (const auto& model : models) {
      // Not `buffers()`, which builds every full name on the way.
      model.second->apply([&](const torch::nn::Module& module) {
        for (const auto& item : module.named_buffers(/*recurse=*/false)) {
          all.push_back(item.value());
        }
      });
    }
    return all;
  }

  /// Checks that all processes have the same models and `settings`, and gives them rank 0's
  /// weights. Their random numbers part only now, so that data made earlier is the same on all.
  void align(const std::string& settings = "") {
    if (!collectives.several()) return;
    std::string description;
    Tensors tensors;
    for (const auto& [name, tensor] : weights()) {
      description += c10::str(name, ' ', tensor.scalar_type(), tensor.sizes(),
                              tensor.requires_grad() ? "\n" : " without gradient\n");
      tensors.push_back(tensor);
    }
    collectives.require_same(description + settings);
    collectives.broadcast(tensors);
    if (!forked && collectives.rank() > 0) fork_random_state(device, collectives.rank());
    aligned = forked = true;
  }

  void align_once() {
    if (!aligned) align();
  }

  torch::Device device;
  Precision precision;
  Collectives collectives;
  std::vector<std::pair<std::string, std::shared_ptr<torch::nn::Module>>> models{};
  /// This process's part of the batch that `Runtime::batches` gave last.
  double share = 1;
  bool aligned = false;
  bool forked = false;
  bool in_step = false;
};

/// A scope without gradients and in eval mode. Each submodule gets its own mode back.
class [[nodiscard]] Evaluating {
 public:
  explicit Evaluating(const Site& site) {
    for (const auto& model : site.models) remember(*model.second);
    for (const auto& model : site.models) model.second->eval();
  }
  ~Evaluating() {
    // Parents come first, since `train` also sets all below it.
    for (const auto& [module, training] : modes_) {
      if (module->is_training() != training) module->train(training);
    }
  }
  Evaluating(const Evaluating&) = delete;
  Evaluating& operator=(const Evaluating&) = delete;

 private:
  void remember(torch::nn::Module& module) {
    modes_.emplace_back(&module, module.is_training());
    for (const auto& child : module.children()) remember(*child);
  }

  torch::NoGradGuard no_gradients_;
  std::vector<std::pair<torch::nn::Module*, bool>> modes_;
};

/// The models' buffers as they were, for taking a forward pass back.
class SavedBuffers {
 public:
  explicit SavedBuffers(const Site& site) {
    for (const auto& buffer : site.buffers()) saved_.emplace_back(buffer, buffer.detach().clone());
  }
  void restore() const {
    for (const auto& [buffer, values] : saved_) overwrite(buffer, values);
  }

 private:
  std::vector<std::pair<torch::Tensor, torch::Tensor>> saved_;
};

}}}  // namespace torchloop::v1::detail
