#pragma once

#include <torchloop/torchloop.hpp>

namespace testing {

struct Lion {
  double lr = 1e-4, weight_decay = 0;
  void update(torch::Tensor& weight, const torch::Tensor& gradient, torchloop::State& state,
              double rate) const {
    if (!state.contains("mean")) state.set("mean", torch::zeros_like(weight));
    const auto mean = state.get("mean");
    weight.mul_(1 - rate * weight_decay).sub_(mean.lerp(gradient, 0.1).sign(), rate);
    mean.lerp_(gradient, 0.01);
  }
};

/// Momentum, as a rule whose update can be compiled.
struct HeavyBall {
  double lr = 0.01;
  void update(torch::Tensor& weight, const torch::Tensor& gradient, torchloop::State& state,
              const torch::Tensor& rate) const {
    if (!state.contains("speed")) state.set("speed", torch::zeros_like(weight));
    weight.sub_(rate * state.get("speed").mul_(0.9).add_(gradient));
  }
};

}  // namespace testing
