#pragma once

#include <string>
#include <torchloop/models/loading.hpp>

namespace torchloop { inline namespace v1 { namespace detail {

inline constexpr std::string_view advice_on_unchecked =
    ". To run it as it is, give Exported .unchecked = true";

/// The buffers that a graph changes in either mode.
inline std::vector<std::string> buffers_always_changed(const ExportedProgram& program) {
  std::vector<std::string> names;
  for (const auto& source : program.sources) {
    const bool of_norm = source.name.ends_with("num_batches_tracked") ||
                         source.name.ends_with("running_mean") ||
                         source.name.ends_with("running_var");
    if (source.written && source.kind == ExportedProgram::Source::Kind::buffer && !of_norm)
      names.push_back(source.name);
  }
  return names;
}

inline std::string fault_in_training(const ExportedProgram& program, const std::string& name) {
  if (program.is_decomposed) {
    return "Exported: " + name +
           " has been through run_decompositions, which drops detach and no_grad, so its gradients "
           "may be wrong. Save the program as torch.export.export returns it";
  }
  if (!program.modes.evaluation || program.modes.training) return {};
  return "Exported: " + name +
         " was exported in eval mode, so it trains with no dropout, and its norms keep their "
         "statistics. Export model.train()";
}

inline std::string fault_in_evaluation(const ExportedModel& model, const std::string& name) {
  const auto& modes = model.program.modes;
  if (const auto& other = model.for_evaluation) {
    const bool is_of_training =
        other->modes.training || !std::ranges::includes(modes.random, other->modes.random);
    return is_of_training ? "Exported: the archive for evaluation that goes with " + name +
                                " draws random numbers or has a norm in training mode. Export "
                                "model.eval() for it"
                          : "";
  }
  std::vector<std::string> acts;
  if (!modes.random.empty())
    acts.push_back("draws random numbers (" + c10::Join(", ", modes.random) + ')');
  if (const auto changed = buffers_always_changed(model.program); !changed.empty())
    acts.push_back("changes " + changed.front());
  if (acts.empty()) return {};
  return "Exported: " + name + ' ' + c10::Join(" and ", acts) +
         " in evaluation too. If Python does so only in training, as with stochastic depth, export "
         "model.eval() as well and give both: Exported(\"train.pt2\", \"eval.pt2\")";
}

/// Finds what the graphs of the archive `name` cannot do in each mode.
inline void find_mode_faults(ExportedModel& model, const std::string& name) {
  const auto& program = model.program;
  model.faults = {fault_in_training(program, name), fault_in_evaluation(model, name)};
  for (auto* fault : {&model.faults.in_training, &model.faults.in_evaluation}) {
    if (!fault->empty()) *fault += advice_on_unchecked;
  }
  const auto changed = buffers_always_changed(program);
  for (std::size_t i = 1; i < model.modules.size(); ++i) {
    const auto is_own = [&](const std::string& buffer) {
      return buffer.substr(0, buffer.rfind('.')) == program.modules[i];
    };
    if (program.modes.random_modules.contains(i) || std::ranges::any_of(changed, is_own))
      model.unfollowed.emplace_back(i, false);
    // A layer that alone was in eval mode, such as a frozen norm, starts as Python had it.
    if (!program.modes.training || !program.modes.evaluating_modules.contains(i) ||
        !model.modules[i]->children().empty())
      continue;
    model.modules[i]->eval();
    model.unfollowed.emplace_back(i, true);
  }
}

/// Fails where a submodule's own mode has no effect. `training` is the whole model's.
inline void check_submodules(const ExportedModel& model, bool training) {
  const auto refuse = [&](std::size_t module, bool mode) {
    require(model.modules[module]->is_training() != mode,
            "Exported: ", model.program.modules[module], " is in ", mode ? "training" : "eval",
            " mode, but its graph runs it as in the other. Export the model with its submodules "
            "in the modes that they are to have",
            advice_on_unchecked);
  };
  if (training) {
    for (const auto& [module, mode] : model.unfollowed) refuse(module, mode);
  } else if (model.for_evaluation) {
    for (std::size_t i = 1; i < model.modules.size(); ++i) refuse(i, true);
  }
}

}}}  // namespace torchloop::v1::detail
