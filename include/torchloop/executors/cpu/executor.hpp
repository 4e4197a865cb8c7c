#pragma once

#include <torchloop/compile/comparing.hpp>
#include <torchloop/executors/cpu/plan.hpp>

namespace torchloop { inline namespace v1 { namespace detail {

/// Its kernels round otherwise than LibTorch's. So it takes each recording back, and the call then
/// gets the plan's result.
class CpuExecutor final : public Executor {
 public:
  std::unique_ptr<Executor> another() const override { return std::make_unique<CpuExecutor>(); }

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
      auto plan = std::make_unique<CpuPlan>(recording.trace, workspace_, /*with_kernels=*/true);
      if (is_whole(recording, *plan, inputs)) made.plan = std::move(plan);
      else recording.host.obstacle = "a part of it goes round LibTorch, as through data_ptr";
    }
    if (only_looks || (purpose != Purpose::run && recording.can_be_repeated()))
      recording.take_back();
    return made;
  }

 private:
  /// Whether the recorded operations give what the function itself gave.
  bool is_whole(const Recording& recording, CpuPlan& plan, const Tensors& inputs) const {
    const auto views = views_of_results(recording.trace);
    auto expected = recording.changes.present_values();
    for (const auto& [buffer, view] : views)
      expected.push_back(tensor_at(view, recording.trace.buffers[buffer].storage));
    const auto gives_expected = [&](CpuPlan& tried, double tolerance) {
      bool agrees = false;
      recording.changes.rewound([&] {
        recording.draws.repeat([&] { tried.run(inputs); });
        auto found = recording.changes.changed();
        for (const auto& [buffer, view] : views)
          found.push_back(tensor_at(view, tried.storage_of(buffer)));
        agrees = are_close(found, expected, tolerance);
      });
      return agrees;
    };
    if (gives_expected(plan, 1e-3)) return true;
    // Where a result is mostly rounding, only LibTorch's own kernels can tell.
    CpuPlan unchanged(recording.trace, workspace_, /*with_kernels=*/false);
    return gives_expected(unchanged, 1e-4);
  }

  std::shared_ptr<CpuPlan::Workspace> workspace_ = std::make_shared<CpuPlan::Workspace>();
};

}}}  // namespace torchloop::v1::detail
