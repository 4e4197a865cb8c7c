// Metrics of a whole set, recorded values, named validation sets and logs between epochs.

#include "tests/support/simulated_capture.hpp"
#include "tests/support/testing.hpp"

namespace testing {
namespace {

/// Records a value in a hook of the test's choosing: `values` by the updates so far.
struct Recorder : tl::Callback {
  Recorder(std::string given, std::vector<double> list, bool early)
      : name(std::move(given)), values(std::move(list)), in_validation(early) {}
  void on_validation_end(tl::Run& run) override {
    if (in_validation) record(run);
  }
  void on_epoch_end(tl::Run& run) override {
    if (!in_validation) record(run);
  }
  void record(tl::Run& run) const {
    run.record(name, values.at(static_cast<std::size_t>(run.updates() - 1)));
  }
  std::string name;
  std::vector<double> values;
  bool in_validation;
};

}  // namespace

TEST_CASE("metrics of a whole set give the values worked out by hand", "[device]") {
  const auto device = each_device();
  const auto on = [&](const std::vector<double>& values) {
    return torch::tensor(values).to(device);
  };
  const auto scores = on({0.1, 0.4, 0.4, 0.8, 0.9}), targets = on({0, 0, 1, 1, -100});
  CHECK(tl::auroc(scores, targets) == 3.5 / 4);
  CHECK(tl::average_precision(scores, targets) == Approx(0.5 + 0.5 * 2 / 3));
  CHECK(tl::macro_f1(scores, targets) == Approx((0.8 + 2. / 3) / 2));
  CHECK(tl::macro_f1(scores - 0.5, targets) == Approx((0.8 + 2. / 3) / 2));
  CHECK(tl::r2(on({1, 2, 4, 9}), on({1, 2, 3, NAN})) == 0.5);
  CHECK(tl::perplexity(torch::zeros({3, 7}, device), on({1, 2, -100}).to(torch::kLong)) ==
        Approx(7));
  CHECK(std::isnan(tl::auroc(scores, torch::ones_like(scores))));
  CHECK(std::isnan(tl::auroc(on({0, NAN}), on({0, 1}))));
  CHECK_FAILS(tl::auroc(torch::zeros({4, 3}), torch::zeros({5}, torch::kLong)), "does not fit");
  CHECK_FAILS(tl::r2(torch::zeros({4, 1}), torch::zeros({4})), "shape");
}

TEST_CASE("metrics of a whole set are watched, logged and resumed", "[device]") {
  const auto device = each_device();
  const bool capture = GENERATE(false, true);
  const auto median = tl::whole_set(
      "median", [](const Tensor& outputs, const Tensor&) { return outputs.median(); });
  const auto run = [&](const std::filesystem::path& folder, std::int64_t crash) {
    Usual usual({.device = device});
    const StepFunction step =
        tl::supervised(usual.net, usual.opt, tl::cross_entropy, tl::auroc, tl::macro_f1,
                       tl::named("ppl", tl::perplexity), median.in_training());
    tl::Trainer trainer(usual.rt, capture ? StepFunction(simulated::captured(step)) : step);
    trainer.add(tl::Checkpointing(
        {.directory = folder, .every_updates = 1, .resume = true, .best = "shifted/auroc"}));
    trainer.add(tl::CsvLog(folder / "log.csv"));
    trainer.add(crash_at(crash));
    const auto data = small_data(48);
    trainer.validate_on("shifted", rows({data.input + 1, data.target}, {.batch_size = 7}));
    auto history =
        trainer.fit(rows(data, {.batch_size = 8, .shuffle = true}), rows(data, {.batch_size = 5}),
                    {.epochs = 3, .log_every_updates = 4});
    CHECK(history.last("valid/auroc") ==
          tl::auroc(tl::predict(usual.rt, usual.net, rows(data, {.batch_size = 5})), data.target));
    return history;
  };
  const Folder folder;
  const auto whole = run(folder / "whole", -1);
  CHECK(whole.last("train/ppl") == Approx(std::exp(whole.last("train/loss"))));
  CHECK(whole.last("shifted/loss") != whole.last("valid/loss"));
  CHECK_FAILS(whole.last("train/auroc"), "train/median");
  const auto crash = GENERATE(6, 7, 10);
  CHECK_THROWS_AS(run(folder / "broken", crash), std::domain_error);
  CHECK(run(folder / "broken", -1) == whole);
  CHECK(read_file(folder / "broken/log.csv") == read_file(folder / "whole/log.csv"));
}

TEST_CASE("a run that resumes after an epoch's last batch has that epoch's whole-set metrics") {
  const Folder folder;
  const auto run = [&](const char* name, bool stop) {
    Usual usual;
    tl::Trainer trainer(
        usual.rt, tl::supervised(usual.net, usual.opt, tl::cross_entropy, tl::auroc.in_training()));
    trainer.add(tl::Checkpointing({.directory = folder / name, .resume = true}));
    if (stop)
      trainer.add(Hooks([](tl::Run& at) {
        if (at.updates() == 3) at.interrupt();
      }));
    return trainer.fit(rows(small_data(30), {.batch_size = 10}), {.epochs = 1});
  };
  run("broken", true);
  CHECK(run("broken", false) == run("whole", false));
}

TEST_CASE("log_every_updates gives the means since the last log, for one wait each", "[device]") {
  const OneWeight one({.device = each_device()});
  one.opt.schedule([](std::int64_t update) { return 1. / static_cast<double>(update + 1); });
  tl::Trainer trainer(one.rt, [&](tl::Step& step, const tl::Batch& batch) {
    one.step()(step, batch);
    step.mean("twice", 2 * batch.input.mean());
    step.metric(tl::r2, batch.input, batch.input);
  });
  trainer.add(tl::EarlyStopping({.metric = "update/loss", .patience = 2, .restore_best = false}));
  const Batches batches{filled(1, 1), filled(3, 5), filled(2, 2)};
  const auto history = trainer.fit(batches, {.epochs = 9, .log_every_updates = 2});
  CHECK(history.series("update/loss") == std::vector{4., 5. / 3, 19. / 5, 4.});
  CHECK(history.series("update/lr") == std::vector{1. / 3, 1. / 5, 1. / 7, 1. / 9});
  CHECK(history.series("train/loss")[0] == 20. / 6);
  CHECK(history.stopped_by() == "EarlyStopping");

  if (one.rt.device().type() != torch::kPrivateUse1) return;
  tl::Trainer other(one.rt, [&](tl::Step& step, const tl::Batch& batch) {
    one.step()(step, batch);
    step.mean("weighted", batch.input.mean(), batch.input.sum());
    step.metric(tl::r2, batch.input, batch.input);
  });
  other.begin(100, {.log_every_updates = 2});
  const simulated::Counting counting;
  for (int i = 0; i < 6; ++i) other.step(filled(2, 1));
  CHECK(counting->waits == 3);
}

TEST_CASE("a recorded value is watched, whichever callback and hook comes first") {
  const bool recorder_first = GENERATE(false, true);
  const int mode = GENERATE(0, 1, 2);  // in the validation, after it, or with none
  const auto run = [&](const std::filesystem::path& folder, std::int64_t crash) {
    Scripted scripted(std::vector<double>(9));
    const Recorder recorder("valid/bleu", {1, 3, 2, 2, 9, 9}, mode == 0);
    if (recorder_first) scripted.trainer.add(recorder);
    scripted.trainer.add(tl::EarlyStopping({.metric = "valid/bleu", .patience = 2}));
    scripted.trainer.add(tl::Checkpointing({.directory = folder, .resume = true}));
    scripted.trainer.add(tl::CsvLog(folder / "log.csv"));
    scripted.trainer.add(crash_at(crash));
    if (!recorder_first) scripted.trainer.add(recorder);
    const auto history =
        mode < 2 ? scripted.fit(6) : scripted.trainer.fit(Batches{filled(1, 1)}, {.epochs = 6});
    CHECK(history.series("valid/bleu") == std::vector<double>{1, 3, 2, 2});
    CHECK(scripted.value() == -2);
    CHECK_THAT(read_file(folder / "log.csv"),
               ContainsSubstring(",valid/bleu\n") && ContainsSubstring(",3\n"));
  };
  const Folder folder;
  const Warnings warnings;
  run(folder / "whole", -1);
  CHECK_THROWS_AS(run(folder / "broken", 4), std::domain_error);
  run(folder / "broken", -1);
  CHECK(warnings.text().empty());
}

TEST_CASE("validate_on and record work between begin and end") {
  const OneWeight one;
  tl::Trainer trainer(one.rt, one.step());
  trainer.validate_on("valid", Batches{filled(2, 7)});
  trainer.add(Hooks([](tl::Run& run) { run.record("episode/reward", run.updates() * 10); }));
  CHECK_FAILS(trainer.validate_on("train", Batches()), "taken");
  CHECK_FAILS(trainer.validate_on("valid", Batches()), "taken");
  CHECK_FAILS(trainer.fit(Batches{filled(1, 1)}, Batches{filled(1, 1)}), "validate_on");
  for (trainer.begin(2, {.updates = 5}); !trainer.finished();) trainer.step(filled(1, 1));
  const auto history = trainer.end();
  CHECK(history.series("valid/loss") == std::vector<double>{7, 7, 7});
  CHECK(history.series("episode/reward") == std::vector<double>{10, 20, 30, 40, 50});
}

}  // namespace testing
