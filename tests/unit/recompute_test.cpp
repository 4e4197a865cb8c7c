// Activation checkpointing, against the same function without it.

#include <random>

#include "tests/support/simulated_capture.hpp"
#include "tests/support/testing.hpp"

namespace testing { namespace {

using Stage = std::function<Tensor(Tensor)>;

/// Layers in a random order, some of them twice, under random and nested recomputations.
struct RandomStack : nn::Module {
  RandomStack(std::uint32_t seed, bool recomputes) : random(seed) {
    torch::manual_seed(seed);
    for (int i = 0; i < 3; ++i)
      linears.push_back(register_module(std::to_string(i), nn::Linear(6, 6)));
    if (random() % 2 == 0)
      linears[0]->weight.requires_grad_(false), linears[0]->bias.requires_grad_(false);
    norm->options.momentum(random() % 2 == 0 ? std::optional(0.1) : std::nullopt);
    all = [head = linears[2], body = stretch(3, recomputes)](const Tensor& x) mutable {
      return head(body(x));
    };
  }

  Stage stretch(int depth, bool recomputes) {
    std::vector<Stage> stages;
    for (auto count = 1 + random() % 3; count > 0; --count)
      stages.push_back(depth > 0 && random() % 3 > 0 ? stretch(depth - 1, recomputes) : layer());
    const Stage whole = [stages](Tensor x) {
      for (const auto& stage : stages) x = stage(x);
      return x;
    };
    return random() % 4 > 0 && recomputes
               ? [whole](const Tensor& x) { return tl::recompute(whole, x); }
               : whole;
  }

  Stage layer() {
    switch (random() % 6) {
      case 0:
        return [this](const Tensor& x) { return norm(x); };
      case 1:
        return [](const Tensor& x) { return torch::dropout(x, 0.3, /*train=*/true); };
      case 2:  // state that the forward pass changes and then uses, as spectral norm does
        return [this](const Tensor& x) { return x * drifting.mul_(0.9).add_(0.2).clone(); };
      case 3:
        return [this](const Tensor& x) {
          return x * torch::rand(x.sizes(), generator).to(x.device());
        };
      default:
        return [linear = linears[random() % 2]](const Tensor& x) mutable {
          return linear(x).relu_() + x.tanh();
        };
    }
  }

  std::mt19937 random;
  std::vector<nn::Linear> linears;
  nn::BatchNorm1d norm = register_module("norm", nn::BatchNorm1d(6));
  Tensor drifting = register_buffer("drifting", torch::ones({6}));
  torch::Generator generator = at::detail::createCPUGenerator(5);
  Stage all;
};

TEST_CASE("a random stack has the same bits with recompute") {
  const auto device = each_device();
  for (std::uint32_t seed = 0; seed < (device.is_cpu() ? 120U : 20U); ++seed) {
    CAPTURE(seed);
    const auto results = [&](bool recomputes) {
      RandomStack net(seed, recomputes);
      net.to(device);
      const auto x = torch::randn({5, 6}).to(device).requires_grad_(seed % 3 == 0);
      Tensor loss;
      {
        const tl::AutocastScope scope(device.type(), seed % 4 == 1 && device.is_cpu()
                                                         ? tl::Precision::bf16
                                                         : tl::Precision::fp32);
        loss = net.all(x).square().mean();
      }
      if (x.requires_grad())
        loss =
            loss +
            torch::autograd::grad({loss}, {x}, {}, true, /*create_graph=*/true)[0].square().sum();
      const auto between = torch::rand({2}, device);
      if (seed % 5 == 0) loss.backward({}, /*retain_graph=*/true);
      loss.backward();
      Tensors found{loss.detach(), between, torch::rand({2}, device),
                    torch::rand({2}, net.generator)};
      for (const auto& parameter : net.parameters()) {
        if (parameter.grad().defined()) found.push_back(parameter.grad());
      }
      for (const auto& buffer : net.buffers()) found.push_back(buffer);
      return found;
    };
    CHECK(distance(results(true), results(false)) == 0);
  }
}

TEST_CASE("recompute keeps only the outermost inputs", "[device]") {
  needs_simulated();
  const auto weight = torch::ones({}, accelerator()).requires_grad_();
  const auto x = torch::ones({1000}, accelerator());
  const auto block = [=](Tensor h) {
    for (int i = 0; i < 10; ++i) h = (h * weight).sin();
    return h;
  };
  const auto before = simulated::used_bytes();
  const auto loss = tl::recompute(
      [=](const Tensor& h) { return tl::recompute(block, tl::recompute(block, h)).sum(); }, x);
  CHECK(simulated::used_bytes() - before < 4000);
  loss.backward({}, /*retain_graph=*/true);
  CHECK(simulated::used_bytes() - before < 4000);
  const auto kept = block(x);
  CHECK(simulated::used_bytes() - before >= 20 * 4000);
}

TEST_CASE("recompute takes and returns batches, and derivatives inside the function") {
  const auto gradient = [](bool recomputes) {
    const auto weight = torch::full({3}, 0.7, torch::requires_grad());
    int runs = 0;
    const auto function = [&](const tl::Batch& batch, const Tensor& extra) {
      ++runs;
      const auto y = (batch.input * weight).sin() + extra;
      return std::tuple(y, torch::autograd::grad({y.sum()}, {batch.input}, {}, true, true)[0]);
    };
    const tl::Batch batch{torch::arange(3.).requires_grad_()};
    const auto [y, slope] =
        recomputes ? tl::recompute(function, batch, weight * 2) : function(batch, weight * 2);
    (y * slope).sum().backward();
    CHECK(runs == (recomputes ? 2 : 1));
    return weight.grad();
  };
  CHECK(gradient(true).equal(gradient(false)));
}

TEST_CASE("recompute fails where the second run cannot be the first") {
  auto weight = torch::ones({3}, torch::requires_grad());
  int repeats = 1;
  const auto function = [&](Tensor h) {
    for (int i = 0; i < repeats; ++i) h = (h * weight).sin();
    return h.sum();
  };
  auto loss = tl::recompute(function, weight * 2);
  repeats = 2;
  CHECK_FAILS(loss.backward(), "did something else");
  loss = tl::recompute(function, weight * 2);
  weight.detach().add_(1);
  CHECK_FAILS(loss.backward(), "a weight has changed");
  loss = tl::recompute([](const Tensor& h) { return h.exp().mul_(2).sum(); }, weight);
  CHECK_FAILS(loss.backward(), "changed in place");
  const auto mask = torch::ones({3});
  loss = tl::recompute([mask](const Tensor& h) { return (h * mask).exp(); }, weight).sum();
  mask[1] = 0;
  CHECK_FAILS(loss.backward(), "a tensor that it captured");
  const std::vector layers{nn::Linear(3, 3), nn::Linear(3, 3)};
  std::size_t turn = 0;
  loss =
      tl::recompute([&](const Tensor& h) { return layers[turn].ptr()->forward(h); }, weight).sum();
  turn = 1;
  CHECK_FAILS(loss.backward(), "a loop's counter");
  auto hidden = weight * 1;
  hidden += tl::recompute([](const Tensor& h) { return h.sin(); }, hidden);
  CHECK_THROWS_WITH(hidden.sum().backward(), ContainsSubstring("recompute needs its inputs again"));
}

TEST_CASE("a function that changes its input keeps its activations, and warns") {
  const Warnings warnings;
  const auto weight = torch::tensor({-1., 2.}, torch::requires_grad());
  tl::recompute([](Tensor h) { return h.mul_(3).square().sum(); }, weight * 1).backward();
  CHECK(weight.grad().equal(torch::tensor({-18., 36.})));
  CHECK_THAT(warnings.text(), ContainsSubstring("keeps its activations"));
}

TEST_CASE("large dropout masks are the same in a second run, and so is what is drawn after them") {
  const auto seed = GENERATE(range(0, 6));
  const auto gradient = [&](bool recomputes) {
    torch::manual_seed(static_cast<std::uint64_t>(seed));
    auto generator = at::detail::createCPUGenerator(1);
    const auto rows = torch::randint(200, 300, {}).item<std::int64_t>();
    const auto weight = torch::randn({171, rows}, seed % 2 == 0 ? torch::kFloat : torch::kBFloat16)
                            .requires_grad_();
    const auto run = [recomputes](const auto& function, const Tensor& h) {
      return recomputes ? tl::recompute(function, h) : function(h);
    };
    const auto inner = [](const Tensor& h) { return torch::dropout(h.t(), 0.3, true).sin(); };
    const auto outer = [=](const Tensor& h) {
      const auto mask = torch::empty_like(h, torch::kBool).bernoulli_(0.5, generator);
      const auto hidden = run(inner, torch::dropout(h * mask, 0.5, true));
      return (hidden * torch::randn_like(hidden)).cos() * torch::rand({}, generator);
    };
    run(outer, weight).sum().backward();
    return weight.grad() + torch::rand({}) + torch::rand({}, generator);
  };
  CHECK(gradient(true).equal(gradient(false)));
}

TEST_CASE("an input that is in no graph may change, and changes once") {
  const Warnings warnings;
  const auto weight = torch::tensor({-1., 2.}, torch::requires_grad()), count = torch::ones({2});
  const auto counting = [](const Tensor& h, Tensor n) { return (h * n.add_(1)).square().sum(); };
  tl::recompute(counting, weight * 1, count).backward();
  CHECK(weight.grad().equal(torch::tensor({-8., 16.})));
  CHECK(count.equal(torch::full({2}, 2.)));
  CHECK(warnings.text().empty());
}

TEST_CASE("recompute trains as without it in a trainer, also compiled and captured", "[device]") {
  const auto device = each_device();
  const auto dropout = GENERATE(0., 0.2);
  const auto wrap = GENERATE(0, 1, 2);
  const Warnings warnings;
  const auto train = [&](bool recomputes) {
    const tl::Runtime rt({.device = device, .seed = 0});
    const auto body = rt.model("body", nn::Sequential{nn::Linear(4, 8), nn::BatchNorm1d(8),
                                                      nn::Tanh(), nn::Dropout(dropout)});
    const auto head = rt.model("head", nn::Linear(8, 3));
    const auto opt = rt.optimizer<tl::SGD>("opt", {body, head}, {.lr = 0.1});
    const StepFunction step = [=](tl::Step& context, const tl::Batch& batch) {
      context.minimize(opt, tl::cross_entropy(head(recomputes ? tl::recompute(body, batch.input)
                                                              : body(batch.input)),
                                              batch.target));
    };
    tl::Trainer(rt, wrap == 0   ? step
                    : wrap == 1 ? StepFunction(simulated::compiled(step))
                                : simulated::captured(step))
        .fit(Batches(12, small_data(8)));
    return weights(*body);
  };
  CHECK(distance(train(true), train(false)) <= (wrap == 1 ? 1e-6 : 0));
  CHECK_THAT(warnings.text(), !ContainsSubstring("runs as usual"));
}

}}  // namespace testing
