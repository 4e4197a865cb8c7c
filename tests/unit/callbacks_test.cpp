#include <csignal>
#include <thread>

#include "tests/support/testing.hpp"

namespace testing {
namespace {

volatile std::sig_atomic_t own_handler_calls = 0;

}  // namespace

TEST_CASE("the best of NaN, 2 and 3 is 2, and is restored though the run did not stop early") {
  Scripted run({NAN, 2, 3});
  const auto& stopping = run.trainer.add(tl::EarlyStopping({.patience = 5}));
  CHECK(run.fit(3).stopped_by().empty());
  CHECK(stopping.best() == 2);
  CHECK(run.value() == -2);
}

TEST_CASE("EarlyStopping heeds its goal, patience and min_delta") {
  const auto epochs_with = [](const tl::EarlyStoppingOptions& options) {
    Scripted run({5, 4, 3.9, 3.8, 3.7, 9, 9, 9});
    run.trainer.add(tl::EarlyStopping(options));
    const auto history = run.fit(8);
    CHECK(history.stopped_by() == "EarlyStopping");
    return history.series("valid/loss").size();
  };
  CHECK(epochs_with({.patience = 2}) == 7);
  CHECK(epochs_with({.patience = 2, .min_delta = 0.5}) == 4);
  CHECK(epochs_with({.goal = tl::Goal::maximize, .patience = 1}) == 2);
  CHECK(epochs_with({.metric = "valid/accuracy", .patience = 2}) == 3);
  CHECK(epochs_with({.metric = "train/loss", .patience = 4}) == 5);
  CHECK_FAILS(epochs_with({.metric = "val/loss"}),
              "train/loss, train/accuracy, valid/loss, valid/accuracy");
}

TEST_CASE("patience goes on across a resume, and a run that stopped stays stopped") {
  const Folder folder;
  const auto run_to = [&](std::int64_t epochs) {
    Scripted run({1, 2, 2, 2, 0, 0});
    run.trainer.add(tl::EarlyStopping({.patience = 3}));
    run.trainer.add(tl::Checkpointing({.directory = folder.path, .resume = true}));
    const auto history = run.fit(epochs);
    CHECK(run.value() == -1);
    return history.series("valid/loss").size();
  };
  CHECK(run_to(3) == 3);
  CHECK(run_to(6) == 4);
  CHECK(run_to(6) == 4);
}

TEST_CASE("the best checkpoint is kept") {
  const Folder folder;
  Scripted run({3, 1, 2, 4});
  run.trainer.add(tl::Checkpointing({.directory = folder.path, .keep = 1, .best = "valid/loss"}));
  run.fit(4);
  CHECK(folder.names() ==
        std::set<std::string>{".lock", "best.safetensors", "checkpoint-00000004.safetensors"});
  const OneWeight later;
  later.rt.load(folder / "best.safetensors");
  CHECK(later.value() == -2);
}

TEST_CASE("ReduceOnPlateau lowers the rate, and a resume keeps that") {
  const Folder folder;
  for (const auto& [epochs, lr] : {std::pair{2, 1.}, {4, 0.5}, {5, 0.25}}) {
    Scripted run({1, 2, 2, 2, 2});
    run.trainer.add(tl::ReduceOnPlateau(run.opt, {.patience = 2, .factor = 0.5}));
    run.trainer.add(tl::Checkpointing({.directory = folder.path, .resume = true}));
    run.fit(epochs);
    CHECK(run.opt.lr() == lr);
  }
}

TEST_CASE("validation sees the weight average, which warms up and takes in statistics",
          "[device]") {
  const OneWeight one({.device = each_device()});
  const auto norm = one.rt.model("norm", nn::BatchNorm1d(1));
  tl::Trainer trainer(one.rt, [&](tl::Step& step, const tl::Batch& batch) {
    norm(batch.input.view({-1, 1}));
    step.minimize(one.opt, one.weight * 1);
    step.mean("weight", one.weight);
    step.mean("running_mean", norm->running_mean);
  });
  const auto& average = trainer.add(tl::WeightAverage({.decay = 0.75}));
  const auto history = trainer.fit(Batches(3, filled(2, 10)), Batches{filled(2, 0)});
  const auto averaged = [](double first, double second, double third) {
    return (first * 2 / 11 + second * 9 / 11) * 3 / 12 + third * 9 / 12;
  };
  const double expected = averaged(-1, -2, -3);
  CHECK(history.last("valid/weight") == Approx(expected));
  CHECK(history.last("valid/running_mean") == Approx(averaged(1, 1.9, 2.71)));
  CHECK(one.value() == -3);
  average.apply();
  CHECK(one.value() == Approx(expected));
}

TEST_CASE("weights that are not finite never replace a good checkpoint", "[device]") {
  const Folder folder;
  const OneWeight one({.device = each_device()});
  const bool loss_shows_it = GENERATE(true, false);
  tl::Trainer trainer(one.rt, [&](tl::Step& step, const tl::Batch& batch) {
    step.minimize(one.opt, (one.weight * batch.input).mean());
    step.mean("loss", loss_shows_it ? batch.input.mean() : torch::ones({}));
  });
  trainer.add(tl::Checkpointing({.directory = folder.path, .every_updates = 2, .keep = 1}));
  trainer.add(tl::StopOnNonFinite());
  const auto history =
      trainer.fit(Batches{filled(1, 1), filled(1, 1), filled(1, NAN), filled(1, 1), filled(1, 1)});
  CHECK_THAT(
      history.stopped_by(),
      ContainsSubstring(loss_shows_it ? "train/loss is not finite at update 3" : "after update 4"));
  CHECK(folder.names() == std::set<std::string>{".lock", "checkpoint-00000002.safetensors"});
}

TEST_CASE("a signal finishes the update, saves, and brings the earlier handler back") {
  const int number = GENERATE(SIGINT, SIGTERM, SIGUSR1);
  own_handler_calls = 0;
  const auto earlier = std::signal(number, [](int) { own_handler_calls = own_handler_calls + 1; });
  const auto restore =
      c10::make_scope_exit([&] { static_cast<void>(std::signal(number, earlier)); });
  const Folder folder;
  const OneWeight one;
  int calls = 0;
  tl::Trainer trainer(one.rt, [&](tl::Step& step, const tl::Batch& batch) {
    if (++calls == 4) CHECK(std::raise(number) == 0);
    one.step()(step, batch);
  });
  trainer.add(tl::Checkpointing({.directory = folder.path}));
  trainer.add(tl::StopOnSignal());
  CHECK(trainer.fit(Batches(12, filled(1, 1)), {.accumulate = 3}).stopped_by() == "StopOnSignal");
  CHECK(calls == 6);
  CHECK(folder.names().contains("checkpoint-00000002.safetensors"));
  CHECK(std::raise(number) == 0);
  CHECK(own_handler_calls == 1);
}

TEST_CASE("TimeLimit stops at the first update past it") {
  const auto [hours, updates] = GENERATE(std::pair{0, 1}, std::pair{1, 3});
  const OneWeight one;
  tl::Trainer trainer(one.rt, one.step());
  trainer.add(tl::TimeLimit(std::chrono::hours(hours)));
  trainer.fit(Batches(6, filled(1, 1)), {.accumulate = 2});
  CHECK(one.opt.updates() == updates);
}

TEST_CASE("a CSV log has one header and each row once after a crash, and names stay text") {
  const Folder folder;
  const auto run = [&](std::int64_t crash) {
    const OneWeight one;
    tl::Trainer trainer(one.rt, [&](tl::Step& step, const tl::Batch&) {
      step.minimize(one.opt, one.weight * 1);
      if (step.training()) step.mean("=a,\"b\"", 0.5);
      else step.mean("weight", one.weight);
    });
    trainer.add(tl::CsvLog(folder / "logs/metrics.csv"));
    trainer.add(tl::Checkpointing({.directory = folder.path, .every_updates = 3, .resume = true}));
    trainer.add(crash_at(crash));
    trainer.fit(Batches(2, filled(1, 1)), Batches{filled(1, 1)},
                {.epochs = 3, .validate_every_updates = 3});
  };
  CHECK_THROWS_AS(run(5), std::domain_error);
  run(0);
  CHECK(read_file(folder / "logs/metrics.csv") ==
        "epoch,updates,\"train/=a,\"\"b\"\"\",valid/"
        "weight\n1,2,0.5,\n2,3,,-3\n2,4,0.5,\n3,6,0.5,-6\n");
}

TEST_CASE("Profile puts the time where it was spent") {
  const auto nap = [](int milliseconds) {
    std::this_thread::sleep_for(std::chrono::milliseconds(milliseconds));
  };
  const OneWeight one;
  tl::Trainer trainer(one.rt, [&](tl::Step& step, const tl::Batch& batch) {
    nap(step.training() ? 10 : 40);
    one.step()(step, batch);
  });
  trainer.add(Hooks([&](tl::Run&) { nap(5); }));
  const auto& timings = trainer.add(tl::Profile()).timings();
  const auto slow =
      std::views::iota(0, 2) | std::views::transform([&](int) { return nap(15), filled(1, 1); });
  const auto start = std::chrono::steady_clock::now();
  CHECK_THAT(printed_by([&] { trainer.fit(slow, Batches{filled(1, 1)}); }),
             ContainsSubstring("waiting for data"));
  const std::chrono::duration<double> whole = std::chrono::steady_clock::now() - start;
  // These bounds hold on any machine: no moment counts twice, and a nap is never short.
  CHECK(timings.data + timings.step + timings.update + timings.validation + timings.callbacks <=
        whole.count());
  CHECK(timings.data >= 0.03);
  CHECK(timings.step >= 0.02);
  CHECK(timings.update > 0);
  CHECK(timings.validation >= 0.04);
  CHECK(timings.callbacks >= 0.01);
}

}  // namespace testing
