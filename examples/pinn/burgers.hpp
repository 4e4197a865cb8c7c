#pragma once

#include <torch/torch.h>

#include <numbers>

// Burgers' equation, u_t + u u_x = viscosity u_xx, for x in [-1, 1] and t in [0, 1], with
// u(x, 0) = -sin(pi x) and u = 0 at both ends. A point is a row (x, t).

namespace example {

inline constexpr double pi = std::numbers::pi;
inline constexpr double viscosity = 0.01 / pi;

/// The Cole-Hopf solution: a ratio of two integrals over a Gaussian, here by the trapezoid rule.
inline torch::Tensor burgers_solution(const torch::Tensor& points) {
  const auto z = torch::linspace(-10, 10, 201, points.options());
  const auto y = points.slice(1, 0, 1) - (4 * viscosity * points.slice(1, 1)).sqrt() * z;
  const auto weights = (-(pi * y).cos() / (2 * pi * viscosity) - z.square()).softmax(1);
  return -((pi * y).sin() * weights).sum(1, /*keepdim=*/true);
}

/// A net whose output meets the initial and boundary conditions, whatever its weights.
struct BurgersNet : torch::nn::Module {
  BurgersNet(int depth, int width) {
    for (int i = 0; i <= depth; ++i) {
      const torch::nn::Linear layer(i == 0 ? 2 : width, i == depth ? 1 : width);
      torch::nn::init::xavier_normal_(layer->weight);
      layers->push_back(layer);
      if (i < depth) layers->push_back(torch::nn::Tanh());
    }
    layers->to(torch::kDouble);
  }

  torch::Tensor forward(const torch::Tensor& points) {
    const auto x = points.slice(1, 0, 1), t = points.slice(1, 1);
    return t * (1 - x.square()) * layers->forward(points) - (1 - t) * (pi * x).sin();
  }

  torch::nn::Sequential layers = register_module("layers", torch::nn::Sequential());
};

/// By how much `u` misses the equation at each of the `points` that it was computed from.
inline torch::Tensor burgers_residual(const torch::Tensor& u, const torch::Tensor& points) {
  const auto derivatives = [&](const torch::Tensor& values) {
    return torch::autograd::grad({values.sum()}, {points}, {}, /*retain_graph=*/true,
                                 /*create_graph=*/true)[0];
  };
  const auto first = derivatives(u);
  const auto u_x = first.slice(1, 0, 1), u_t = first.slice(1, 1);
  return u_t + u * u_x - viscosity * derivatives(u_x).slice(1, 0, 1);
}

/// Points that cover the domain evenly in t, and more densely around the shock at x = 0.
inline torch::Tensor collocation_points(std::int64_t count) {
  const auto index = torch::arange(count, torch::kDouble) + 0.5;
  const auto even = (index * std::numbers::phi).frac() * 2 - 1;
  return torch::stack({0.1 * even + 0.9 * even.pow(3), index / count}, 1);
}

}  // namespace example
