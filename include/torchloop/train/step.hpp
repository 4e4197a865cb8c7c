#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <torchloop/metrics/means.hpp>
#include <torchloop/runtime/optimizer.hpp>
#include <torchloop/runtime/parts.hpp>
#include <vector>

namespace torchloop { inline namespace v1 {

namespace detail {

/// What a step asked for while it was being captured. Each replay refills its tensors.
struct Tape {
  struct Backward {
    std::shared_ptr<Updater> updater;
    Tensors gradients;
    std::optional<Number> weight;
  };
  struct Mean {
    std::string name;
    Number value;
    std::optional<Number> weight;
  };

  void minimize(const std::shared_ptr<Updater>& updater, const torch::Tensor& loss,
                const BackwardOptions& options) {
    require_loss(loss);
    const BackwardScope scope;
    const auto wide = at_least_float(loss);
    backwards.push_back(
        {updater,
         torch::autograd::grad({wide}, trainable_parameters(*updater->optimizer),
                               {backward_seed(wide, 1, updater->scale())}, options.retain_graph,
                               /*create_graph=*/false, /*allow_unused=*/true),
         options.weight});
  }

  std::vector<Backward> backwards;
  std::vector<Mean> means;
};

struct StepState {
  Parts* parts = nullptr;
  Tally* tally = nullptr;
  bool training = false;
  /// 0 for a filler, which adds nothing.
  std::int64_t samples = 0;
  /// Whether gradients may go to the other processes at once.
  bool overlap = false;
  Tape* tape = nullptr;
};

}  // namespace detail

/// What a step function uses to train and to report.
class Step {
 public:
  /// False during validation and `evaluate`.
  bool training() const { return state_.training; }

  /// The samples in this batch or slice. It is 0 for a filler, which a process with no share of a
  /// training batch runs, and whose rows must not be counted.
  std::int64_t samples() const { return state_.samples; }

  /// Adds the gradient of `loss` to this optimizer's parameters, and to no others. The update
  /// follows once the step has returned. During evaluation it does nothing.
  void minimize(const Optimizer& optimizer, const torch::Tensor& loss,
                const BackwardOptions& options = {}) {
    const auto& updater = detail::Access::state(optimizer);
    detail::require(updater->site == state_.parts->site, "minimize: optimizer \"", updater->name,
                    "\" belongs to another Runtime than this Trainer");
    if (!state_.training || state_.samples == 0) return;
    if (state_.tape != nullptr) {
      state_.tape->minimize(updater, loss, options);
    } else {
      updater->backward(loss, options.weight.value_or(state_.samples), options.retain_graph,
                        state_.overlap);
    }
  }

  /// Reports a mean over this batch, as "train/NAME" or "valid/NAME". Its weight in the epoch's
  /// mean is by default the batch's sample count. Nothing waits for the device.
  void mean(std::string_view name, const Number& value,
            const std::optional<Number>& weight = std::nullopt) {
    if (state_.samples == 0) return;
    if (state_.tape != nullptr) {
      state_.tape->means.push_back({std::string(name), value, weight});
    } else {
      state_.tally->add(state_.training ? "train/" : "valid/", name, value,
                        weight.value_or(state_.samples));
    }
  }

 private:
  friend detail::Access;
  explicit Step(const detail::StepState& state) : state_(state) {}
  detail::StepState state_;
};

}}  // namespace torchloop::v1
