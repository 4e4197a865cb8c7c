// What watched values and averaged weights mean across fits and resumes.

#include <list>

#include "tests/support/testing.hpp"

namespace testing {
namespace {

/// The weight is minus the updates so far, and the validation loss its distance from the batch's
/// value.
struct Approaching : OneWeight {
  Approaching()
      : trainer(rt, [this](tl::Step& step, const tl::Batch& batch) {
          step.minimize(opt, weight * 1);
          step.mean("loss", (weight - batch.input).abs().mean());
          step.mean("weight", weight);
        }) {}

  tl::History fit(double aim, const tl::FitOptions& options, std::size_t epoch = 1) {
    return trainer.fit(Batches(epoch, filled(1, 0)), Batches{filled(1, aim)}, options);
  }

  tl::Trainer<> trainer;
};

}  // namespace

TEST_CASE("with nothing new to watch, callbacks idle and restore nothing") {
  Scripted run({1, 2});
  run.trainer.add(tl::EarlyStopping({.patience = 2}));
  run.trainer.add(tl::ReduceOnPlateau(run.opt, {.patience = 2}));
  run.fit(2);
  const Warnings warnings;
  CHECK(run.trainer.fit(Batches{filled(1, 1)}, {.epochs = 7}).stopped_by().empty());
  CHECK(run.value() == -1 - 5);
  CHECK(run.opt.lr() == 1);
  CHECK(warnings.count() == 0);
}

TEST_CASE("a watch starts afresh on a resume with another metric or goal") {
  const Folder folder;
  const auto options = GENERATE(tl::EarlyStoppingOptions{.metric = "valid/accuracy"},
                                tl::EarlyStoppingOptions{.goal = tl::Goal::maximize});
  const auto run_to = [&](std::int64_t epochs, const tl::EarlyStoppingOptions& watch) {
    Scripted run({9, 0.5, 0.7, 0.6});
    const auto& stopping = run.trainer.add(tl::EarlyStopping(watch));
    run.trainer.add(tl::Checkpointing({.directory = folder.path, .resume = true}));
    run.fit(epochs);
    return std::pair{stopping.best(), run.value()};
  };
  CHECK(run_to(1, {}) == std::pair{9., -1.});
  CHECK(run_to(4, options) == std::pair{0.7, -3.});
}

TEST_CASE("a watch starts afresh with other validation data, or a replaced layer") {
  Approaching run;
  const auto head = run.rt.model("head", nn::Module());
  head->register_module("layer", nn::Linear(1, 1));
  run.trainer.add(tl::EarlyStopping({.patience = 9}));
  run.fit(-2, {.epochs = 3});
  CHECK(run.value() == -2);
  SECTION("the same data keeps the best") {
    run.fit(-2, {.epochs = 6});
    CHECK(run.value() == -2);
  }
  SECTION("other data") {
    run.fit(-4.25, {.epochs = 6});
    CHECK(run.value() == -4);
  }
  SECTION("another layer") {
    head->replace_module("layer", nn::Linear(1, 2));
    run.fit(-2, {.epochs = 6});
    CHECK(run.value() == -3);
  }
}

TEST_CASE("a provisional value has no lasting effect") {
  const Folder folder;
  Approaching run;
  run.trainer.add(tl::ReduceOnPlateau(run.opt, {.patience = 1}));
  run.trainer.add(tl::Checkpointing({.directory = folder.path, .best = "valid/loss"}));
  const auto best = [&] {
    const OneWeight later;
    later.rt.load(folder / "best.safetensors");
    return later.value();
  };
  SECTION("a worse one cuts no rate") {
    CHECK(run.fit(-5, {.updates = 7}, 5).records().back().provisional);
    CHECK(run.opt.lr() == 1);
  }
  SECTION("a better one is the best only until training goes on") {
    run.fit(-7, {.updates = 7}, 5);
    CHECK(best() == -7);
    run.fit(-7, {.epochs = 2}, 5);
    CHECK(best() == -5);
  }
}

TEST_CASE("EarlyStopping ends with a provisional value's weights only if it is the best") {
  const auto [aim, weight, distance] = GENERATE(std::tuple{-5., -5., 0.}, std::tuple{-8., -7., 1.});
  Approaching run;
  const auto& stopping = run.trainer.add(tl::EarlyStopping());
  run.fit(aim, {.updates = 7}, 5);
  CHECK(run.value() == weight);
  CHECK(stopping.best() == distance);
}

TEST_CASE("a provisional validation draws no random numbers away from training") {
  const auto run = [](std::vector<std::int64_t> limits) {
    const OneWeight one({.device = "cpu", .seed = 0});
    tl::Trainer trainer(one.rt, [&](tl::Step& step, const tl::Batch&) {
      step.minimize(one.opt, one.weight * torch::rand({}));
    });
    for (const auto updates : limits) {
      trainer.fit(Batches(9, filled(1, 1)), Batches{filled(1, 1)}, {.updates = updates});
    }
    return one.value();
  };
  CHECK(run({2, 4}) == run({4}));
}

TEST_CASE("the best checkpoint has the averaged weights that earned its value") {
  const Folder folder;
  Approaching run;
  run.trainer.add(tl::Checkpointing({.directory = folder.path, .best = "valid/loss"}));
  run.trainer.add(tl::WeightAverage({.decay = 0.5, .warm_up = false}));
  CHECK(run.fit(-2.25, {.epochs = 5}).series("valid/weight")[2] == -2.25);

  const tl::Runtime alone({.device = "cpu"});
  const auto weight =
      alone.model("net", nn::Module())->register_parameter("weight", torch::zeros({}));
  alone.load(folder / "best.safetensors");
  CHECK(weight.item<double>() == -2.25);

  run.rt.load(folder / "best.safetensors");
  CHECK(run.value() == -2.25);
  SECTION("training goes on from the trained weights") {
    run.fit(-2.25, {.epochs = 4});
    CHECK(run.value() == -4);
  }
  SECTION("or from those that the program has put there") {
    run.weight.detach().fill_(50);
    run.fit(-2.25, {.epochs = 4});
    CHECK(run.value() == 49);
  }
  SECTION("and so does a resume from that file alone") {
    const Folder other;
    std::filesystem::copy(folder / "best.safetensors", other.path);
    Approaching resumed;
    resumed.trainer.add(tl::Checkpointing({.directory = other.path, .resume = true}));
    resumed.fit(0, {.epochs = 4});
    CHECK(resumed.value() == -4);
  }
}

TEST_CASE("hooks that undo run in reverse, and all of them") {
  struct Failing : tl::Callback {
    void on_evaluation_end(tl::Run& run) override {
      if (run.updates() == 3) throw std::domain_error("in the hook");
    }
  };
  Approaching run;
  run.trainer.add(tl::WeightAverage({.decay = 1, .warm_up = false}));
  run.trainer.add(Failing());
  run.trainer.add(tl::WeightAverage({.decay = 0.5, .warm_up = false}));
  CHECK(run.fit(0, {.epochs = 2}).series("valid/weight") == std::vector<double>{-1, -1.5});
  CHECK(run.value() == -2);
  CHECK_THROWS_AS(run.fit(0, {.epochs = 3}), std::domain_error);
  CHECK(run.value() == -3);
}

TEST_CASE("a value counts once, though an exception has its epoch end twice") {
  struct FailsOnce : tl::Callback {
    void on_validation_end(tl::Run& run) override {
      if (run.updates() == 2 && !std::exchange(failed, true)) throw std::domain_error("once");
    }
    bool failed = false;
  };
  Scripted run({1, 2, 2, 2});
  run.trainer.add(tl::EarlyStopping({.patience = 2}));
  run.trainer.add(FailsOnce());
  CHECK_THROWS_AS(run.fit(4), std::domain_error);
  CHECK(run.fit(4).series("valid/loss").size() == 3);
}

TEST_CASE("whole words of a metric's name say which way it should go, or it is a failure") {
  const auto [name, best] = GENERATE(table<std::string, double>({{"auc", 3},
                                                                 {"roc_auc", 3},
                                                                 {"acc", 3},
                                                                 {"top5_acc", 3},
                                                                 {"acc5", 3},
                                                                 {"mIoU", 3},
                                                                 {"r2", 3},
                                                                 {"meanReward", 3},
                                                                 {"F1", 3},
                                                                 {"macro_f1", 3},
                                                                 {"f1_loss", 1},
                                                                 {"DiceLoss", 1},
                                                                 {"precision_error", 1},
                                                                 {"rmse", 1},
                                                                 {"layer2", 0},
                                                                 {"sauce", 0},
                                                                 {"reward_mse", 0},
                                                                 {"top1", 0},
                                                                 {"inaccuracy", 0},
                                                                 {"diff1", 0},
                                                                 {"gloss", 0}}));
  CAPTURE(name);
  const OneWeight one;
  tl::Trainer trainer(one.rt, [&, metric = name](tl::Step& step, const tl::Batch&) {
    step.minimize(one.opt, one.weight * 1);
    step.mean(metric, static_cast<double>(one.opt.updates()) / 2);
  });
  const auto& stopping = trainer.add(tl::EarlyStopping({.metric = "valid/" + name}));
  const auto fit = [&] {
    trainer.fit(Batches(2, filled(1, 0)), Batches{filled(1, 0)}, {.epochs = 3});
  };
  CHECK_THAT(failure_of(fit), ContainsSubstring(best == 0 ? ".goal" : "no failure"));
  CHECK((best == 0 ? one.opt.updates() == 1 : stopping.best() == best));
}

TEST_CASE("a metric of supervised with no direction is refused before the first batch") {
  const auto which = GENERATE(0, 1, 2);
  const Folder folder;
  const Usual usual;
  const auto hits = [](const Tensor& output, const Tensor& target) {
    return tl::accuracy(output, target);
  };
  tl::Trainer trainer(
      usual.rt, tl::supervised(usual.net, usual.opt, tl::cross_entropy, tl::named("top1", hits)));
  if (which == 0) trainer.add(tl::EarlyStopping({.metric = "valid/top1"}));
  if (which == 1) trainer.add(tl::ReduceOnPlateau(usual.opt, {.metric = "train/top1"}));
  if (which == 2) trainer.add(tl::Checkpointing({.directory = folder.path, .best = "play/score"}));
  CHECK_FAILS(trainer.fit(Batches{small_data(8)}, Batches{small_data(8)}), ".goal");
  CHECK(usual.opt.updates() == 0);
}

TEST_CASE("a best value stands only on data that is known to be the same") {
  struct Constant {
    std::int64_t size() const { return 2; }
    tl::Batch get(std::int64_t, torch::Generator&) const { return {torch::full({}, value)}; }
    double value;
  };
  // The weight passes -2 in the first fit, and then goes on from there to -5.
  const auto kind = GENERATE(0, 1, 2, 3);
  const double second_aim = GENERATE(-2, -9);
  Approaching run;
  run.trainer.add(tl::EarlyStopping({.patience = 9}));
  const auto shared = std::make_shared<Constant>();
  for (const double aim : {-2., second_aim}) {
    const auto fit = [&](auto&& valid) {
      run.trainer.fit(Batches{filled(1, 0)}, valid, {.more_epochs = 3});
    };
    shared->value = aim;
    if (kind == 0) fit(rows(filled(2, aim), {}));
    if (kind == 1) fit(tl::Loader(Constant{aim}));
    if (kind == 2) fit(tl::Loader(shared));
    if (kind == 3) fit(std::list{filled(2, aim)});
  }
  CHECK(run.value() == (second_aim != -2 ? -5 : kind == 3 ? -3 : -2));
}

TEST_CASE("a best training loss does not stand on other training data") {
  const OneWeight one;
  tl::Trainer trainer(one.rt, one.step());
  trainer.add(tl::EarlyStopping({.metric = "train/loss"}));
  for (const double loss : {1, 10}) trainer.fit(Batches{filled(1, loss)});
  CHECK(one.value() == -11);
}

TEST_CASE("a best value does not stand where a run resumes with other validation data") {
  const Folder folder;
  for (const auto& [aim, epochs] : {std::pair{-2, 3}, {-9, 5}}) {
    Approaching run;
    run.trainer.add(tl::EarlyStopping({.patience = 9}));
    run.trainer.add(tl::Checkpointing({.directory = folder.path, .resume = true}));
    run.fit(aim, {.epochs = epochs});
    CHECK(run.value() == std::max(aim, -epochs));
  }
}

TEST_CASE(
    "the averaged weights are about as good as the raw ones, with BatchNorm and on a short run") {
  const auto epochs = GENERATE(2, 20);
  const auto accuracy = [&](bool averages) {
    torch::manual_seed(0);
    Usual usual({.device = "cpu"}, nn::Sequential{nn::Linear(4, 16), nn::BatchNorm1d(16),
                                                  nn::ReLU(), nn::Linear(16, 3)});
    if (averages) usual.trainer.add(tl::WeightAverage());
    auto data = small_data(600);
    data.input += 3;
    return usual.trainer.fit(rows(data, {.batch_size = 30}), Batches{data}, {.epochs = epochs})
        .last("valid/accuracy");
  };
  CHECK(accuracy(true) > accuracy(false) - 0.03);
}

TEST_CASE("a metric keeps its own direction under any name, also across a resume") {
  const Folder folder;
  const Warnings warnings;
  const auto data = rows(small_data(60), {.batch_size = 10});
  const auto run = [&](std::int64_t epochs, double rate) {
    const tl::Runtime rt({.device = "cpu"});
    const auto net = rt.model("net", small_net());
    const auto opt = rt.optimizer<tl::SGD>("opt", net, {.lr = 0.5});
    opt.schedule([=](std::int64_t) { return rate; });
    const auto own = [](const Tensor& output, const Tensor& target) {
      return -tl::cross_entropy(output, target);
    };
    tl::Trainer trainer(rt,
                        tl::supervised(net, opt, tl::cross_entropy, tl::named("hits", tl::accuracy),
                                       tl::named("fit_error", own, tl::Goal::maximize)));
    const auto& hits = trainer.add(
        tl::EarlyStopping({.metric = "valid/hits", .patience = 9, .restore_best = false}));
    const auto& fit = trainer.add(
        tl::EarlyStopping({.metric = "valid/fit_error", .patience = 9, .restore_best = false}));
    trainer.add(tl::Checkpointing({.directory = folder.path, .resume = true}));
    const auto history = trainer.fit(data, data, {.epochs = epochs});
    CHECK(hits.best() == std::ranges::max(history.series("valid/hits")));
    CHECK(fit.best() == std::ranges::max(history.series("valid/fit_error")));
    return history.last("valid/hits") < hits.best();
  };
  run(3, 1);
  CHECK(run(4, 500));  // a rate that ruins the model
  CHECK(warnings.text().empty());
}

}  // namespace testing
