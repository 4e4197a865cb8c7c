#pragma once

#include <initializer_list>
#include <optional>
#include <torchloop/core/handles.hpp>
#include <torchloop/optim/fused.hpp>
#include <vector>

namespace torchloop { inline namespace v1 {

/// What a parameter group does differently. All else is as the optimizer's options say.
struct ParameterGroupOptions {
  std::optional<double> lr{};
  std::optional<double> weight_decay{};

  bool operator==(const ParameterGroupOptions&) const = default;
};

/// The parameters of a model, a submodule or a list, with options of their own.
class ParameterGroup {
 public:
  /// A list of parameters.
  ParameterGroup(std::vector<torch::Tensor> parameters, const ParameterGroupOptions& options = {})
      : parameters_(std::move(parameters)), options_(options) {
    detail::require_not_negative("ParameterGroup", "lr", options.lr.value_or(0));
    detail::require_not_negative("ParameterGroup", "weight_decay",
                                 options.weight_decay.value_or(0));
  }

  /// One parameter.
  ParameterGroup(const torch::Tensor& parameter, const ParameterGroupOptions& options = {})
      : ParameterGroup(std::vector{parameter}, options) {}

  /// All parameters of a model or a submodule.
  template <class Module>
    requires ModuleLike<const Module>
  ParameterGroup(const Module& module, const ParameterGroupOptions& options = {})
      : ParameterGroup(detail::pointee(module).parameters(), options) {}

  /// Its parameters.
  const std::vector<torch::Tensor>& parameters() const { return parameters_; }
  /// Its options.
  const ParameterGroupOptions& options() const { return options_; }

 private:
  std::vector<torch::Tensor> parameters_;
  ParameterGroupOptions options_;
};

/// What an optimizer trains: anything that makes a `ParameterGroup`, or a list of such.
struct ParameterGroups {
  template <std::convertible_to<ParameterGroup> One>
  ParameterGroups(const One& one) : groups{ParameterGroup(one)} {}
  ParameterGroups(std::initializer_list<ParameterGroup> list) : groups(list) {}
  ParameterGroups(std::vector<ParameterGroup> list) : groups(std::move(list)) {}

  std::vector<ParameterGroup> groups;
};

namespace detail {

/// The groups as LibTorch takes them. A tied weight comes once, so that it is updated once.
std::vector<torch::optim::OptimizerParamGroup> for_libtorch(
    const std::vector<ParameterGroup>& groups);

template <class T, class Options>
std::shared_ptr<T> make_optimizer(const ParameterGroups& trained, const Options& options) {
  constexpr bool fused = std::derived_from<T, FusedOptimizer>;
  if constexpr (!fused) require_not_negative("optimizer", "lr", options.get_lr());
  auto optimizer = std::make_shared<T>(for_libtorch(trained.groups), options);
  // Set afterwards: LibTorch would fill a group's other options with the class's defaults.
  for (std::size_t i = 0; i < trained.groups.size(); ++i) {
    const auto& own = trained.groups[i].options();
    auto& stored = optimizer->param_groups()[i].options();
    if (own.lr) stored.set_lr(*own.lr);
    if (!own.weight_decay) continue;
    if constexpr (fused) {
      dynamic_cast<FusedOptionsOf<Options>&>(stored).values.weight_decay = *own.weight_decay;
    } else if constexpr (requires(Options& stock) { stock.weight_decay(0.); }) {
      dynamic_cast<Options&>(stored).weight_decay(*own.weight_decay);
    } else {
      fail("optimizer: ", c10::demangle_type<T>(), " has no weight_decay");
    }
  }
  return optimizer;
}

}  // namespace detail

}}  // namespace torchloop::v1

#if TORCHLOOP_DEFINITIONS

#include <unordered_map>

namespace torchloop { inline namespace v1 { namespace detail {

TORCHLOOP_INLINE std::vector<torch::optim::OptimizerParamGroup> for_libtorch(
    const std::vector<ParameterGroup>& groups) {
  std::vector<torch::optim::OptimizerParamGroup> result;
  std::unordered_map<const void*, const ParameterGroup*> owners;
  for (const auto& group : groups) {
    Tensors own;
    for (const auto& parameter : group.parameters()) {
      if (!parameter.defined()) continue;
      require(parameter.is_leaf(), "optimizer: a tensor of shape ", parameter.sizes(),
              " is the result of an operation, not a parameter");
      const auto [owner, fresh] = owners.try_emplace(parameter.unsafeGetTensorImpl(), &group);
      if (fresh) own.push_back(parameter);
      require(owner->second->options() == group.options(), "optimizer: a parameter of shape ",
              parameter.sizes(), " is in two groups with different options");
    }
    result.emplace_back(std::move(own));
  }
  require(!owners.empty(), "optimizer: there are no parameters to train");
  return result;
}

}}}  // namespace torchloop::v1::detail

#endif
