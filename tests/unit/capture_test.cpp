#include <random>

#include "tests/support/recorded.hpp"

namespace testing {
namespace {

template <class Context>
constexpr bool overrides_stale_streams =
    requires(Context context) { context.overrideStaleCaptureStream(); };

struct Capturable {
  Capturable(bool capture, tl::Precision precision = tl::Precision::fp32,
             bool token_weights = false)
      : rt({.device = accelerator(), .precision = precision, .seed = 0}),
        net(rt.model("net", nn::Sequential{nn::Linear(nn::LinearOptions(4, 8).bias(false)),
                                           nn::BatchNorm1d(8), nn::Tanh(), nn::Linear(8, 3)})),
        opt(rt.optimizer<tl::AdamW>("opt", net, {.lr = 0.05})),
        trainer(rt, (capture ? recorded : [](const StepFunction& step) { return step; })(
                        [this, token_weights](tl::Step& step, const tl::Batch& batch) {
                          calls += step.training() ? 1 : 0;
                          const auto loss = tl::cross_entropy(net(batch.input), batch.target);
                          if (token_weights) {
                            step.minimize(opt, loss, {.weight = batch.target.sum()});
                          } else {
                            step.minimize(opt, loss);
                          }
                          step.mean("loss", loss);
                        })) {
    opt.schedule(tl::warmup(5, tl::cosine({.updates = 40})));
    opt.clip_norm(0.5);
  }

  tl::Runtime rt;
  Net net;
  tl::Optimizer opt;
  int calls = 0;
  tl::Trainer<> trainer;
};

}  // namespace

TEST_CASE("a captured step trains as the plain one does, under a schedule", "[device]") {
  const auto precision = GENERATE(tl::Precision::fp32, tl::Precision::fp16);
  const std::int64_t accumulate = GENERATE(1, 3);
  const bool token_weights = GENERATE(false, true);
  const auto train = rows(small_data(37), {.batch_size = 8, .shuffle = true});
  Capturable plain(false, precision, token_weights);
  const auto expected = plain.trainer.fit(train, train, {.epochs = 6, .accumulate = accumulate});
  Capturable captured(true, precision, token_weights);
  const auto found = captured.trainer.fit(train, train, {.epochs = 6, .accumulate = accumulate});

  const double rounding = precision == tl::Precision::fp32 ? 1e-5 : 1e-2;
  CHECK(distance(*captured.net, *plain.net) < rounding);
  for (const auto& name : expected.names()) {
    CHECK(found.last(name) == Approx(expected.last(name)).margin(rounding));
  }
  CHECK(captured.opt.updates() == plain.opt.updates());
  CHECK(captured.calls == 8 + 6 + 1);  // each shape's first eight batches, and the last check
}

TEST_CASE("a replayed update launches a handful of operations, and waits for none") {
  needs_simulated();
  const Batches batches(10, small_data(8));
  Capturable captured(true);
  captured.trainer.fit(batches);
  const simulated::Counting counting;
  for (const auto& batch : batches) captured.trainer.step(batch);
  CHECK(counting->replays == 20);  // the step's graph and the update's
  CHECK(counting->captures == 0);
  CHECK(counting->waits == 0);
  CHECK(counting->operations < 200);
}

TEST_CASE("there are eight graphs at most, and other shapes run as they are", "[device]") {
  const auto batches = split(small_data(65), {2, 3, 4, 5, 6, 7, 8, 9, 10, 11});
  Capturable plain(false);
  plain.trainer.fit(batches, {.epochs = 12});
  Capturable captured(true);
  captured.trainer.fit(batches, {.epochs = 12});
  CHECK(captured.calls == 8 * (8 + 1) + 2 * 12);
  CHECK(distance(*captured.net, *plain.net) < 1e-4);
}

TEST_CASE("graphs are recorded anew when weights move, freeze, load or change mode", "[device]") {
  const Batches batches(6, small_data(8));
  const auto run = [&](bool capture) {
    const Folder folder;
    Capturable state(capture);
    const std::vector<std::function<void()>> changes{
        [&] { state.rt.save(folder / "early"); },
        [&] { const tl::DeviceGuard away("cpu", state.net, state.opt); },
        [&] { state.rt.load(folder / "early"); },
        [&] { state.net->parameters()[0].requires_grad_(false); },
        [&] { state.net->eval(); },
        [] {}};
    for (const auto& change : changes) {
      state.trainer.fit(batches);
      change();
    }
    return weights(*state.net);
  };
  const auto expected = run(false);
  CHECK(distance(run(true), expected) < 1e-4);
}

TEST_CASE(
    "a step whose own kernel waits for the device cannot be captured, and the device still works",
    "[device]") {
  const OneWeight one({.device = accelerator()});
  tl::Trainer trainer(one.rt, recorded([&](tl::Step& step, const tl::Batch& batch) {
                        const auto own_kernel = [&] {
                          const tl::detail::ThreadMode::Pause unseen;
                          return batch.input.cpu();
                        };
                        own_kernel();
                        step.minimize(one.opt, one.weight * 1);
                      }));
  CHECK_THROWS_WITH(trainer.fit(Batches(5, filled(1, 1))), ContainsSubstring("cannot capture it"));
  CHECK(one.value() == -3);
  CHECK(torch::rand({100}, one.rt.device()).std().item<double>() > 0.1);
  tl::Trainer(one.rt, recorded(one.step())).fit(Batches(6, filled(1, 1)));
  CHECK(one.value() == -9);
}

TEST_CASE("a graph outlives the update's, and those of another trainer", "[device]") {
  const Batches batches(6, small_data(8));
  const auto run = [&](bool capture) {
    Capturable state(capture);
    state.trainer.fit(batches);
    state.opt.clip_norm(0.25);  // only the update is recorded anew
    state.trainer.fit(batches);
    // As many as LibTorch has streams in rotation.
    for (int other = 0; other < 32; ++other) Capturable(capture).trainer.fit(batches);
    state.trainer.fit(batches);
    CHECK(state.calls == (capture ? 8 + 3 : 18));  // and a check at the start or end of a later fit
    return weights(*state.net);
  };
  const auto expected = run(false);
  CHECK(distance(run(true), expected) < 1e-4);
}

TEST_CASE("totals in a captured step count every batch", "[device]") {
  const Usual usual({.device = accelerator()});
  const auto data = small_data(37);
  tl::Accumulator<3> totals;
  auto matrices = std::vector(1, tl::ConfusionMatrix(3));
  tl::Trainer trainer(usual.rt, recorded([&](tl::Step& step, const tl::Batch& batch) {
                        step.minimize(usual.opt,
                                      tl::cross_entropy(usual.net(batch.input), batch.target));
                        auto sum = batch.input.sum();
                        totals.add(sum, batch.target, step.samples());
                        sum.zero_();
                        matrices.front().add(batch.input.slice(1, 0, 3), batch.target);
                        tl::Accumulator<1>().add(sum);
                      }));
  for (int epoch = 0; epoch < 8; ++epoch) {
    trainer.fit(rows(data, {.batch_size = 8, .shuffle = true}));
    CHECK(totals[0] == Approx(data.input.sum().item<double>()).margin(1e-4));
    CHECK(totals[1] == data.target.sum().item<double>());
    CHECK(totals[2] == 37);
    CHECK(matrices.front().counts().equal(data.target.bincount().diag()));
    totals.reset();
    if (epoch == 5) matrices = std::vector(1, tl::ConfusionMatrix(3));
    else matrices.front().reset();
  }
}

TEST_CASE("the graphs of several shapes share their memory") {
  needs_simulated();
  const auto bytes_held = [](const std::vector<std::int64_t>& sizes) {
    const auto before = simulated::used_bytes();
    Capturable state(true);
    for (const auto size : sizes) state.trainer.fit(Batches(5, small_data(size)));
    return static_cast<double>(simulated::used_bytes() - before);
  };
  CHECK(bytes_held({1000, 900}) < 1.3 * bytes_held({1000}));
}

TEST_CASE("when memory runs out, the recordings give theirs back") {
  needs_simulated();
  const auto before = simulated::used_bytes();
  const auto net = [] {
    return nn::Sequential{nn::Linear(4, 500), nn::Tanh(), nn::Linear(500, 3)};
  };
  const Usual usual({.device = simulated::device()}, net());
  std::int64_t slice = 0;
  tl::Trainer trainer(usual.rt, recorded([&](tl::Step& step, const tl::Batch& batch) {
                        slice = step.samples();
                        tl::supervised(usual.net, usual.opt, tl::cross_entropy)(step, batch);
                      }));
  const tl::FitOptions options{.micro_batch = tl::auto_micro_batch};
  trainer.fit(Batches(5, small_data(400)), options);
  const simulated::Counting counting;
  counting->byte_limit = simulated::used_bytes() + (simulated::used_bytes() - before) / 10;
  trainer.fit(Batches(5, small_data(399)), options);
  CHECK(slice >= 199);
}

TEST_CASE("past eight shapes the update is still recorded once") {
  needs_simulated();
  const auto batches = split(small_data(65), {2, 3, 4, 5, 6, 7, 8, 9, 10, 11});
  Capturable captured(true);
  const simulated::Counting counting;
  captured.trainer.fit(batches, {.epochs = 10});
  CHECK(counting->captures == 2 * 8 + 1);  // each shape once more, for its last check
}

TEST_CASE("an update that keeps changing is seldom recorded") {
  needs_simulated();
  Capturable captured(true);
  captured.trainer.add(
      Hooks([&](tl::Run& run) { captured.opt.clip_norm(run.updates() % 6 < 3 ? 1 : 2); }));
  const simulated::Counting counting;
  captured.trainer.fit(Batches(120, small_data(8)));
  CHECK(counting->captures < 6);
}

TEST_CASE("an autograd graph from before the fit does no harm, or is named", "[device]") {
  const Batches batches(6, small_data(8));
  Capturable plain(false), captured(true);
  const auto look_at_output = [&](const Capturable& state) {
    return state.net(batches[0].input.to(accelerator()));
  };
  const Tensors alive{look_at_output(plain), look_at_output(captured)};
  plain.trainer.fit(batches);
  if (!overrides_stale_streams<at::Context>) {
    CHECK_FAILS(captured.trainer.fit(batches), "NoGradGuard");
    return;
  }
  captured.trainer.fit(batches);
  CHECK(captured.calls == 6);
  CHECK(distance(*captured.net, *plain.net) < 1e-4);
}

TEST_CASE("unfreezing warms up again, whenever it comes", "[device]") {
  const std::int64_t frozen_for = GENERATE(3, 6);
  const Usual usual({.device = accelerator()},
                    nn::Sequential{nn::Conv2d(1, 2, 1), nn::Conv2d(2, 3, 1), nn::Flatten()});
  int calls = 0;
  tl::Trainer trainer(usual.rt, recorded([&](tl::Step& step, const tl::Batch& batch) {
                        ++calls;
                        step.minimize(usual.opt, usual.net(batch.input).mean());
                      }));
  // A size of its own, for which no kernel has been searched yet.
  const tl::Batch batch{torch::ones({2, 1, 11, frozen_for})};
  const auto freeze = [&](bool frozen) {
    for (const auto& parameter : usual.net->ptr(0)->parameters()) parameter.requires_grad_(!frozen);
  };
  freeze(true);
  trainer.fit(Batches(static_cast<std::size_t>(frozen_for), batch));
  freeze(false);
  calls = 0;
  trainer.fit(Batches(12, batch));
  CHECK(calls == 8 + 1);
}

TEST_CASE("any order of shapes and changes gives the plain step's results", "[device]") {
  const auto seed = GENERATE(range(0U, 12U));
  const auto run = [&](bool capture) {
    std::mt19937 random(seed);
    Capturable state(capture);
    state.trainer.add(Hooks([&](tl::Run&) {
      const auto change = random() % 40;
      if (change == 0) state.opt.clip_norm(0.1 * static_cast<double>(1 + random() % 5));
      if (change == 1) state.net->parameters()[0].requires_grad_(random() % 2 == 0);
      if (change == 2) const tl::DeviceGuard away("cpu", state.net, state.opt);
    }));
    Batches batches;
    for (int i = 0; i < 50; ++i)
      batches.push_back(small_data(static_cast<std::int64_t>(4 + random() % (2 + seed))));
    const auto history = state.trainer.fit(batches, {.accumulate = 1 + seed % 3});
    auto results = weights(*state.net);
    results.push_back(torch::tensor(history.last("train/loss")));
    return results;
  };
  const auto expected = run(false);
  CHECK(distance(run(true), expected) < 1e-3);
}

TEST_CASE("on a device that cannot capture, the step runs as it is") {
  const OneWeight one;
  int calls = 0;
  tl::Trainer trainer(one.rt, tl::captured([&](tl::Step& step, const tl::Batch&) {
                        step.minimize(one.opt, one.weight * ++calls);
                      }));
  trainer.fit(Batches(6, filled(1, 1)));
  CHECK(one.value() == -21);
}

}  // namespace testing
