#pragma once

#include <cstdint>
#include <string>
#include <torchloop/train/callback.hpp>
#include <utility>

namespace torchloop { inline namespace v1 {

/// Reports the 2-norm of an optimizer's gradients, before `clip_norm`, with no wait for the device.
class GradientNorm : public Callback {
 public:
  /// The metric is "train/NAME", the mean over the epoch's updates.
  explicit GradientNorm(Optimizer optimizer, std::string name = "gradient_norm")
      : optimizer_(std::move(optimizer)), name_(std::move(name)) {
    optimizer_.measure_gradient_norm();
  }

  void on_fit_begin(Run&) override { seen_ = optimizer_.updates(); }

  void on_update_end(Run& run) override {
    if (std::exchange(seen_, optimizer_.updates()) == optimizer_.updates()) return;
    run.mean(name_, optimizer_.gradient_norm());
  }

 private:
  Optimizer optimizer_;
  std::string name_;
  std::int64_t seen_ = 0;
};

}}  // namespace torchloop::v1
