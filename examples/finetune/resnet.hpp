#pragma once

#include <torch/nn.h>

// ResNet-18, under the parameter names that timm and torchvision use.

namespace example {

namespace resnet {

namespace nn = torch::nn;

inline nn::Conv2d conv(std::int64_t inputs, std::int64_t outputs, std::int64_t size,
                       std::int64_t stride) {
  return nn::Conv2d(
      nn::Conv2dOptions(inputs, outputs, size).stride(stride).padding(size / 2).bias(false));
}

struct Block : nn::Module {
  Block(std::int64_t inputs, std::int64_t outputs)
      : conv1(register_module("conv1", conv(inputs, outputs, 3, outputs / inputs))),
        bn1(register_module("bn1", nn::BatchNorm2d(outputs))),
        conv2(register_module("conv2", conv(outputs, outputs, 3, 1))),
        bn2(register_module("bn2", nn::BatchNorm2d(outputs))) {
    if (inputs == outputs) return;
    downsample = register_module(
        "downsample", nn::Sequential(conv(inputs, outputs, 1, 2), nn::BatchNorm2d(outputs)));
  }

  torch::Tensor forward(const torch::Tensor& x) {
    return torch::relu(bn2(conv2(torch::relu(bn1(conv1(x))))) +
                       (downsample ? downsample->forward(x) : x));
  }

  nn::Conv2d conv1;
  nn::BatchNorm2d bn1;
  nn::Conv2d conv2;
  nn::BatchNorm2d bn2;
  nn::Sequential downsample = nullptr;
};

}  // namespace resnet

struct ResNet18Impl : torch::nn::Module {
  explicit ResNet18Impl(std::int64_t classes)
      : conv1(register_module("conv1", resnet::conv(3, 64, 7, 2))),
        bn1(register_module("bn1", torch::nn::BatchNorm2d(64))),
        fc(register_module("fc", torch::nn::Linear(512, classes))) {
    for (std::int64_t width = 64; width <= 512; width *= 2) {
      const torch::nn::Sequential layer{resnet::Block(std::max<std::int64_t>(width / 2, 64), width),
                                        resnet::Block(width, width)};
      layers.push_back(register_module("layer" + std::to_string(layers.size() + 1), layer));
    }
  }

  torch::Tensor forward(const torch::Tensor& images) {
    auto x = torch::max_pool2d(torch::relu(bn1(conv1(images))), 3, 2, 1);
    for (auto& layer : layers) x = layer->forward(x);
    return fc(x.mean({2, 3}));
  }

  /// All parameters but the head's.
  std::vector<torch::Tensor> body() const {
    std::vector<torch::Tensor> found;
    for (const auto& item : named_parameters()) {
      if (!item.key().starts_with("fc.")) found.push_back(item.value());
    }
    return found;
  }

  torch::nn::Conv2d conv1;
  torch::nn::BatchNorm2d bn1;
  torch::nn::Linear fc;
  std::vector<torch::nn::Sequential> layers;
};
TORCH_MODULE(ResNet18);

}  // namespace example
