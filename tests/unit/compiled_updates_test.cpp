// Updates inside and after a compiled step.

#include "tests/support/lion.hpp"
#include "tests/support/simulated_capture.hpp"
#include "tests/support/testing.hpp"

namespace testing { namespace {

/// Proximal policy optimization: several passes over one rollout, with an update for each
/// minibatch.
struct Ppo {
  struct Rollout {
    Tensor states, actions, old_log_chances, advantages, returns;
    auto tensors() { return std::tie(states, actions, old_log_chances, advantages, returns); }
  };

  Ppo(bool compiles, torch::Device device, int kind)
      : rt({.device = device, .seed = 0}), opt(optimizer(kind)) {
    opt.clip_norm(0.5);
    opt.schedule(tl::linear({.updates = 200}));
    const auto step = [this](tl::Step& context, const Rollout& all) {
      ++calls;
      for (int pass = 0; pass < 2; ++pass) {
        for (const auto& rows : torch::rand({32}, rt.device()).argsort().chunk(4)) {
          const auto of = [&](const Tensor& tensor) { return tensor.index_select(0, rows); };
          const auto log_chances =
              actor(of(all.states)).log_softmax(1).gather(1, of(all.actions)).squeeze(1);
          const auto ratio = (log_chances - of(all.old_log_chances)).exp(),
                     gain = of(all.advantages);
          const auto loss = tl::mse(critic(of(all.states)), of(all.returns)) -
                            torch::minimum(ratio * gain, ratio.clamp(0.8, 1.2) * gain).mean();
          context.minimize(opt, loss);
          context.update(opt);
          context.mean("loss", loss);
        }
      }
    };
    trainer = compiles ? std::make_unique<tl::Trainer<Rollout>>(rt, simulated::compiled(step))
                       : std::make_unique<tl::Trainer<Rollout>>(rt, step);
  }

  tl::Optimizer optimizer(int kind) const {
    if (kind == 0)
      return rt.optimizer<tl::Adam>("opt", {actor, {critic, {.lr = 0.02}}}, {.lr = 0.01});
    if (kind == 1)
      return rt.optimizer<tl::SGD>("opt", {actor, critic},
                                   {.lr = 0.05, .momentum = 0.9, .dampening = 0.3});
    if (kind == 2) return rt.optimizer("opt", {actor, critic}, HeavyBall{});
    return rt.optimizer<torch::optim::RMSprop>("opt", {actor, critic},
                                               torch::optim::RMSpropOptions(0.003));
  }

  tl::History fit() const {
    auto generator = at::detail::createCPUGenerator(1);
    const auto random = [&](c10::IntArrayRef sizes) {
      return torch::randn(sizes, generator, torch::kDouble);
    };
    std::vector<Rollout> rollouts(14);
    for (auto& rollout : rollouts)
      rollout = {random({32, 4}), torch::randint(3, {32, 1}, generator, torch::kLong),
                 -1.1 + 0.1 * random({32}), random({32}), random({32, 3})};
    return trainer->fit(rollouts, {.epochs = 1});
  }

  Tensors results() const {
    auto all = weights(*actor);
    std::ranges::copy(weights(*critic), std::back_inserter(all));
    return all;
  }

  tl::Runtime rt;
  Net actor = rt.model("actor", small_net(torch::kDouble, 1)),
      critic = rt.model("critic", small_net(torch::kDouble, 2));
  tl::Optimizer opt;
  int calls = 0;
  std::unique_ptr<tl::Trainer<Rollout>> trainer;
};

TEST_CASE("PPO compiles with its updates, and trains as the ordinary step does", "[device]") {
  const auto device = each_device();
  const int kind = GENERATE(0, 1, 2, 3);
  const Ppo ordinary(false, device, kind);
  const auto expected = ordinary.fit();
  const Warnings warnings;
  const Ppo compiled(true, device, kind);
  const auto found = compiled.fit();
  // An accelerator's kernels take the rate as a float.
  const double rounding = device.is_cpu() ? 1e-10 : 1e-5;
  CHECK(distance(compiled.results(), ordinary.results()) < rounding);
  CHECK(found.last("train/loss") == Approx(expected.last("train/loss")).epsilon(rounding));
  CHECK(compiled.opt.updates() == 112);
  CHECK(compiled.opt.gradient_norm().item<double>() ==
        Approx(ordinary.opt.gradient_norm().item<double>()).epsilon(1e-4));
  CHECK((compiled.calls < 12) == (kind < 3));
  CHECK(warnings.count() == (kind < 3 ? 0 : 1));
}

TEST_CASE("compiled PPO resumes bit for bit", "[device]") {
  const auto [is_on_cpu, kind, crash] =
      GENERATE(std::tuple(true, 0, 16), std::tuple(true, 0, 88), std::tuple(true, 1, 16),
               std::tuple(true, 2, 88), std::tuple(false, 0, 88));
  const auto device = is_on_cpu ? torch::kCPU : accelerator();
  const Folder folder;
  const auto run = [&, optimizer = kind](std::int64_t crash_update) {
    const Ppo ppo(true, device, optimizer);
    if (crash_update != 0)
      ppo.trainer->add(tl::Checkpointing({.directory = folder.path,
                                          .every_updates = crash_update == 16 ? 8 : 40,
                                          .resume = true}));
    ppo.trainer->add(crash_at(crash_update));
    ppo.fit();
    return ppo.results();
  };
  const auto whole = run(0);
  CHECK_THROWS_AS(run(crash), std::domain_error);
  CHECK(distance(run(-1), whole) == 0);
}

TEST_CASE("an update inside a compiled step is skipped where its gradient is NaN", "[device]") {
  const auto device = each_device();
  const bool by_rule = GENERATE(false, true);
  const auto train = [&](bool compiles) {
    const tl::Runtime rt({.device = device});
    const auto net = rt.model("net", small_net());
    const auto opt = by_rule ? rt.optimizer("opt", net, HeavyBall{})
                             : rt.optimizer<tl::Adam>("opt", net, {.lr = 0.01});
    opt.clip_norm(1);
    // On an accelerator, only a rule that is not compiled waits to see the skip.
    if (device.is_cpu() || !by_rule) opt.schedule(tl::linear({.updates = 30}));
    const StepFunction step = [&](tl::Step& context, const tl::Batch& batch) {
      for (const auto& half : batch.input.chunk(2)) {
        context.minimize(opt, net(half).square().mean());
        context.update(opt);
      }
    };
    Batches batches(14, small_data(8));
    batches[11] = {batches[11].input.index_fill(0, torch::tensor(0), NAN), batches[11].target};
    tl::Trainer(rt, compiles ? StepFunction(simulated::compiled(step)) : step).fit(batches);
    CHECK(opt.skipped_updates().value() == 1);
    if (device.is_cpu()) CHECK(opt.updates() == 27);
    return weights(*net);
  };
  CHECK(distance(train(true), train(false)) < 1e-5);
}

TEST_CASE("a rule that takes its rate as a tensor is compiled, and equals LibTorch's SGD",
          "[device]") {
  const auto device = each_device();
  const bool compiles = GENERATE(false, true);
  const auto batches = split(small_data(24, torch::kDouble), {8, 8, 8});
  auto plain = small_net(torch::kDouble);
  torch::optim::SGD stock(plain->parameters(), torch::optim::SGDOptions(0.01).momentum(0.9));
  plain_loop(plain, stock, batches, 5);
  const tl::Runtime rt({.device = device});
  const auto net = rt.model("net", small_net(torch::kDouble));
  const StepFunction step =
      tl::supervised(net, rt.optimizer("opt", net, HeavyBall{}), tl::cross_entropy);
  const auto plans = plans_in([&] {
    tl::Trainer(rt, compiles ? StepFunction(simulated::compiled(step)) : step)
        .fit(batches, {.epochs = 5});
  });
  CHECK(distance(*net, *plain) < 1e-12);
  CHECK((plans.find("a plan of the update of \"opt\"") != std::string::npos) == compiles);
}

TEST_CASE("a rule that counts on the host is right, and one whose number changes fails") {
  struct Counting {
    double lr = 1;
    const double* factor = nullptr;
    void update(Tensor& weight, const Tensor& gradient, tl::State& state,
                const Tensor& rate) const {
      if (factor != nullptr) return static_cast<void>(weight.sub_(gradient * rate * *factor));
      state.set("count", state.contains("count") ? state.get<std::int64_t>("count") + 1 : 1);
      weight.sub_(gradient * rate * state.get<std::int64_t>("count"));
    }
  };
  double factor = 1;
  const bool counts = GENERATE(true, false);
  const Warnings warnings;
  const tl::Runtime rt({.device = "cpu"});
  const auto weight = torch::zeros({}, torch::requires_grad());
  const auto opt = rt.optimizer("opt", weight, Counting{.factor = counts ? nullptr : &factor});
  tl::Trainer trainer(
      rt, tl::compiled([&](tl::Step& step, const tl::Batch&) { step.minimize(opt, weight * 1); }));
  trainer.add(Hooks([&](tl::Run& run) { factor = run.updates() < 15 ? 1 : 2; }));
  const auto failure = failure_of([&] { trainer.fit(Batches(20, filled(1, 1))); });
  CHECK_THAT(failure, ContainsSubstring(counts ? "no failure" : "does not do the same each time"));
  if (counts) CHECK(weight.item<double>() == -20 * 21 / 2.);
}

TEST_CASE("a step that reads what its updates change runs as usual, and sees it") {
  const Warnings warnings;
  const OneWeight one;
  tl::Accumulator<1> total;
  std::vector<double> seen;
  tl::Trainer trainer(one.rt, tl::compiled([&](tl::Step& step, const tl::Batch&) {
                        step.minimize(one.opt, one.weight * 1);
                        step.update(one.opt);
                        total.add(2);
                        seen.push_back(static_cast<double>(one.opt.updates()) + total[0]);
                      }));
  trainer.fit(Batches(12, filled(1, 1)));
  CHECK(seen.size() == 12);
  CHECK(seen.back() == 12 + 24);
  CHECK(one.value() == -12);
  CHECK_THAT(warnings.text(), ContainsSubstring("runs as usual"));
}

}}  // namespace testing
