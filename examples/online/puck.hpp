#pragma once

#include <torch/types.h>

#include <algorithm>
#include <cmath>
#include <torchloop/core/state.hpp>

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

/// The newest transitions. With `save` and `load`, a runtime can track it.
class ReplayBuffer {
 public:
  void add(const torch::Tensor& state, std::int64_t action, float reward,
           const torch::Tensor& next) {
    rows_[added_++ % rows_.size(0)] =
        torch::cat({state, torch::tensor({static_cast<float>(action), reward}), next});
  }

  Transitions sample(std::int64_t count) const {
    const auto rows =
        rows_.index_select(0, torch::randint(std::min(added_, rows_.size(0)), {count}));
    return {rows.slice(1, 0, 2), rows.slice(1, 2, 3).to(torch::kLong), rows.slice(1, 3, 4),
            rows.slice(1, 4)};
  }

  void save(torchloop::State& state) const {
    state.set("rows", rows_);
    state.set("added", added_);
  }

  void load(const torchloop::State& state) {
    rows_ = state.get("rows");
    added_ = state.get<std::int64_t>("added");
  }

 private:
  torch::Tensor rows_ = torch::zeros({10'000, 6});
  std::int64_t added_ = 0;
};

}  // namespace example
