#pragma once

#include <algorithm>
#include <string>
#include <torchloop/distributed/replica.hpp>
#include <torchloop/optim/autograd_graph.hpp>
#include <vector>

namespace torchloop { inline namespace v1 { namespace detail {

/// Fails where a layer was replaced or added after its model's optimizer was made, and so never
/// trains. Parameters that were there and were left out are the user's choice.
class CoverageCheck {
 public:
  explicit CoverageCheck(const Replica& replica) : models_(replica.models.size()) {
    for (const auto& [name, parameter] : replica.models.parameters()) {
      earlier_.add(parameter);
      keep_addresses_.emplace_back(parameter.getIntrusivePtr());
    }
  }

  void look_again() { most_unused_ = -1; }

  /// After a backward pass, which gave the `unused` parameters no gradient.
  void run(const Replica& replica, const std::string& optimizer, const Tensors& parameters,
           const Tensors& unused, const torch::Tensor& loss) {
    // A replaced parameter gets no more gradients, so only a new high needs the costly look.
    if (std::ssize(unused) <= most_unused_) return;
    const auto title = "optimizer \"" + optimizer + "\": ";
    const auto names = left_out(replica, parameters, unused, loss);
    require(names.empty(), title, "no optimizer trains ", c10::Join(", ", names),
            ". Make the optimizer after replacing or adding a layer, or freeze that layer");
    const auto name = unused.empty() ? "" : bypassed(replica, TensorSet(unused), loss);
    require(name.empty(), title, name,
            " gets no gradient, while a similar layer that is in no model does. "
            "To replace a layer, call replace_module, and then make the optimizer. If that layer "
            "is not to train, freeze it");
    most_unused_ = std::ssize(unused);
  }

 private:
  static TensorSet parameters_in_models(const Replica& replica) {
    TensorSet all;
    for (const auto& model : replica.models) {
      for (const auto& parameter : model.second->parameters()) all.add(parameter);
    }
    return all;
  }

  /// The loss's parameters that have taken the place of the optimizer's, or have joined them in a
  /// model.
  std::vector<std::string> left_out(const Replica& replica, const Tensors& parameters,
                                    const Tensors& unused, const torch::Tensor& loss) const {
    const TensorSet own(parameters), optimized(replica.optimizers.parameters()),
        in_models(parameters_in_models(replica)), in_loss(leaves_of(loss));
    const bool has_orphans = std::ranges::any_of(
        unused, [&](const torch::Tensor& parameter) { return !in_models.contains(parameter); });
    std::vector<std::string> names;
    for (std::size_t i = 0; i < replica.models.size(); ++i) {
      const auto& [model, module] = replica.models[i];
      const bool trains_it = std::ranges::any_of(
          module->parameters(),
          [&](const torch::Tensor& parameter) { return own.contains(parameter); });
      for (const auto& item : module->named_parameters()) {
        if (!in_loss.contains(item.value()) || optimized.contains(item.value())) continue;
        const bool is_new = i < models_ && !earlier_.contains(item.value());
        if ((is_new && trains_it) || (has_orphans && (is_new || trains_it)))
          names.push_back(model + '/' + item.key());
      }
    }
    return names;
  }

  /// A parameter whose layer's member was assigned anew, which leaves the old layer registered.
  static std::string bypassed(const Replica& replica, const TensorSet& unused,
                              const torch::Tensor& loss) {
    const TensorSet optimized(replica.optimizers.parameters()),
        in_models(parameters_in_models(replica));
    for (const auto& leaf : layer_weights_of(loss)) {
      if (leaf.dim() < 2 || optimized.contains(leaf) || in_models.contains(leaf)) continue;
      for (const auto& [name, parameter] : replica.models.parameters()) {
        if (unused.contains(parameter) && parameter.dim() == leaf.dim() &&
            parameter.sizes().slice(1) == leaf.sizes().slice(1))
          return name;
      }
    }
    return {};
  }

  /// How many models the runtime had when the optimizer came, and their parameters then.
  std::size_t models_;
  TensorSet earlier_;
  std::vector<c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>> keep_addresses_;
  std::int64_t most_unused_ = -1;
};

}}}  // namespace torchloop::v1::detail
