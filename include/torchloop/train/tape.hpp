#pragma once

#include <memory>
#include <optional>
#include <string>
#include <torchloop/metrics/set_summary.hpp>
#include <torchloop/optim/updater.hpp>
#include <torchloop/runtime/optimizer.hpp>
#include <vector>

namespace torchloop { inline namespace v1 { namespace detail {

/// What a step asked for while it was being captured. Each replay refills its tensors.
struct Tape {
  struct Backward {
    std::shared_ptr<Updater> updater;
    Tensors gradients;
    std::optional<Weight> weight;
    torch::Tensor loss;
  };
  struct Mean {
    std::string name;
    Number value;
    std::optional<Weight> weight;
    /// For a metric of a whole set, in place of the value.
    std::shared_ptr<const SetMethod> method{};
    Tensors part{};
  };

  void minimize(const std::shared_ptr<Updater>& updater, const torch::Tensor& loss,
                const std::optional<Weight>& weight, bool retain_graph) {
    require_loss(loss);
    const BackwardPass pass(loss, *updater->replica);
    const auto seed = backward_seed(pass.loss(), 1, updater->scale());
    const auto parameters = trainable_parameters(*updater->optimizer);
    auto gradients = pass.gradients_of(parameters, seed, retain_graph);
    Tensors unused;
    for (std::size_t i = 0; i < parameters.size(); ++i) {
      if (!gradients[i].defined()) unused.push_back(parameters[i]);
    }
    updater->coverage.run(*updater->replica, updater->name, parameters, unused, loss);
    backwards.push_back({updater, std::move(gradients), weight, loss.detach()});
  }

  /// Whether the step asked where its slice lies, so that another slice needs another recording.
  bool depends_on_rows = false;
  std::vector<Backward> backwards;
  std::vector<Mean> means;
  std::vector<ValueCheck> checks;
};

}}}  // namespace torchloop::v1::detail
