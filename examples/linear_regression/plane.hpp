#pragma once

#include <torch/nn.h>

#include <torchloop/torchloop.hpp>

namespace example {

/// Points uniform in [-5, 5]^2, with y = 2 x1 - 3 x2 + 10 and noise of deviation 2.
inline torchloop::Batch noisy_plane(std::int64_t points) {
  const auto x = torch::rand({points, 2}) * 10 - 5;
  return {x, x.mm(torch::tensor({{2.F}, {-3.F}})) + 10 + 2 * torch::randn({points, 1})};
}

inline torch::nn::Linear plane_model() {
  torch::nn::Linear linear(2, 1);
  torch::nn::init::uniform_(linear->weight);
  torch::nn::init::uniform_(linear->bias);
  return linear;
}

}  // namespace example
