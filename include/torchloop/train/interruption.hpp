#pragma once

#include <optional>
#include <string>
#include <torchloop/train/trainer_state.hpp>

// What an interrupted fit means for the fits that the program calls after it.

namespace torchloop { inline namespace v1 { namespace detail {

/// The same for a `fit` that is called again, and another for a later phase of the program.
inline std::string describe_call(const TrainerState& trainer, const FitOptions& options,
                                 bool validates) {
  auto text =
      text_of(trainer.number, ' ', options.epochs.value_or(-1), ' ', options.updates.value_or(-1),
              ' ', options.more_epochs.value_or(-1), ' ', options.more_updates.value_or(-1), ' ',
              options.accumulate, ' ', options.micro_batch, ' ', options.validate_every_updates,
              ' ', options.validation_batches, ' ', validates, ' ',
              trainer.runtime_state().optimizers.size(), ' ');
  for (const auto& parameter : trainer.replica().models.parameters()) {
    text += parameter.second.requires_grad() ? '1' : '0';
  }
  return text;
}

/// Returns the `stopped_by` with which a fit is to return at once, or nothing where it may start.
inline std::optional<std::string> held_back_by(TrainerState& trainer, const DataIdentity& data,
                                               const FitOptions& options, bool validates) {
  auto& interruptions = trainer.phases().interruptions;
  if (interruptions.empty()) return std::nullopt;
  const auto call = describe_call(trainer, options, validates);

  const auto own = std::ranges::find_if(interruptions, [&](const Interruption& interruption) {
    return !trainer.collectives().any(interruption.call != call ||
                                      interruption.data.differs_from(data));
  });
  if (own == interruptions.end()) return interruptions.front().reason;
  // In a loop of such calls, the next one would otherwise swallow the request to end.
  if ((options.more_epochs || options.more_updates) && ends_the_job(own->reason))
    return own->reason;
  auto ended_with = own->ended_with;
  interruptions.erase(own);
  return ended_with;
}

}}}  // namespace torchloop::v1::detail
