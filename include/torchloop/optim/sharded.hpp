#pragma once

#include <c10/util/ScopeExit.h>

#include <torchloop/distributed/shard_reducer.hpp>
#include <torchloop/optim/bundle.hpp>
#include <torchloop/optim/kinds.hpp>

// Under `shard_optimizers`, an optimizer's state for a parameter is that of this process's part.

namespace torchloop { inline namespace v1 { namespace detail {

/// Whether it treats each element by itself. A subclass of LibTorch's classes may not.
inline bool is_elementwise(const torch::optim::Optimizer& optimizer) {
  namespace optim = torch::optim;
  if (const auto* rule = dynamic_cast<const RuleOptions*>(&optimizer.defaults()))
    return rule->is_elementwise();
  const auto& type = typeid(optimizer);
  return is_one_of<FusedOptimizer>(optimizer) || type == typeid(optim::SGD) ||
         type == typeid(optim::Adam) || type == typeid(optim::AdamW) ||
         type == typeid(optim::RMSprop) || type == typeid(optim::Adagrad);
}

inline void require_shardable(const std::string& name, const torch::optim::Optimizer& optimizer) {
  require(is_one_of<RuleOptimizer>(optimizer) || is_elementwise(optimizer),
          "shard_optimizers: optimizer \"", name, "\", a ", kind_of(optimizer),
          ", cannot be sharded, since its update may need all parameters at once. Use SGD, Adam, "
          "AdamW, RMSprop, Adagrad or an update rule, or leave shard_optimizers off");
}

inline Shardings shardings_of(const torch::optim::Optimizer& optimizer, std::int64_t processes) {
  return {parameters_of(optimizer), is_elementwise(optimizer), processes};
}

/// For an optimizer that comes with state, as Adagrad does.
inline void keep_own_state(torch::optim::Optimizer& optimizer, const Collectives& group) {
  const auto shardings = shardings_of(optimizer, group.size());
  for (const auto& parameter : parameters_of(optimizer)) {
    const auto state = optimizer.state().find(parameter.unsafeGetTensorImpl());
    if (state == optimizer.state().end()) continue;
    const auto& sharding = shardings.of(parameter);
    if (sharding.count(group.rank(), parameter.numel()) == 0) {
      optimizer.state().erase(state);
    } else if (!sharding.is_whole(parameter.numel())) {
      for_each_state_tensor(*state->second, [&](torch::Tensor& tensor) {
        if (tensor.sizes() == parameter.sizes())
          tensor = copy_of_part(tensor, parameter, sharding, group.rank());
      });
    }
  }
}

/// Runs the optimizer on this process's parts. Only meanwhile do they stand in for the parameters,
/// in its groups and as the keys of its state.
inline void step_on_parts(torch::optim::Optimizer& optimizer,
                          const std::vector<ShardReducer::Part>& parts) {
  std::unordered_map<const void*, torch::Tensor> weights;
  for (const auto& [parameter, weight] : parts) weights[parameter.unsafeGetTensorImpl()] = weight;
  auto& groups = optimizer.param_groups();
  std::vector<Tensors> others(groups.size());
  for (std::size_t i = 0; i < groups.size(); ++i) {
    for (const auto& parameter : groups[i].params()) {
      if (const auto found = weights.find(parameter.unsafeGetTensorImpl()); found != weights.end())
        others[i].push_back(found->second);
    }
  }
  const auto trade = [&](torch::Tensor ShardReducer::Part::* from,
                         torch::Tensor ShardReducer::Part::* to) {
    for (std::size_t i = 0; i < groups.size(); ++i) std::swap(groups[i].params(), others[i]);
    auto& states = optimizer.state();
    for (const auto& part : parts) {
      const auto found = states.find((part.*from).unsafeGetTensorImpl());
      if (found == states.end()) continue;
      auto state = std::move(found->second);
      states.erase(found);
      states[(part.*to).unsafeGetTensorImpl()] = std::move(state);
    }
  };
  trade(&ShardReducer::Part::parameter, &ShardReducer::Part::weight);
  const auto back = c10::make_scope_exit(
      [&] { trade(&ShardReducer::Part::weight, &ShardReducer::Part::parameter); });
  optimizer.step();
}

}}}  // namespace torchloop::v1::detail
