// Compiled steps and their kernels, against what LibTorch computes.

#include <catch2/generators/catch_generators_range.hpp>
#include <cfenv>
#include <torchloop/compiled.hpp>
#include <torchloop/executors/cpu/lane_targets.hpp>
#include <torchloop/predictor.hpp>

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
  for (const auto seed : seeds(150)) check_random_step(seed);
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

/// While it lives, an invalid operation, a division by zero or an overflow ends the program.
class Traps {
 public:
  Traps() { feenableexcept(FE_INVALID | FE_DIVBYZERO | FE_OVERFLOW); }
  ~Traps() { fedisableexcept(FE_ALL_EXCEPT); }
  Traps(const Traps&) = delete;
  Traps& operator=(const Traps&) = delete;
};

/// What a plan of `function` gives for `inputs`, under traps. It is recorded on `plain` ones, and
/// may leave nothing to LibTorch but the operators in `left`.
Tensors by_plan(const std::function<Tensors(const Tensors&)>& function, const Tensors& plain,
                const Tensors& inputs, const std::string& left = "none") {
  Tensors found;
  std::istringstream plan(plans_in([&] {
    const tl::Predictor predictor(
        [&](const Tensors& given) {
          const torch::AutoGradMode with_gradients(true);
          Tensors unbatched, results;
          for (const auto& one : given) unbatched.push_back(one[0]);
          for (const auto& one : function(unbatched)) results.push_back(one.detach().unsqueeze(0));
          return results;
        },
        tl::detail::map_tensors(plain, [](const Tensor& one) { return one.unsqueeze(0); }));
    predictor(plain);
    const Traps traps;
    found = predictor(inputs);
  }));
  for (std::string line; std::getline(plan, line);) {
    if (line.starts_with("  LibTorch"))
      CHECK_THAT(line, Catch::Matchers::Matches("  LibTorch: aten::(" + left + "),.*"));
  }
  return found;
}

void check_close(const Tensors& found, const Tensors& expected, double tolerance) {
  REQUIRE(found.size() == expected.size());
  for (std::size_t i = 0; i < expected.size(); ++i) {
    CAPTURE(i, (found[i].to(torch::kDouble) - expected[i].to(torch::kDouble))
                   .nan_to_num(0, 0, 0)
                   .abs()
                   .max()
                   .item<double>());
    CHECK(torch::allclose(found[i], expected[i], tolerance, tolerance, /*equal_nan=*/true));
  }
}

TEST_CASE("each kernel gives LibTorch's values and gradients, with NaNs, infinities and traps") {
  const Vectors vectors(GENERATE(0U, 1U, 2U));
  const auto dtype = GENERATE(torch::kFloat, torch::kDouble);
  const auto [rows, columns] = GENERATE(std::pair(1, 37), std::pair(3, 5), std::pair(67, 19));
  torch::manual_seed(0);
  const Tensors plain{torch::randn({rows, columns}, dtype) * 3,
                      torch::randn({rows, columns}, dtype), torch::randint(columns, {rows}),
                      torch::randn({columns}, dtype)};
  auto odd = plain;
  odd[0] = plain[0].clone();
  odd[0][0][GENERATE(0, 4)] = GENERATE(double{NAN}, double{INFINITY}, -double{INFINITY}, 0., 3e4);
  const auto function = [](const Tensors& given) {
    const auto x = given[0].detach().requires_grad_(), weight = given[3].detach().requires_grad_();
    const auto &other = given[1], &classes = given[2];
    // LibTorch's own GELU of an infinity depends on the processor.
    const auto finite = x.clamp(-1e5, 1e5);
    Tensors results{x.sin(),
                    x.cos(),
                    x.log1p(),
                    x.clamp_max(50).expm1(),
                    x.erf(),
                    torch::gelu(finite),
                    torch::gelu(finite, "tanh"),
                    torch::elu(finite),
                    torch::softplus(x),
                    torch::minimum(x, other),
                    torch::where(x > other, x, other * 2),
                    x.softmax(1),
                    x.log_softmax(1),
                    x.gather(1, classes.unsqueeze(1)),
                    torch::layer_norm(finite, weight.sizes(), weight, weight * 2),
                    torch::cross_entropy_loss(x, classes),
                    torch::huber_loss(finite, other),
                    torch::smooth_l1_loss(finite, other),
                    torch::l1_loss(x, other),
                    torch::binary_cross_entropy_with_logits(finite, other.sigmoid()),
                    x.amax(1)};
    for (const auto& one : Tensors(results)) {
      for (const auto& slope : torch::autograd::grad({(one * 0.5).sum()}, {x, weight}, {}, true,
                                                     false, /*allow_unused=*/true)) {
        if (slope.defined()) results.push_back(slope);
      }
    }
    results.insert(results.end(), {x.argmax(1), x.argmin(1), x <= other, tl::accuracy(x, classes)});
    return results;
  };
  CAPTURE(rows, dtype, odd[0][0]);
  // The gradient of amax counts its ties as integers.
  check_close(by_plan(function, plain, odd, "sum|sgn"), function(odd),
              dtype == torch::kFloat ? 3e-5 : 1e-12);
}

TEST_CASE("a compiled loss, gather or embedding refuses an index that is out of range") {
  const auto kind = GENERATE(0, 1, 2);
  const tl::Predictor predictor(
      [&](const Tensor& x, const Tensor& index) {
        return kind == 0   ? torch::nll_loss(x, index, {}, at::Reduction::None)
               : kind == 1 ? x.gather(1, index.unsqueeze(1))
                           : torch::embedding(x, index);
      },
      {torch::ones({5, 5}), torch::arange(5)});
  predictor(torch::ones({5, 5}), torch::arange(5));
  CHECK_THROWS_WITH(predictor(torch::ones({5, 5}), torch::arange(5) + GENERATE(-1, 1)),
                    ContainsSubstring("out of"));
}

TEST_CASE("compiled dropout draws LibTorch's masks, and leaves its generator as LibTorch does") {
  const Vectors vectors(GENERATE(0U, 1U, 2U));
  const auto x = torch::ones({GENERATE(1, 37, 312, 2501)}, GENERATE(torch::kFloat, torch::kDouble));
  const auto dropped = [](const Tensor& of) {
    return torch::dropout(of, 0.3, true) + torch::dropout(of, 0.99, true);
  };
  Tensors found, expected;
  Tensor latest;
  tl::Trainer trainer(
      tl::Runtime({.device = "cpu"}),
      tl::compiled([&](tl::Step&, const tl::Batch& batch) { latest = dropped(batch.input); }));
  for (auto* results : {&found, &expected}) {
    torch::manual_seed(1);
    for (int i = 0; i < 10; ++i) {
      if (results == &found) trainer.step({x});
      results->insert(results->end(),
                      {results == &found ? latest.clone() : dropped(x), torch::rand({1})});
    }
  }
  CHECK(distance(found, expected) < 1e-4);
}

TEST_CASE("compiled comparisons of large integers are exact") {
  const auto large = torch::tensor({std::int64_t{1} << 60, std::int64_t{3}}),
             next = torch::tensor({(std::int64_t{1} << 60) + 1, std::int64_t{3}});
  const auto function = [](const Tensors& of) {
    return Tensors{of[0] == of[1], of[0] < of[1], of[0].clamp(0, 9) == of[1], of[1] - of[0],
                   of[1].clamp_min(0)};
  };
  CHECK(std::ranges::equal(by_plan(function, {large, next}, {large, next}, ".*"),
                           function({large, next}), torch::equal));
}

TEST_CASE("a random compiled convolutional net gives LibTorch's values, gradients and statistics") {
  const auto seed = GENERATE(range(0U, 36U));
  const Vectors vectors(seed % 3);
  std::mt19937 dice(seed);
  const auto one_of = [&](const std::vector<std::int64_t>& all) {
    return all[dice() % all.size()];
  };
  torch::manual_seed(seed);
  const auto channels = one_of({4, 16, 20, 36}), inputs = one_of({1, 3});
  Tensors given{torch::randn({one_of({1, 3}), inputs, one_of({12, 17}), 15}),
                torch::randn({channels, inputs, 3, 3}) / 3,
                torch::randn({channels, channels, 1, 1}) / 4, torch::randn({channels}),
                torch::randn({channels})};
  const std::array kinds{dice() % 9, dice() % 9, dice() % 9, dice() % 9};
  const auto window = one_of({2, 3}), stride = one_of({1, 2}), groups = one_of({1, 4});
  const auto function = [&](Tensors leaves) {
    for (auto& leaf : leaves) leaf = leaf.detach().requires_grad_();
    const auto mean = torch::zeros({channels}), variance = torch::ones({channels});
    auto x = torch::conv2d(leaves[0], leaves[1], leaves[3], 1, 1), skipped = x;
    for (const auto kind : kinds) {
      const auto pooled = [&](const Tensor& of) {
        return torch::max_pool2d(of, window, stride, 1, 1, /*ceil_mode=*/seed % 2 == 0);
      };
      if (kind == 0) x = pooled(x.relu());
      if (kind == 1) x = pooled(x);
      if (kind == 2) x = torch::silu(torch::group_norm(x, groups, leaves[4], leaves[3]));
      if (kind == 3 || kind == 4)
        x = torch::batch_norm(x, leaves[4], kind == 3 ? leaves[3] : Tensor(), mean.clone().zero_(),
                              variance.clone(), true, 0.1, 1e-3, false)
                .relu_();
      if (kind == 5) x = torch::batch_norm(x, {}, {}, mean, variance, true, 0.3, 1e-3, false);
      if (kind == 6)
        x = x.flatten(2).transpose(1, 2).softmax(1).transpose(1, 2).reshape(x.sizes()) + x;
      if (kind == 7)
        x = torch::cat(
            {x.slice(1, 1), torch::upsample_nearest2d(skipped, x.sizes().slice(2)).slice(1, 0, 1)},
            1);
      x = torch::conv2d(x, leaves[2]);
    }
    const auto loss = x.flatten(1).sin().mean() + x.mean({2, 3}).square().mean();
    auto results = torch::autograd::grad({loss}, leaves, {}, false, false, /*allow_unused=*/true);
    std::erase_if(results, [](const Tensor& slope) { return !slope.defined(); });
    results.insert(results.end(), {loss, mean, variance});
    return results;
  };
  CAPTURE(seed, kinds, channels);
  for (const bool is_odd : {false, true}) {
    if (is_odd) given[0][0][0][1][1] = NAN;
    Tensors found;
    const auto step = [&](tl::Step&, const tl::Batch& batch) {
      found =
          tl::detail::map_tensors(function({batch.input, given[1], given[2], given[3], given[4]}),
                                  std::mem_fn(&Tensor::detach));
    };
    const auto plan = plans_in(
        [&] { tl::Trainer(tl::Runtime({.device = "cpu"}), tl::compiled(step)).step({given[0]}); });
    CAPTURE(plan, is_odd);
    if (channels >= 16 && kinds[0] != 1 && kinds[0] < 5 && std::ranges::count(kinds, 7) == 0)
      CHECK_THAT(plan, ContainsSubstring("with its activation"));
    const auto expected = function(given);
    // Where a NaN goes in a convolution's gradient depends on the layout.
    if (is_odd) CHECK(found[found.size() - 3].isnan().item<bool>());
    else check_close(found, expected, 2e-3);
  }
}

TEST_CASE("compiled attention gives LibTorch's values and gradients") {
  const Vectors vectors(GENERATE(0U, 1U, 2U));
  const auto [queries, keys, width, causal] = GENERATE(
      std::tuple(1, 1, 1, false), std::tuple(70, 131, 8, false), std::tuple(33, 64, 13, false),
      std::tuple(9, 9, 4, true), std::tuple(150, 150, 24, true), std::tuple(45, 100, 33, true),
      std::tuple(100, 45, 16, true));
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
