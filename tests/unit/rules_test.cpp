#include <torchloop/device_guard.hpp>

#include "tests/support/lion.hpp"
#include "tests/support/simulated_capture.hpp"
#include "tests/support/testing.hpp"

namespace testing {
namespace {

/// Counts its updates on the host, keeps a gradient as it is, and assigns to the weight.
struct Careless {
  double lr = 0.1;
  void update(Tensor& weight, const Tensor& gradient, tl::State& state, double rate) const {
    const auto count = state.contains("count") ? state.get<double>("count") + 1 : 1;
    weight = weight - rate / count * (count > 1 ? gradient + state.get("last") : gradient);
    state.set("count", count);
    state.set("last", gradient);
  }
};

struct OwnClass : torch::optim::Optimizer {
  struct Kept : torch::optim::OptimizerCloneableParamState<Kept> {};
  OwnClass(const Tensors& parameters, bool keeps)
      : Optimizer(parameters, std::make_unique<torch::optim::SGDOptions>(0.1)),
        keeps_state(keeps) {}
  Tensor step(LossClosure) override {
    if (keeps_state)
      state_[param_groups_[0].params()[0].unsafeGetTensorImpl()] = std::make_unique<Kept>();
    return {};
  }
  bool keeps_state;
};

torch::optim::LBFGSOptions lbfgs_options(bool line_search) {
  auto options = torch::optim::LBFGSOptions(line_search ? 1 : 0.2).max_iter(4).history_size(5);
  if (line_search) options.line_search_fn("strong_wolfe");
  return options;
}

nn::Sequential after_plain_lbfgs(const tl::Batch& data, bool line_search, int updates) {
  auto net = small_net(torch::kDouble);
  torch::optim::LBFGS stock(net->parameters(), lbfgs_options(line_search));
  for (int i = 0; i < updates; ++i) {
    stock.step([&] {
      stock.zero_grad();
      auto loss = torch::cross_entropy_loss(net->forward(data.input), data.target);
      loss.backward();
      return loss;
    });
  }
  return net;
}

}  // namespace

TEST_CASE("an update rule gets groups, schedules and clipping", "[device]") {
  const auto batches = split(small_data(16, torch::kDouble), {8, 8});
  auto expected = small_net(torch::kDouble);
  auto parameters = expected->parameters();
  Tensors lasts(4);
  for (int update = 0; update < 4; ++update) {
    expected->zero_grad();
    const auto& batch = batches[static_cast<std::size_t>(update % 2)];
    torch::cross_entropy_loss(expected->forward(batch.input), batch.target).backward();
    nn::utils::clip_grad_norm_(parameters, 0.2);
    for (std::size_t i = 0; i < 4; ++i) {
      const auto gradient = parameters[i].grad().clone();
      const double rate = (i < 2 ? 0.3 : 0.1) * (1 - update / 8.);
      parameters[i].detach().sub_(update > 0 ? gradient + lasts[i] : gradient, rate / (update + 1));
      lasts[i] = gradient;
    }
  }

  const tl::Runtime rt({.device = each_device()});
  const auto net = rt.model("net", small_net(torch::kDouble));
  const auto opt = rt.optimizer("opt", {{net->ptr(0), {.lr = 0.3}}, net->ptr(2)}, Careless{});
  opt.schedule(tl::linear({.updates = 8}));
  opt.clip_norm(0.2);
  // Captured, the gradients of all updates lie in the same memory.
  tl::Trainer(rt, simulated::captured<StepFunction>(tl::supervised(net, opt, tl::cross_entropy)))
      .fit(batches, {.epochs = 2});
  CHECK(distance(*net, *expected) < 1e-12);
  CHECK_FAILS(rt.optimizer("other", {{net, {.weight_decay = 1}}}, Careless{}),
              "has no weight_decay");
  CHECK_FAILS(rt.optimizer<tl::Muon>("other", net), "real matrices");
  CHECK_FAILS(rt.optimizer<Lion>("other", net, {.lr = -1}), "lr");
}

TEST_CASE("rules and L-BFGS resume bit for bit", "[device]") {
  const auto device = each_device();
  const int kind = GENERATE(0, 1, 2, 3);
  const auto run = [&](const std::filesystem::path& folder, std::int64_t crash, int which) {
    const tl::Runtime rt({.device = device});
    const auto net = rt.model("net", small_net());
    const auto opt = which == 0 ? rt.optimizer<Lion>("opt", net, {.lr = 0.01, .weight_decay = 0.1})
                     : which == 1 ? rt.optimizer("opt", net, Careless{})
                     : which == 2
                         ? rt.optimizer<tl::Muon>("opt", net->parameters()[0], {.lr = 0.02})
                         : rt.optimizer<torch::optim::LBFGS>("opt", net, lbfgs_options(true));
    tl::Trainer trainer(rt, tl::supervised(net, opt, tl::cross_entropy));
    trainer.add(tl::Checkpointing({.directory = folder, .every_updates = 2, .resume = true}));
    trainer.add(crash_at(crash));
    trainer.fit(rows(small_data(30), {.batch_size = 10}), {.epochs = 3});
    return weights(*net);
  };
  const Folder folder;
  const auto whole = run(folder / "whole", -1, kind);
  CHECK(distance(whole, weights(*small_net())) > 0.01);
  CHECK_THROWS_AS(run(folder / "broken", 5, kind), std::domain_error);
  CHECK_FAILS(run(folder / "broken", -1, (kind + 1) % 4), "and is now a");
  CHECK(distance(run(folder / "broken", -1, kind), whole) == 0);
}

TEST_CASE("a rule's tensors move with DeviceGuard, and its numbers cause no wait") {
  needs_simulated();
  const tl::Runtime rt({.device = "cpu"});
  auto net = rt.model("net", small_net());
  auto opt = rt.optimizer("opt", net, Careless{});
  const auto update = [&](torch::Device device) {
    opt.backward(net(torch::ones({2, 4}, device)).sum());
    opt.step();
  };
  update(torch::kCPU);
  {
    const tl::DeviceGuard moved(simulated::device(), net, opt);
    const simulated::Counting counting;
    update(simulated::device());
    CHECK(counting->waits == 0);
  }
  update(torch::kCPU);
  CHECK(opt.updates() == 3);
}

TEST_CASE("Checkpointing refuses an optimizer whose state it would not hold") {
  const bool is_tracked = GENERATE(false, true), keeps_state = GENERATE(false, true);
  const Folder folder;
  const tl::Runtime rt({.device = "cpu"});
  const auto net = rt.model("net", small_net());
  const auto own = std::make_shared<OwnClass>(net->parameters(), keeps_state);
  const auto opt = rt.optimizer("own", own);
  if (is_tracked) rt.track("member", own->keeps_state);
  tl::Trainer trainer(rt, tl::supervised(net, opt, tl::cross_entropy));
  trainer.add(tl::Checkpointing({.directory = folder.path}));
  const auto fit = [&] { trainer.fit(rows(small_data(30), {.batch_size = 10})); };
  CHECK_THAT(failure_of(fit), ContainsSubstring(!is_tracked   ? "in its members"
                                                : keeps_state ? "update rule"
                                                              : "no failure"));
  CHECK(opt.updates() == (!is_tracked ? 0 : keeps_state ? 1 : 3));
  if (!is_tracked) CHECK_FAILS(rt.save(folder / "state"), "in its members");
}

TEST_CASE(
    "an optimizer of one's own with no members is saved, and one derived from Adam with some is "
    "not") {
  struct Plain : torch::optim::Optimizer {
    explicit Plain(const Tensors& all)
        : Optimizer(all, std::make_unique<torch::optim::SGDOptions>(1)) {}
    Tensor step(LossClosure) override { return {}; }
  };
  struct Lookahead : torch::optim::Adam {
    using Adam::Adam;
    Tensors slow_weights;
  };
  const Folder folder;
  const Usual usual;
  usual.rt.optimizer("plain", std::make_shared<Plain>(usual.net->parameters()));
  usual.rt.save(folder / "state");
  usual.rt.optimizer("ahead", std::make_shared<Lookahead>(usual.net->parameters()));
  CHECK_FAILS(usual.rt.save(folder / "state"), "\"ahead\"");
}

TEST_CASE("L-BFGS equals the plain loop, however the batch is split", "[device]") {
  const auto device = each_device();
  const bool line_search = GENERATE(false, true);
  const int split_by = GENERATE(0, 1, 2, 3, 4);
  auto data = small_data(30, torch::kDouble);
  data.target.slice(0, 3, 9).fill_(-100);
  const tl::Runtime rt({.device = device});
  const auto net = rt.model("net", small_net(torch::kDouble));
  const auto unused = rt.optimizer<tl::Adam>("adam", net);
  const auto opt = rt.optimizer<torch::optim::LBFGS>("opt", net, lbfgs_options(line_search));
  const StepFunction step = tl::supervised(net, opt, tl::cross_entropy);
  tl::Trainer trainer(rt, split_by == 3 ? StepFunction(simulated::captured(step)) : step);
  if (split_by < 4) {
    const auto batches = split_by == 1 ? split(data, {12, 11, 7}) : Batches{data};
    const auto history =
        trainer.fit(batches, {.epochs = 3, .accumulate = 3, .micro_batch = split_by == 2 ? 13 : 0});
    const auto first =
        torch::cross_entropy_loss(small_net(torch::kDouble)->forward(data.input), data.target);
    CHECK(history.series("train/loss")[0] == Approx(first.item<double>()).epsilon(1e-12));
  } else {
    for (int i = 0; i < 3; ++i)
      opt.step([&] {
        opt.backward(tl::cross_entropy(net(data.input.to(device)), data.target.to(device)));
      });
    CHECK_FAILS(opt.step(), "closure");
  }
  CHECK(distance(*net, *after_plain_lbfgs(data, line_search, 3)) < 1e-10);
  CHECK(opt.updates() == 3);
  CHECK(unused.updates() == 0);
}

TEST_CASE("an exception inside a line search leaves L-BFGS at its last update") {
  const auto data = small_data(30, torch::kDouble);
  const tl::Runtime rt({.device = "cpu"});
  const auto net = rt.model("net", small_net(torch::kDouble));
  const auto opt = rt.optimizer<torch::optim::LBFGS>("opt", net, lbfgs_options(true));
  const auto scale = torch::zeros({}, torch::requires_grad());
  const auto other = rt.optimizer<tl::SGD>("other", scale, {.lr = 1});
  int calls = 0;
  tl::Trainer trainer(rt, [&](tl::Step& step, const tl::Batch& batch) {
    if (opt.updates() == 1 && ++calls == 3) throw std::domain_error("crash");
    step.minimize(opt, tl::cross_entropy(net(batch.input), batch.target));
    step.minimize(other, scale * calls * 0 + scale);
  });
  CHECK_THROWS_AS(trainer.fit(Batches{data}, {.epochs = 3}), std::domain_error);
  trainer.fit(Batches{data}, {.epochs = 3});
  CHECK(distance(*net, *after_plain_lbfgs(data, true, 3)) == 0);
  CHECK(scale.item<double>() == -3);
}

TEST_CASE("a step takes several updates, and all counters agree", "[device]") {
  const auto data = small_data(12);
  auto expected = small_net();
  torch::optim::SGD stock(expected->parameters(), 0.1);
  plain_loop(expected, stock, split(data, {4, 4, 4}), 4);

  const Folder folder;
  const tl::Runtime rt({.device = each_device()});
  const auto net = rt.model("net", small_net());
  const auto opt = rt.optimizer<tl::SGD>("opt", net, {.lr = 0.1});
  const StepFunction three = [&](tl::Step& step, const tl::Batch& batch) {
    for (const auto& part : split(batch, {4, 4, 4})) {
      const auto loss = tl::cross_entropy(net(part.input), part.target);
      step.minimize(opt, loss);
      step.update(opt);
      step.mean("loss", loss);
    }
  };
  tl::Trainer trainer(rt, three);
  trainer.add(tl::Checkpointing({.directory = folder.path, .every_updates = 5, .keep = 9}));
  trainer.add(Hooks([&](tl::Run& run) { CHECK(run.updates() == opt.updates()); }));
  const auto history =
      trainer.fit(Batches(9, data), Batches{data}, {.updates = 11, .validate_every_updates = 4});
  CHECK(distance(*net, *expected) < 1e-6);
  CHECK(history.series("valid/loss").size() == 3);  // at 6, 9 and 12
  CHECK(folder.names() == std::set<std::string>{".lock", "checkpoint-00000006.safetensors",
                                                "checkpoint-00000012.safetensors"});
}

TEST_CASE("a step takes derivatives in validation, and trains nothing there", "[device]") {
  Usual usual({.device = each_device()});
  tl::Trainer trainer(usual.rt, [&](tl::Step& step, const tl::Batch& batch) {
    const torch::AutoGradMode derivatives(true);
    const auto x = batch.input.detach().requires_grad_();
    const auto slope =
        torch::autograd::grad({x.pow(3).sum() + 0 * usual.net(x).sum()}, {x}, {}, true, true)[0];
    step.minimize(usual.opt, slope.mean());
    step.mean("slope", slope.mean());
    step.metric(tl::r2, slope, 3 * x * x);
  });
  const auto history = trainer.evaluate(Batches{{torch::full({5, 4}, 2.)}});
  CHECK(history.last("valid/slope") == 12);
  CHECK(history.last("valid/r2") == 1);
  CHECK(usual.opt.updates() == 0);
  CHECK(!usual.net->parameters()[0].grad().defined());
}

}  // namespace testing
