// What `supervised` weights each loss and metric by.

#include "tests/support/random_loss.hpp"
#include "tests/support/recorded.hpp"

namespace testing {
namespace {

/// A model whose output is its input, and which has something to train.
struct Passing : nn::Module {
  Tensor forward(const Tensor& input) const { return input + shift; }
  Tensor shift = register_parameter("shift", torch::zeros({}));
};

template <class... Functions>
tl::History evaluated(torch::Device device, const Rows& data, Functions... functions) {
  const tl::Runtime rt({.device = device});
  const auto net = rt.model("net", Passing());
  return tl::Trainer(rt, tl::supervised(net, rt.optimizer<tl::SGD>("opt", net), functions...))
      .evaluate(data);
}

tl::Batch padded_data(std::int64_t samples) {
  auto data = small_data(samples);
  data.target.masked_fill_(data.input.select(1, 3) > 0.3, -100);
  return data;
}

}  // namespace

TEST_CASE("a random loss with padding, split at random, gives one plain pass over the whole",
          "[device]") {
  const auto device = each_device();
  const Warnings warnings;
  for (unsigned seed = 0; seed < 210; ++seed) {
    CAPTURE(seed);
    RandomLoss problem(seed, /*alike=*/false);
    const tl::Runtime rt({.device = device});
    tl::Trainer trainer(rt, problem.step(rt));
    CHECK(
        trainer.evaluate(problem.batches, {.micro_batch = problem.draw(0, 3)}).last("valid/loss") ==
        Approx(problem.loss()).epsilon(1e-10));
    CHECK(problem.error(trainer.fit(problem.batches,
                                    {.accumulate = problem.draw(std::ssize(problem.batches), 5),
                                     .micro_batch = problem.draw(0, 3)})) < 1e-10);
  }
  CHECK(warnings.text().empty());
}

TEST_CASE("a padded validation has the same loss and accuracy at any batch size", "[device]") {
  const auto device = each_device();
  torch::manual_seed(0);
  const tl::Batch data{torch::randn({8, 4}), torch::tensor({0, -100, -100, -100, 1, 2, 3, 0})};
  const auto history = evaluated(device, rows(data, {.batch_size = GENERATE(8, 4, 2, 1)}),
                                 tl::cross_entropy, tl::top_k(4));
  CHECK(history.last("valid/loss") ==
        Approx(torch::cross_entropy_loss(data.input, data.target).item<double>()));
  CHECK(history.last("valid/top4_accuracy") == 1);
}

TEST_CASE("accuracy leaves out the targets that are no class", "[device]") {
  const auto device = each_device();
  const auto scores = torch::eye(4).to(device),
             target = torch::tensor({0, -100, 2, GENERATE(-100, -1, 255)}).to(device);
  CHECK(tl::accuracy(scores, target).item<double>() == 1);
  CHECK(tl::top_k(2)(scores, target).item<double>() == 1);
}

TEST_CASE("LibTorch's other loss modules count by what they divide by") {
  torch::manual_seed(0);
  const Batches batches{{torch::rand({1, 7}), torch::rand({1, 7})},
                        {torch::rand({3, 2}), torch::rand({3, 2})}};
  const auto check = [&](auto loss, double first, double second) {
    const tl::Runtime rt({.device = "cpu"});
    const auto net = rt.model("net", Passing());
    const auto value = [&](const tl::Batch& batch) {
      return loss(batch.input, batch.target).template item<double>();
    };
    CHECK(tl::Trainer(rt, tl::supervised(net, rt.optimizer<tl::SGD>("opt", net), loss))
              .evaluate(batches)
              .last("valid/loss") ==
          Approx((first * value(batches[0]) + second * value(batches[1])) / (first + second)));
  };
  check(nn::HuberLoss(), 7, 6);
  check(nn::BCELoss(), 7, 6);
  check(nn::KLDivLoss(nn::KLDivLossOptions().reduction(torch::kBatchMean)), 1, 3);
  check(nn::MultiLabelSoftMarginLoss(), 1, 3);
}

TEST_CASE("a function of one's own says what it divides by, or is refused on padding", "[device]") {
  const auto device = each_device();
  const auto data = padded_data(30);
  const auto plain = [](const Tensor& output, const Tensor& target) {
    return torch::cross_entropy_loss(output, target);
  };
  const auto telling = [&](const Tensor& output, const Tensor& target) {
    return tl::WeightedMean{plain(output, target), (target >= 0).sum()};
  };
  const Warnings warnings;
  const auto history =
      evaluated(device, rows(data, {.batch_size = 2}), telling, tl::named("again", telling));
  CHECK(history.last("valid/loss") == Approx(plain(data.input, data.target).item<double>()));
  CHECK(history.last("valid/again") == history.last("valid/loss"));
  evaluated(device, rows(small_data(30), {.batch_size = 7}), plain);
  CHECK(warnings.count() == 0);
  CHECK_FAILS(evaluated(device, rows(data, {.batch_size = 7}), plain), "tl::WeightedMean");
  CHECK_FAILS(evaluated(device, rows(data, {.batch_size = 7}), telling, tl::named("own", plain)),
              "since own is");
}

TEST_CASE("label smoothing with a class of weight 0 is refused where an update has parts") {
  const Usual usual;
  const nn::CrossEntropyLoss loss(
      nn::CrossEntropyLossOptions().weight(torch::arange(3.)).label_smoothing(0.1));
  tl::Trainer trainer(usual.rt, tl::supervised(usual.net, usual.opt, loss));
  const Batches data(2, small_data(20));
  CHECK_FAILS(trainer.fit(data, {.micro_batch = 2}), "label smoothing");
  CHECK_FAILS(trainer.fit(data, {.accumulate = 2}), "label smoothing");
  trainer.fit(data);
  CHECK(usual.opt.updates() == 2);
}

TEST_CASE("an update that is all padding is left out, or is a failure", "[device]") {
  const auto device = each_device();
  const auto accumulate = GENERATE(1, 2);
  Usual usual({.device = device});
  auto padding = small_data(4);
  padding.target.fill_(-100);
  const auto fit = [&] { usual.trainer.fit(Batches(2, padding), {.accumulate = accumulate}); };
  CHECK_THAT(failure_of(fit), ContainsSubstring(device.is_cpu() ? "no failure" : "were padding"));
  if (device.is_cpu()) CHECK(distance(*usual.net, *small_net()) == 0);
}

TEST_CASE("where all rows count alike, supervised has the bits of a step that counts rows",
          "[device]") {
  const auto device = each_device();
  const auto dtype = GENERATE(torch::kFloat, torch::kDouble);
  const auto micro_batch = GENERATE(0, 3);
  const auto train = [&](bool by_rows, const auto& loss, const auto& metric, const Tensor& target) {
    const tl::Runtime rt({.device = device, .seed = 0});
    const auto net = rt.model("net", nn::Conv1d(4, 3, 1));
    net->to(dtype);
    const auto opt = rt.optimizer<tl::Adam>("opt", net, {.lr = 0.1});
    const StepFunction plain = [&](tl::Step& step, const tl::Batch& batch) {
      const auto output = net(batch.input);
      step.minimize(opt, loss(output, batch.target));
      step.mean("loss", loss(output, batch.target));
      step.mean(metric.name, metric(output, batch.target));
    };
    const auto history =
        tl::Trainer(rt, by_rows ? plain : tl::supervised(net, opt, loss, metric))
            .fit(rows({torch::randn({40, 4, 7}, dtype), target}, {.batch_size = 7}),
                 {.accumulate = 2, .micro_batch = micro_batch});
    return std::pair(history, weights(*net));
  };
  const auto compare = [&](const auto&... given) {
    const auto found = train(false, given...), expected = train(true, given...);
    CHECK(found.first == expected.first);
    CHECK(distance(found.second, expected.second) == 0);
  };
  compare(tl::cross_entropy, tl::accuracy, torch::randint(3, {40, 7}));
  compare(tl::mse, tl::mae, torch::randn({40, 3, 7}, dtype));
}

TEST_CASE("padding and clipping add no wait for the device, and a captured step counts alike") {
  needs_simulated();
  const auto accumulate = GENERATE(1, 3);
  const auto train = [&](torch::Device device, bool capture, std::int64_t samples) {
    const tl::Runtime rt({.device = device});
    const auto net = rt.model("net", small_net());
    const auto opt = rt.optimizer<tl::SGD>("opt", net, {.lr = 0.5});
    opt.clip_norm(0.2);
    const StepFunction step = tl::supervised(net, opt, tl::cross_entropy, tl::accuracy);
    const simulated::Counting counting;
    const auto history =
        tl::Trainer(rt, capture ? recorded(step) : step)
            .fit(rows(padded_data(samples), {.batch_size = 10}), {.accumulate = accumulate});
    const auto waits = counting->waits;
    return std::tuple(waits, history.last("train/loss"), weights(*net));
  };
  const auto [none, loss, trained] = train(torch::kCPU, false, 300);
  for (const bool capture : {false, true}) {
    const auto [waits, found_loss, found] = train(simulated::device(), capture, 300);
    CHECK(waits == std::get<0>(train(simulated::device(), capture, 150)));
    CHECK(found_loss == Approx(loss));
    CHECK(distance(found, trained) < 1e-5);
  }
}

TEST_CASE("means of sequences of several lengths resume inside an epoch") {
  const Folder folder;
  const auto run = [&](const std::string& name, std::int64_t crash) {
    torch::manual_seed(0);
    Batches batches;
    for (const int length : {3, 7, 5, 2})
      batches.push_back({torch::randn({2, length}), torch::randn({2, length})});
    const tl::Runtime rt({.device = "cpu"});
    const auto net = rt.model("net", Passing());
    tl::Trainer trainer(rt, tl::supervised(net, rt.optimizer<tl::SGD>("opt", net), tl::mse));
    trainer.add(
        tl::Checkpointing({.directory = folder / name, .every_updates = 1, .resume = true}));
    trainer.add(crash_at(crash));
    return trainer.fit(batches);
  };
  CHECK_THROWS_AS(run("broken", 3), std::domain_error);
  CHECK(run("broken", 0) == run("whole", 0));
}

}  // namespace testing
