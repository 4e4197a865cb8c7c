// What a recording could miss: each gives the ordinary result, or a failure.

#include <torch/library.h>

#include <cfenv>

#include "tests/support/simulated_capture.hpp"
#include "tests/support/testing.hpp"

namespace testing { namespace {

constexpr const char* has_changed = "does not do the same each time";

template <class B = tl::Batch, class Step>
tl::Trainer<B> trainer_of(bool compiles, const tl::Runtime& rt, const Step& step) {
  return compiles ? tl::Trainer<B>(rt, simulated::compiled(step)) : tl::Trainer<B>(rt, step);
}

TEST_CASE("a batch may hold a step's result, a tensor that it writes, or a weight", "[device]") {
  const auto device = each_device();
  const int kind = GENERATE(0, 1, 2, 3);
  const auto train = [&](bool compiles) {
    const Warnings warnings;
    const OneWeight one({.device = device});
    auto result = torch::ones({1}, device), state = result.clone();
    int calls = 0;
    auto trainer = trainer_of(compiles, one.rt, [&](tl::Step& step, const tl::Batch& batch) {
      ++calls;
      state.mul_(0.5).add_(1);
      result = (batch.input.detach() + 0.1).sin();
      step.minimize(one.opt, 0.1 * (one.weight * result + batch.input.cos() * state).sum());
    });
    for (int i = 0; i < 30; ++i) {
      tl::Batch batch{Tensors{result, state, one.weight.detach(), one.weight}.at(
          static_cast<std::size_t>(kind))};
      trainer.step(std::move(batch));
    }
    CHECK((calls < 12) == (compiles && kind < 3));
    return one.value();
  };
  CHECK(train(true) == Approx(train(false)).epsilon(1e-5));
}

TEST_CASE("a step that is called on memory which it changes under another name fails") {
  const OneWeight one;
  const auto state = torch::ones({1});
  auto inner = tl::compiled([&](tl::Step& step, const tl::Batch& batch) {
    state.add_(1);
    step.minimize(one.opt, (one.weight * batch.input).sum());
  });
  tl::Trainer trainer(one.rt,
                      [&](tl::Step& step, const tl::Batch&) { inner(step, tl::Batch{state}); });
  CHECK_FAILS(trainer.step(filled(1, 1)), "shares its memory");
  CHECK(state.item<double>() == 1);
}

struct Tagged {
  std::map<std::string, Tensor> tensors_by_name;
  int factor = 1;
  auto tensors() { return std::tie(tensors_by_name, factor); }
};

struct HalfTied {
  Tensor input;
  int tied = 0, factor = 1;
  auto tensors() { return std::tie(input, tied); }
};

TEST_CASE("a batch's numbers and keys choose the plan, and untied ones have the step run as usual",
          "[device]") {
  const Warnings warnings;
  const OneWeight one({.device = each_device()});
  auto tagged = trainer_of<Tagged>(true, one.rt, [&](tl::Step& step, const Tagged& batch) {
    const auto& [name, tensor] = *batch.tensors_by_name.begin();
    step.minimize(one.opt, (one.weight * tensor).sum() * batch.factor * (name == "a" ? 1 : 10));
  });
  for (int i = 0; i < 36; ++i)
    tagged.step({{{i < 24 ? "a" : "b", torch::ones({1})}}, i < 12 ? 1 : 2});
  CHECK(one.value() == -(12 + 24 + 240));
  CHECK(warnings.count() == 0);
  auto half = trainer_of<HalfTied>(true, one.rt, [&](tl::Step& step, const HalfTied& batch) {
    step.minimize(one.opt, one.weight * batch.factor);
  });
  for (int i = 0; i < 24; ++i) half.step({torch::ones({1}), 0, i < 12 ? 1 : 2});
  CHECK(one.value() == -(276 + 36));
  CHECK_THAT(warnings.text(), ContainsSubstring("tie every member"));
}

TEST_CASE("a number that has changed is found at a new shape, a freeze, a mode or a move",
          "[device]") {
  const Usual usual({.device = each_device()});
  const int kind = GENERATE(0, 1, 2, 3);
  const bool changes = GENERATE(true, false);
  double factor = 1;
  auto trainer = trainer_of(true, usual.rt, [&](tl::Step& step, const tl::Batch& batch) {
    step.minimize(
        usual.opt,
        factor * torch::dropout(usual.net(batch.input), 0.5, usual.net->is_training()).mean());
  });
  for (int i = 0; i < 20; ++i) {
    factor = changes && i >= 15 ? 2 : 1;
    trainer.step(small_data(8));
  }
  const auto first = usual.net->parameters().front();
  if (kind == 1) first.requires_grad_(false);
  if (kind == 2) usual.net->eval();
  if (kind == 3) first.set_data(first.detach().clone());
  CHECK_FAILS(trainer.step(small_data(kind == 0 ? 9 : 8)), changes ? has_changed : "no failure");
  CHECK(first.requires_grad() == (kind != 1));
  CHECK(usual.net->is_training() == (kind != 2));
}

TEST_CASE("a number that has changed is found at a new accumulator, limit or parameter group") {
  const OneWeight one;
  const int kind = GENERATE(0, 1, 2);
  const bool changes = GENERATE(true, false);
  double factor = 1;
  auto total = std::make_unique<tl::Accumulator<1>>();
  auto trainer = trainer_of(true, one.rt, [&](tl::Step& step, const tl::Batch&) {
    step.minimize(one.opt, one.weight * factor);
    step.update(one.opt);
    total->add(1);
  });
  trainer.add(Hooks([&](tl::Run& run) {
    factor = changes && run.updates() >= 15 ? 2 : 1;
    if (run.updates() != 20) return;
    if (kind == 0) total = std::make_unique<tl::Accumulator<1>>();
    if (kind == 1) one.opt.clip_norm(10);
    if (kind == 2) one.opt->add_param_group(Tensors{torch::zeros({}, torch::requires_grad())});
  }));
  CHECK_FAILS(trainer.fit(Batches(35, filled(1, 1))), changes ? has_changed : "no failure");
  if (!changes) CHECK((*total)[0] == (kind == 0 ? 15 : 35));
}

TEST_CASE("a step may do something else in each fit", "[device]") {
  const Warnings warnings;
  const OneWeight one({.device = each_device()});
  double factor = 1;
  int calls = 0;
  auto trainer = trainer_of(true, one.rt, [&](tl::Step& step, const tl::Batch& batch) {
    ++calls;
    step.minimize(one.opt,
                  one.weight * (factor == 2 ? batch.input.sum().item<double>() + 1 : factor));
  });
  for (const double next : {1, 1, 2, 3, 4}) {
    factor = next;
    calls = 0;
    trainer.fit(Batches(16, filled(1, 1)));
    CHECK((calls < 16) == (factor != 2));
  }
  CHECK(one.value() == -16 * 11);
}

TEST_CASE("a step that reads on the host only at first fails, since it would resume on a plan") {
  const Warnings warnings;
  const OneWeight one;
  double scale = 0;
  auto trainer = trainer_of(true, one.rt, [&](tl::Step& step, const tl::Batch& batch) {
    if (scale == 0) scale = batch.input.sum().item<double>();
    step.minimize(one.opt, one.weight * scale);
  });
  CHECK_FAILS(trainer.fit(Batches(3, filled(1, 1))), "only sometimes item");
}

TEST_CASE("the updates that a plan took before it threw are counted") {
  const OneWeight one;
  auto trainer = trainer_of(true, one.rt, [&](tl::Step& step, const tl::Batch& batch) {
    for (const auto& index : batch.input.chunk(2)) {
      step.minimize(one.opt, one.weight * torch::ones({3}).index_select(0, index).sum());
      step.update(one.opt);
    }
  });
  for (int i = 0; i < 10; ++i) trainer.step({torch::tensor({0, 1})});
  CHECK_THROWS_AS(trainer.step({torch::tensor({0, 7})}), c10::Error);
  CHECK(one.opt.updates() == 21);
  CHECK(one.value() == -21);
}

TEST_CASE("a check asks no schedule for a rate past the last update") {
  const OneWeight one;
  one.opt.schedule([](std::int64_t update) { return 1 - static_cast<double>(update) / 32; });
  trainer_of(true, one.rt, [&](tl::Step& step, const tl::Batch&) {
    for (int i = 0; i < 2; ++i) {
      step.minimize(one.opt, one.weight * 1);
      step.update(one.opt);
    }
  }).fit(Batches(16, filled(1, 1)));
  CHECK(one.value() == -16.5);
}

TEST_CASE("a step may take derivatives by a tensor on its own stack") {
  const Warnings warnings;
  const OneWeight one;
  trainer_of(true, one.rt, [&](tl::Step& step, const tl::Batch&) {
    float value = 3;
    const auto x = torch::from_blob(&value, {}).requires_grad_();
    step.minimize(one.opt, one.weight * torch::autograd::grad({x * x}, {x})[0]);
  }).fit(Batches(12, filled(1, 1)));
  CHECK(one.value() == -72);
  CHECK(warnings.text().empty());
}

TEST_CASE("TORCHLOOP_COMPILE turns compiling off, or finds what a step does now and then",
          "[device]") {
  const auto device = each_device();
  const auto run = [&](const char* value) {
    const auto set = compile_switch(value);
    const OneWeight one({.device = device});
    const auto target = torch::zeros({}, device);
    int calls = 0;
    auto trainer = trainer_of(true, one.rt, [&](tl::Step& step, const tl::Batch&) {
      step.minimize(one.opt, one.weight * 1);
      if (++calls % 100 == 0) target.copy_(one.weight.detach());
    });
    const auto failure = failure_of([&] { trainer.fit(Batches(150, filled(1, 1))); });
    return std::tuple(failure, calls, target.item<double>());
  };
  CHECK(run("off") == std::tuple("(no failure)", 150, -99));
  const auto [failure, calls, target] = run("check");
  CHECK_THAT(failure, ContainsSubstring(has_changed) && ContainsSubstring("aten::copy_"));
  CHECK(calls == 100);
  CHECK_FAILS(run("of"), "must be off, check or explain, got \"of\"");
}

TEST_CASE("TORCHLOOP_COMPILE=explain says what is fused, what is left and why, and the memory") {
  const auto plans = plans_in([] {
    const OneWeight one;
    trainer_of(true, one.rt, [&](tl::Step& step, const tl::Batch& batch) {
      step.minimize(one.opt, (one.weight * batch.input.cumsum(0)).tanh().mean());
    }).step(filled(40, 1));
  });
  CHECK_THAT(plans, ContainsSubstring("fused, on 40 rows: aten::mul aten::tanh") &&
                        ContainsSubstring("LibTorch: aten::cumsum, because it has no kernel") &&
                        ContainsSubstring("memory: "));
}

TEST_CASE("a step that seeds a generator or sets it back draws as usual, or fails") {
  const int kind = GENERATE(0, 1, 2);
  const auto train = [&](bool compiles) {
    const Warnings warnings;
    const OneWeight one({.device = "cpu", .seed = 1});
    auto own = at::detail::createCPUGenerator(1), usual = at::detail::getDefaultCPUGenerator();
    trainer_of(compiles, one.rt, [&](tl::Step& step, const tl::Batch&) {
      if (kind < 2) (kind == 0 ? own : usual).set_current_seed(7);
      const auto state = usual.get_state(), first = torch::rand({}, kind == 0 ? own : usual);
      if (kind == 2) usual.set_state(state);
      step.minimize(one.opt, one.weight * (first + torch::rand({})));
    }).fit(Batches(20, filled(1, 1)));
    return one.value();
  };
  // Nothing shows a generator of the step's own until the step has drawn from it.
  if (kind == 0) CHECK_FAILS(train(true), "seeds a generator");
  else CHECK(train(true) == train(false));
}

TEST_CASE("recording and recomputing disturb no other thread that draws") {
  const Warnings warnings;
  const Usual usual({.device = "cpu"},
                    nn::Sequential{nn::Linear(4, 8), nn::Dropout(0.5), nn::Linear(8, 3)});
  Actor actor;
  for (int i = 0; i < 10; ++i)
    trainer_of(true, usual.rt, tl::supervised(usual.net, usual.opt, tl::cross_entropy))
        .fit(Batches(9, small_data(8)));
  const auto ones = torch::ones({64, 64}, torch::kDouble);
  for (int i = 0; i < 200; ++i) {
    const auto x = ones.clone().requires_grad_();
    const auto output = tl::recompute(
        [](const Tensor& given) { return torch::dropout(given, 0.5, true) * torch::rand({64}); },
        x);
    output.sum().backward();
    REQUIRE(x.grad().equal(output));
  }
  CHECK(actor.repeats() == 0);
  CHECK(warnings.text().empty());
}

TEST_CASE("a step may write to tensors that overlap") {
  const bool are_strangers = GENERATE(false, true);
  const auto train = [&](bool compiles) {
    const Warnings warnings;
    const OneWeight one;
    const auto all = torch::ones({6});
    const auto part = [&](std::int64_t first) {
      return are_strangers ? torch::from_blob(all.data_ptr<float>() + first, {4})
                           : all.narrow(0, first, 4);
    };
    trainer_of(compiles, one.rt,
               [&, left = part(0), right = part(2)](tl::Step& step, const tl::Batch&) {
                 left.mul_(0.5);
                 right.add_(1);
                 step.minimize(one.opt, one.weight * left.sum());
               })
        .fit(Batches(12, filled(1, 1)));
    return Tensors{all, one.weight};
  };
  CHECK(distance(train(true), train(false)) < 1e-5);
}

TEST_CASE("a mode with an obstacle runs as usual, the next is compiled, and both resume exactly") {
  const Folder folder;
  const auto train = [&](bool compiles, std::int64_t crash) {
    const Warnings warnings;
    const tl::Runtime rt({.device = "cpu", .seed = 0});
    const nn::BatchNorm1d norm(nn::BatchNorm1dOptions(4).momentum(std::nullopt));
    const auto net =
        rt.model("net", nn::Sequential{norm, nn::Linear(4, 16), nn::Tanh(), nn::Linear(16, 3)});
    auto trainer = trainer_of(
        compiles, rt,
        tl::supervised(net, rt.optimizer<tl::SGD>("opt", net, {.lr = 0.1}), tl::cross_entropy));
    if (crash != 0)
      trainer.add(
          tl::Checkpointing({.directory = folder.path, .every_updates = 5, .resume = true}));
    trainer.add(crash_at(crash));
    for (const bool is_training : {true, false, true}) {
      norm.ptr()->train(is_training);
      trainer.fit(Batches(12, small_data(8)), {.more_epochs = 1});
    }
    return weights(*net);
  };
  const auto whole = train(true, 0);
  CHECK(distance(whole, train(false, 0)) < 1e-5);
  CHECK_THROWS_AS(train(true, 18), std::domain_error);
  CHECK(distance(train(true, -1), whole) == 0);
}

TEST_CASE("a step with a sparse embedding runs as usual") {
  const Warnings warnings;
  const auto train = [](bool compiles) {
    const tl::Runtime rt({.device = "cpu", .seed = 0});
    const auto table = rt.model("table", nn::Embedding(nn::EmbeddingOptions(10, 3).sparse(true)));
    trainer_of(compiles, rt,
               tl::supervised(table, rt.optimizer<tl::SGD>("opt", table, {.lr = 0.1}), tl::mse))
        .fit(Batches(3, {torch::arange(4), torch::ones({4, 3})}));
    return weights(*table);
  };
  CHECK(distance(train(true), train(false)) < 1e-6);
  CHECK_THAT(warnings.text(), ContainsSubstring("sparse"));
}

TEST_CASE("a variable that the step assigns has the newest value, whatever the shapes",
          "[device]") {
  const Warnings warnings;
  const OneWeight one({.device = each_device()});
  Tensor last;
  auto trainer = trainer_of(true, one.rt, [&](tl::Step& step, const tl::Batch& batch) {
    last = batch.input * 2;
    step.minimize(one.opt, one.weight * 1);
  });
  for (int i = 0; i < 70; ++i) {
    const auto batch = filled(1 + i / 12 % 2, i);
    if (i % 29 == 28) trainer.evaluate(Batches{batch});
    else trainer.step(batch);
    if (i % 17 == 0) one.rt.save(Folder() / "look");
    REQUIRE(last.cpu().equal(batch.input * 2));
  }
}

TEST_CASE("results that the program keeps stay as they were, or the run fails", "[device]") {
  const Warnings warnings;
  const OneWeight one({.device = each_device()});
  const int first_kept = GENERATE(0, 20);
  Tensor last;
  Tensors kept;
  auto trainer =
      trainer_of(true, one.rt, [&](tl::Step&, const tl::Batch& batch) { last = batch.input * 1; });
  const auto failure = failure_of([&] {
    for (int i = 0; i < 60; ++i) {
      trainer.step(filled(1, i));
      if (i >= first_kept) kept.push_back(last);
    }
  });
  CHECK_THAT(failure, ContainsSubstring(first_kept == 0 ? "no failure" : "Keep a clone()"));
  if (first_kept == 0) CHECK(torch::cat(kept).cpu().equal(torch::arange(60.F)));
}

#ifdef __GLIBC__
TEST_CASE("a plan raises no floating-point exception in the lanes past its rows") {
  const OneWeight one;
  auto trainer = trainer_of(true, one.rt, [&](tl::Step& step, const tl::Batch& batch) {
    step.minimize(one.opt, (one.weight / batch.input).mean());
  });
  constexpr int traps = FE_INVALID | FE_DIVBYZERO | FE_OVERFLOW;
  std::feclearexcept(FE_ALL_EXCEPT);
  feenableexcept(traps);
  for (int i = 0; i < 12; ++i) trainer.step(filled(1, 2));
  CHECK(fedisableexcept(traps) == traps);
  CHECK(one.value() == -6);
}
#endif

TEST_CASE("a captured step is checked too, and does each batch's work on the device once",
          "[device]") {
  const OneWeight one({.device = accelerator()});
  const auto count = torch::zeros({}, accelerator());
  double factor = 1;
  tl::Trainer trainer(one.rt,
                      simulated::captured<StepFunction>([&](tl::Step& step, const tl::Batch&) {
                        // As a kernel of the user's own, which no recording sees.
                        const auto own_kernel = [&] {
                          const tl::detail::ThreadMode::Pause unseen;
                          count.add_(1);
                        };
                        own_kernel();
                        step.minimize(one.opt, one.weight * factor);
                      }));
  for (int fit = 0; fit < 3; ++fit) trainer.fit(Batches(20, filled(1, 1)));
  CHECK(count.item<double>() == 60);
  trainer.add(Hooks([&](tl::Run&) { factor = 2; }));
  CHECK_FAILS(trainer.fit(Batches(3, filled(1, 1))), has_changed);
}

void refuse_any_call(const c10::OperatorHandle& /*op*/, torch::jit::Stack* /*stack*/) {
  TORCH_CHECK(false, "the fallback");
}

TEST_CASE("recording works where LibTorch has a fallback of its own on the key") {
  torch::Library library(torch::Library::IMPL, "_", tl::detail::interception_key, __FILE__,
                         __LINE__);
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&refuse_any_call>());
  const Warnings warnings;
  const OneWeight one;
  trainer_of(true, one.rt, one.step()).fit(Batches(12, filled(1, 1)));
  CHECK(one.value() == -12);
  CHECK(warnings.text().empty());
}

TEST_CASE("steps run as usual where another library has a kernel on the key") {
  torch::Library library(torch::Library::DEF, "other", std::nullopt, __FILE__, __LINE__);
  library.def("twice(Tensor x) -> Tensor");
  library.impl("twice", torch::dispatch(tl::detail::interception_key,
                                        [](const Tensor& x) { return x * 2; }));
  const Warnings warnings;
  const OneWeight one;
  trainer_of(true, one.rt, one.step()).fit(Batches(12, filled(1, 1)));
  const auto x = torch::full({1}, 3., torch::requires_grad());
  tl::recompute([](const Tensor& given) { return given.square(); }, x).backward();
  CHECK(one.value() == -12);
  CHECK(x.grad().item<double>() == 6);
  CHECK(warnings.count() == 2);
}

}}  // namespace testing
