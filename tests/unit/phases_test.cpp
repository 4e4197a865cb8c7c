// Programs with several fits. In most, `OneWeight` ends as minus the sum of the batches' values.

#include <csignal>
#include <latch>
#include <thread>

#include "tests/support/testing.hpp"

namespace testing {
namespace {

/// One batch of one sample for each value.
Rows values(const std::vector<float>& list) { return rows({torch::tensor(list)}, {}); }

tl::Checkpointing every_update(const Folder& folder, std::int64_t keep_fits = 4) {
  return tl::Checkpointing({.directory = folder.path,
                            .every_updates = 1,
                            .keep = 1,
                            .resume = true,
                            .keep_fits = keep_fits});
}

Hooks signal_at(std::int64_t update) {
  return {[update](tl::Run& run) {
    if (run.updates() == update) CHECK(std::raise(SIGTERM) == 0);
  }};
}

Hooks stop_at(std::int64_t update) {
  return {[update](tl::Run& run) {
    if (run.updates() == update) run.stop("enough");
  }};
}

struct Phased : OneWeight {
  explicit Phased(const tl::RuntimeOptions& options = {.device = "cpu"})
      : OneWeight(options), trainer(rt, step()) {}
  tl::Trainer<> trainer;
};

volatile std::sig_atomic_t terminations = 0;

}  // namespace

TEST_CASE("after a signal later fits return at once, and the rerun ends as the unbroken run") {
  const Folder folder;
  for (const auto& [update, reason, weight] : {std::tuple{1, "StopOnSignal", -3}, {0, "", -36}}) {
    Phased run;
    run.trainer.add(every_update(folder));
    run.trainer.add(tl::StopOnSignal());
    run.trainer.add(signal_at(update));
    CHECK(run.trainer.fit(values({1, 2, 3})).stopped_by() == reason);
    CHECK(run.trainer.fit(values({10, 10, 10})).stopped_by() == reason);
    CHECK(tl::Trainer(run.rt, run.step()).fit(values({0})).stopped_by() == reason);
    CHECK(run.value() == weight);
  }
}

TEST_CASE("an interrupted fit that is called again goes on, from the weights that it had trained") {
  Scripted run({1, 2, 2, 2, 2});
  run.trainer.add(tl::EarlyStopping({.patience = 3}));
  run.trainer.add(Hooks([](tl::Run&) {},
                        [](tl::Run& state) {
                          if (state.epochs() == 2) state.interrupt("a break");
                        }));
  std::vector<double> seen;
  run.trainer.add(Hooks([&](tl::Run&) { seen.push_back(run.value()); }));
  CHECK(run.fit(5).stopped_by() == "a break");
  CHECK(run.value() == -1);
  CHECK(run.fit(4).stopped_by() == "a break");
  CHECK(run.fit(5).stopped_by() == "EarlyStopping");
  CHECK(seen == std::vector<double>{-1, -2, -3, -4});
}

TEST_CASE("a signal during the last save still keeps the next fit from starting") {
  struct Late : tl::Callback {
    void on_save(tl::Run&) override { CHECK(std::raise(SIGTERM) == 0); }
  };
  Phased run;
  run.trainer.add(Late());
  run.trainer.add(tl::StopOnSignal());
  CHECK(run.trainer.fit(values({1})).stopped_by() == "StopOnSignal");
  run.trainer.fit(values({10}));
  CHECK(run.value() == -1);
}

TEST_CASE("TimeLimit finishes a fit, or under its option interrupts it") {
  const bool interrupt = GENERATE(false, true);
  const Folder folder;
  for (const double expected : {interrupt ? -1 : -11, interrupt ? -3 : -31}) {
    Phased run;
    run.trainer.add(every_update(folder));
    run.trainer.add(tl::TimeLimit(std::chrono::seconds(0), {.interrupt = interrupt}));
    run.trainer.fit(values({1, 2, 3}));
    run.trainer.fit(values({10, 20, 30}));
    CHECK(run.value() == expected);
  }
}

TEST_CASE("a checkpoint takes effect at the fit that wrote it", "[device]") {
  const Folder folder;
  const auto device = each_device();
  const bool new_trainer = GENERATE(false, true);
  const auto keep_fits = GENERATE(0, 4);
  const Warnings warnings;
  const auto run = [&](std::int64_t crash) {
    Phased first({.device = device});
    auto opt = first.opt;
    const auto step = [&](tl::Step& context, const tl::Batch& batch) {
      if (opt.updates() == crash) throw std::domain_error("crash");
      context.minimize(opt, (first.weight * batch.input).mean());
      context.mean("loss", batch.input.mean());
    };
    tl::Trainer trainer(first.rt, step);
    trainer.add(every_update(folder, keep_fits));
    CHECK(trainer.fit(values({1, 3}), {.epochs = 1}).series("train/loss") ==
          std::vector<double>{2});
    CHECK((first.value() == -4 || keep_fits == 0));

    first.weight.detach().mul_(100);
    first.rt.model("head", nn::Linear(1, 1));
    opt = first.rt.optimizer<tl::SGD>("second", first.weight, {.lr = 4});
    opt.scale_lr(0.5);
    if (new_trainer) (trainer = tl::Trainer(first.rt, step)).add(every_update(folder, keep_fits));
    trainer.fit(values({1, 2, 3, 4}));
    return first.value();
  };
  CHECK_THROWS_AS(run(3), std::domain_error);
  CHECK(run(-1) == -400 - 2 * 10);
  CHECK(folder.names().contains("fit-1.safetensors") == (keep_fits > 0));
  CHECK(warnings.count() == 0);
}

TEST_CASE("a fit that stopped early stays stopped once the next has begun") {
  const Folder folder;
  const auto crash = GENERATE(3, 4);  // before and after the second fit's first checkpoint
  const auto run = [&](std::int64_t crash_update) {
    Phased phased;
    phased.trainer.add(every_update(folder));
    phased.trainer.add(stop_at(2));
    phased.trainer.add(crash_at(crash_update));
    CHECK(phased.trainer.fit(values({1, 1, 1}), {.epochs = 9}).stopped_by() == "enough");
    phased.trainer.fit(values({10, 20, 30}));
    return phased.value();
  };
  CHECK_THROWS_AS(run(crash), std::domain_error);
  CHECK(run(0) == -62);
}

TEST_CASE("a fit that was stopped and interrupted at once is stopped when it is called again") {
  Phased run;
  run.trainer.add(stop_at(1));
  run.trainer.add(signal_at(1));
  run.trainer.add(tl::StopOnSignal());
  for (const auto* reason : {"StopOnSignal", "enough"}) {
    CHECK(run.trainer.fit(values({1, 2, 3}), {.epochs = 1}).stopped_by() == reason);
  }
  CHECK(run.value() == -1);
  CHECK(run.trainer.fit(values({1, 2, 3}), {.epochs = 1}).stopped_by().empty());
  CHECK(run.value() == -6);
}

TEST_CASE("between two fits, a rerun loads the best checkpoint that the first run loaded") {
  const Folder folder;
  const auto keep_fits = GENERATE(4, 0);
  const Warnings warnings;
  for (const bool rerun : {false, true}) {
    Scripted run({3, 2, 4, 1, 0});
    run.trainer.add(tl::Checkpointing(
        {.directory = folder.path, .resume = true, .best = "valid/loss", .keep_fits = keep_fits}));
    run.fit(3);
    run.rt.load(folder / "best.safetensors");
    CHECK(run.value() == (rerun && keep_fits == 0 ? -5 : -2));
    run.fit(5);
    run.rt.load(folder / "best.safetensors");
    CHECK(run.value() == -5);
  }
  CHECK(warnings.count() == 0);
}

TEST_CASE("a folder whose checkpoints have other names is not resumed afresh") {
  const Folder folder;
  Phased run;
  run.rt.save(folder / "epoch1.safetensors");
  run.trainer.add(every_update(folder));
  for (int attempt = 0; attempt < 2; ++attempt)
    CHECK_FAILS(run.trainer.fit(values({1})), "epoch1.safetensors");
  Phased afresh;
  afresh.trainer.add(tl::Checkpointing({.directory = folder.path}));
  afresh.trainer.fit(values({1}));
  CHECK(afresh.value() == -1);
}

TEST_CASE("the kept checkpoints of format version 2 resume") {
  // They are this very run's, from the end of the first fit and from update 4.
  const Folder folder;

  std::filesystem::copy(TORCHLOOP_TEST_DATA "/checkpoints-v2", folder.path);
  Phased run;
  int updates_here = 0;
  run.trainer.add(every_update(folder));
  run.trainer.add(stop_at(2));
  run.trainer.add(tl::EarlyStopping({.metric = "train/loss", .restore_best = false}));
  run.trainer.add(Hooks([&](tl::Run& state) {
    ++updates_here;
    if (state.updates() == 3) run.opt->param_groups()[0].options().set_lr(2);
  }));
  CHECK(run.trainer.fit(values({1, 2, 3}), {.epochs = 9}).stopped_by() == "enough");
  CHECK(run.value() == -3);
  run.weight.detach().mul_(10);
  CHECK(run.trainer.fit(values({10, 20, 30})).series("train/loss") == std::vector<double>{20});
  CHECK(run.value() == -30 - 10 - 2 * (20 + 30));
  CHECK(updates_here == 1);
}

TEST_CASE("a program's only fit goes on after a stop, and a loop of fits keeps few files") {
  const Folder stopped, looped;
  for (const double expected : {-2, -6}) {
    Phased run;
    run.trainer.add(every_update(stopped));
    run.trainer.add(stop_at(2));
    run.trainer.fit(values({1, 1, 1}), {.epochs = 2});
    CHECK(run.value() == expected);
  }
  const Warnings warnings;
  for (const int fits : {9, 12}) {
    Phased run;
    run.trainer.add(every_update(looped, 2));
    for (int fit = 1; fit <= fits; ++fit) {
      CHECK(std::ssize(run.trainer.fit(values({1})).series("train/loss")) == fit);
    }
    CHECK(run.value() == -fits);
  }
  CHECK(looped.names() == std::set<std::string>{".lock", "checkpoint-00000012.safetensors",
                                                "fit-10.safetensors", "fit-11.safetensors"});
  CHECK(warnings.count() == 0);
}

TEST_CASE("a program that was edited goes on from the newest checkpoint") {
  const Folder folder;
  const auto run = [&](const std::vector<std::int64_t>& limits) {
    Phased phased;
    phased.trainer.add(every_update(folder));
    for (const auto epochs : limits) phased.trainer.fit(values({1}), {.epochs = epochs});
    return phased.value();
  };
  const Warnings warnings;
  CHECK(run({2, 4}) == -4);
  CHECK(run({4}) == -4);
  CHECK(run({6}) == -6);
  CHECK(run({6, 7}) == -7);
  CHECK(run({2}) == -2);
  CHECK(warnings.count() == 0);
  CHECK_FAILS(run({3}), "has ended with other limits");
}

TEST_CASE(
    "a new trainer for the same job goes on with the old one's counts, and for other data does "
    "not") {
  const Folder folder;
  const OneWeight one;
  for (const auto& [value, epochs, expected] :
       {std::tuple{1.F, 2, -2}, {1.F, 3, -3}, {10.F, 2, -23}}) {
    tl::Trainer trainer(one.rt, one.step());
    trainer.add(every_update(folder));
    trainer.fit(values({value}), {.epochs = epochs});
    CHECK(one.value() == expected);
  }
}

TEST_CASE(
    "an epoch whose last update reached the limit still ends after a crash in its validation") {
  const Folder folder;
  const bool loader = GENERATE(true, false);
  int epoch_ends = 0;
  const auto run = [&](bool crash) {
    const OneWeight one;
    tl::Trainer trainer(one.rt, [&](tl::Step& step, const tl::Batch& batch) {
      if (crash && !step.training()) throw std::domain_error("crash");
      one.step()(step, batch);
    });
    trainer.add(every_update(folder));
    trainer.add(Hooks([](tl::Run&) {}, [&](tl::Run&) { ++epoch_ends; }));
    const tl::FitOptions options{.updates = 2, .accumulate = 2};
    return loader ? trainer.fit(values({1, 1, 1}), values({5}), options)
                  : trainer.fit(Batches(3, filled(1, 1)), values({5}), options);
  };
  CHECK_THROWS_AS(run(true), std::domain_error);
  CHECK((run(false).records() ==
         std::vector<tl::Record>{{"train/loss", 1, 2, 1}, {"valid/loss", 1, 2, 5}}));
  CHECK(epoch_ends == 1);
}

TEST_CASE("a fit on other data starts with a whole epoch", "[device]") {
  Phased run({.device = each_device()});
  const auto stream = [](std::vector<float> list) {
    return std::views::iota(std::size_t{0}, list.size()) |
           std::views::filter([](std::size_t) { return true; }) |
           std::views::transform([list](std::size_t i) { return filled(1, list[i]); });
  };
  tl::History history;
  SECTION("a smaller Loader") {
    run.trainer.fit(values({1, 1, 1, 1, 1}), {.updates = 3});
    history = run.trainer.fit(values({10, 30}));
  }
  SECTION("a Loader of the same size") {
    run.trainer.fit(values({3, 0}), {.updates = 1});
    history = run.trainer.fit(values({10, 30}));
  }
  SECTION("a vector") {
    run.trainer.fit(Batches{filled(1, 3), filled(1, 0)}, {.updates = 1});
    history = run.trainer.fit(Batches{filled(1, 10), filled(1, 30)});
  }
  SECTION("named ranges") {
    auto big = stream({3, 1, 1}), small = stream({10, 30});
    run.trainer.fit(big, {.updates = 1});
    history = run.trainer.fit(small);
  }
  SECTION("a temporary range that ends before the position") {
    run.trainer.fit(stream({1, 1, 1, 1, 1}), {.updates = 3});
    history = run.trainer.fit(stream({10, 30}));
  }
  CHECK(run.value() == -43);
  CHECK(history.series("train/loss") == std::vector<double>{20});
}

TEST_CASE("the same data in a new Loader goes on inside its epoch") {
  Phased run;
  run.trainer.fit(values({1, 2, 4}), {.updates = 1});
  run.trainer.fit(values({1, 2, 4}));
  CHECK(run.value() == -7);
}

TEST_CASE("the model alone takes no progress from a checkpoint, but evaluates with its average") {
  const Folder folder;
  Phased old;
  old.trainer.add(tl::WeightAverage({.decay = 1, .warm_up = false}));
  old.trainer.fit(values({1}), {.epochs = 10});
  old.rt.save(folder / "old");

  const tl::Runtime rt({.device = "cpu"});
  const auto weight = rt.model("net", nn::Module())->register_parameter("weight", torch::zeros({}));
  rt.load(folder / "old");
  const auto opt = rt.optimizer<tl::SGD>("opt", weight, {.lr = 1});
  tl::Trainer trainer(rt, [&](tl::Step& step, const tl::Batch&) {
    step.minimize(opt, weight * 2);
    step.mean("weight", weight);
  });
  trainer.add(tl::WeightAverage({.decay = 1, .warm_up = false}));
  CHECK(trainer.evaluate(values({0})).last("valid/weight") == -1);
  const auto history = trainer.fit(values({0}), values({0}), {.epochs = 3});
  CHECK(history.series("train/weight") == std::vector<double>{-10, -12, -14});
  CHECK(history.last("valid/weight") == -12);
}

TEST_CASE("what a callback changed in the models and optimizers comes back", "[device]") {
  const auto device = each_device();
  const auto data = small_data(16);
  const auto make = [] {
    torch::manual_seed(1);
    nn::Sequential net{nn::Linear(4, 8), nn::BatchNorm1d(8), nn::Dropout(0.), nn::Linear(8, 3)};
    net->parameters()[0].requires_grad_(false);
    return net;
  };
  const auto change = [](const nn::Sequential& net, torch::optim::Optimizer& optimizer) {
    net->parameters()[0].requires_grad_(true);
    net->parameters()[5].requires_grad_(false);
    net.ptr()->ptr(1)->eval();
    dynamic_cast<torch::optim::SGDOptions&>(optimizer.param_groups()[0].options())
        .weight_decay(0.1)
        .lr(0.05);
  };
  auto expected = make();
  torch::optim::SGD plain(expected->parameters(), 0.1);
  plain_loop(expected, plain, split(data, {8, 8}), 2);
  change(expected, plain);
  plain_loop(expected, plain, split(data, {8, 8}), 2,
             [&] { nn::utils::clip_grad_norm_(expected->parameters(), 0.1); });

  const Folder folder;
  const auto run = [&](std::int64_t crash) {
    const tl::Runtime rt({.device = device});
    const auto model = make();
    const auto net = rt.model("net", model);
    const auto opt = rt.optimizer<torch::optim::SGD>("opt", net, torch::optim::SGDOptions(0.1));
    tl::Trainer trainer(rt, tl::supervised(net, opt, tl::cross_entropy));
    trainer.add(every_update(folder));
    trainer.add(crash_at(crash));
    trainer.add(Hooks([](tl::Run&) {},
                      [&](tl::Run& state) {
                        if (state.epochs() != 2) return;
                        change(model, *opt);
                        opt.clip_norm(0.1);
                      }));
    trainer.fit(split(data, {8, 8}), {.epochs = 4});
    return weights(*net);
  };
  CHECK_THROWS_AS(run(6), std::domain_error);
  CHECK(distance(run(0), weights(*expected)) < 1e-5);
}

TEST_CASE("the program's own settings hold over a checkpoint's") {
  const Folder folder;
  for (const auto& [limit, epochs, expected] : {std::tuple{1., 1, -1}, {3., 2, -4}}) {
    Phased run;
    run.opt.clip_value(limit);
    run.trainer.add(every_update(folder));
    run.trainer.fit(values({10}), {.epochs = epochs});
    CHECK(run.value() == expected);
  }
}

TEST_CASE("a loop of one's own gets back what it unfroze") {
  const Folder folder;
  const auto make = [] {
    Usual usual;
    usual.net->parameters()[0].requires_grad_(false);
    return usual;
  };
  const auto saved = make(), loaded = make();
  saved.opt.backward(saved.net(torch::ones({1, 4})).sum());
  saved.opt.step();
  saved.net->parameters()[0].requires_grad_(true);
  const auto scope = saved.rt.evaluating();
  saved.rt.save(folder / "saved");
  loaded.rt.load(folder / "saved");
  CHECK(loaded.net->parameters()[0].requires_grad());
  CHECK(loaded.net->is_training());
}

TEST_CASE("a change that no checkpoint can hold refuses the resume by name") {
  const Folder folder;
  const bool schedule = GENERATE(true, false);
  const auto run = [&](std::int64_t epochs) {
    Phased phased;
    phased.trainer.add(every_update(folder));
    phased.trainer.add(Hooks([&](tl::Run& state) {
      if (state.updates() != 1) return;
      if (schedule) phased.opt.schedule(tl::cosine({}));
      else phased.opt->add_param_group(std::vector{torch::ones({1}, torch::requires_grad())});
    }));
    phased.trainer.fit(values({1}), {.epochs = epochs});
  };
  run(2);
  CHECK_THAT(failure_of([&] { run(3); }),
             ContainsSubstring("optimizer \"opt\"") &&
                 ContainsSubstring(schedule ? "new schedule" : "does not match"));
}

TEST_CASE("assigning to a trainer between begin and end aborts its fit") {
  struct Aborts : tl::Callback {
    void on_fit_abort(tl::Run& run) noexcept override { batches = run.batches(); }
    std::int64_t batches = -1;
  };
  Phased run;
  const auto aborts = std::make_shared<Aborts>();
  run.trainer.add(aborts);
  run.trainer.begin(9, {.updates = 9, .accumulate = 2});
  for (const double value : {1, 1, 50}) run.trainer.step(filled(1, value));
  run.trainer = tl::Trainer(run.rt, run.step());
  CHECK(aborts->batches == 2);
  run.trainer.step(filled(1, 10));
  CHECK(run.value() == -11);
}

TEST_CASE("a signal stops the fits of two threads, and then the earlier handler is back") {
  terminations = 0;
  const auto earlier = std::signal(SIGTERM, [](int) { terminations = terminations + 1; });
  const auto restore =
      c10::make_scope_exit([&] { static_cast<void>(std::signal(SIGTERM, earlier)); });
  // The fit that began first ends first, and each gets a signal.
  std::latch first_began(1), second_began(1), first_ended(1);
  const auto fit = [](const std::function<void()>& at_first_update) {
    Phased run;
    run.trainer.add(tl::StopOnSignal());
    run.trainer.add(Hooks([&](tl::Run& state) {
      if (state.updates() == 1) at_first_update();
    }));
    return run.trainer.fit(values({1, 1, 1})).stopped_by();
  };
  std::string first;
  std::jthread thread([&] {
    first = fit([&] {
      first_began.count_down();
      second_began.wait();
      static_cast<void>(std::raise(SIGTERM));
    });
    first_ended.count_down();
  });
  first_began.wait();
  const auto second = fit([&] {
    second_began.count_down();
    first_ended.wait();
    CHECK(std::raise(SIGTERM) == 0);
  });
  CHECK(first == "StopOnSignal");
  CHECK(second == "StopOnSignal");
  CHECK(terminations == 0);
  CHECK(std::raise(SIGTERM) == 0);
  CHECK(terminations == 1);
}

}  // namespace testing
