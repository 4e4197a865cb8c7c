#include <random>

#include "tests/support/testing.hpp"

namespace testing {

TEST_CASE("any split into accumulated batches and slices gives the whole batch's update",
          "[device]") {
  const auto device = each_device();
  for (unsigned seed = 0; seed < 25; ++seed) {
    std::mt19937 random(seed);
    std::vector<std::int64_t> sizes(1 + random() % 5);
    for (auto& size : sizes) size = 1 + static_cast<std::int64_t>(random() % 20);
    const auto micro_batch = static_cast<std::int64_t>(random() % 6);
    CAPTURE(seed, sizes, micro_batch);
    const auto data =
        small_data(std::accumulate(sizes.begin(), sizes.end(), std::int64_t{0}), torch::kDouble);
    auto expected = small_net(torch::kDouble);
    const auto loss =
        torch::cross_entropy_loss(expected->forward(data.input), data.target).item<double>();
    torch::optim::SGD stock(expected->parameters(), 0.5);
    plain_loop(expected, stock, {data}, 2);

    const tl::Runtime rt({.device = device});
    const auto net = rt.model("net", small_net(torch::kDouble));
    tl::Trainer trainer(
        rt, tl::supervised(net, rt.optimizer<tl::SGD>("opt", net, {.lr = 0.5}), tl::cross_entropy));
    const auto history =
        trainer.fit(split(data, sizes),
                    {.epochs = 2, .accumulate = std::ssize(sizes), .micro_batch = micro_batch});
    CHECK(distance(*net, *expected) < 1e-13);
    CHECK(history.series("train/loss")[0] == Approx(loss).epsilon(1e-13));
  }
}

TEST_CASE("batches of 3 and of 29 tokens give the gradient of 32", "[device]") {
  const OneWeight one({.device = each_device()});
  const int as_tensor = GENERATE(0, 1, 2, 3);  // a bit for each batch
  int batch_number = 0;
  tl::Trainer trainer(one.rt, [&](tl::Step& step, const tl::Batch& batch) {
    const auto loss = (one.weight * batch.input).mean();
    if ((as_tensor >> batch_number++ & 1) != 0) {
      step.minimize(one.opt, loss, {.weight = batch.target.sum()});
    } else {
      step.minimize(one.opt, loss, {.weight = batch.target.sum().item<int>()});
    }
  });
  trainer.fit(Batches{{torch::full({1}, 10.), torch::tensor({3})},
                      {torch::full({1}, 2.), torch::tensor({29})}},
              {.accumulate = 2});
  CHECK(one.value() == Approx(-(3 * 10 + 29 * 2) / 32.));
}

TEST_CASE("5 equal batches under accumulate 4 make two updates of one gradient each") {
  const OneWeight one;
  tl::Trainer trainer(one.rt, one.step());
  if (GENERATE(true, false)) trainer.fit(Batches(5, filled(2, 3)), {.accumulate = 4});
  else trainer.fit(rows(filled(10, 3), {.batch_size = 2}), {.accumulate = 4});
  CHECK(one.opt.updates() == 2);
  CHECK(one.value() == Approx(-6));
}

TEST_CASE("a batch of weight 0 adds nothing, even where its loss is NaN", "[device]") {
  const OneWeight one({.device = each_device()});
  tl::Trainer trainer(one.rt, [&](tl::Step& step, const tl::Batch& batch) {
    const auto count = batch.target.sum();
    const auto loss = (one.weight * batch.input).sum() / count;
    step.minimize(one.opt, loss, {.weight = count});
    step.mean("loss", batch.input.sum() / count, count);
  });
  const tl::Batch padding{torch::zeros({1}), torch::tensor({0})};
  const tl::Batch real{torch::full({1}, 8.), torch::tensor({2})};
  const auto history =
      trainer.fit(Batches{padding, real, real, padding, padding, padding}, {.accumulate = 2});
  CHECK(one.value() == Approx(-8));
  CHECK(one.opt.updates() == 2);
  CHECK(history.last("train/loss") == 4);
  CHECK_FAILS(one.opt.backward(one.weight * 1, {.weight = -1}), "weight");
}

TEST_CASE("the critic's update holds none of the generator's gradient") {
  const OneWeight generator;
  const auto critic = torch::full({}, 3., torch::requires_grad());
  const auto critic_opt = generator.rt.optimizer<tl::SGD>("critic", critic, {.lr = 1});
  tl::Trainer trainer(generator.rt, [&](tl::Step& step, const tl::Batch&) {
    step.minimize(generator.opt, (generator.weight + 5) * critic);
    step.minimize(critic_opt, 0.5 * critic + 7 * generator.weight);
  });
  trainer.step(filled(1, 0));
  CHECK(generator.value() == -3);
  CHECK(critic.item<double>() == 2.5);
}

TEST_CASE("two optimizers of one parameter each update with their own gradient") {
  const OneWeight one;
  const auto other = one.rt.optimizer<tl::SGD>("other", one.weight, {.lr = 100});
  one.opt.backward(one.weight * 1);
  other.backward(one.weight * 2);
  one.opt.backward(one.weight * 5);
  one.opt.step();
  CHECK(one.value() == -3);
  other.step();
  CHECK(one.value() == -203);
}

TEST_CASE("a loop of one's own equals the plain loop", "[device]") {
  const auto data = small_data(29);
  auto expected = small_net();
  torch::optim::AdamW stock(expected->parameters(), 0.01);
  plain_loop(expected, stock, split(data, {8, 8, 8, 5}));

  const Usual usual({.device = each_device()});
  tl::Accumulator<2> totals;
  for (auto [x, y] : usual.rt.batches(rows(data, {.batch_size = 8}))) {
    usual.opt.backward(tl::cross_entropy(usual.net(x), y));
    usual.opt.step();
    totals.add((y == 0).sum(), y.numel());
  }
  CHECK(distance(*usual.net, *expected) < 1e-6);
  CHECK(usual.rt.sum(totals)[0] == (data.target == 0).sum().item<double>());
  CHECK(totals[1] == 29);
}

TEST_CASE("a loss that is not one number with a gradient is refused") {
  const OneWeight one;
  CHECK_FAILS(one.opt.backward(one.weight * torch::ones({2})), "shape [2]");
  CHECK_FAILS(one.opt.backward(torch::ones({})), "no gradient");
  CHECK_FAILS(one.opt.step(), "no backward");
}

TEST_CASE("auto_micro_batch finishes in a third of the memory, with the unsplit run's result") {
  needs_simulated();
  const auto train = [](std::int64_t micro_batch, std::int64_t bytes) {
    const simulated::Counting counting;
    const auto others = simulated::used_bytes();
    if (bytes > 0) counting->byte_limit = others + bytes;
    torch::manual_seed(1);
    Usual usual({.device = simulated::device()},
                nn::Sequential{nn::Linear(4, 200), nn::Tanh(), nn::Linear(200, 3)});
    // The second batch of an update is the first that does not fit.
    const auto batches = split(small_data(1400), {20, 600, 600, 180});
    const auto history = usual.trainer.fit(
        batches, batches, {.epochs = 2, .accumulate = 2, .micro_batch = micro_batch});
    CHECK(usual.opt.updates() == 4);
    return std::tuple{weights(*usual.net), history, counting->peak_bytes - others};
  };
  const auto [expected, expected_history, needed] = train(0, 0);
  CHECK_THROWS_AS(train(0, needed / 3), c10::OutOfMemoryError);
  const auto [found, history, peak] = train(tl::auto_micro_batch, needed / 3);
  CHECK(distance(found, expected) < 1e-5);
  for (const auto& name : expected_history.names()) {
    CHECK(history.last(name) == Approx(expected_history.last(name)));
  }
  CHECK_THROWS_AS(train(tl::auto_micro_batch, 40'000), c10::OutOfMemoryError);
}

TEST_CASE("memory is flat between update 10,000 and update 100,000", "[slow]") {
#ifdef __SANITIZE_ADDRESS__
  SKIP("ASan holds on to freed memory");
#endif
  const OneWeight one;
  tl::Trainer trainer(one.rt, one.step());
  std::vector<double> megabytes;
  trainer.add(Hooks([&](tl::Run& run) {
    if (run.updates() == 10'000 || run.updates() == 100'000) {
      megabytes.push_back(resident_megabytes());
    }
  }));
  trainer.add(tl::WeightAverage());
  trainer.add(tl::StopOnNonFinite());
  trainer.fit(rows(filled(1000, 1), {.shuffle = true}), {.updates = 100'000});
  CHECK(megabytes.at(1) - megabytes.at(0) < 1);
}

}  // namespace testing
