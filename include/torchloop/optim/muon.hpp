#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <torchloop/core/number.hpp>
#include <torchloop/core/state.hpp>

namespace torchloop { inline namespace v1 {

/// An update rule for the weight matrices of hidden layers: momentum, made near orthogonal in bf16.
/// Its options have the meanings and defaults of `torch.optim.Muon`.
struct Muon {
  double lr = 1e-3;
  double weight_decay = 0.1;
  double momentum = 0.95;
  bool nesterov = true;
  std::array<double, 3> ns_coefficients{3.4445, -4.775, 2.0315};
  double eps = 1e-7;
  std::int64_t ns_steps = 5;
  /// PyTorch's `adjust_lr_fn="match_rms_adamw"`, under which AdamW's rate and decay fit.
  bool match_rms_adamw = false;

  /// Refuses bad options, and a weight that is no real matrix.
  void check(const torch::Tensor& weight) const {
    detail::require_not_negative("Muon", "weight_decay", weight_decay);
    detail::require_not_negative("Muon", "momentum", momentum);
    detail::require_not_negative("Muon", "eps", eps);
    detail::require(ns_steps >= 0 && ns_steps < 100, "Muon: ns_steps must be from 0 to 99, got ",
                    ns_steps);
    detail::require(weight.dim() == 2 && !weight.is_complex(),
                    "Muon: it trains real matrices, and was given ", weight.scalar_type(),
                    weight.sizes(), ". Give biases and other shapes to a second optimizer");
  }

  /// One update of one matrix.
  void update(torch::Tensor& weight, const torch::Tensor& gradient, State& state,
              double rate) const {
    if (!state.contains("momentum_buffer")) state.set("momentum_buffer", at::zeros_like(gradient));
    const auto average = state.get("momentum_buffer").lerp_(gradient, 1 - momentum);
    const auto direction = orthogonalized(nesterov ? gradient.lerp(average, momentum) : average);
    const auto rows = static_cast<double>(weight.size(0)),
               columns = static_cast<double>(weight.size(1));
    const double for_shape = match_rms_adamw ? 0.2 * std::sqrt(std::max(rows, columns))
                                             : std::sqrt(std::max(1., rows / columns));
    weight.mul_(1 - rate * weight_decay).add_(direction, -rate * for_shape);
  }

  /// Newton-Schulz iterations, which take the singular values to about 1.
  torch::Tensor orthogonalized(const torch::Tensor& matrix) const {
    // The Gram matrix of the shorter side is the smaller one.
    if (matrix.size(0) > matrix.size(1)) return orthogonalized(matrix.t()).t();
    auto x = matrix.to(torch::kBFloat16);
    x = x / x.norm().clamp_min(eps);
    for (std::int64_t step = 0; step < ns_steps; ++step) {
      const auto gram = x.mm(x.t());
      x = x.addmm(gram.addmm(gram, gram, ns_coefficients[1], ns_coefficients[2]), x,
                  ns_coefficients[0]);
    }
    return x;
  }
};

}}  // namespace torchloop::v1
