#pragma once

#include <list>
#include <memory>
#include <optional>
#include <string>
#include <torchloop/backends/replayer.hpp>
#include <torchloop/backends/step_recording.hpp>
#include <torchloop/compile/comparing.hpp>
#include <torchloop/executors/cpu/plan.hpp>
#include <torchloop/plan/direct_update.hpp>

namespace torchloop { inline namespace v1 { namespace detail {

/// Decides when a compiled step is recorded, and holds its plans.
///
/// A recording is always taken back, and the batch then gets the plan's result. So no result
/// depends on when a run recorded, and a resumed run has the unbroken one's bits.
class StepCompiler {
 public:
  static constexpr std::int64_t checks_in_a_row = 8, longest_gap = 2000;
  static constexpr std::size_t most_plans = 32;

  explicit StepCompiler(FindCapturer find) : on_accelerator_(std::move(find)) {}

  void run(Step& step, const Tensors& batch, c10::function_ref<StepBody()> make_body) {
    const auto& state = Access::state(step);
    auto& runtime = *state.runtime;
    // Only a plan is known not to write to a batch.
    const auto writable = [&] {
      return state.batch.is_lent
                 ? map_tensors(batch,
                               [](torch::Tensor tensor) { return make_private(tensor), tensor; })
                 : batch;
    };
    if (meets_other_processes(state)) return make_body()(step, writable());
    const bool on_cpu = runtime.replica->device.is_cpu();
    if (!state.training || state.samples == 0)
      return on_cpu ? make_body()(step, writable()) : on_accelerator_.run(step, batch, make_body());
    if (runtime.running_step) runtime.running_step->is_compiled = true;
    for (const auto& updater : runtime.optimizers) {
      updater->give_back_gradients();
      // Not with several processes, as one that has no batch would not come by here.
      if (on_cpu && !runtime.collectives().several()) updater->direct_step = DirectUpdate::step;
    }
    if (runs_as_usual_) return run_as_usual(state, writable(), make_body());

    auto& shape = shape_of(state, batch);
    if (shape.runs++ != shape.next_check) has_unchecked_runs_ = owes_check_ = true;
    else if (!check(shape, state, writable(), make_body())) return;
    if (!on_cpu) return replay_on_accelerator(step, batch, make_body());
    if (shape.writes_to_batch) shape.plan->run(writable(), workspace_);
    else shape.plan->run(batch, workspace_);
    shape.recording->play(state);
  }

  /// The calls of LibTorch in the latest plan, for tests.
  std::optional<std::size_t> calls() const {
    return shapes_.empty() || !shapes_.front().plan ? std::nullopt
                                                    : std::optional(shapes_.front().plan->calls());
  }

 private:
  using Key = c10::SmallVector<std::int64_t, 32>;

  /// What is kept for the batches of one shape.
  struct Shape {
    Key key;
    std::unique_ptr<StepRecording> recording{};
    std::unique_ptr<Plan> plan{};
    std::int64_t runs = 0, next_check = 0;
    bool writes_to_batch = false;
  };

  /// Through a tape as well, so that the batch at which this was found out is like any other.
  static void run_as_usual(const StepState& state, const Tensors& batch, const StepBody& body) {
    Tape tape;
    write_tape(state, tape, batch, body, compiled_step);
    play_tape(state, tape, /*lends=*/false);
  }

  Key key_of(const StepState& state, const Tensors& batch) const {
    Key key{state.samples, at::get_num_threads()};
    if (depends_on_rows_) key.append({state.first_row, state.batch.samples});
    for (const auto& tensor : batch) {
      key.push_back(tensor.defined() ? -2 - 2 * static_cast<std::int64_t>(tensor.scalar_type()) -
                                           tensor.requires_grad()
                                     : -1);
      if (!tensor.defined() || !is_plain(tensor)) continue;
      key.append({tensor.is_conj() + 2 * tensor.is_neg()});
      key.append(tensor.sizes().begin(), tensor.sizes().end());
      key.append(tensor.strides().begin(), tensor.strides().end());
    }
    return key;
  }

  /// It comes to the front of the list, whose last one makes way for a new one.
  Shape& shape_of(const StepState& state, const Tensors& batch) {
    const auto lost_an_object = [](const Shape& shape) {
      return shape.recording &&
             std::ranges::any_of(shape.recording->changes, StepRecording::lost_its_owner);
    };
    if (!fingerprint_.matches(*state.runtime) || std::ranges::any_of(shapes_, lost_an_object)) {
      shapes_.clear();
      fingerprint_.take(*state.runtime);
    }
    auto key = key_of(state, batch);
    const auto found = std::ranges::find(shapes_, key, &Shape::key);
    if (found != shapes_.end() && found == shapes_.begin()) return *found;
    rest();
    if (found != shapes_.end()) {
      shapes_.splice(shapes_.begin(), shapes_, found);
      return *found;
    }
    if (shapes_.size() == most_plans) {
      shapes_.pop_back();
      state.runtime->replica->warnings.give(
          text_of("compiled: the batches have more than ", most_plans,
                  " shapes, so steps are compiled again and again, which is slower than not "
                  "compiling. Pad the batches to a few shapes"));
    }
    return shapes_.emplace_front(Shape{std::move(key)});
  }

  /// Frees the memory that the latest plan has in use.
  void rest() {
    if (!shapes_.empty() && shapes_.front().plan) shapes_.front().plan->rest();
  }

  /// For a recording, which needs the ordinary step's memory.
  void make_room() {
    rest();
    workspace_.reset();
  }

  /// Records the step again. Returns false where that has also been the batch's one real run.
  bool check(Shape& shape, const StepState& state, const Tensors& batch, const StepBody& body) {
    auto forget = c10::make_scope_exit([&] { shapes_.clear(); });
    make_room();
    auto recording = std::make_unique<StepRecording>(state, batch, body, /*only_looks=*/false);
    if (!recording->obstacle.empty() && !has_unchecked_runs_) {
      give_up(state, recording->obstacle);
      recording->play(state);
      return false;
    }
    require_same(shape.recording.get(), *recording);
    if (recording->tape.depends_on_rows && !std::exchange(depends_on_rows_, true)) {
      shapes_.erase(std::next(shapes_.begin()), shapes_.end());
      shape.key = key_of(state, batch);
    }
    if (state.runtime->replica->device.is_cpu() && !make_plan(shape, *recording, batch)) {
      give_up(state, "a part of it goes round LibTorch, as through data_ptr");
      run_as_usual(state, batch, body);
      return false;
    }
    shape.writes_to_batch = recording->recorder->wrote_to_input();
    recording->recorder.reset();
    // A device's graph would go on refilling the tensors that the program held before.
    if (!shape.plan && recording->drop_results()) on_accelerator_.start_over();
    shape.recording = std::move(recording);
    // The gaps have no common period, so that they do not all miss what a step does now and then.
    shape.next_check =
        shape.runs + (shape.runs < checks_in_a_row
                          ? 0
                          : std::min(4 * shape.runs, longest_gap - 1 - shape.runs % 7));
    // Only a shape that is past its first recordings runs unchecked, and so can show a change.
    if (shape.runs > checks_in_a_row) owes_check_ = false;
    if (shape.runs >= checks_in_a_row) prepare_late_check(state, batch, body);

    forget.release();
    return true;
  }

  /// Each recording gets a plan of its own, which refills the tensors that this run of the step has
  /// left in the program's variables. A shape's first one must give what the step itself gave.
  bool make_plan(Shape& shape, const StepRecording& recording, const Tensors& batch) {
    const bool is_first = !shape.plan;
    auto expected = is_first ? results_of(recording.trace) : Tensors();
    for (auto& result : expected) result = recording.set_aside(result);
    shape.plan =
        std::make_unique<Plan>(recording.trace, recording.gradients, /*with_kernels=*/true);
    shape.plan->rest();
    if (!is_first) return true;
    const auto gives_expected = [&](Plan& plan, double tolerance) {
      plan.run(batch, workspace_);
      const bool agrees = are_close(results_of(recording.trace), expected, tolerance);
      recording.recorder->undo();
      plan.rest();
      return agrees;
    };
    if (gives_expected(*shape.plan, 1e-3)) return true;
    // Where a result is mostly rounding, only LibTorch's own kernels can tell.
    Plan unchanged(recording.trace, recording.gradients, /*with_kernels=*/false);
    return gives_expected(unchanged, 1e-4);
  }

  /// A new graph must give what the step itself gives.
  void replay_on_accelerator(Step& step, const Tensors& batch, const StepBody& body) {
    const auto& state = Access::state(step);
    bool agrees = true;
    on_accelerator_.run(step, batch, body, [&](c10::function_ref<const Tape&()> try_out) {
      // Before the capture, which decides the tensors that the program's variables hold.
      StepRecording ordinary(state, batch, body, /*only_looks=*/true);
      const auto expected = outline_of(ordinary.tape);
      ordinary.drop_results();
      // Some of an accelerator's kernels add up in no fixed order, and in 16 bits.
      agrees = are_close(outline_of(try_out()), expected, 2e-2);
      ordinary.recorder->undo();
      return agrees;
    });
    if (agrees) return;
    give_up(state, "a replay of it gives another result, as when it uses a stream of its own");
    run_as_usual(state, batch, body);
  }

  /// For each backward pass, the norms of its gradients.
  static Tensors outline_of(const Tape& tape) {
    Tensors outline;
    for (const auto& backward : tape.backwards) {
      Tensors norms;
      for (const auto& gradient : backward.gradients) {
        if (gradient.defined()) norms.push_back(plain_gradient(gradient).norm().to(torch::kFloat));
      }
      if (!norms.empty()) outline.push_back(at::stack(norms).cpu());
    }
    return outline;
  }

  void give_up(const StepState& state, const std::string& reason) {
    runs_as_usual_ = true;
    late_check_.reset();
    state.runtime->replica->warnings.give("compiled: the step runs as usual, because " + reason);
  }

  static void require_same(const StepRecording* before, const StepRecording& now) {
    const auto other = !now.obstacle.empty() ? "now " + now.obstacle
                       : before != nullptr   ? difference(before->trace, now.trace)
                                             : "";
    require(other.empty(), "compiled: the step does not do the same each time: ", other,
            "\nKeep a number that changes in a tensor, and change that in place from a callback. "
            "Give the step all else in its batch, or do not compile it");
  }

  void prepare_late_check(const StepState& state, Tensors batch, StepBody body) {
    for (auto& tensor : batch) {
      if (tensor.defined() && !tensor.storage().resizable())
        tensor = on_own_storage(tensor, /*copies=*/true);  // its memory is only lent
    }
    auto& checks = state.runtime->step_checks;
    late_check_ = std::make_shared<std::function<void()>>(
        [this, state, batch, body] { late_check(state, batch, body); });
    std::erase_if(checks, [](const auto& check) { return check.expired(); });
    checks.push_back(late_check_);
  }

  /// For `RuntimeState::check_steps`: on the batch of an earlier recording, with no effect.
  void late_check(const StepState& state, const Tensors& batch, const StepBody& body) {
    auto& runtime = *state.runtime;
    if (!owes_check_ || runtime.running_step || !fingerprint_.matches(runtime)) return;
    const auto shape = std::ranges::find(shapes_, key_of(state, batch), &Shape::key);
    if (shape == shapes_.end() || !shape->recording) return;
    for (const auto& updater : runtime.optimizers) updater->give_back_gradients();
    make_room();
    const torch::AutoGradMode with_gradients(true);
    const CurrentDevice current(runtime.replica->device);
    const auto scope = autocast_unless_fp32(runtime.replica->device, runtime.replica->precision);
    StepRecording look(state, batch, body, /*only_looks=*/true);
    require_same(shape->recording.get(), look);
    owes_check_ = false;
    // The step may have left other tensors in the program's variables. They get the last step's
    // values, and the next step a plan that refills them.
    look.take_results_of(*shape->recording);
    if (look.drop_results()) shape->next_check = shape->runs;
  }

  Replayer on_accelerator_;
  StepFingerprint fingerprint_;
  std::list<Shape> shapes_;
  torch::Tensor workspace_;
  std::shared_ptr<std::function<void()>> late_check_;
  bool runs_as_usual_ = false, depends_on_rows_ = false;
  /// Whether a plan has run without a recording: ever, and since the last comparison.
  bool has_unchecked_runs_ = false, owes_check_ = false;
};

}}}  // namespace torchloop::v1::detail
