#pragma once

#include <torch/nn.h>

namespace example {

inline torch::nn::Sequential mlp() {
  const auto layer = [](std::int64_t inputs, std::int64_t outputs) {
    torch::nn::Linear linear(inputs, outputs);
    torch::nn::init::kaiming_normal_(linear->weight);
    torch::nn::init::zeros_(linear->bias);
    return linear;
  };
  const auto relu = [] { return torch::nn::ReLU(/*inplace=*/true); };
  // In braces, so that every compiler draws the weights in this order.
  return torch::nn::Sequential{layer(784, 1000), relu(), layer(1000, 600), relu(),
                               layer(600, 200),  relu(), layer(200, 10)};
}

}  // namespace example
