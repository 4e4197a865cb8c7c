#include <numbers>

#include "examples/common/job.hpp"

namespace {

constexpr std::int64_t latent = 8;

torch::nn::Sequential mlp(std::int64_t inputs, std::int64_t outputs) {
  namespace nn = torch::nn;
  return nn::Sequential{nn::Linear(inputs, 64), nn::SiLU(), nn::Linear(64, 64), nn::SiLU(),
                        nn::Linear(64, outputs)};
}

/// Points near the circle of radius 2 around (3, 1).
torch::Tensor ring(std::int64_t points) {
  const auto angles = torch::rand({points}) * 2 * std::numbers::pi;
  return torch::stack({3 + 2 * angles.cos(), 1 + 2 * angles.sin()}, 1) +
         0.1 * torch::randn({points, 2});
}

/// Near 0 only for two samples of one distribution.
double energy_distance(const torch::Tensor& a, const torch::Tensor& b) {
  return (2 * torch::cdist(a, b).mean() - torch::cdist(a, a).mean() - torch::cdist(b, b).mean())
      .item<double>();
}

}  // namespace

int main(int argc, char** argv) {
  example::Job job("Trains a GAN, with two optimizers, to draw points on a ring.",
                   {.epochs = 20, .batch_size = 256, .lr = 1e-3});

  return job.run(argc, argv, [&](const tl::Runtime& rt) {
    const tl::Loader train(tl::tensors<torch::Tensor>(ring(50'000)),
                           {.batch_size = job.batch_size, .shuffle = true, .seed = job.seed});
    const auto generator = rt.model("generator", mlp(latent, 2));
    const auto critic = rt.model("critic", mlp(2, 1));
    const auto generator_opt =
        rt.optimizer<tl::Adam>("generator", generator, {.lr = job.lr, .betas = {0.5, 0.99}});
    const auto critic_opt =
        rt.optimizer<tl::Adam>("critic", critic, {.lr = 4 * job.lr, .betas = {0.5, 0.99}});
    for (const auto& opt : {generator_opt, critic_opt}) {
      opt.schedule(tl::linear({.updates = job.epochs * train.size()}));
    }

    const auto test_noise = torch::randn({2000, latent}).to(rt.device());
    const auto test_points = ring(2000);
    const auto distance = [&] {
      const auto scope = rt.evaluating();
      return energy_distance(generator(test_noise).cpu(), test_points);
    };
    const double before = distance();

    auto trainer = job.trainer<torch::Tensor>(rt, [=](tl::Step& step, const torch::Tensor& real) {
      const auto on_fake = critic(generator(torch::randn({real.size(0), latent}, real.options())));
      const auto generator_loss = torch::softplus(-on_fake).mean();
      const auto critic_loss = (torch::softplus(on_fake) + torch::softplus(-critic(real))).mean();
      // Each gradient reaches only its own optimizer's parameters, so nothing needs detaching.
      step.minimize(generator_opt, generator_loss, {.retain_graph = true});
      step.minimize(critic_opt, critic_loss);
      step.mean("loss", generator_loss);
      step.mean("critic_loss", critic_loss);
    });
    trainer.add(tl::Progress());
    job.finish(trainer.fit(train, job.limits()), generator, {torch::zeros({1, latent})});

    const double after = distance();
    job.results.update({{"distance_before", before}, {"distance_after", after}});
    job.print() << "energy distance from the ring: " << before << " before, " << after
                << " after\n";
  });
}
