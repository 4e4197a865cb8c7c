#include "tests/support/recorded.hpp"

namespace testing {
namespace {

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
  CHECK(captured.calls == 2 * (3 + 1));  // two shapes, each warmed up and then recorded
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
  plain.trainer.fit(batches, {.epochs = 6});
  Capturable captured(true);
  captured.trainer.fit(batches, {.epochs = 6});
  CHECK(captured.calls == 8 * 4 + 2 * 6);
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

TEST_CASE("a step that reads the device cannot be captured") {
  needs_simulated();
  const OneWeight one({.device = simulated::device()});
  tl::Trainer trainer(one.rt, recorded([&](tl::Step& step, const tl::Batch& batch) {
                        step.minimize(one.opt, one.weight * batch.input.sum().item<double>());
                      }));
  CHECK_THROWS_WITH(trainer.fit(Batches(5, filled(1, 1))), ContainsSubstring("during a capture"));
  CHECK(one.value() == -3);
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
