#include <torch/torch.h>

#include <iostream>
#include <torchloop/torchloop.hpp>

namespace tl = torchloop;

int main() try {
  const tl::Runtime rt({.device = "auto", .seed = 0});
  std::cout << rt.describe() << '\n';

  // Is a point inside the unit circle? Put your own data and model here.
  const auto points = torch::randn({5000, 2});
  const auto inside = (points.square().sum(1) < 1).to(torch::kLong);
  const tl::Loader train(tl::tensors(points.slice(0, 1000), inside.slice(0, 1000)),
                         {.batch_size = 64, .shuffle = true});
  const tl::Loader valid(tl::tensors(points.slice(0, 0, 1000), inside.slice(0, 0, 1000)),
                         {.batch_size = 1000});
  const auto net = rt.model(
      "net",
      torch::nn::Sequential{torch::nn::Linear(2, 32), torch::nn::ReLU(), torch::nn::Linear(32, 2)});
  const auto opt = rt.optimizer<tl::AdamW>("opt", net, {.lr = 1e-2});

  tl::Trainer trainer(rt, tl::supervised(net, opt, tl::cross_entropy, tl::accuracy));
  trainer.add(tl::Progress());
  const auto history = trainer.fit(train, valid, {.epochs = 5});
  std::cout << "accuracy " << history.last("valid/accuracy") << '\n';
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
