// Compiled steps beside the other features, and steps that cannot be compiled.

#include <c10/util/ThreadLocalDebugInfo.h>

#include "tests/support/simulated_capture.hpp"
#include "tests/support/testing.hpp"

namespace testing { namespace {

/// Two models with an optimizer each, and most of what a step can do.
struct Busy {
  Busy(bool compiles, const tl::RuntimeOptions& options) : rt(options) {
    opt.clip_norm(0.5);
    opt.schedule(tl::cosine({.updates = 50}));
    rt.track("totals", totals);
    const StepFunction step = [this](tl::Step& context, const tl::Batch& batch) {
      const auto scores = net(batch.input + 0.1 * torch::rand_like(batch.input));
      const auto loss = tl::cross_entropy(scores, batch.target);
      context.minimize(opt, loss, {.weight = (batch.target >= 0).sum()});
      context.minimize(other, tl::mse(judge(batch.input), scores.detach()));
      context.mean("loss", loss);
      context.metric(tl::auroc.in_training(), scores, batch.target);
      totals.add(loss, context.samples());
      last = scores.detach();
    };
    trainer = std::make_unique<tl::Trainer<>>(
        rt, compiles ? StepFunction(simulated::compiled(step)) : step);
  }

  static nn::Sequential layers() {
    torch::manual_seed(3);
    nn::Sequential made{nn::Linear(nn::LinearOptions(4, 20).bias(false)), nn::BatchNorm1d(20),
                        nn::Tanh(), nn::Dropout(0.2), nn::Linear(20, 3)};
    made->to(torch::kDouble);
    return made;
  }

  tl::History fit(tl::FitOptions options) {
    auto data = small_data(62, torch::kDouble);
    data.target.slice(0, 0, std::nullopt, 9).fill_(-100);
    options.epochs = 6;
    return trainer->fit(rows(data, {.batch_size = 8, .shuffle = true}),
                        rows(data, {.batch_size = 32}), options);
  }

  tl::Runtime rt;
  Net net = rt.model("net", layers()), judge = rt.model("judge", small_net(torch::kDouble));
  tl::Optimizer opt = rt.optimizer<tl::AdamW>("opt", net, {.lr = 0.02}),
                other = rt.optimizer<torch::optim::RMSprop>("other", judge,
                                                            torch::optim::RMSpropOptions(0.01));
  tl::Accumulator<2> totals;
  Tensor last;
  std::unique_ptr<tl::Trainer<>> trainer;
};

TEST_CASE("a compiled step trains as the ordinary one does", "[device]") {
  const auto device = each_device();
  const auto options =
      GENERATE(tl::FitOptions{}, tl::FitOptions{.accumulate = 3, .micro_batch = 5});
  const Warnings warnings;
  Busy ordinary(false, {.device = device});
  const auto expected = ordinary.fit(options);
  Busy compiled(true, {.device = device});
  const auto found = compiled.fit(options);
  CHECK_THAT(warnings.text(), !ContainsSubstring("compiled"));
  CHECK(distance(*compiled.net, *ordinary.net) < 1e-6);
  CHECK(distance(*compiled.judge, *ordinary.judge) < 1e-6);
  for (const auto& name : expected.names())
    CHECK(found.last(name) == Approx(expected.last(name)).epsilon(1e-6));
  CHECK(compiled.totals[0] == Approx(ordinary.totals[0]).epsilon(1e-6));
  CHECK(compiled.totals[1] == ordinary.totals[1]);
}

TEST_CASE("a compiled run resumes bit for bit, and saving changes nothing") {
  const std::int64_t crash = GENERATE(2, 11, 19);
  const Folder folder;
  const auto run = [&](std::int64_t crash_update) {
    auto busy = std::make_unique<Busy>(true, tl::RuntimeOptions{.device = "cpu"});
    if (crash_update != 0)
      busy->trainer->add(
          tl::Checkpointing({.directory = folder.path, .every_updates = 1, .resume = true}));
    busy->trainer->add(crash_at(crash_update));
    const auto history = busy->fit({.accumulate = 2});
    return std::tuple(weights(*busy->net), history.series("train/loss"), busy->totals[0]);
  };
  const auto [whole_weights, whole_losses, whole_total] = run(0);
  CHECK_THROWS_AS(run(crash), std::domain_error);
  const auto [weights, losses, total] = run(-1);
  CHECK(distance(weights, whole_weights) == 0);
  CHECK(losses == whole_losses);
  CHECK(total == whole_total);
}

TEST_CASE("a compiled step follows freezing, modes, L-BFGS and precision") {
  const int kind = GENERATE(0, 1, 2, 3);
  const auto train = [&](bool compiles) {
    const tl::Runtime rt({.device = "cpu",
                          .precision = kind == 2   ? tl::Precision::bf16
                                       : kind == 3 ? tl::Precision::fp16
                                                   : tl::Precision::fp32});
    auto layers = small_net();
    if (kind == 0) layers->push_back(nn::Dropout(0.3));
    const auto net = rt.model("net", layers);
    const auto opt = kind == 1 ? rt.optimizer<torch::optim::LBFGS>(
                                     "opt", net, torch::optim::LBFGSOptions(0.02).max_iter(2))
                               : rt.optimizer<tl::SGD>("opt", net, {.lr = 0.1});
    const auto step = tl::supervised(net, opt, tl::cross_entropy, tl::accuracy);
    tl::Trainer trainer(rt, compiles ? StepFunction(tl::compiled(step)) : step);
    trainer.add(Hooks([&](tl::Run& run) {
      if (kind > 0) return;
      net->parameters()[0].requires_grad_(run.updates() < 10 || run.updates() > 22);
      net->train(run.updates() < 33);
    }));
    trainer.fit(Batches(kind == 0 ? 45 : 12, small_data(16)));
    return weights(*net);
  };
  CHECK(distance(train(true), train(false)) < (kind < 2 ? 1e-4 : 1e-3));
}

TEST_CASE("a compiled step refills what the program kept of it, and sees tensors change") {
  OneWeight one({.device = each_device()});
  const auto factor = torch::ones({}, one.rt.device());
  Tensor kept;
  tl::Trainer trainer(one.rt, simulated::compiled([&](tl::Step& step, const tl::Batch& batch) {
                        kept = batch.input * factor;
                        step.minimize(one.opt, (one.weight * kept).mean());
                      }));
  for (int i = 0; i < 40; ++i) {
    factor.fill_(i);
    trainer.step(filled(2, 3));
    CHECK(kept[1].item<double>() == 3 * i);
  }
  CHECK(one.value() == -3 * 39 * 20);
}

TEST_CASE("a compiled step of a small net calls LibTorch for nothing, and allocates no tensor") {
  struct Allocations final : c10::MemoryReportingInfoBase {
    void reportMemoryUsage(void*, std::int64_t bytes, std::size_t, std::size_t,
                           c10::Device) override {
      count += bytes > 0 ? 1 : 0;
    }
    bool memoryProfilingEnabled() const override { return true; }
    int count = 0;
  };
  const tl::Runtime rt({.device = "cpu"});
  const auto net =
      rt.model("net", nn::Sequential{nn::Linear(17, 64), nn::Tanh(), nn::Linear(64, 64), nn::Tanh(),
                                     nn::Linear(64, 6)});
  const auto explaining = compile_switch("explain");
  tl::Trainer trainer(
      rt, tl::compiled(tl::supervised(net, rt.optimizer<tl::Adam>("opt", net), tl::mse)));
  const tl::Batch batch{torch::randn({64, 17}), torch::randn({64, 6})};
  const auto allocations_in = [&](int steps) {
    const auto allocations = std::make_shared<Allocations>();
    const c10::DebugInfoGuard counting(c10::DebugInfoKind::PROFILER_STATE, allocations);
    for (int i = 0; i < steps; ++i) trainer.step(batch);
    return allocations->count;
  };
  const auto plans = printed_by([&] { CHECK(allocations_in(8) > 0); }, std::cerr);
  CHECK(allocations_in(8) == 0);
  CHECK_THAT(plans, ContainsSubstring("own kernel: aten::_fused_adam_") &&
                        !ContainsSubstring("LibTorch:"));
}

TEST_CASE("a step that reads a tensor on the host runs as usual, with one warning") {
  using Way = std::pair<std::string, std::function<Tensor(const Tensor&)>>;
  const std::vector<Way> ways{
      Way{"item", [](const Tensor& x) { return x * x[0].item<double>(); }},
      Way{"aten::index", [](const Tensor& x) { return x.index({x > 0}).square(); }},
      Way{"aten::nonzero", [](const Tensor& x) { return x.square() * x.nonzero().size(0) / 2; }},
      Way{"sparse", [](const Tensor& x) { return x.square().to_sparse().to_dense(); }},
      Way{"data_ptr", [](const Tensor& x) {
            auto squares = torch::zeros_like(x);
            std::fill_n(squares.data_ptr<float>(), 2, *x.data_ptr<float>() * *x.data_ptr<float>());
            return squares;
          }}};
  const auto& [name, scaled] = ways.at(GENERATE(range(0U, 5U)));
  const Warnings warnings;
  const OneWeight one;
  tl::Trainer trainer(one.rt,
                      tl::compiled([&, function = scaled](tl::Step& step, const tl::Batch& batch) {
                        step.minimize(one.opt, (one.weight * function(batch.input)).mean());
                      }));
  for (int i = 1; i <= 20; ++i) trainer.step(filled(2, i));
  CHECK(one.value() == -20 * 21 * 41 / 6.);
  CHECK(warnings.count() == 1);
  CHECK_THAT(warnings.text(), ContainsSubstring("runs as usual") && ContainsSubstring(name));
}

TEST_CASE("a step that does not do the same each time fails, and names the operation") {
  const OneWeight one({.device = each_device()});
  int count = 0;
  tl::Accumulator<1> total;
  auto carried = torch::ones({}, one.rt.device());
  using Way = std::pair<std::string, std::function<Tensor(tl::Step&, const Tensor&)>>;
  const std::vector<Way> ways{
      {"now runs\n  aten::mul(%0: Float[2], 0.",
       [&](tl::Step&, const Tensor& x) { return x * (1. / (count + 1)); }},
      {"aten::tanh", [&](tl::Step&, const Tensor& x) { return count % 2 == 1 ? x.tanh() : x; }},
      {"another tensor", [&](tl::Step&, const Tensor& x) { return x * (carried = carried * 0.9); }},
      {"another tensor",
       [&](tl::Step&, const Tensor& x) { return x * at::tensor(static_cast<float>(count))[0]; }},
      {"Accumulator::add", [&](tl::Step&, const Tensor& x) { return total.add(count), x; }},
      {"step.mean(\"count\")",
       [&](tl::Step& step, const Tensor& x) { return step.mean("count", count), x; }},
      {"aten::neg", [&](tl::Step&, const Tensor& x) { return count > 100 ? -x : x; }},
      {"item",
       [&](tl::Step&, const Tensor& x) { return count > 100 ? x * x[0].item<double>() : x; }},
      {"step.minimize(opt, loss)",
       [&](tl::Step&, const Tensor& x) { return one.opt.backward(one.weight * 1), x; }}};
  for (const auto& way : ways) {
    // An accelerator runs a step as usual that has a tensor on the CPU.
    if (&way == &ways[3] && !one.rt.device().is_cpu()) continue;
    tl::Trainer trainer(one.rt, simulated::compiled([&](tl::Step& step, const tl::Batch& batch) {
                          step.minimize(one.opt,
                                        (one.weight * way.second(step, batch.input)).mean());
                        }));
    CHECK_FAILS(
        [&] {
          for (count = 0; count < 300; ++count) trainer.step(filled(2, 1));
        }(),
        way.first);
  }
}

TEST_CASE("a step whose graph gives another result runs as usual") {
  needs_simulated();
  const Warnings warnings;
  const simulated::Counting counted;
  const OneWeight one({.device = accelerator()});
  tl::Trainer trainer(one.rt, simulated::compiled([&](tl::Step& step, const tl::Batch&) {
                        step.minimize(one.opt, one.weight * (simulated::is_capturing() ? 2 : 1));
                      }));
  trainer.fit(Batches(12, filled(1, 1)));
  CHECK(one.value() == -12);
  CHECK(counted->captures > 0);
  CHECK_THAT(warnings.text(), ContainsSubstring("while the device captures it"));
}

TEST_CASE("no checkpoint is written after a step has changed unseen") {
  const Folder folder;
  const OneWeight one({.device = each_device()});
  double factor = 1;
  tl::Trainer trainer(one.rt, simulated::compiled([&](tl::Step& step, const tl::Batch&) {
                        step.minimize(one.opt, one.weight * factor);
                      }));
  trainer.add(Hooks([&](tl::Run& run) { factor = run.updates() < 22 ? 1 : 2; }));
  trainer.add(tl::Checkpointing({.directory = folder.path, .every_updates = 12}));
  CHECK_FAILS(trainer.fit(Batches(30, filled(1, 1))), "does not do the same each time");
  one.rt.load(folder / *folder.names().lower_bound("checkpoint"));
  CHECK(one.value() == -12);
  CHECK(std::ranges::count_if(
            folder.names(), [](const auto& name) { return name.starts_with("checkpoint"); }) == 1);
}

TEST_CASE("no fit returns after a step has changed unseen, and looking leaves the step's results") {
  const OneWeight one;
  double factor = 1;
  Tensor kept;
  tl::Trainer trainer(one.rt, tl::compiled([&](tl::Step& step, const tl::Batch& batch) {
                        kept = batch.input * factor;
                        step.minimize(one.opt, one.weight * factor);
                      }));
  Batches batches(12, filled(1, 1));
  batches.back() = filled(1, 7);
  for (int fit = 0; fit < 2; ++fit) {
    trainer.fit(batches);
    CHECK(kept.item<double>() == 7);
  }
  trainer.add(Hooks([&](tl::Run&) { factor = 2; }));
  batches.push_back(filled(2, 1));  // whose first recording has nothing to differ from
  CHECK_FAILS(trainer.fit(batches), "does not do the same each time");
}

TEST_CASE("LibTorch's own self-attention compiles") {
  const auto train = [](bool compiles) {
    const tl::Runtime rt({.device = "cpu", .seed = 0});
    const auto net = rt.model(
        "net",
        nn::TransformerEncoderLayer(nn::TransformerEncoderLayerOptions(8, 2).dim_feedforward(16)));
    const auto step = tl::supervised(net, rt.optimizer<tl::SGD>("opt", net, {.lr = 0.1}), tl::mse);
    tl::Trainer(rt, compiles ? StepFunction(tl::compiled(step)) : step)
        .fit(Batches(10, {torch::randn({5, 3, 8}), torch::randn({5, 3, 8})}));
    return weights(*net);
  };
  const Warnings warnings;
  CHECK(distance(train(true), train(false)) < 1e-5);
  CHECK(warnings.text().empty());
}

TEST_CASE("a compiled step keeps a bounded number of plans, and each shape's result") {
  const Warnings warnings;
  const OneWeight one;
  tl::Trainer trainer(one.rt, tl::compiled(one.step()));
  for (int round = 0; round < 2; ++round) {
    for (int rows = 1; rows <= 40; ++rows) trainer.step(filled(rows, rows));
  }
  CHECK(one.value() == Approx(-40 * 41));
  CHECK(warnings.count() == 1);
  CHECK_THAT(warnings.text(), ContainsSubstring("over 32 shapes"));
}

}}  // namespace testing
