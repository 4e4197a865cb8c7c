#pragma once

#include <memory>
#include <torchloop/checkpoint/bookmark.hpp>
#include <torchloop/core/thread_mode.hpp>
#include <torchloop/runtime/evaluation_scope.hpp>
#include <torchloop/runtime/runtime_state.hpp>
#include <vector>

namespace torchloop { inline namespace v1 { namespace detail {

/// A scope in which modules run in eval mode and fp32. `put_back` restores their buffers, the
/// generators and the tracked values.
class Rehearsal {
 public:
  Rehearsal(const std::vector<torch::nn::Module*>& modules, const RuntimeState& runtime)
      : bookmark_(buffers_of(modules), runtime.replica->device),
        unsynced_(runtime.replica->synced_norms ? runtime.replica->synced_norms->keep_apart()
                                                : nullptr),
        evaluating_(Access::make<EvaluationScope>(named(modules))) {
    for (const auto& tracked : runtime.tracked) {
      if (tracked.is_plain) tracked_.emplace_back(&tracked, host_copy(tracked.save()));
    }
  }
  void put_back() const {
    bookmark_.restore();
    for (const auto& [tracked, before] : tracked_) {
      if (!same_bits(tracked->save(), before)) tracked->load(before);
    }
  }

 private:
  using Named = std::vector<std::pair<std::string, std::shared_ptr<torch::nn::Module>>>;

  static Named named(const std::vector<torch::nn::Module*>& modules) {
    Named all;
    for (auto* module : modules)
      all.emplace_back("", std::shared_ptr<torch::nn::Module>(std::shared_ptr<void>(), module));
    return all;
  }

  static Tensors buffers_of(const std::vector<torch::nn::Module*>& modules) {
    Tensors all;
    for (const auto* module : modules)
      std::ranges::copy(module->buffers(), std::back_inserter(all));
    return all;
  }

  Bookmark bookmark_;
  std::vector<std::pair<const Tracked*, State>> tracked_;
  /// What an `Accumulator` or a `ConfusionMatrix` is given.
  HostWork dropped_;
  ThreadMode mode_{dropped_, ThreadMode::Run::rehearsal};
  std::shared_ptr<void> unsynced_;
  NoAutocast no_autocast_;
  EvaluationScope evaluating_;
};

}}}  // namespace torchloop::v1::detail
