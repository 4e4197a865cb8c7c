#pragma once

#include <torchloop/executors/cpu/executor.hpp>
#include <torchloop/executors/cuda/executor.hpp>
#include <torchloop/train/model_setting.hpp>
#include <torchloop/train/step.hpp>

namespace torchloop { inline namespace v1 { namespace detail {

/// Hands a step to a `Compiler`, as a function of its batch's tensors.
class StepCompiler {
 public:
  StepCompiler(FindCapturer find, bool on_cpu_too)
      : find_(std::move(find)), on_cpu_too_(on_cpu_too) {}

  void run(Step& step, const StepCall& call) {
    const auto& state = Access::state(step);
    auto& runtime = *state.runtime;
    const Compiler::Call on_tensors{call.tensors, state.batch.is_lent, {}};
    const auto as_usual = [&] { call.make_body()(step, on_tensors.writable_inputs()); };
    if (ThreadMode::recording() != nullptr) return as_usual();  // inside another compiled step
    if (replica_.owner_before(runtime.replica) || runtime.replica.owner_before(replica_))
      start_on(runtime);
    if (!compiler_) return as_usual();
    runtime.give_back_gradients();
    // A group compiles an update only if all its processes say so, and one with a filler agrees.
    bool is_from_plans = state.samples == 0;
    const bool evaluates_as_usual =
        !on_cpu_too_ || !runtime.replica->device.is_cpu() || c10::InferenceMode::is_enabled();
    if ((!state.training && evaluates_as_usual) || state.samples == 0 ||
        !can_compile(runtime, call))
      compiler_->run_apart(as_usual);
    else is_from_plans = run_compiled(state, call) || !runtime.replica->device.is_cpu();
    if (!state.training) return;
    for (const auto& updater : runtime.optimizers) {
      updater->descent.get_compiler_from(*compiler_);
      updater->sum.is_from_plans = is_from_plans || updater->descent.is_recorded_rule();
    }
  }

 private:
  void start_on(RuntimeState& runtime) {
    compiler_.reset();
    for (auto& setting : settings_) setting.reset();
    const auto device = runtime.replica->device;
    std::unique_ptr<Executor> executor;
    if (mode_ != CompileSwitch::off && device.is_cpu() &&
        (on_cpu_too_ || mode_ == CompileSwitch::check))
      executor = std::make_unique<CpuExecutor>();
    else if (auto capturer = mode_ != CompileSwitch::off ? find_(device) : nullptr)
      executor = std::make_unique<GraphExecutor>(std::move(capturer));
    replica_ = runtime.replica;
    if (!executor) return;
    compiler_ =
        std::make_shared<Compiler>(std::move(executor), "step", mode_, /*is_trusted=*/false);
    std::erase_if(runtime.compiled_steps, [](const auto& other) { return other.expired(); });
    runtime.compiled_steps.push_back(compiler_);
  }

  bool can_compile(const RuntimeState& runtime, const StepCall& call) {
    if (runtime.replica->synced_norms)
      return warn("the processes meet inside it, under sync_batch_norm"), false;
    if (!call.left_out.empty())
      return warn(text_of("a change in all of ", call.left_out,
                          " could not be seen. Have its tensors() tie every member")),
             false;
    for (const auto& tensor : call.tensors) {
      if (!tensor.defined()) continue;
      if (!is_plain(tensor) || tensor.is_cpu() != runtime.replica->device.is_cpu())
        return warn("its batch has a sparse, nested or quantized tensor, or one on another device"),
               false;
      if (tensor.requires_grad() &&
          (!tensor.is_leaf() ||
           TensorSet(runtime.replica->optimizers.parameters()).contains(tensor)))
        return warn("its batch has a tensor that is trained, or has an autograd graph"), false;
    }
    return true;
  }

  bool run_compiled(const StepState& state, const StepCall& call) {
    const auto& runtime = *state.runtime;
    auto& setting = settings_[state.training ? 1 : 0];
    if (!setting || !setting->holds()) {
      compiler_->forget(/*key_start=*/state.training ? 1 : 0);
      setting = std::make_shared<ModelSetting>(runtime);
    }
    latest_ = state;
    Compiler::Key key{state.training ? 1 : 0, state.samples,
                      runtime.running_step && runtime.running_step->has_slice,
                      reinterpret_cast<std::intptr_t>(&call.type), std::ssize(call.layout)};
    key.append(call.layout.begin(), call.layout.end());
    key.append(
        {depends_on_rows_ ? state.first_row : -1, depends_on_rows_ ? state.batch.samples : -1});
    return compiler_->run(key, {call.tensors, state.batch.is_lent,
                                [&] { return as_function(state, call.make_body()); }});
  }

  /// It sets up all that the step runs in, since a check may run it at any time.
  TensorFunction as_function(StepState state, StepBody body) {
    state.latest = &latest_;
    state.depends_on_rows = &depends_on_rows_;
    return [setting = settings_[state.training ? 1 : 0], state, body = std::move(body),
            has_gradients = torch::GradMode::is_enabled()](const Tensors& tensors) {
      const auto& replica = *state.runtime->replica;
      const torch::AutoGradMode as_it_was(has_gradients);
      const CurrentDevice current(replica.device);
      const auto scope = autocast_unless_fp32(replica.device, replica.precision);
      auto step = Access::make<Step>(state);
      setting->run_in([&] { body(step, tensors); });
    };
  }

  void warn(const std::string& reason) {
    warnings_.give("compiled: the step runs as usual, because " + reason);
  }

  FindCapturer find_;
  bool on_cpu_too_;
  CompileSwitch mode_ = compile_switch();
  std::weak_ptr<Replica> replica_;
  /// Null where the step runs as usual on this runtime.
  std::shared_ptr<Compiler> compiler_;
  /// In evaluation, and in training.
  std::array<std::shared_ptr<ModelSetting>, 2> settings_;
  StepState latest_;
  bool depends_on_rows_ = false;
  Warnings warnings_;
};

}}}  // namespace torchloop::v1::detail
