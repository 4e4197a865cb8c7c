#pragma once

#include <torch/types.h>

#include <algorithm>
#include <cmath>
#include <torchloop/torchloop.hpp>

namespace example {

/// A puck on a line, which is to be brought to rest at 0 by pushing left, not at all, or right.
struct Puck {
  static constexpr int episode_steps = 50;

  torch::Tensor observe() const { return torch::tensor({position, velocity}); }

  /// Returns the reward.
  float push(std::int64_t action) {
    velocity = std::clamp(velocity + 0.2F * static_cast<float>(action - 1), -2.F, 2.F);
    position = std::clamp(position + 0.1F * velocity, -2.F, 2.F);
    return -std::abs(position);
  }

  float position = 0;
  float velocity = 0;
};

struct Transitions {
  torch::Tensor state, action, reward, next;
  auto tensors() { return std::tie(state, action, reward, next); }
};

/// Keeps the replay buffer in checkpoints, and also reads those of release 0.1, where the
/// transitions were the rows of one tensor.
struct SavedReplay {
  void save(torchloop::State& state) const { buffer.save(state); }

  void load(const torchloop::State& state) const {
    if (!state.contains("rows")) return buffer.load(state);
    const auto added = state.get<std::int64_t>("added");
    const auto rows = state.get("rows").slice(0, 0, added).roll(-added, 0);  // oldest first
    buffer.push({rows.slice(1, 0, 2), rows.slice(1, 2, 3).to(torch::kLong), rows.slice(1, 3, 4),
                 rows.slice(1, 4)});
  }

  torchloop::ReplayBuffer<Transitions> buffer;
};

}  // namespace example
