#pragma once

#include <functional>
#include <memory>
#include <string>
#include <torchloop/checkpoint/resharding.hpp>
#include <torchloop/checkpoint/saveable.hpp>
#include <torchloop/io/matching.hpp>
#include <torchloop/optim/bundle.hpp>
#include <torchloop/optim/updater.hpp>
#include <unordered_map>

namespace torchloop { inline namespace v1 { namespace detail {

/// An optimizer's parameters under their names in the models. One of no model is "#" and a number.
inline NamedTensors named_parameters_of(const Updater& updater) {
  std::unordered_map<const void*, std::string> names;
  for (const auto& [model, module] : updater.replica->models) {
    for (const auto& item : module->named_parameters()) {
      names.try_emplace(item.value().unsafeGetTensorImpl(), model + '/' + item.key());
    }
  }
  NamedTensors named;
  int loose = 0;
  for (const auto& group : updater.optimizer->param_groups()) {
    for (const auto& parameter : group.params()) {
      const auto name = names.find(parameter.unsafeGetTensorImpl());
      named.emplace_back(name == names.end() ? text_of('#', loose++) : name->second, parameter);
    }
  }
  return named;
}

inline NamedTensors loose_among(NamedTensors parameters) {
  std::erase_if(parameters,
                [](const auto& named) { return named.first.find('/') != std::string::npos; });
  return parameters;
}

inline State saved_state(torch::optim::OptimizerParamState& state) {
  if (const auto* rule = dynamic_cast<RuleState*>(&state)) return rule->values;
  if (auto* lbfgs = dynamic_cast<torch::optim::LBFGSParamState*>(&state))
    return saved_lbfgs(*lbfgs);
  State saved;
  const auto fields = fields_of(state);
  for (const auto& [field, tensor] : fields.tensors) saved.set(field, *tensor);
  if (fields.step != nullptr) saved.set("step", *fields.step);
  return saved;
}

/// One parameter's state, on its device. `title` starts a message.
inline std::unique_ptr<torch::optim::OptimizerParamState> loaded_state(
    const torch::optim::Optimizer& optimizer, const State& saved,
    const NamedTensors::value_type& named, const std::string& title) {
  const auto parameter = named.second.detach();
  if (is_one_of<RuleOptimizer>(optimizer)) {
    auto rule = std::make_unique<RuleState>(parameter.scalar_type());
    rule->values = host_copy(saved);
    rule->for_each_on_device([&](torch::Tensor& tensor) {
      tensor = tensor.to(parameter.device());
      if (tensor.sizes() == parameter.sizes() && tensor.dtype() == parameter.dtype())
        match_layout(tensor, parameter);
    });
    return rule;
  }
  if (is_one_of<torch::optim::LBFGS>(optimizer)) {
    std::int64_t count = 0;
    for (const auto& each : parameters_of(optimizer)) count += each.numel();
    require(!saved.contains("d") || saved.get("d").numel() == count, title,
            ": its history is of other parameters");
    return loaded_lbfgs(saved, parameter);
  }
  auto state = new_state(optimizer);
  const auto fields = fields_of(*state);
  if (fields.step != nullptr) *fields.step = saved.get<std::int64_t>("step");
  for (const auto& [field, tensor] : fields.tensors) {
    if (!saved.contains(field)) continue;
    const auto values = saved.get(field);
    const auto like = values.is_complex() ? parameter : as_real(parameter);
    if (std::string_view(field) == "step") {
      *tensor = values.to(like.device(), torch::kFloat, /*non_blocking=*/false, /*copy=*/true);
      continue;
    }
    require(values.sizes() == like.sizes(), title, ": the ", field, " of ", named.first,
            " has shape ", values.sizes(), " where the parameter has ", like.sizes());
    *tensor = values;
    match_layout(*tensor, like);
  }
  return state;
}

/// The states that this process has.
inline void save_states(const Updater& updater, State& state) {
  auto& states = updater.optimizer->state();
  for (const auto& [name, parameter] : named_parameters_of(updater)) {
    const auto kept = states.find(parameter.unsafeGetTensorImpl());
    if (kept != states.end()) state.set("state/" + name, saved_state(*kept->second));
  }
}

/// All but a sharded optimizer's states.
inline void save_optimizer(Updater& updater, State& state) {
  require(!updater.sum.pending(), "save: optimizer \"", updater.name,
          "\" is in the middle of an update; save after step()");
  auto& optimizer = *updater.optimizer;
  updater.descent.rates.notice_changes(optimizer);

  state.set("class", kind_of(optimizer));
  state.set("updates", updater.descent.updates);
  state.set("rates", updater.descent.rates.saved());
  if (updater.sum.group && updater.sum.group->unit != 0)
    state.set("group_unit", updater.sum.group->unit);
  if (updater.turn.streak > 0)
    state.set("turn", std::vector{static_cast<double>(updater.turn.streak), updater.turn.place});
  if (updater.sum.loss_scale) state.set("loss_scale", updater.sum.loss_scale->saved());
  const auto parameters = named_parameters_of(updater);
  for (const auto& [name, parameter] : loose_among(parameters)) {
    state.set("loose/" + name, parameter);
  }
  if (!updater.is_sharded()) return save_states(updater, state);
  const auto shardings = shardings_of(optimizer, updater.replica->collectives.size());
  for (const auto& [name, parameter] : parameters)
    state.set("sharding/" + name, StateLayout{shardings.of(parameter), parameter.sizes().vec(),
                                              parameter.strides().vec()}
                                      .saved());
}

using OptimizerStates =
    std::remove_reference_t<decltype(std::declval<torch::optim::Optimizer&>().state())>;

/// This process's states, on its device, however the saved run had spread them.
inline OptimizerStates loaded_states(const Updater& updater, const SavedPart& saved,
                                     const std::string& title) {
  const auto& group = updater.replica->collectives;
  const bool was_sharded = saved.shared.contains("sharding");
  const auto shards = was_sharded ? saved.shards : std::vector{saved.shared};
  const auto shardings = shardings_of(*updater.optimizer, group.size());
  OptimizerStates states;
  std::size_t unused = 0;
  for (const auto& shard : shards) unused += shard.get<State>("state").tensors().size();
  for (const auto& [name, parameter] : named_parameters_of(updater)) {
    std::vector<State> shares;
    const auto before = unused;
    for (const auto& shard : shards)
      unused -= shares.emplace_back(shard.get<State>("state/" + name)).tensors().size();
    if (unused == before) continue;
    const auto layout =
        was_sharded ? StateLayout::loaded(
                          saved.shared.get<std::vector<std::int64_t>>("sharding/" + name), title)
                    : StateLayout();
    const auto wanted =
        updater.is_sharded() ? shardings.of(parameter) : Sharding{.owner = group.rank()};
    const auto own = SavedShares(std::move(shares), layout, parameter, text_of(title, ": ", name))
                         .part_for(wanted, group.rank());
    if (own.tensors().empty()) continue;
    states[parameter.unsafeGetTensorImpl()] = loaded_state(
        *updater.optimizer, own, {name, wanted.part_of(parameter.detach(), group.rank())}, title);
  }
  require(unused == 0, title, ": it trained parameters that it does not have now");
  return states;
}

/// Checks a saved optimizer and moves its state to the device. The commit puts it in place.
inline void load_optimizer(Updater& updater, const SavedPart& part, Transaction& transaction) {
  const auto& saved = part.shared;
  auto& optimizer = *updater.optimizer;
  const auto title = text_of("checkpoint: optimizer \"", updater.name, "\" does not match");
  require(saved.get<std::string>("class") == kind_of(optimizer), title, ": it was a ",
          saved.get<std::string>("class"), " and is now a ", kind_of(optimizer));
  const auto parameters = named_parameters_of(updater);
  auto loose = match_weights(loose_among(parameters),
                             as_if_stored(saved.get<State>("loose").tensors()), title);

  const auto states = std::make_shared<OptimizerStates>(loaded_states(updater, part, title));
  auto turn =
      saved.contains("turn") ? saved.get<std::vector<double>>("turn") : std::vector<double>();
  turn.resize(2);

  updater.descent.rates.notice_changes(optimizer);
  transaction.on_commit(
      [&updater, states, turn, loose = std::move(loose),
       updates = saved.get<std::int64_t>("updates"),
       rates = updater.descent.rates.loaded(saved.get<State>("rates"), updater.descent.updates,
                                            saved.get<std::int64_t>("updates")),
       unit = saved.contains("group_unit") ? saved.get<double>("group_unit") : 0,
       scale = saved.get<State>("loss_scale")] {
        updater.sum.discard();
        loose.run();
        updater.optimizer->state() = std::move(*states);
        updater.descent.updates = updates;
        if (updater.sum.group) updater.sum.group->unit = unit;
        updater.turn = {static_cast<std::int64_t>(turn[0]), turn[1]};
        updater.descent.rates = rates;
        updater.descent.rates.write_to(*updater.optimizer);
        if (updater.sum.loss_scale && scale.contains("scale")) updater.sum.loss_scale->load(scale);
      });
}

}}}  // namespace torchloop::v1::detail
