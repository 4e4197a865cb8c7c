#pragma once

#include <iomanip>
#include <sstream>
#include <string>
#include <torchloop/train/trainer_state.hpp>

namespace torchloop { inline namespace v1 { namespace detail {

// What a program chose for a fit. It may choose otherwise when it resumes. But a finished run
// trains no more, and would return its result as that of the new choices.

/// Those of the call itself.
inline Choices choices_in_call(const TrainerState& trainer) {
  const auto& fit = trainer.fit;
  Choices choices{{"accumulate", text_of(fit.options.accumulate)},
                  {"the precision", text_of(trainer.replica().precision)}};
  if (fit.data.content.empty() || fit.data.is_live) return choices;
  choices["the loader"] = fit.train->description();
  choices[text_of("the data's checksum on ", trainer.collectives().size(), " processes")] =
      fit.data.content;
  return choices;
}

/// Before a checkpoint takes effect.
inline Choices choices_of(const TrainerState& trainer, const FitJournal& journal) {
  auto choices = choices_in_call(trainer);
  const auto exactly = [](const auto& value) { return text_of(std::setprecision(15), value); };
  const auto& optimizers = trainer.runtime_state().optimizers;
  visit_settings(trainer.replica(), optimizers, [&](const std::string& name, double value) {
    choices[name] = exactly(value);
    return value;
  });
  for (const auto& updater : optimizers) {
    const auto path = "optimizer/" + updater->name + '/';
    choices[path + "scale_lr"] = exactly(updater->descent.rates.scale);
    for (auto& group : updater->optimizer->param_groups())
      choices[path + "options"] += exactly(c10::ArrayRef(fixed_options_of(group.options())));
  }
  choices[text_of("a checksum of the options of the ", journal.ended.size(), " fits before")] =
      text_of(journal.earlier_calls);
  return choices;
}

/// A line for each. A schedule is a function, so its factors at two past updates stand for it.
inline std::string as_text(Choices choices, const TrainerState& trainer) {
  for (const auto& updater : trainer.runtime_state().optimizers) {
    const auto& rates = updater->descent.rates;
    if (rates.schedule_is_from_run || updater->descent.updates <= rates.origin) continue;
    choices["optimizer/" + updater->name + "/schedule"] =
        text_of(rates.factor_at(rates.origin), " and later ",
                rates.factor_at((rates.origin + updater->descent.updates) / 2));
  }
  std::string text;
  for (const auto& [name, value] : choices)
    text.append(name).append("\t").append(value).append("\n");
  return text;
}

/// For a fit that has resumed a finished run. What only one side has chosen is not compared.
inline void require_same_choices(const TrainerState& trainer) {
  const auto& fit = trainer.fit;
  const auto parsed = [](const std::string& text) {
    Choices choices;
    std::istringstream lines(text);
    for (std::string name; std::getline(lines, name, '\t');) std::getline(lines, choices[name]);
    return choices;
  };
  trainer.collectives().on_rank_zero([&] {
    const auto saved = parsed(fit.past.restored_choices);
    for (const auto& [name, value] : parsed(as_text(fit.past.journal->choices, trainer))) {
      const auto before = saved.find(name);
      if (before == saved.end() || before->second == value) continue;
      fail("Checkpointing: the run in ", fit.past.journal->path.string(),
           " is finished, so nothing would train, but ", name, " was ", before->second,
           " and is now ", value,
           ". Give each trial a folder of its own, or raise the limit to train on");
    }
  });
}

}}}  // namespace torchloop::v1::detail
