#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <memory>
#include <torchloop/executors/cuda/capturer.hpp>
#include <torchloop/optim/bundle.hpp>
#include <torchloop/optim/clipping.hpp>
#include <torchloop/optim/fused.hpp>
#include <vector>

namespace torchloop { inline namespace v1 { namespace detail {

/// Clips and updates as a recorded graph, for as long as all that it would record stays the same.
class UpdateGraph {
 public:
  /// Returns the gradients' norm, as `Clipping::apply` does.
  torch::Tensor run(Capturer& capturer, FusedOptimizer& optimizer, const Clipping& clipping,
                    const Tensors& gradients) {
    const auto update = [&] {
      norm_ = clipping.apply(gradients);
      optimizer.update_all(/*recorded=*/true, clipping.skip_flag(norm_));
    };
    optimizer.publish_rates(gradients.front().device());
    auto signature = signature_of(optimizer, clipping);
    if (signature != signature_) {
      // Recording waits for the device, so an update that keeps changing is recorded ever later.
      if (graph_) warm_ups_ = std::min(2 * warm_ups_, most_warm_ups);
      graph_.reset();
      signature_ = std::move(signature);
      warmed_up_ = 0;
    }
    if (warmed_up_ < warm_ups_) {
      capturer.warm_up(update);
      ++warmed_up_;
      return norm_;
    }
    if (!graph_) graph_ = capturer.capture(update, nullptr);
    graph_->replay();
    optimizer.mark_changed();
    return norm_;
  }

 private:
  static constexpr int most_warm_ups = 1024;

  static std::vector<std::uint64_t> signature_of(FusedOptimizer& optimizer,
                                                 const Clipping& clipping) {
    std::vector<std::uint64_t> signature{std::bit_cast<std::uint64_t>(clipping.max_value),
                                         std::bit_cast<std::uint64_t>(clipping.max_norm),
                                         clipping.measure ? 1U : 0U};
    const auto address = [&](const torch::Tensor& tensor) {
      signature.push_back(
          reinterpret_cast<std::uintptr_t>(tensor.defined() ? tensor.const_data_ptr() : nullptr));
    };
    for (auto& group : optimizer.param_groups()) {
      const auto& options = fused_options_of(group);
      for (const double value : options.fixed()) {
        signature.push_back(std::bit_cast<std::uint64_t>(value));
      }
      address(options.device_lr);
      for (const auto& parameter : group.params()) {
        address(parameter);
        address(parameter.grad());
        const auto state = optimizer.state().find(parameter.unsafeGetTensorImpl());
        if (state != optimizer.state().end()) for_each_state_tensor(*state->second, address);
      }
    }
    return signature;
  }

  std::unique_ptr<DeviceGraph> graph_;
  std::vector<std::uint64_t> signature_;
  torch::Tensor norm_;
  int warm_ups_ = 1;
  int warmed_up_ = 0;
};

}}}  // namespace torchloop::v1::detail
