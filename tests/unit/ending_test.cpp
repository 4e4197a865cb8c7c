// What holds when a run ends between its steps, its fits or its runtimes.

#include <csignal>
#include <future>

#include "tests/support/testing.hpp"

namespace testing {

TEST_CASE("a control loop with code after its step resumes to the same bits", "[device]") {
  const auto device = each_device();
  const auto crash = GENERATE(3, 4, 6, 9);
  const bool by_signal = GENERATE(false, true);
  const auto run = [&](const Folder& folder, std::int64_t end_at) {
    const OneWeight one({.device = device, .seed = 0});
    auto target = torch::zeros({}, device);
    one.rt.track("target", target);
    tl::Trainer trainer(one.rt, one.step());
    trainer.add(tl::Checkpointing({.directory = folder.path, .every_updates = 2, .resume = true}));
    trainer.add(tl::StopOnSignal());
    for (trainer.begin(3, {.updates = 9}); !trainer.finished();) {
      if (by_signal && one.opt.updates() + 1 == end_at) CHECK(std::raise(SIGTERM) == 0);
      trainer.step({torch::rand({2}).to(device) + target});
      target.lerp_(one.weight.detach(), 0.5).add_(torch::rand({}).item<double>());
      if (!by_signal && one.opt.updates() == end_at) return std::pair(0., tl::History());
    }
    const auto history = trainer.end();
    return std::pair(target.item<double>(), history);
  };
  const Folder whole, broken;
  const auto expected = run(whole, -1);
  run(broken, crash);
  const auto found = run(broken, -1);
  CHECK(found.first == expected.first);
  CHECK(found.second == expected.second);
}

TEST_CASE("a control loop that never asks whether it is finished resumes alike, or is refused") {
  const auto run = [](const Folder& folder, std::int64_t steps, bool changes_weight) {
    const OneWeight one({.device = "cpu", .seed = 0});
    tl::Trainer trainer(one.rt, one.step());
    trainer.add(tl::Checkpointing({.directory = folder.path, .every_updates = 2, .resume = true}));
    trainer.begin(100, {.updates = 9});
    int taken = 0;
    for (; one.opt.updates() < steps; ++taken) {
      trainer.step({torch::rand({2})});
      if (changes_weight) one.weight.detach().mul_(0.5);
    }
    return std::pair(one.value(), taken);
  };
  const Folder whole, broken, refused;
  run(broken, 5, false);
  CHECK(run(broken, 9, false) == std::pair(run(whole, 9, false).first, 5));
  CHECK_FAILS(run(refused, 9, true), "trainer.finished()");
}

TEST_CASE("a control loop over a tracked loader skips no batch on a resume") {
  const auto run = [](const Folder& folder, std::int64_t crash) {
    const OneWeight one;
    const auto data = rows({torch::tensor({1.F, 10.F, 100.F, 1000.F})}, {});
    one.rt.track("data", data);
    tl::Trainer trainer(one.rt, one.step());
    trainer.add(tl::Checkpointing({.directory = folder.path, .every_updates = 1, .resume = true}));
    trainer.begin(100, {.updates = 4});
    for (const auto& batch : data) {
      trainer.step(batch);
      if (trainer.finished() || one.opt.updates() == crash) break;
    }
    return one.value();
  };
  const Folder folder, refused;
  run(folder, 2);
  CHECK(run(folder, -1) == -1111);
  const OneWeight one;
  const auto data = rows({torch::ones({4})}, {});
  one.rt.track("data", data);
  tl::Trainer trainer(one.rt, one.step());
  trainer.add(tl::Checkpointing({.directory = refused.path, .every_updates = 1}));
  trainer.begin(100, {.updates = 4});
  const auto ask_after_drawing = [&] {
    for (const auto& batch : data) {
      if (!trainer.finished()) trainer.step(batch);
    }
  };
  CHECK_FAILS(ask_after_drawing(), "would skip it");
}

TEST_CASE("the stop of a callback with no state holds after a crash before the next fit") {
  const Folder folder;
  const auto run = [&](bool crashes) {
    const OneWeight one;
    tl::Trainer trainer(one.rt, one.step());
    trainer.add(tl::Checkpointing({.directory = folder.path, .resume = true}));
    trainer.add(Hooks([](tl::Run& state) {
      if (state.updates() == 2) state.stop();
    }));
    trainer.fit(Batches(3, filled(1, 1)), {.epochs = 5});
    if (crashes) throw std::domain_error("crash");
    trainer.fit(Batches{filled(1, 10)});
    return one.value();
  };
  for (int crash = 0; crash < 2; ++crash) CHECK_THROWS_AS(run(true), std::domain_error);
  CHECK(run(false) == -12);
}

TEST_CASE("after a signal, the later trials of a sweep do not start") {
  const Folder folder;
  const auto sweep = [&](bool signals) {
    std::vector<std::int64_t> updates;
    for (const auto* name : {"first", "second", "third"}) {
      const OneWeight one;
      tl::Trainer trainer(one.rt, one.step());
      trainer.add(tl::Checkpointing({.directory = folder / name, .resume = true}));
      trainer.add(tl::StopOnSignal());
      trainer.add(Hooks([&](tl::Run&) {
        if (std::exchange(signals, false)) CHECK(std::raise(SIGTERM) == 0);
      }));
      const auto stopped_by = trainer.fit(Batches(5, filled(1, 1))).stopped_by();
      CHECK(stopped_by == (one.opt.updates() < 5 ? "StopOnSignal" : ""));
      updates.push_back(one.opt.updates());
    }
    return updates;
  };
  CHECK(sweep(true) == std::vector<std::int64_t>{2, 0, 0});
  CHECK(sweep(false) == std::vector<std::int64_t>{5, 5, 5});
}

TEST_CASE("a loop of equal fits does not swallow a signal") {
  const OneWeight one;
  tl::Trainer trainer(one.rt, one.step());
  trainer.add(Hooks([](tl::Run& run) {
    if (run.updates() == 3) CHECK(std::raise(SIGTERM) == 0);
  }));
  trainer.add(tl::StopOnSignal());
  for (int fit = 0; fit < 9; ++fit) trainer.fit(Batches{filled(1, 1)}, {.more_epochs = 2});
  CHECK(one.opt.updates() == 3);
}

TEST_CASE("a second thread's runtime with a seed is refused while the first one lives") {
  const auto in_thread = [](std::optional<std::uint64_t> seed) {
    return std::async(std::launch::async, failure_of,
                      [=] { const tl::Runtime rt({.device = "cpu", .seed = seed}); })
        .get();
  };
  {
    const tl::Runtime first({.device = "cpu", .seed = 1}), second({.device = "cpu", .seed = 2});
    CHECK_THAT(in_thread(3), ContainsSubstring("another thread"));
    CHECK(in_thread(std::nullopt) == "(no failure)");
  }
  CHECK(in_thread(3) == "(no failure)");
}

TEST_CASE(
    "a background save that fails after its runtime's last call is thrown by the next runtime") {
  const Folder folder;
  write_file(folder / "file", "");
  OneWeight().rt.save(folder / "file" / "state", {.background = true});
  CHECK_FAILS(OneWeight(), "was not written in the background");
  CHECK(OneWeight().value() == 0);
}

TEST_CASE("a runtime turns deterministic kernels on only when it is asked to") {
  const auto restore =
      c10::make_scope_exit([] { at::globalContext().setDeterministicAlgorithms(false, false); });
  for (const bool asked : {false, true}) {
    const tl::Runtime rt({.device = "cpu", .deterministic = asked});
    CHECK(at::globalContext().deterministicAlgorithms() == asked);
  }
}

}  // namespace testing
