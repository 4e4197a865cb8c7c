#pragma once

#include <functional>
#include <memory>
#include <string>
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

inline void save_optimizer(Updater& updater, State& state) {
  require(!updater.pending(), "save: optimizer \"", updater.name,
          "\" is in the middle of an update; save after step()");
  auto& optimizer = *updater.optimizer;
  updater.rates.notice_changes(optimizer);
  require_saveable(updater.name, optimizer);
  state.set("class", kind_of(optimizer));
  state.set("updates", updater.updates);
  state.set("rates", updater.rates.saved());
  if (updater.group_unit != 0) state.set("group_unit", updater.group_unit);
  if (updater.loss_scale) state.set("loss_scale", updater.loss_scale->saved());
  const auto parameters = named_parameters_of(updater);
  for (const auto& [name, parameter] : loose_among(parameters)) {
    state.set("loose/" + name, parameter);
  }
  for (const auto& [name, parameter] : parameters) {
    const auto kept = optimizer.state().find(parameter.unsafeGetTensorImpl());
    if (kept != optimizer.state().end()) state.set("state/" + name, saved_state(*kept->second));
  }
}

/// Checks a saved optimizer and moves its state to the device. The commit puts it in place.
inline void load_optimizer(Updater& updater, const State& saved, Transaction& transaction) {
  auto& optimizer = *updater.optimizer;
  const auto title = text_of("checkpoint: optimizer \"", updater.name, "\" does not match");
  require(saved.get<std::string>("class") == kind_of(optimizer), title, ": it was a ",
          saved.get<std::string>("class"), " and is now a ", kind_of(optimizer));
  const auto parameters = named_parameters_of(updater);
  auto loose = match_weights(loose_among(parameters),
                             as_if_stored(saved.get<State>("loose").tensors()), title);

  auto states = std::make_shared<std::remove_reference_t<decltype(optimizer.state())>>();
  std::size_t used = 0;
  for (const auto& [name, parameter] : parameters) {
    const auto own = saved.get<State>("state/" + name);
    if (own.tensors().empty()) continue;
    used += own.tensors().size();
    (*states)[parameter.unsafeGetTensorImpl()] =
        loaded_state(optimizer, own, {name, parameter}, title);
  }
  require(used == saved.get<State>("state").tensors().size(), title,
          ": it trained parameters that it does not have now");

  updater.rates.notice_changes(optimizer);
  transaction.on_commit([&updater, states, loose = std::move(loose),
                         updates = saved.get<std::int64_t>("updates"),
                         rates = updater.rates.loaded(saved.get<State>("rates")),
                         unit = saved.contains("group_unit") ? saved.get<double>("group_unit") : 0,
                         scale = saved.get<State>("loss_scale")] {
    updater.discard();
    loose.run();
    updater.optimizer->state() = std::move(*states);
    updater.updates = updates;
    updater.group_unit = unit;
    updater.rates = rates;
    updater.rates.write_to(*updater.optimizer);
    if (updater.loss_scale && scale.contains("scale")) updater.loss_scale->load(scale);
  });
}

}}}  // namespace torchloop::v1::detail
