#include "examples/common/job.hpp"
#include "examples/online/puck.hpp"

namespace {

using Net = tl::Model<torch::nn::SequentialImpl>;

torch::nn::Sequential action_values() {
  namespace nn = torch::nn;
  return nn::Sequential{nn::Linear(2, 64), nn::ReLU(), nn::Linear(64, 64), nn::ReLU(),
                        nn::Linear(64, 3)};
}

std::int64_t best_action(const tl::Runtime& rt, const Net& net, const example::Puck& puck) {
  const auto scope = rt.evaluating();
  return net(puck.observe().to(rt.device())).argmax().item<std::int64_t>();
}

/// The mean reward of an episode, over fixed starts, with no exploring.
double mean_return(const tl::Runtime& rt, const Net& net) {
  const std::array starts{-1.5F, -1.F, -0.5F, 0.5F, 1.F, 1.5F};
  double total = 0;
  for (const float start : starts) {
    example::Puck puck{start};
    for (int i = 0; i < example::Puck::episode_steps; ++i) {
      total += puck.push(best_action(rt, net, puck));
    }
  }
  return total / starts.size();
}

}  // namespace

int main(int argc, char** argv) {
  constexpr std::int64_t epoch_updates = 500;
  example::Job job("Learns to steer a puck by deep Q-learning, inside its own control loop.",
                   {.epochs = 10, .batch_size = 64, .lr = 1e-3});

  return job.run(argc, argv, [&](const tl::Runtime& rt) {
    const auto net = rt.model("net", action_values());
    const auto target = rt.model("target", action_values());
    tl::copy_weights(net, target);
    const auto opt = rt.optimizer<tl::Adam>("opt", net, {.lr = job.lr});
    const double before = mean_return(rt, net);

    auto trainer = job.trainer<example::Transitions>(rt, [=](tl::Step& step,
                                                             const example::Transitions& batch) {
      const auto goal = batch.reward + 0.95 * target(batch.next).amax(1, /*keepdim=*/true).detach();
      const auto loss = tl::mse(net(batch.state).gather(1, batch.action), goal);
      step.minimize(opt, loss);
      step.mean("loss", loss);
    });
    trainer.add(tl::Progress());

    const tl::ReplayBuffer<example::Transitions> replay({.capacity = 10'000, .seed = job.seed});
    example::Puck puck;
    rt.track("replay", std::make_shared<example::SavedReplay>(example::SavedReplay{replay}));
    rt.track("position", puck.position);
    rt.track("velocity", puck.velocity);

    // Between `begin` and `end`, steps run the callbacks: progress, logs, checkpoints and signals.
    for (trainer.begin(epoch_updates, job.limits()); !trainer.finished();) {
      if (opt.updates() % example::Puck::episode_steps == 0) {
        puck = {torch::rand({}).item<float>() * 4 - 2};
      }
      if (opt.updates() % 100 == 0) tl::copy_weights(net, target);
      const auto state = puck.observe();
      const bool explore = torch::rand({}).item<float>() < 0.2F;
      const auto action =
          explore ? torch::randint(3, {}).item<std::int64_t>() : best_action(rt, net, puck);
      const float reward = puck.push(action);
      replay.push_one({state, torch::full({1}, action), torch::full({1}, reward), puck.observe()});
      trainer.step(replay.sample(job.batch_size));
    }
    job.finish(trainer.end(), net, {puck.observe().unsqueeze(0)});

    const double after = mean_return(rt, net);
    job.results.update({{"return_before", before}, {"return_after", after}});
    job.print() << "reward of an episode: " << before << " before, " << after << " after\n";
  });
}
