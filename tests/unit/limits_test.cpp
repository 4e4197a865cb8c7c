// Where a fit ends and where a schedule starts, over many fits and across resumes.

#include "tests/support/kept_run.hpp"
#include "tests/support/testing.hpp"

namespace testing {
namespace {

/// The weight is minus the sum of the rates, on batches of the value 1.
struct Counted : OneWeight {
  explicit Counted(const tl::RuntimeOptions& options = {.device = "cpu"})
      : OneWeight(options), trainer(rt, step()) {}
  void keep_in(const Folder& folder) {
    trainer.add(tl::Checkpointing({.directory = folder.path, .every_updates = 1, .resume = true}));
  }
  tl::History fit(const tl::FitOptions& options, double value = 1) {
    return trainer.fit(Batches(2, filled(1, value)), options);
  }

  tl::Trainer<> trainer;
};

tl::Schedule counting_from_one() {
  return [](std::int64_t update) { return static_cast<double>(update + 1); };
}

std::uintmax_t bytes_in(const Folder& folder) {
  std::uintmax_t bytes = 0;
  for (const auto& name : folder.names()) bytes += file_size(folder / name);
  return bytes;
}

}  // namespace

TEST_CASE("a fit that would train nothing is a failure that names the way out") {
  Counted run;
  run.fit({.epochs = 0});
  run.fit({.epochs = 2});
  for (int attempt = 0; attempt < 2; ++attempt) CHECK_FAILS(run.fit({.epochs = 2}), ".more_epochs");
  CHECK_FAILS(run.fit({.epochs = 1}, 5), ".more_epochs");
  CHECK_FAILS(run.trainer.begin(5, {.updates = 4}), ".more_updates");
  CHECK_FAILS(run.fit({.epochs = 9, .more_epochs = 1}), "not both");
  CHECK_FAILS(run.fit({.more_updates = -1}), "more_updates must not be negative");
  run.fit({.more_epochs = 0});
  CHECK(run.value() == -4);
}

TEST_CASE("a loaded run that is finished may be run again, but not on other data") {
  const Folder folder;
  Counted first, again, other;
  first.fit({.epochs = 2});
  first.rt.save(folder / "state");
  for (const auto* run : {&again, &other}) run->rt.load(folder / "state");
  CHECK(again.fit({.epochs = 2}).series("train/loss").size() == 2);
  CHECK_FAILS(other.fit({.epochs = 2}, 5), ".more_epochs");
}

TEST_CASE("more_epochs and more_updates count from the call, also across a crash or a resume") {
  const auto crash = GENERATE(range(1, 12));
  const bool resumes = GENERATE(false, true);
  const Folder folder;
  const std::array<tl::FitOptions, 4> calls{
      {{.more_epochs = 2}, {.more_updates = 2}, {.more_epochs = 1}, {.more_updates = 3}}};
  Counted first, second;
  for (auto* run : {&first, &second}) run->keep_in(folder);
  first.trainer.add(crash_at(crash));
  for (const auto& options : calls) {
    try {
      first.fit(options);
    } catch (const std::domain_error&) {
      if (resumes) break;
      first.fit(options);
    }
  }
  if (resumes) {
    for (const auto& options : calls) second.fit(options);
  }
  CHECK((resumes ? second : first).value() == -(4 + 2 + 2 + 3));
}

TEST_CASE("more_epochs trains after a stop at an epoch's last batch") {
  Counted run;
  run.trainer.add(Hooks([](tl::Run& state) {
    if (state.updates() == 2) state.stop();
  }));
  run.fit({.epochs = 5});
  run.fit({.more_epochs = 1});
  CHECK(run.value() == -4);
}

TEST_CASE("a schedule counts from where it is set, whenever the run is resumed") {
  const auto crash = GENERATE(range(1, 9));
  const bool by_callback = GENERATE(false, true);
  struct Scheduling : tl::Callback {
    void on_fit_begin(tl::Run& run) override {
      run.runtime().optimizers().at("opt").schedule(counting_from_one());
    }
  };
  const Folder folder;
  const auto run = [&](std::int64_t crash_update) {
    Counted counted;
    counted.keep_in(folder);
    counted.trainer.add(crash_at(crash_update));
    if (by_callback) counted.trainer.add(Scheduling());
    for (int window = 0; window < 2; ++window) {
      if (!by_callback) counted.opt.schedule(counting_from_one());
      counted.fit({.more_epochs = 2});
    }
    return counted.value();
  };
  CHECK_THROWS_AS(run(crash), std::domain_error);
  CHECK(run(0) == -2 * (1 + 2 + 3 + 4));
}

TEST_CASE("a schedule that is set after a load keeps its origin, unless it is a further one") {
  const Folder folder;
  Counted first, resumed;
  first.fit({});
  first.opt.schedule(counting_from_one());
  first.fit({});
  first.rt.save(folder / "state");
  for (auto* run : {&first, &resumed}) {
    run->rt.load(folder / "state");
    run->opt.schedule(counting_from_one());
  }
  CHECK(resumed.opt.lr() == 3);
  CHECK(first.opt.lr() == 1);
  first.opt.schedule(counting_from_one(), {.origin = 0});
  CHECK(first.opt.lr() == 5);
  first.fit({});
  first.opt.schedule(counting_from_one());
  first.rt.load(folder / "state");
  first.fit({});
  CHECK(first.opt.lr() == 3);
}

TEST_CASE(
    "a fit whose schedule has run out is refused, and one that only comes to its end is not") {
  const Folder folder;
  const auto run = [&](std::int64_t crash, std::int64_t epochs) {
    Counted counted;
    counted.opt.schedule(tl::linear({.updates = 2}));
    counted.keep_in(folder);
    counted.trainer.add(crash_at(crash));
    counted.fit({.epochs = epochs});
    return counted.value();
  };
  CHECK_THROWS_AS(run(5, 3), std::domain_error);
  CHECK(run(0, 3) == -1.5);
  CHECK_FAILS(run(0, 4), "the rate 0");

  Counted counted;
  counted.rt.optimizer<tl::SGD>("unused", counted.weight);
  counted.opt.schedule([](std::int64_t update) { return update < 5000 ? 0. : 1.; });
  counted.fit({});
  counted.opt.schedule(tl::cosine({.updates = 2}));
  counted.fit({});
  CHECK_FAILS(counted.fit({}), "\"opt\" has run out");
}

TEST_CASE("the trials of a sweep do not take each other's results from one folder") {
  struct Trial {
    std::optional<std::uint64_t> seed = 1;
    double lr = 1, value = 1;
    std::int64_t decay = 10, epochs = 2, accumulate = 1;
  };
  const Folder folder;
  const auto run = [&](const Trial& trial) {
    Counted counted({.device = "cpu", .seed = trial.seed});
    counted.opt->param_groups()[0].options().set_lr(trial.lr);
    counted.opt.schedule(tl::step_decay({.every = trial.decay}));
    counted.keep_in(folder);
    counted.fit({.epochs = trial.epochs, .accumulate = trial.accumulate}, trial.value);
    return counted.value();
  };
  CHECK(run({}) == -4);
  CHECK_FAILS(run({.seed = 2, .epochs = 3}), "has the seed 1");
  CHECK_FAILS(run({.lr = 2}), "lr was 1 and is now 2");
  CHECK_FAILS(run({.value = 2}), "data");
  CHECK_FAILS(run({.decay = 1}), "schedule");
  CHECK_FAILS(run({.epochs = 1}), "new folder");
  CHECK_FAILS(run({.accumulate = 2}), "accumulate");
  CHECK(run({.seed = std::nullopt}) == -4);
  for (int again = 0; again < 2; ++again) CHECK(run({.lr = 2, .epochs = 3}) == -8);
}

TEST_CASE(
    "a loop of fits on live data goes on after a crash between two, but not with other limits") {
  const Folder folder;
  const auto run = [&](int crash, double value, std::int64_t epochs) {
    Counted counted;
    counted.keep_in(folder);
    for (int window = 0; window < 4; ++window) {
      if (window == crash) throw std::domain_error("crash");
      counted.fit({.more_epochs = epochs}, value);
    }
    return counted.value();
  };
  CHECK_THROWS_AS(run(1, 1, 1), std::domain_error);
  CHECK_THROWS_AS(run(2, 10, 1), std::domain_error);
  CHECK_FAILS(run(-1, 10, 20), "other limits");
  CHECK(run(-1, 100, 1) == -2 * 211);
  CHECK_FAILS(run(-1, 5, 1), "is finished");
}

TEST_CASE("a sliding window resumes with what it saw between its fits, in linear space") {
  const char* asked = std::getenv("TORCHLOOP_WINDOWS");
  const int windows = asked != nullptr ? std::stoi(asked) : 120;
  const auto run = [](const Folder& folder, int count, std::int64_t crash) {
    Usual usual({.device = "cpu", .seed = 0});
    usual.trainer.add(
        tl::Checkpointing({.directory = folder.path, .resume = true, .best = "valid/loss"}));
    usual.trainer.add(crash_at(crash));
    Tensors seen;
    tl::History history;
    for (int window = 0; window < count; ++window) {
      auto data = small_data(8);
      data.input += 0.01 * window;
      usual.opt.schedule(tl::cosine({.updates = 2}));
      history = usual.trainer.fit(Batches{data}, Batches{data},
                                  {.log_every_updates = 1, .more_epochs = 2});
      if (window % 5 == 4) usual.rt.load(folder / "best.safetensors");
      seen.push_back(weights(*usual.net).front());
      seen.push_back(torch::tensor(std::ssize(history.records())));
    }
    return std::pair(seen, history);
  };
  const Folder half, whole, broken;
  run(half, windows / 2, 0);
  const auto expected = run(whole, windows, 0);
  CHECK_THROWS_AS(run(broken, windows, windows * 3 / 2), std::domain_error);
  const auto found = run(broken, windows, 0);
  CHECK(distance(found.first, expected.first) == 0);
  CHECK(found.second == expected.second);
  CHECK(bytes_in(whole) < bytes_in(half) * 21 / 10);

  Usual reader;
  reader.rt.load(whole / "fit-50.safetensors");
  CHECK(std::ssize(reader.trainer.fit(Batches{small_data(8)}, {.more_epochs = 0}).records()) ==
        expected.first[2 * 49 + 1].item<std::int64_t>());
  const Folder elsewhere;
  std::filesystem::copy(whole / "fit-50.safetensors", elsewhere.path);
  CHECK_FAILS(reader.rt.load(elsewhere / "fit-50.safetensors"), "load_weights");
  tl::load_weights(reader.net, elsewhere / "fit-50.safetensors");
  std::filesystem::remove(whole / "fit-7.safetensors");
  CHECK_FAILS(run(whole, windows, 0), ".keep_fits");
}

TEST_CASE("a control loop whose last round steps past its last epoch ends the same in a rerun") {
  const Folder folder;
  const auto run = [&] {
    Usual usual({.device = "cpu", .seed = 0});
    usual.trainer.add(tl::Checkpointing({.directory = folder.path, .resume = true}));
    const auto data = small_data(8);
    for (usual.trainer.begin(3, {.epochs = 1}); !usual.trainer.finished();) {
      usual.trainer.step(data);
      usual.trainer.step(data);
    }
    return usual.trainer.end();
  };
  const auto first = run();
  CHECK(first.records().back().updates == 4);
  CHECK(run() == first);
}

TEST_CASE("the kept checkpoints with a schedule resume, in format 2 from the first update") {
  const int format = GENERATE(2, 3);
  const Folder kept, fresh;
  std::filesystem::copy(c10::str(TORCHLOOP_TEST_DATA "/scheduled-v", format), kept.path);
  const KeptRun resumed(kept.path, -1), unbroken(fresh.path, -1);
  double weight = 0, average = -1;
  for (int update = 1; update <= 12; ++update) {
    weight -= update <= 4 ? 1 : 1 - (update - 1 - (format == 2 ? 0 : 4)) / 20.;
    average = std::lerp(weight, average,
                        format == 2 && update <= 6 ? 0.5 : std::min(0.5, update / (update + 9.)));
  }
  CHECK(resumed.weight == Approx(weight));
  CHECK(resumed.average == Approx(average));
  CHECK(resumed.samples == std::vector(unbroken.samples.begin() + 6, unbroken.samples.end()));
  CHECK(resumed.f1 == unbroken.f1);
  CHECK(KeptRun(kept.path, -1).weight == resumed.weight);
}

}  // namespace testing
