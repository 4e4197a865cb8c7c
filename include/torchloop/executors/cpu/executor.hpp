#pragma once

#include <torchloop/compile/comparing.hpp>
#include <torchloop/executors/cpu/plan.hpp>

namespace torchloop { inline namespace v1 { namespace detail {

/// Its kernels round otherwise than LibTorch's. So it takes each recording back, and the call then
/// gets the plan's result.
class CpuExecutor final : public Executor {
 public:
  explicit CpuExecutor(CpuPlan::Kernels kernels = CpuPlan::Kernels::all) : kernels_(kernels) {}

  std::unique_ptr<Executor> another() const override {
    return std::make_unique<CpuExecutor>(kernels_);
  }
  bool captures() const override { return false; }

  void run_without_plan(const TensorFunction& function, const Tensors& inputs, bool) override {
    run_unrecorded(function, inputs);
  }

  Recorded record(const TensorFunction& function, const Tensors& given, Purpose purpose,
                  const Recording* earlier) override {
    workspace_->release();  // the recording needs the ordinary run's memory
    const auto inputs = on_own_storages(given, /*copies=*/false);
    const bool only_looks = purpose == Purpose::look;
    Recorded made{std::make_unique<Recording>(
        function, inputs, torch::kCPU,
        only_looks ? ThreadMode::Run::rehearsal : ThreadMode::Run::real, earlier)};
    auto& recording = *made.recording;
    if (purpose == Purpose::plan && recording.can_be_repeated()) {
      const MaskedTraps masked;
      if (is_whole(recording, inputs))
        made.plan = std::make_unique<CpuPlan>(recording.trace, workspace_, kernels_);
      else recording.host.obstacle = "a part of it goes round LibTorch, as through data_ptr";
    }
    if (only_looks || (purpose != Purpose::run && recording.can_be_repeated()))
      recording.take_back();
    return made;
  }

 private:
  /// Whether the recorded calls, made again as they are, give what the function itself gave. A plan
  /// with kernels could not tell, since some results are mostly rounding.
  bool is_whole(const Recording& recording, const Tensors& inputs) const {
    CpuPlan calls(recording.trace, workspace_, CpuPlan::Kernels::none);
    auto expected = recording.changes.present_values(), found = recording.changes.changed();
    for (const auto& [buffer, view] : views_of_results(recording.trace)) {
      expected.push_back(tensor_at(view, recording.trace.buffers[buffer].storage));
      found.push_back(tensor_at(view, calls.storage_of(buffer)));
    }
    bool agrees = false;
    recording.changes.rewound([&] {
      recording.draws.repeat([&] { calls.run(inputs); });
      agrees = are_close(found, expected, 1e-4);
    });
    return agrees;
  }

  CpuPlan::Kernels kernels_;
  std::shared_ptr<CpuPlan::Workspace> workspace_ = std::make_shared<CpuPlan::Workspace>();
};

}}}  // namespace torchloop::v1::detail
