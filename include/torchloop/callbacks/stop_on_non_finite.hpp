#pragma once

#include <cmath>
#include <cstdint>
#include <string>
#include <torchloop/train/callback.hpp>

namespace torchloop { inline namespace v1 {

/// Options of `StopOnNonFinite`.
struct NonFiniteOptions {
  /// The full name of the training metric to check.
  std::string metric = "train/loss";
  /// On an accelerator, the updates between two reads. Each update is checked all the same.
  std::int64_t read_every_updates = 100;
};

/// Stops when the loss, or a gradient under `clip_norm`, is NaN or infinite, and names the update
/// in `History::stopped_by`. No checkpoint is written after that, or of parameters that are not
/// finite.
class StopOnNonFinite : public Callback {
 public:
  /// By default it checks "train/loss".
  explicit StopOnNonFinite(NonFiniteOptions options = {}) : options_(std::move(options)) {
    detail::require_positive("StopOnNonFinite", "read_every_updates", options_.read_every_updates);
  }

  void on_fit_begin(Run& run) override {
    first_bad_ = 0;
    unread_.reset();
    skipped_.clear();
    for (const auto& [name, optimizer] : run.runtime().optimizers())
      skipped_.push_back({name, optimizer, optimizer.skipped_updates().value()});
  }

  // An update that was skipped has no `on_update_end`.
  void on_batch_end(Run& run) override {
    if (run.runtime().device().is_cpu()) check_gradients(run);
  }

  void on_update_end(Run& run) override {
    // A process that has had no samples yet has reported nothing.
    if (run.runtime().size() > 1 && !run.means().contains(options_.metric) &&
        run.means().names().empty()) {
      return;
    }
    const auto total = run.means().sum(options_.metric);
    if (total.on_host()) {
      if (first_bad_ == 0 && !std::isfinite(total.value())) first_bad_ = run.updates();
    } else {
      if (!unread_.defined()) unread_ = at::zeros_like(total.tensor(), torch::kLong);
      unread_.masked_fill_((unread_ == 0) & ~total.tensor().isfinite(), run.updates());
    }
    if (total.on_host() || run.every(options_.read_every_updates)) check(run);
  }

  void on_epoch_end(Run& run) override { check(run); }

  void before_save(Run& run) override {
    if (check(run)) {
      run.abandon_save();
    } else if (!parameters_are_finite(run)) {
      run.stop(detail::text_of("StopOnNonFinite: the weights are not finite after update ",
                               run.updates()));
      run.abandon_save();
    }
  }

 private:
  struct Skipped {
    std::string name;
    Optimizer optimizer;
    double at_start;
  };

  bool check(Run& run) {
    if (first_bad_ == 0 && unread_.defined()) first_bad_ = unread_.item<std::int64_t>();
    if (first_bad_ == 0) return check_gradients(run);
    run.stop(detail::text_of("StopOnNonFinite: ", options_.metric, " is not finite at update ",
                             first_bad_));
    return true;
  }

  bool check_gradients(Run& run) const {
    for (const auto& [name, optimizer, at_start] : skipped_) {
      if (optimizer.skipped_updates().value() == at_start) continue;
      run.stop(detail::text_of("StopOnNonFinite: a gradient of optimizer \"", name,
                               "\" is not finite, seen after update ", run.updates()));
      return true;
    }
    return false;
  }

  static bool parameters_are_finite(Run& run) {
    std::vector<torch::Tensor> finite;
    for (const auto& [name, parameter] : run.runtime().parameters()) {
      finite.push_back(parameter.detach().isfinite().all());
    }
    return finite.empty() || at::stack(finite).all().item<bool>();
  }

  NonFiniteOptions options_;
  std::int64_t first_bad_ = 0;
  torch::Tensor unread_;
  std::vector<Skipped> skipped_;
};

}}  // namespace torchloop::v1
