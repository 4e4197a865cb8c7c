#include <thread>
#include <torchloop/compiled.hpp>
#include <torchloop/predictor.hpp>

#include "tests/support/random_step.hpp"

namespace testing { namespace {

nn::Sequential with_modes() {
  torch::manual_seed(0);
  return nn::Sequential{nn::Linear(3, 20), nn::BatchNorm1d(20), nn::Tanh(), nn::Dropout(),
                        nn::Linear(20, 2)};
}

TEST_CASE("a predictor evaluates, follows the weights, and leaves the modes alone", "[device]") {
  const tl::Runtime rt({.device = each_device()});
  const auto net = rt.model("net", with_modes());
  const auto opt = rt.optimizer<tl::Adam>("opt", net, {.lr = 0.1});
  tl::Trainer trainer(rt, tl::compiled(tl::supervised(net, opt, tl::mse)));
  const auto example = torch::zeros({1, 3}, rt.device());
  const auto predictor = GENERATE(false, true)
                             ? tl::Predictor(net, {example[0]})
                             : tl::Predictor([=](const Tensor& x) { return net(x); }, {example});
  for (const std::int64_t rows : {1, 9, 1, 70, 3, 9, 9, 9, 9, 9}) {
    trainer.step({torch::randn({8, 3}), torch::randn({8, 2})});
    if (rows == 3) net->parameters()[0].set_data(net->parameters()[0].detach() * 2);
    const auto x = torch::randn({rows, 3}), plain = torch::empty({rows, 2});
    const auto found = predictor(x);
    predictor(std::span(x.data_ptr<float>(), x.nbytes() / 4),
              std::span(plain.data_ptr<float>(), plain.nbytes() / 4));
    CHECK(net->is_training());
    const auto scope = rt.evaluating();
    const auto expected = net(x.to(rt.device())).cpu();
    CHECK(found.device() == rt.device());
    CHECK(distance({found.cpu(), plain, predictor(x[0]).cpu()}, {expected, expected, expected[0]}) <
          1e-4);
  }
}

TEST_CASE("a predictor follows a layer that is replaced") {
  struct Headed : nn::Module {
    Tensor forward(const Tensor& x) { return head(x); }
    nn::Linear head = register_module("head", nn::Linear(3, 2));
  } net;
  const auto x = torch::randn({5, 3});
  const tl::Predictor predictor(net, {x});
  for (int round = 0; round < 3; ++round) {
    for (int call = 0; call < 3; ++call) CHECK(distance({predictor(x)}, {net.forward(x)}) < 1e-6);
    net.head = net.replace_module("head", nn::Linear(3, 2));
  }
}

TEST_CASE("a random net's predictor gives LibTorch's outputs for a few rows") {
  const auto seed = GENERATE(range(0U, 60U));
  RandomNet net(seed, seed % 2 == 0 ? torch::kFloat : torch::kDouble, /*most_rows=*/1 + seed % 4);
  const auto x =
      torch::randn({net.rows, net.columns}, seed % 2 == 0 ? torch::kFloat : torch::kDouble);
  net.eval();
  const auto with_gradients = [&](const Tensor& of) {
    const torch::AutoGradMode some_need_them(true);
    return net.forward(of).detach();
  };
  CAPTURE(seed);
  CHECK(torch::allclose(tl::Predictor(with_gradients, {x})(x), with_gradients(x), 1e-4, 1e-4));
}

TEST_CASE("a predictor records once, and runs as usual what reads on the host") {
  int calls = 0;
  const bool reads = GENERATE(false, true);
  const Warnings warnings;
  const tl::Predictor predictor(
      [&](const Tensor& x) {
        ++calls;
        return reads && x.sum().item<float>() > 0 ? x * 2 : x * 3;
      },
      {torch::ones({1, 2})});
  CHECK(predictor(-torch::ones({4, 2})).sum().item<float>() == -24);
  calls = 0;
  for (int i = 0; i < 5000; ++i) predictor(torch::ones({4, 2}));
  CHECK(calls == (reads ? 5000 : 0));
  CHECK(predictor(torch::ones({4, 2})).sum().item<float>() == (reads ? 16 : 24));

  const auto checking = compile_switch("check");
  const tl::Predictor changing([&](const Tensor& x) { return x * ++calls; }, {torch::ones({1, 2})});
  changing(torch::ones({1, 2}));
  CHECK_FAILS(changing(torch::ones({1, 2})), "does not do the same each time");
}

TEST_CASE("a predictor refuses what is not like its example") {
  const auto net = with_modes();
  const tl::Predictor predictor(net, {torch::zeros({2, 3})});
  std::array<float, 6> six{};
  std::array<double, 3> doubles{};
  std::array<float, 4> four{};
  CHECK_FAILS(predictor(torch::zeros({2, 4})),
              "must have 2 rows of Float[3], as the example shows, and is Float[2, 4]");
  CHECK_FAILS(predictor(torch::zeros({2, 3}, torch::kDouble)), "is Double");
  CHECK_FAILS(predictor(torch::zeros({3}), torch::zeros({3})), "has 1 inputs");
  CHECK_FAILS(predictor(std::span(four), std::span(four)), "a row of input 0 is 3 of Float");
  CHECK_FAILS(predictor(std::span(six), std::span(six)),
              "a row of output 0 is 2 of Float, and the memory for 2 rows has 6");
  CHECK_FAILS(predictor(std::span(doubles), std::span(four)), "of Double");
  CHECK_FAILS(predictor(std::span(six), std::span(std::as_const(four))), "const");
  CHECK_FAILS(tl::Predictor(net, {torch::zeros({2, 5})}), "does not run on the example");
  auto own = net;
  CHECK_FAILS(
      tl::Predictor([&](const Tensor& x) { return own->forward(x); }, {torch::zeros({2, 3})}),
      "in training mode");
  CHECK(net->named_buffers()["1.running_var"].equal(torch::ones({20})));
}

TEST_CASE("a predictor's Jacobian is the formula's, for several inputs and outputs") {
  const auto matrix = torch::randn({3, GENERATE(2, 70)});
  const tl::Predictor predictor(
      [&](const Tensor& x, const Tensor& count, const Tensor& scale) {
        return std::tuple(x.mm(matrix).tanh() * scale, count + 1, (x * count).sum(1));
      },
      {torch::ones({1, 3}), torch::ones({1, 1}, torch::kLong), torch::ones({1, 1})});
  for (const std::int64_t rows : {1, 18, 18}) {
    const auto x = torch::randn({rows, 3}), count = torch::randint(9, {rows, 1}),
               scale = torch::randn({rows, 1}), y = x.mm(matrix).tanh();
    const auto first =
        torch::cat({((1 - y * y) * scale).unsqueeze(2) * matrix.t(), y.unsqueeze(2)}, 2);
    const auto second = torch::cat({count.expand({-1, 3}), count * 0}, 1).unsqueeze(1);
    CHECK(distance({predictor.jacobian(x, count, scale)}, {torch::cat({first, second}, 1)}) < 1e-5);
  }
}

TEST_CASE("an acting thread's predictor never sees half an update") {
  const auto constant = [] {
    nn::Linear layer(nn::LinearOptions(1, 300).bias(false));
    nn::init::zeros_(layer->weight);
    return layer;
  };
  const tl::Runtime rt({.device = "cpu"});
  const auto net = rt.model("net", constant());
  const auto opt = rt.optimizer<tl::SGD>("opt", net, {.lr = 1});
  tl::Trainer trainer(rt, [=](tl::Step& step, const tl::Batch& batch) {
    step.minimize(opt, -net(batch.input).sum());
  });
  const auto& published = trainer.add(tl::PublishedWeights(net));
  bool is_whole = true;
  std::jthread actor([&, policy = tl::Predictor(constant(), {torch::ones({1, 1})}, published)] {
    std::array<float, 300> out{};
    for (float one = 1; out[0] < 300; is_whole &= std::ranges::count(out, out[0]) == 300)
      policy(std::span(&one, 1), std::span(out));
  });
  trainer.fit(Batches(300, {torch::ones({1, 1})}));
  actor.join();
  CHECK(is_whole);
}

TEST_CASE("a compiled step's validation runs from plans, and gives the ordinary values") {
  const auto run = [](bool compiles, int& evaluations) {
    const tl::Runtime rt({.device = "cpu", .seed = 0});
    const auto net = rt.model("net", with_modes());
    auto usual = tl::supervised(net, rt.optimizer<tl::SGD>("opt", net, {.lr = 0.1}),
                                tl::cross_entropy, tl::accuracy);
    const auto step = [&](tl::Step& context, const tl::Batch& batch) {
      evaluations += context.training() ? 0 : 1;
      usual(context, batch);
    };
    auto trainer = compiles ? tl::Trainer(rt, tl::compiled(step)) : tl::Trainer(rt, step);
    trainer.add(tl::WeightAverage());
    const auto data = rows({torch::randn({205, 3}), torch::randint(2, {205})}, {.batch_size = 10});
    auto values = trainer.fit(data, data, {.epochs = 12}).series("valid/loss");
    values.push_back(trainer.evaluate(data).last("valid/accuracy"));
    return torch::tensor(values);
  };
  int usual = 0, compiled = 0;
  const auto expected = run(false, usual);
  CHECK(distance({run(true, compiled)}, {expected}) < 1e-4);
  CHECK(compiled < usual / 4);
}

}}  // namespace testing
