#pragma once

#include <memory>
#include <optional>
#include <string>
#include <torchloop/optim/updater.hpp>
#include <torchloop/runtime/optimizer.hpp>
#include <vector>

namespace torchloop { inline namespace v1 { namespace detail {

/// What a step asked for while it was being captured. Each replay refills its tensors.
struct Tape {
  struct Backward {
    std::shared_ptr<Updater> updater;
    Tensors gradients;
    std::optional<Number> weight;
  };
  struct Mean {
    std::string name;
    Number value;
    std::optional<Number> weight;
  };

  void minimize(const std::shared_ptr<Updater>& updater, const torch::Tensor& loss,
                const BackwardOptions& options) {
    require_loss(loss);
    const BackwardScope scope;
    const auto wide = at_least_float(loss);
    backwards.push_back(
        {updater,
         torch::autograd::grad({wide}, trainable_parameters(*updater->optimizer),
                               {backward_seed(wide, 1, updater->scale())}, options.retain_graph,
                               /*create_graph=*/false, /*allow_unused=*/true),
         options.weight});
  }

  std::vector<Backward> backwards;
  std::vector<Mean> means;
};

}}}  // namespace torchloop::v1::detail
