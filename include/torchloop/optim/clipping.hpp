#pragma once

#include <torch/types.h>

#include <cmath>
#include <limits>
#include <torchloop/core/scaling.hpp>
#include <torchloop/distributed/collectives.hpp>

namespace torchloop { inline namespace v1 { namespace detail {

/// Clips by value and then by norm, with no wait for the device.
struct Clipping {
  static constexpr double off = std::numeric_limits<double>::infinity();

  /// Returns the norm before it was clipped, if it was needed or asked for. With `shards`, the
  /// gradients are this process's part of that group's.
  torch::Tensor apply(const Tensors& gradients, const Collectives* shards = nullptr) const {
    if (max_value != off) {
      at::_foreach_clamp_min_(gradients, -max_value);
      at::_foreach_clamp_max_(gradients, max_value);
    }
    if (max_norm == off && !measure) return {};
    if (max_norm != off && (!gradients.front().is_cpu() || ThreadMode::recording() != nullptr))
      return clip_any_norm(gradients, shards);
    auto norm = joint_norm(at::_foreach_norm(gradients), 2, shards);
    if (max_norm == off) return norm;
    if (!std::isfinite(norm.item<double>())) return clip_any_norm(gradients, shards);
    at::_foreach_mul_(gradients, (max_norm / (norm + epsilon)).clamp_max(1));
    return norm;
  }

  /// For a fused kernel: 1 where the update is to be left out. It is undefined without a limit.
  torch::Tensor skip_flag(const torch::Tensor& norm) const {
    return max_norm == off ? torch::Tensor() : (norm * 0).nan_to_num(1).to(torch::kFloat);
  }

  double max_value = off;
  double max_norm = off;
  bool measure = false;

 private:
  static constexpr double epsilon = 1e-6;

  static torch::Tensor joint_norm(const Tensors& norms, double order, const Collectives* shards) {
    const auto own = at::linalg_vector_norm(at::stack(norms), order);
    return shards != nullptr ? at::linalg_vector_norm(shards->all_gather_rows(own), order) : own;
  }

  /// Also for gradients whose squares overflow. It sets them all to 0 where one is not finite. This
  /// takes more passes, but no decision on the host.
  torch::Tensor clip_any_norm(const Tensors& given, const Collectives* shards) const {
    const auto gradients = as_real(given);
    const auto type = arithmetic_type_of(gradients);
    const auto norm_of_all = [&](double order) {
      Tensors filled;  // an empty tensor has no largest element
      std::ranges::copy_if(gradients, std::back_inserter(filled), &torch::Tensor::numel);
      return joint_norm(at::_foreach_norm(filled, order, type), order, shards);
    };
    // Powers of two, which round nothing, and leave the squares of the largest elements in range.
    const int exponent = type == torch::kDouble ? 400 : 40;
    const auto largest = norm_of_all(off);
    const auto shrink = at::ones_like(largest).masked_fill_(largest > std::ldexp(1., exponent),
                                                            std::ldexp(1., -2 * exponent));
    at::_foreach_mul_(gradients, shrink);
    const auto norm = norm_of_all(2);
    at::_foreach_mul_(gradients, at::minimum(max_norm / (norm + epsilon * shrink), 1 / shrink));
    const auto not_finite = ~norm.isfinite();
    for (const auto& gradient : gradients) gradient.masked_fill_(not_finite, 0);
    return norm / shrink;
  }
};

}}}  // namespace torchloop::v1::detail
