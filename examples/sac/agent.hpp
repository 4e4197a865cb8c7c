#pragma once

#include <torch/nn.h>

#include <numbers>

// Soft actor-critic's networks and losses, in plain LibTorch.

namespace example {

struct Experience {
  torch::Tensor state, action, reward, next;
  auto tensors() { return std::tie(state, action, reward, next); }
};

struct Agent : torch::nn::Module {
  Agent() {
    follow(1);
    for (auto& weight : targets->parameters()) weight.requires_grad_(false);
  }

  /// The action that the actor thinks best.
  torch::Tensor forward(const torch::Tensor& state) {
    return actor->forward(state).slice(1, 0, 1).tanh();
  }

  /// A random action, and the logarithm of its density.
  std::pair<torch::Tensor, torch::Tensor> draw(const torch::Tensor& state) {
    const auto halves = actor->forward(state).chunk(2, 1);
    const auto log_spread = halves[1].clamp(-20, 2), noise = torch::randn_like(halves[0]);
    const auto action = (halves[0] + log_spread.exp() * noise).tanh();
    const auto normal = -0.5 * noise.square() - log_spread - 0.5 * std::log(2 * std::numbers::pi);
    return {action, normal - (1 - action.square() + 1e-6).log()};
  }

  torch::Tensor critic_loss(const Experience& batch) {
    const auto goal = [&] {
      const torch::NoGradGuard no_gradients;
      const auto [action, log_density] = draw(batch.next);
      const auto [first, second] = values(targets, batch.next, action);
      return batch.reward +
             0.99 * (torch::minimum(first, second) - log_temperature.exp() * log_density);
    }();
    const auto [first, second] = values(critics, batch.state, batch.action);
    return torch::mse_loss(first, goal) + torch::mse_loss(second, goal);
  }

  /// The actor's loss, and the temperature's, which aims at an entropy of -1.
  std::pair<torch::Tensor, torch::Tensor> actor_losses(const Experience& batch) {
    const auto [action, log_density] = draw(batch.state);
    const auto [first, second] = values(critics, batch.state, action);
    return {(log_temperature.exp().detach() * log_density - torch::minimum(first, second)).mean(),
            (log_temperature * (1 - log_density.detach())).mean()};
  }

  /// Moves the targets a part of the way to the critics.
  void follow(double part = 0.005) {
    const torch::NoGradGuard no_gradients;
    const auto from = critics->parameters();
    for (std::size_t i = 0; auto& weight : targets->parameters()) weight.lerp_(from[i++], part);
  }

  torch::nn::Sequential actor = register_module("actor", layers(3, 2));
  torch::nn::ModuleList critics = register_module("critics", twins()),
                        targets = register_module("targets", twins());
  torch::Tensor log_temperature = register_parameter("log_temperature", torch::full({1}, 0.7));

 private:
  static torch::nn::Sequential layers(std::int64_t inputs, std::int64_t outputs) {
    namespace nn = torch::nn;
    return nn::Sequential{nn::Linear(inputs, 64), nn::ReLU(), nn::Linear(64, 64), nn::ReLU(),
                          nn::Linear(64, outputs)};
  }

  static torch::nn::ModuleList twins() { return torch::nn::ModuleList{layers(4, 1), layers(4, 1)}; }

  static std::pair<torch::Tensor, torch::Tensor> values(torch::nn::ModuleList& pair,
                                                        const torch::Tensor& state,
                                                        const torch::Tensor& action) {
    const auto both = torch::cat({state, action}, 1);
    return {pair->at<torch::nn::SequentialImpl>(0).forward(both),
            pair->at<torch::nn::SequentialImpl>(1).forward(both)};
  }
};

}  // namespace example
