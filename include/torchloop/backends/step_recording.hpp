#pragma once

#include <iomanip>
#include <optional>
#include <set>
#include <string>
#include <torchloop/backends/tape_player.hpp>
#include <torchloop/compile/tracer.hpp>
#include <torchloop/device/after_replay.hpp>
#include <vector>

namespace torchloop { inline namespace v1 { namespace detail {

inline constexpr std::string_view compiled_step = "a compiled step";

/// One run of a step: what it did, and what it asked for. Whatever runs the trace again refills the
/// tensors of the tape.
struct StepRecording {
  /// Where there is an obstacle, the step's effects stay, so that its tape can be played.
  /// Otherwise, and always with `only_looks`, they are taken back.
  StepRecording(const StepState& state, const Tensors& batch, const StepBody& body,
                bool only_looks) {
    recorder = std::make_unique<Recorder>(batch, state.runtime->replica->device,
                                          [&](const Tensors& given) {
                                            numbers_stay_tensors = true;
                                            ChangesInReplays::recording = &changes;
                                            const auto ended = c10::make_scope_exit([] {
                                              numbers_stay_tensors = false;
                                              ChangesInReplays::recording = nullptr;
                                            });
                                            write_tape(state, tape, given, body, compiled_step);
                                            give_gradients_own_memory();
                                          });
    obstacle = recorder->obstacle();
    if (obstacle.empty() || only_looks) recorder->undo();
    std::erase_if(changes, lost_its_owner);  // the step's own local variables
    if (!obstacle.empty()) return;
    trace = std::move(recorder->trace());
    describe_tape();
  }

  static bool lost_its_owner(const AfterReplay& after) { return after.owner.expired(); }

  void play(const StepState& state) const {
    for (const auto& after : changes) after.change();
    play_tape(state, tape, /*lends=*/obstacle.empty());
  }

  /// A result's values, which no plan overwrites. A gradient hands its memory over, as a plan gives
  /// it a place in the workspace.
  torch::Tensor set_aside(const torch::Tensor& result) const {
    if (!gradients.contains(recorder->buffer_of(result).value_or(SIZE_MAX))) return result.clone();
    const auto kept = storage_of_size(result.storage().nbytes());
    kept.set_data_ptr_noswap(result.storage().set_data_ptr({nullptr, torch::kCPU}));
    return at::empty({0}, result.options())
        .set_(kept, result.storage_offset(), result.sizes(), result.strides());
  }

  /// `other` is a recording of the same operations.
  void take_results_of(const StepRecording& other) const {
    for (std::size_t i = 0; i < std::min(trace.buffers.size(), other.trace.buffers.size()); ++i) {
      const auto &to = trace.buffers[i], &from = other.trace.buffers[i];
      if (to.kind == Buffer::Kind::made && to.storage && from.storage && to.bytes == from.bytes &&
          !other.gradients.contains(i))
        bytes_in(to.storage).copy_(bytes_in(from.storage));
    }
  }

  /// Keeps only what a later recording is compared with. Returns whether the program holds a
  /// result.
  bool drop_results() {
    tape = {};
    changes.clear();
    bool held = false;
    for (auto& buffer : trace.buffers) {
      if (buffer.kind == Buffer::Kind::made)
        held = std::exchange(buffer.storage, {}).use_count() > 1 || held;
    }
    return held;
  }

  /// It can take the effects of a plan back as well.
  std::unique_ptr<Recorder> recorder;
  std::string obstacle;
  Trace trace;
  Tape tape;
  std::vector<AfterReplay> changes;
  /// The buffers of the tape's gradients.
  std::set<std::size_t> gradients;

 private:
  /// An update changes them in place, and wants them laid out as their parameters are.
  void give_gradients_own_memory() {
    const torch::NoGradGuard no_gradients;
    for (auto& backward : tape.backwards) {
      const auto parameters = trainable_parameters(*backward.updater->optimizer);
      for (std::size_t i = 0; i < parameters.size(); ++i) {
        auto& gradient = backward.gradients[i];
        if (!gradient.defined()) continue;
        gradient = plain_gradient(gradient).detach();
        const bool fits = gradient.storage().use_count() == 1 &&
                          gradient.storage().nbytes() == gradient.nbytes() &&
                          gradient.strides() == parameters[i].strides();
        if (!fits) gradient = at::empty_like(parameters[i]).copy_(gradient);
      }
    }
  }

  /// Adds the tape to the trace's lines, so that another request is a difference too.
  void describe_tape() {
    const auto number = [&](const Number& value) {
      if (!value.on_host())
        return text_of('%', recorder->buffer_of(value.tensor()).value_or(SIZE_MAX));
      return text_of(std::setprecision(17), value.value());
    };
    const auto weighted = [&](const std::optional<Weight>& weight) {
      return weight ? ", " + number(weight->count) + ')' : ")";
    };
    for (const auto& backward : tape.backwards) {
      trace.lines.push_back("step.minimize(" + backward.updater->name + weighted(backward.weight));
      for (const auto& gradient : backward.gradients) {
        if (const auto buffer = gradient.defined() ? recorder->buffer_of(gradient) : std::nullopt)
          gradients.insert(*buffer);
      }
    }
    for (const auto& mean : tape.means)
      trace.lines.push_back("step.mean(\"" + mean.name + "\", " + number(mean.value) +
                            weighted(mean.weight));
  }
};

}}}  // namespace torchloop::v1::detail
