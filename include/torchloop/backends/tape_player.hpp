#pragma once

#include <functional>
#include <torchloop/runtime/runtime_state.hpp>
#include <torchloop/train/step.hpp>
#include <torchloop/train/tape.hpp>

namespace torchloop { inline namespace v1 { namespace detail {

/// A step function, on its batch's tensors.
using StepBody = std::function<void(Step&, const Tensors&)>;

/// Runs a step, whose requests go to `tape`. `what` is the kind of step, for messages.
inline void write_tape(StepState state, Tape& tape, const Tensors& batch, const StepBody& body,
                       std::string_view what) {
  state.tape = &tape;
  const DeferredChecks deferred(tape.checks);
  if (auto& running = state.runtime->running_step) running->bars_updates = what;
  auto step = Access::make<Step>(state);
  body(step, batch);
}

/// Whether the step cannot be recorded, because the processes meet inside it. That warns once.
inline bool meets_other_processes(const StepState& state) {
  auto& replica = *state.runtime->replica;
  if (replica.synced_norms)
    replica.warnings.give(
        "sync_batch_norm: a compiled or captured step runs as usual, since the processes meet "
        "inside it");
  return replica.synced_norms != nullptr;
}

/// A number that a recording has kept as a tensor, as the step would have had it.
inline Number as_in_step(const Number& number) {
  if (number.on_host() || !number.tensor().is_cpu()) return number;
  const auto& tensor = number.tensor();
  return tensor.scalar_type() == at::kFloat ? *static_cast<const float*>(tensor.const_data_ptr())
                                            : tensor.item<double>();
}

inline std::optional<Weight> as_in_step(std::optional<Weight> weight) {
  if (weight) weight->count = as_in_step(weight->count);
  return weight;
}

/// Does what a step asked for. With `lends`, the optimizers may work in the tape's own gradients.
inline void play_tape(const StepState& state, const Tape& tape, bool lends) {
  const NoAutocast no_autocast;
  for (const auto& [updater, gradients, weight, loss] : tape.backwards) {
    updater->accept(loss, gradients, as_in_step(weight).value_or(Number(state.samples)), lends);
  }
  for (const auto& [name, value, weight, method, part] : tape.means) {
    if (method) state.tally->add_to_set(state.prefix, name, method, part);
    else mean(state, name, as_in_step(value), as_in_step(weight));
  }
  for (const auto& check : tape.checks) state.runtime->replica->checks.add(check);
}

}}}  // namespace torchloop::v1::detail
