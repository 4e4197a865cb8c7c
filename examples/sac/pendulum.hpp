#pragma once

#include <torch/types.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>

namespace example {

/// A pendulum that is to be swung up and held there, by the equations of Gymnasium's Pendulum-v1.
struct Pendulum {
  static constexpr int episode_steps = 200;
  static constexpr float pi = std::numbers::pi_v<float>;

  static Pendulum at_random() {
    const auto drawn = torch::rand({2}) * 2 - 1;
    return {pi * drawn[0].item<float>(), drawn[1].item<float>()};
  }

  std::array<float, 3> observe() const { return {std::cos(angle), std::sin(angle), speed}; }

  /// Takes an action between -1 and 1, and returns the reward.
  float push(float action) {
    const float torque = 2 * std::clamp(action, -1.F, 1.F), tilt = std::remainder(angle, 2 * pi);
    const float cost = tilt * tilt + 0.1F * speed * speed + 0.001F * torque * torque;
    speed = std::clamp(speed + 0.05F * (15 * std::sin(angle) + 3 * torque), -8.F, 8.F);
    angle += 0.05F * speed;
    return -cost;
  }

  float angle = 0, speed = 0;
};

}  // namespace example
