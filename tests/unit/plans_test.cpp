// Compiled steps and their kernels, against what LibTorch computes.

#include <torchloop/compiled.hpp>
#include <torchloop/executors/cpu/lane_targets.hpp>

#include "tests/support/random_run.hpp"

namespace testing { namespace {

/// While it lives, plans use the widest vectors that this processor has, or narrower ones.
class Vectors {
 public:
  explicit Vectors(std::uint64_t narrowing) {
    namespace lanes = tl::detail;
    if (narrowing == 2) lanes::lane_kernels_in_use() = &lanes::any_processor::kernels;
#if defined(__x86_64__)
    if (narrowing == 1 && widest_ == &lanes::avx512::kernels)
      lanes::lane_kernels_in_use() = &lanes::avx2::kernels;
#endif
  }
  ~Vectors() { tl::detail::lane_kernels_in_use() = widest_; }
  Vectors(const Vectors&) = delete;
  Vectors& operator=(const Vectors&) = delete;

 private:
  const std::array<tl::detail::LaneKernels, 2>* widest_ = tl::detail::lane_kernels_in_use();
};

/// Keeps the gradients that an update is given.
struct KeepsGradients {
  double lr = 1;
  std::shared_ptr<Tensors> kept = std::make_shared<Tensors>();
  void update(Tensor&, const Tensor& gradient, tl::State&, double) const {
    kept->push_back(gradient.clone());
  }
};

void check_random_step(std::uint64_t seed) {
  CAPTURE(seed);
  const Vectors vectors(seed % 3);
  const Warnings warnings;
  const auto dtype = seed % 2 == 0 ? torch::kFloat : torch::kDouble;
  const tl::Runtime rt({.device = "cpu"});
  const auto net = rt.model("net", RandomNet(seed, dtype));
  const KeepsGradients rule;
  const auto opt = rt.optimizer("opt", net, rule);
  const auto loss_of = [&](const tl::Batch& batch) {
    const auto output = net(batch.input);
    const auto target = batch.target.expand_as(output);
    return std::pair(seed % 5 < 2 ? torch::mse_loss(output, target)
                                  : (output - target).square().sum() / net->rows,
                     output.detach().tanh().mean());
  };
  auto step = tl::compiled([&](tl::Step& context, const tl::Batch& batch) {
    const auto [loss, metric] = loss_of(batch);
    context.minimize(opt, loss);
    context.mean("loss", loss);
    context.mean("metric", metric);
  });
  tl::Trainer trainer(rt, step);

  for (std::uint64_t round = 0; round < 3; ++round) {
    // Every second column of a wider tensor, or a tensor of its own.
    auto input = torch::randn({net->rows, 2 * net->columns}, dtype).slice(1, 1, std::nullopt, 2);
    if (seed % 7 > 1) input = input.contiguous();
    if (round == 2 && seed % 4 == 0) input[-1][0] = NAN;
    const tl::Batch batch{input, torch::randn({net->rows, 1}, dtype)};
    torch::manual_seed(seed + round);
    rule.kept->clear();
    const auto means = trainer.step(batch);
    const auto drawn = torch::rand({});

    torch::manual_seed(seed + round);
    const auto [loss, metric] = loss_of(batch);
    auto expected =
        torch::autograd::grad({loss}, net->parameters(), {}, false, false, /*allow_unused=*/true);
    std::erase_if(expected, [](const Tensor& gradient) { return !gradient.defined(); });
    CHECK(drawn.equal(torch::rand({})));
    REQUIRE(rule.kept->size() == expected.size());
    expected.insert(expected.end(), {loss.detach(), metric});
    for (const auto* name : {"train/loss", "train/metric"})
      rule.kept->push_back(torch::full({}, means[name], dtype));
    for (std::size_t i = 0; i < expected.size(); ++i) {
      const auto& found = (*rule.kept)[i];
      const double size = 1 + expected[i].nan_to_num().abs().max().item<double>();
      CAPTURE(round, i, size, (found - expected[i]).abs().max().item<double>());
      CHECK(torch::allclose(found, expected[i], 0, size * (dtype == torch::kFloat ? 2e-3 : 1e-11),
                            /*equal_nan=*/true));
    }
  }
  CHECK(warnings.text().empty());
}

/// TORCHLOOP_RANDOM_STEPS sets how many there are, and TORCHLOOP_FIRST_SEED where they start.
auto seeds(std::uint64_t usual_count) {
  const auto asked = [](const char* name, std::uint64_t otherwise) -> std::uint64_t {
    const char* value = std::getenv(name);
    return value != nullptr ? std::stoull(value) : otherwise;
  };
  const auto first = asked("TORCHLOOP_FIRST_SEED", 0);
  std::vector<std::uint64_t> all(asked("TORCHLOOP_RANDOM_STEPS", usual_count));
  std::iota(all.begin(), all.end(), first);
  return all;
}

TEST_CASE("a random compiled step gives LibTorch's gradients and metrics") {
  for (const auto seed : seeds(120)) check_random_step(seed);
}

TEST_CASE("a random compiled run gives the ordinary result, or fails where its step has changed") {
  for (const auto seed : seeds(30)) {
    CAPTURE(seed);
    const RandomRun run(seed);
    const auto expected = run.results(/*compiles=*/false);
    const Warnings warnings;

    Tensors found;
    const auto failure = failure_of([&] { found = run.results(/*compiles=*/true); });

    if (run.changes_a_number && found.empty()) {
      CHECK_THAT(failure, ContainsSubstring("does not do the same each time"));
      continue;
    }
    REQUIRE(failure == "(no failure)");
    CHECK(distance(found, expected) < 1e-7);
    if (run.extra != RandomRun::Extra::trained_weight)
      CHECK_THAT(warnings.text(), !ContainsSubstring("runs as usual"));
  }
}

TEST_CASE("the kernels' functions are right to the last bits, and at the edges") {
  const Vectors vectors(GENERATE(0U, 1U, 2U));
  const auto dtype = GENERATE(torch::kFloat, torch::kDouble);
  const auto sizes =
      torch::cat({torch::logspace(-30, 3, 2000, 10, dtype), torch::linspace(0, 100, 999, dtype),
                  torch::tensor({0., double{INFINITY}, double{NAN}}, dtype)});
  const auto x = torch::cat({sizes, -sizes});
  const auto functions = [](const Tensor& of) {
    return Tensors{of.exp(),
                   of.tanh(),
                   of.sigmoid(),
                   of.sqrt(),
                   of.log(),
                   of.abs(),
                   of.relu(),
                   of.sgn(),
                   of.clamp(-1, 1),
                   torch::minimum(of, -of),
                   torch::leaky_relu(of, 0.5)};
  };
  Tensors found;
  const auto plan = plans_in([&] {
    const auto step = [&](tl::Step&, const tl::Batch& batch) { found = functions(batch.input); };
    tl::Trainer(tl::Runtime({.device = "cpu"}), tl::compiled(step)).step({x});
  });
  CHECK_THAT(plan, ContainsSubstring("fused") && !ContainsSubstring("LibTorch:"));
  const auto expected = functions(x);
  for (std::size_t i = 0; i < expected.size(); ++i) {
    CAPTURE(i);
    CHECK(torch::allclose(found[i], expected[i], dtype == torch::kFloat ? 6e-7 : 1.2e-15,
                          dtype == torch::kFloat ? 1e-38 : 1e-308, /*equal_nan=*/true));
  }
}

TEST_CASE("compiled attention gives LibTorch's values and gradients") {
  const Vectors vectors(GENERATE(0U, 1U, 2U));
  const auto [queries, keys, width, causal] =
      GENERATE(std::tuple(1, 1, 1, false), std::tuple(70, 131, 8, false),
               std::tuple(33, 64, 13, false), std::tuple(9, 9, 4, true));
  torch::manual_seed(0);
  const auto heads = [&, columns = width](int length) {
    return torch::randn({2, length, 3, columns}).mul(2).transpose(1, 2);
  };
  const auto attend = [masked = causal](const Tensors& given) {
    const Tensors inputs{given[0].detach().requires_grad_(), given[1].detach().requires_grad_(),
                         given[2].detach().requires_grad_()};
    const auto output =
        torch::scaled_dot_product_attention(inputs[0], inputs[1], inputs[2], {}, 0, masked);
    auto results = torch::autograd::grad({output.sin().sum()}, inputs);
    results.push_back(output.detach());
    return results;
  };
  const Tensors batch{heads(queries), heads(keys), heads(keys)};
  Tensors found;
  tl::Trainer<Tensors>(
      tl::Runtime({.device = "cpu"}),
      tl::compiled([&](tl::Step&, const Tensors& given) { found = attend(given); }))
      .step(batch);
  CHECK(distance(found, attend(batch)) < 1e-4);
}

TEST_CASE("a compiled step's update is the stock optimizer's") {
  const Vectors vectors(GENERATE(0U, 1U, 2U));
  const int kind = GENERATE(range(0, 6));
  const auto batches = split(small_data(24, torch::kDouble), {8, 8, 8});
  auto plain = small_net(torch::kDouble);
  const tl::Runtime rt({.device = "cpu"});
  const auto net = rt.model("net", small_net(torch::kDouble));
  namespace optim = torch::optim;
  const auto parameters = plain->parameters();
  std::unique_ptr<optim::Optimizer> stock;
  const auto opt = [&] {
    if (kind < 2) {
      stock = std::make_unique<optim::Adam>(
          parameters, optim::AdamOptions(0.01).weight_decay(0.1).amsgrad(kind == 1));
      return rt.optimizer<tl::Adam>("opt", net,
                                    {.lr = 0.01, .weight_decay = 0.1, .amsgrad = kind == 1});
    }
    if (kind == 2) {
      stock =
          std::make_unique<optim::AdamW>(parameters, optim::AdamWOptions(0.01).weight_decay(0.1));
      return rt.optimizer<tl::AdamW>("opt", net, {.lr = 0.01, .weight_decay = 0.1});
    }
    const tl::SGDOptions options{0.1, kind > 3 ? 0.9 : 0, kind == 4 ? 0.2 : 0, 0.1, kind == 5};
    stock = std::make_unique<optim::SGD>(parameters, optim::SGDOptions(0.1)
                                                         .momentum(options.momentum)
                                                         .dampening(options.dampening)
                                                         .weight_decay(0.1)
                                                         .nesterov(options.nesterov));
    return rt.optimizer<tl::SGD>("opt", net, options);
  }();
  plain_loop(plain, *stock, batches, 4);
  tl::Trainer(rt, tl::compiled(tl::supervised(net, opt, tl::cross_entropy)))
      .fit(batches, {.epochs = 4});
  CHECK(distance(*net, *plain) < 1e-12);
}

}}  // namespace testing
