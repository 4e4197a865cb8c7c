#pragma once

#include <string>
#include <torchloop/models/loading.hpp>
#include <torchloop/models/mode_comparison.hpp>

namespace torchloop { inline namespace v1 { namespace detail {

/// What an `Exported` model may do in which modes of its modules.
class ModeRules {
 public:
  /// Allows all.
  ModeRules() = default;

  /// For one graph that nobody has compared with its model. It makes its parameters untrainable.
  static ModeRules of_plain(ExportedProgram& program, const std::string& name) {
    const std::string advice =
        ". Write the archive with torchloop.export(model, example, path) in Python. To run this "
        "one with a guess at its modes and gradients, give Exported .unchecked = true";
    ModeRules rules;
    const auto untrainable = std::make_shared<const std::string>(
        "Exported: " + name +
        " is one forward pass, which does not say what the model's gradients "
        "are, so it cannot be trained" +
        advice + ". If it is not meant to train, freeze it");
    std::vector<std::string> acts(program.modes.acting.begin(), program.modes.acting.end());
    for (auto& source : program.sources) {
      if (source.kind == ExportedProgram::Source::Kind::parameter) source.untrainable = untrainable;
      if (source.is_stored() && source.written) acts.push_back(source.name);
    }
    if (!acts.empty()) {
      rules.not_evaluating_ = "Exported: " + name + " draws random numbers or changes a buffer (" +
                              acts.front() +
                              "), and does not say what the model does in eval mode" + advice;
    }
    return rules;
  }

  /// For a graph of each mode.
  static ModeRules of_pair(const ExportedModel& model, const ExportedProgram& evaluation) {
    ModeRules rules;
    auto training = ModuleTexts::of(model.program.graph), other = ModuleTexts::of(evaluation.graph);
    for (std::size_t i = 0; i < model.modules.size(); ++i)
      rules.follows_.push_back(training[i] == other[i]);
    if (model.program.outputs != evaluation.outputs) rules.follows_[0] = false;
    return rules;
  }

  /// Whether the graph for evaluation is the one to run. `training` is the whole model's mode.
  bool evaluates(const ExportedModel& model, bool training) const {
    if (follows_.empty() && not_evaluating_.empty()) return !training;
    const auto trains = [&](std::size_t i) {
      return i == 0 ? training : model.modules[i]->is_training();
    };
    std::size_t count = 0;
    for (std::size_t i = 0; i < model.modules.size(); ++i) count += trains(i) ? 1U : 0U;
    require(count == model.modules.size() || not_evaluating_.empty(), not_evaluating_);
    for (std::size_t i = 0; count > 0 && i < follows_.size(); ++i) {
      const bool rests = i > 0 && model.modules[i]->rests;
      require(trains(i) ? !rests : rests || follows_[i],
              "Exported: ", i == 0 ? "the model" : model.program.modules[i], " is in ",
              trains(i) ? "training" : "eval",
              " mode, but its graph runs it as in the other. Export the model with its submodules "
              "in the modes that they are to have");
    }
    return count == 0;
  }

 private:
  std::string not_evaluating_;
  /// For each module, whether the graph for training can run it in eval mode.
  std::vector<bool> follows_;
};

/// A plain archive has no record of the modes, so a layer that alone was in eval mode is known by
/// its calls.
inline void guess_resting_layers(const ExportedModel& model) {
  if (!model.program.modes.training) return;
  for (const auto i : model.program.modes.evaluating_modules) {
    if (i > 0 && model.modules[i]->children().empty()) model.modules[i]->rests = true;
  }
}

/// Fails where two plain archives cannot be one of each mode.
inline void require_both_modes(const ExportedProgram& training, const ExportedProgram& evaluation) {
  const auto* advice =
      ". Write one archive with torchloop.export, or give Exported .unchecked = true";
  require(!training.is_decomposed,
          "Exported: the archive for training has been through run_decompositions, which "
          "drops detach and no_grad",
          advice);
  require(training.modes.training || !training.modes.evaluation,
          "Exported: the archive for training was exported in eval mode", advice);
  require(!evaluation.modes.training,
          "Exported: the archive for evaluation has dropout or a norm in training mode", advice);
}

}}}  // namespace torchloop::v1::detail
