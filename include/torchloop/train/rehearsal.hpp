#pragma once

#include <memory>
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
      : device_(runtime.replica->device),
        random_(random_state(device_)),
        unsynced_(runtime.replica->synced_norms ? runtime.replica->synced_norms->keep_apart()
                                                : nullptr),
        evaluating_(Access::make<EvaluationScope>(named(modules))) {
    for (const auto* module : modules) {
      for (const auto& buffer : module->buffers())
        buffers_.emplace_back(buffer, buffer.detach().clone());
    }
    for (const auto& tracked : runtime.tracked) {
      if (tracked.is_plain) tracked_.emplace_back(&tracked, host_copy(tracked.save()));
    }
  }
  void put_back() const {
    for (const auto& [buffer, values] : buffers_) {
      if (!same_bits(buffer, values)) overwrite(buffer, values);
    }
    for (const auto& [tracked, before] : tracked_) {
      if (!same_bits(tracked->save(), before)) tracked->load(before);
    }
    if (!same_bits(random_state(device_), random_)) set_random_state(device_, random_);
  }

 private:
  using Named = std::vector<std::pair<std::string, std::shared_ptr<torch::nn::Module>>>;

  static Named named(const std::vector<torch::nn::Module*>& modules) {
    Named all;
    for (auto* module : modules)
      all.emplace_back("", std::shared_ptr<torch::nn::Module>(std::shared_ptr<void>(), module));
    return all;
  }

  torch::Device device_;
  State random_;
  std::vector<std::pair<torch::Tensor, torch::Tensor>> buffers_;
  std::vector<std::pair<const Tracked*, State>> tracked_;
  /// What an `Accumulator` or a `ConfusionMatrix` is given.
  HostWork dropped_;
  ThreadMode mode_{dropped_, ThreadMode::Run::rehearsal};
  std::shared_ptr<void> unsynced_;
  NoAutocast no_autocast_;
  EvaluationScope evaluating_;
};

}}}  // namespace torchloop::v1::detail
