#include "tests/support/testing.hpp"

namespace testing {
namespace {

struct Named {
  Tensor values;
  std::optional<Tensor> mask;
  std::string tag;
  auto tensors() { return std::tie(values, mask); }
};

}  // namespace

TEST_CASE("fit takes a Loader, LibTorch's loaders and a plain range alike") {
  const auto data = small_data(20);
  auto expected = small_net();
  torch::optim::AdamW stock(expected->parameters(), 0.01);
  plain_loop(expected, stock, split(data, {8, 8, 4}), 2);

  using Sampler = torch::data::samplers::SequentialSampler;
  Usual usual;
  SECTION("a Loader") { usual.trainer.fit(rows(data, {.batch_size = 8}), {.epochs = 2}); }
  SECTION("a range") { usual.trainer.fit(split(data, {8, 8, 4}), {.epochs = 2}); }
  SECTION("stacked") {
    const auto loader = torch::data::make_data_loader<Sampler>(
        StockDataset(20).map(torch::data::transforms::Stack<>()), 8);
    usual.trainer.fit(*loader, {.epochs = 2});
  }
  SECTION("unstacked, through its pointer") {
    usual.trainer.fit(torch::data::make_data_loader<Sampler>(StockDataset(20), 8), {.epochs = 2});
  }
  CHECK(distance(*usual.net, *expected) < 1e-6);
}

TEST_CASE("a batch of one's own reaches the step on the device, with its other members",
          "[device]") {
  const OneWeight one({.device = each_device()});
  tl::Trainer<Named> trainer(one.rt, [&](tl::Step& step, Named& batch) {
    CHECK(batch.tag == "kept");
    step.minimize(one.opt, (one.weight * batch.values * batch.mask.value_or(batch.values)).mean());
  });
  trainer.fit(std::vector<Named>{{torch::full({2}, 3.), torch::full({2}, 2.), "kept"},
                                 {torch::ones({1}), {}, "kept"}});
  CHECK(one.value() == -7);
}

TEST_CASE("limits are totals, and a later fit goes on where the last ended") {
  const auto train = rows(small_data(40), {.batch_size = 8, .shuffle = true});
  Usual whole;
  const auto expected = whole.trainer.fit(train, train, {.epochs = 3});

  Usual pieces;
  const auto early = pieces.trainer.fit(train, train, {.updates = 7});
  CHECK(pieces.opt.updates() == 7);
  CHECK(early.series("valid/loss").size() == 2);
  CHECK(early.records().back().provisional);
  CHECK(early.stopped_by().empty());
  pieces.trainer.fit(train, train, {.epochs = 2});
  CHECK(pieces.trainer.fit(train, train) == expected);
  CHECK(distance(*pieces.net, *whole.net) == 0);
}

TEST_CASE("after an exception, fit goes on from the last update") {
  const OneWeight one;
  int calls = 0;
  tl::Trainer trainer(one.rt, [&](tl::Step& step, const tl::Batch& batch) {
    one.step()(step, batch);
    if (++calls == 4) throw std::domain_error("the user's own");
  });
  const Batches batches{filled(1, 1), filled(1, 3), filled(1, 10), filled(1, 30)};
  CHECK_THROWS_AS(trainer.fit(batches, {.accumulate = 2}), std::domain_error);
  CHECK(trainer.fit(batches, {.accumulate = 2}).last("train/loss") == 11);
  CHECK(one.value() == -22);
}

TEST_CASE("validation can go by updates, and on some batches only") {
  const OneWeight one;
  tl::Trainer trainer(one.rt, one.step());
  const auto history =
      trainer.fit(Batches(4, filled(1, 1)), Batches{filled(1, 2), filled(1, 4), filled(1, 9)},
                  {.epochs = 2, .validate_every_updates = 3, .validation_batches = 2});
  std::vector<std::int64_t> at;
  for (const auto& record : history.records()) {
    if (record.name == "valid/loss") at.push_back(record.updates);
  }
  CHECK(at == std::vector<std::int64_t>{3, 6, 8});
  CHECK(history.last("valid/loss") == 3);
  CHECK(one.value() == -8);
}

TEST_CASE("a fit that could not end, or has no data, is a failure") {
  const OneWeight one;
  CHECK_FAILS(tl::Trainer(one.rt, one.step()).fit(Batches()), "empty");
  CHECK_FAILS(tl::Trainer(one.rt, [](tl::Step&, const tl::Batch&) {})
                  .fit(Batches{filled(1, 1)}, {.updates = 1}),
              "no update");
  CHECK_FAILS(tl::Trainer(tl::Runtime({.device = "cpu"}), one.step()).step(filled(1, 1)),
              "another Runtime");
}

TEST_CASE("a submodule in eval mode stays so through epochs and validations") {
  const nn::Sequential model{nn::BatchNorm1d(4), nn::BatchNorm1d(4), nn::Linear(4, 3)};
  model.ptr()->ptr(0)->eval();
  Usual usual({.device = "cpu"}, model);
  const Batches batches{small_data(8)};
  usual.trainer.fit(batches, batches, {.epochs = 3});
  const auto buffers = model->named_buffers();
  CHECK(buffers["0.num_batches_tracked"].item<int>() == 0);
  CHECK(buffers["1.num_batches_tracked"].item<int>() == 3);
  CHECK(model->is_training());
}

TEST_CASE("evaluate and predict use eval mode, and change nothing", "[device]") {
  const auto make = [] {
    torch::manual_seed(0);
    return nn::Sequential{nn::Linear(4, 3), nn::Dropout(0.5), nn::BatchNorm1d(3)};
  };
  auto plain = make();
  plain->eval();
  const auto data = small_data(21);
  const auto expected = plain->forward(data.input);

  Usual usual({.device = each_device()}, make());
  const auto loader = rows(data, {.batch_size = 8, .shuffle = true});
  CHECK(usual.trainer.evaluate(loader).last("valid/loss") ==
        Approx(torch::cross_entropy_loss(expected, data.target).item<double>()));
  const auto outputs = tl::predict(usual.rt, usual.net, loader);
  CHECK(outputs.is_cpu());
  CHECK(!outputs.requires_grad());
  CHECK(distance({outputs}, {expected}) < 1e-6);
  CHECK(distance(*usual.net, *plain) == 0);
}

TEST_CASE("supervised takes any callables, and a loss module with class weights", "[device]") {
  const Usual usual({.device = each_device()});
  const auto data = small_data(8);
  const auto class_weights = torch::tensor({1.F, 2.F, 3.F});
  const auto expected =
      torch::cross_entropy_loss(small_net()->forward(data.input), data.target, class_weights);
  const nn::CrossEntropyLoss loss(nn::CrossEntropyLossOptions().weight(class_weights.clone()));
  const auto samples = [](const Tensor& output, const Tensor&) { return output.size(0); };
  const auto means = tl::Trainer(usual.rt, tl::supervised(usual.net, usual.opt, loss, samples,
                                                          tl::named("n", samples), tl::top_k(3)))
                         .step(data);
  CHECK(means.names() ==
        std::vector<std::string>{"train/loss", "train/metric1", "train/n", "train/top3_accuracy"});
  CHECK(means["train/loss"] == Approx(expected.item<double>()));
  CHECK(means["train/n"] == 8);
}

TEST_CASE("steps between begin and end are a fit") {
  const auto batches = split(small_data(24), {8, 8, 8});
  Usual whole;
  const auto expected = whole.trainer.fit(batches, {.epochs = 2, .accumulate = 2});

  Usual driven;
  int epochs = 0;
  driven.trainer.add(Hooks([](tl::Run&) {}, [&](tl::Run&) { ++epochs; }));
  std::size_t steps = 0;
  for (driven.trainer.begin(3, {.epochs = 2, .accumulate = 2}); !driven.trainer.finished();) {
    driven.trainer.step(batches[steps++ % 3]);
  }
  CHECK(driven.trainer.end() == expected);
  CHECK(epochs == 2);
  CHECK(distance(*driven.net, *whole.net) == 0);
  CHECK_FAILS(driven.trainer.end(), "no begin");
}

TEST_CASE("find_lr finds a rate that works, and leaves all as it was") {
  const auto make = [] {
    torch::manual_seed(0);
    return nn::Sequential{nn::Linear(4, 8), nn::BatchNorm1d(8), nn::Dropout(0.1), nn::Linear(8, 3)};
  };
  const auto train = rows(small_data(256), {.batch_size = 64, .shuffle = true});
  const auto run = [&](bool search) {
    Usual usual({.device = "cpu"}, make());
    usual.opt.schedule(tl::linear({.updates = 20}));
    usual.trainer.fit(train, {.updates = 2});
    if (search) {
      const auto range = tl::find_lr(usual.trainer, usual.opt, train, {.from = 1e-5, .to = 1e3});
      CHECK(range.rates.front() == Approx(1e-5));
      CHECK(range.losses.size() < 100);
      CHECK(range.suggestion > 1e-3);
      CHECK(range.suggestion < 1);
    }
    const auto history = usual.trainer.fit(train, {.epochs = 2});
    return std::pair{history, weights(*usual.net)};
  };
  const auto expected = run(false);
  const auto found = run(true);
  CHECK(found.first == expected.first);
  CHECK(distance(found.second, expected.second) == 0);
}

TEST_CASE("a summary has each layer, and the totals") {
  const auto net = small_net();
  net->parameters()[0].requires_grad_(false);
  CHECK(tl::summary(net) ==
        "layer  type    parameters  memory\n"
        "0      Linear          40   160 B\n"
        "1      Tanh             0     0 B\n"
        "2      Linear          27   108 B\n"
        "67 parameters, 35 trainable, 268 B with buffers\n");
}

TEST_CASE("the library prints nothing and seeds nothing unless it is asked to") {
  const auto model = small_net();
  const auto before = at::detail::getDefaultCPUGenerator().get_state();
  CHECK(printed_by([&] {
          Usual({.device = "cpu"}, model).trainer.fit(rows(small_data(8), {.shuffle = true}));
        }).empty());
  CHECK(at::detail::getDefaultCPUGenerator().get_state().equal(before));

  torch::manual_seed(5);
  const auto expected = torch::rand({3});
  const tl::Runtime seeded({.device = "cpu", .seed = 5});
  CHECK(torch::rand({3}).equal(expected));
}

}  // namespace testing
