#pragma once

#include <torch/nn/module.h>
#include <torch/optim/optimizer.h>

#include <torchloop/core/optimizer_state.hpp>
#include <torchloop/core/weights.hpp>

namespace torchloop { inline namespace v1 { namespace detail {

/// A runtime's models, each under a name of its own. They are only ever added.
struct ModelList : std::vector<std::pair<std::string, std::shared_ptr<torch::nn::Module>>> {
  /// All models' parameters and buffers, as "model/key". A tied one comes once.
  NamedTensors weights() const { return of_all_models(weights_of); }
  NamedTensors parameters() const {
    return of_all_models(
        [](const torch::nn::Module& module) { return module.named_parameters().pairs(); });
  }

  NamedTensors of_all_models(NamedTensors (*of_one)(const torch::nn::Module&)) const {
    NamedTensors all;
    for (const auto& [name, module] : *this) {
      for (const auto& [key, tensor] : of_one(*module)) {
        all.emplace_back((name + '/').append(key), tensor);
      }
    }
    return without_ties(std::move(all));
  }

  Tensors buffers() const {
    Tensors all;
    for (const auto& model : *this) {
      // Not `buffers()`, which builds every full name on the way.
      model.second->apply([&](const torch::nn::Module& module) {
        for (const auto& item : module.named_buffers(/*recurse=*/false)) {
          all.push_back(item.value());
        }
      });
    }
    return all;
  }
};

/// A runtime's optimizers, with what each must know of the others.
struct OptimizerList {
  Tensors parameters() const {
    Tensors found;
    for (const auto& optimizer : all)
      std::ranges::copy(parameters_of(*optimizer), std::back_inserter(found));
    return found;
  }

  std::vector<std::shared_ptr<torch::optim::Optimizer>> all{};
  /// With several processes, it counts each optimizer's first one of an update.
  std::int64_t backward_passes = 0;
  /// The optimizer that is computing its loss again, or null. There is one at most.
  const torch::optim::Optimizer* closure_of = nullptr;
};

}}}  // namespace torchloop::v1::detail
