#pragma once

#include <torch/types.h>

#include <limits>
#include <vector>

namespace torchloop { inline namespace v1 { namespace detail {

/// Clips by value and then by norm, with no wait for the device.
struct Clipping {
  static constexpr double off = std::numeric_limits<double>::infinity();

  bool active() const { return max_value != off || max_norm != off || measure; }

  /// Returns the norm before it was clipped, if it was needed or asked for.
  torch::Tensor apply(const std::vector<torch::Tensor>& gradients) const {
    if (max_value != off) {
      at::_foreach_clamp_min_(gradients, -max_value);
      at::_foreach_clamp_max_(gradients, max_value);
    }
    if (max_norm == off && !measure) return {};
    auto norm = at::linalg_vector_norm(at::stack(at::_foreach_norm(gradients)));
    if (max_norm != off) at::_foreach_mul_(gradients, (max_norm / (norm + 1e-6)).clamp_max(1));
    return norm;
  }

  double max_value = off;
  double max_norm = off;
  bool measure = false;
};

}}}  // namespace torchloop::v1::detail
