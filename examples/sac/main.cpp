#include <torchloop/predictor.hpp>

#include "examples/common/job.hpp"
#include "examples/sac/agent.hpp"
#include "examples/sac/pendulum.hpp"

namespace {

using example::Experience;
using example::Pendulum;

float act(const tl::Predictor& policy, const Pendulum& pendulum) {
  const auto state = pendulum.observe();
  float action = 0;
  policy(std::span(state), std::span(&action, 1));
  return action;
}

/// The mean reward of an episode, over starts all round the circle.
double mean_return(const tl::Predictor& policy) {
  constexpr int starts = 100;
  double total = 0;
  for (int start = 0; start < starts; ++start) {
    Pendulum pendulum{2 * Pendulum::pi * static_cast<float>(start) / starts,
                      static_cast<float>(start % 3 - 1)};
    for (int i = 0; i < Pendulum::episode_steps; ++i) total += pendulum.push(act(policy, pendulum));
  }
  return total / starts;
}

}  // namespace

int main(int argc, char** argv) {
  example::Job job(
      "Learns to swing a pendulum up by soft actor-critic, with an update in each step.",
      {.epochs = 10, .batch_size = 100, .lr = 1e-3, .threads = 1});

  return job.run(argc, argv, [&](const tl::Runtime& rt) {
    const auto agent = rt.model("agent", example::Agent());
    // With slower critics, some seeds end with a pendulum that spins.
    const auto critics = rt.optimizer<tl::Adam>("critics", agent->critics, {.lr = 3 * job.lr});
    const auto actor = rt.optimizer<tl::Adam>("actor", agent->actor, {.lr = job.lr});
    const auto temperature =
        rt.optimizer<tl::Adam>("temperature", agent->log_temperature, {.lr = job.lr});

    auto trainer = job.trainer<Experience>(rt, [=](tl::Step& step, const Experience& batch) {
      const auto loss = agent->critic_loss(batch);
      step.minimize(critics, loss);
      step.update(critics);
      const auto [of_actor, of_temperature] = agent->actor_losses(batch);
      step.minimize(actor, of_actor);
      step.minimize(temperature, of_temperature);
      agent->follow();
      step.mean("loss", loss);
    });
    trainer.add(tl::Progress());

    const auto state = torch::zeros({1, 3}, rt.device());
    const tl::Predictor explore([=](const torch::Tensor& x) { return agent->draw(x).first; },
                                {state});
    const tl::ReplayBuffer<Experience> replay({.capacity = 10'000, .seed = job.seed});
    Pendulum pendulum;
    rt.track("replay", replay);
    rt.track("angle", pendulum.angle);
    rt.track("speed", pendulum.speed);

    const auto row = [](const auto& values) { return torch::tensor(c10::ArrayRef<float>(values)); };
    for (trainer.begin(/*epoch_steps=*/990, job.limits()); !trainer.finished();) {
      do {
        if (replay.pushed() % Pendulum::episode_steps == 0) pendulum = Pendulum::at_random();
        const auto before = pendulum.observe();
        const float action = act(explore, pendulum), reward = pendulum.push(action);
        replay.push_one({row(before), row(action), row(reward), row(pendulum.observe())});
      } while (replay.pushed() <= 100);
      trainer.step(replay.sample(job.batch_size));
    }
    if (!job.finish(trainer.end(), agent, {state})) return;
    const double found = mean_return(tl::Predictor(agent, {state}));
    job.results["return"] = found;
    job.print() << "mean reward of an episode: " << found << '\n';
  });
}
