#pragma once

#include <torch/types.h>

#include <cstdint>
#include <torchloop/core/state.hpp>
#include <torchloop/core/weights.hpp>
#include <vector>

namespace torchloop { inline namespace v1 { namespace detail {

/// Keeps fp16 gradients in range, with the constants of PyTorch's `GradScaler`.
class LossScale {
 public:
  explicit LossScale(torch::Device device)
      : scale_(at::full({}, 65536, at::device(device).dtype(torch::kFloat))),
        good_updates_(at::zeros({}, at::device(device).dtype(torch::kInt))) {}

  /// Changed in place only, since a compiled step reads it.
  const torch::Tensor& scale() const { return scale_; }

  /// Divides by the scale. Returns 1 on the device if any gradient is not finite, otherwise 0.
  torch::Tensor unscale(const std::vector<torch::Tensor>& gradients) const {
    auto overflow = at::zeros_like(scale_);
    at::_amp_foreach_non_finite_check_and_unscale_(as_real(gradients), overflow,
                                                   scale_.reciprocal());
    return overflow;
  }

  void adapt(const torch::Tensor& overflow, bool overflowed) {
    at::_amp_update_scale_(scale_, good_updates_, overflow, 2, 0.5, 2000);
    overflows_in_a_row_ = overflowed ? overflows_in_a_row_ + 1 : 0;
    require(overflows_in_a_row_ < 50,
            "fp16: the gradients were not finite 50 times in a row, whatever the loss scale; the "
            "loss itself may be NaN, or the model may need bf16");
  }

  State saved() const {
    State state;
    state.set("scale", scale_);
    state.set("good_updates", good_updates_);
    return state;
  }

  void load(const State& state) {
    scale_.copy_(state.get("scale"));
    good_updates_.copy_(state.get("good_updates"));
    overflows_in_a_row_ = 0;
  }

 private:
  torch::Tensor scale_;
  torch::Tensor good_updates_;
  int overflows_in_a_row_ = 0;
};

}}}  // namespace torchloop::v1::detail
