#pragma once

#include <torch/nn.h>

namespace example {

/// For 3x32x32 images and 10 classes.
inline torch::nn::Sequential cnn() {
  namespace nn = torch::nn;
  const auto conv = [](std::int64_t inputs, std::int64_t outputs) {
    return nn::Conv2d(nn::Conv2dOptions(inputs, outputs, 3).padding(1));
  };
  return nn::Sequential{conv(3, 32), nn::ReLU(),         nn::MaxPool2d(2), conv(32, 64),
                        nn::ReLU(),  nn::MaxPool2d(2),   nn::Flatten(),    nn::Linear(4096, 512),
                        nn::ReLU(),  nn::Linear(512, 10)};
}

}  // namespace example
