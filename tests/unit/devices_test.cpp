#include "tests/support/testing.hpp"

namespace testing {
namespace {

/// Buffers, a tied weight, a member that is a parameter, and a Linear without bias.
struct Awkward : nn::Module {
  Awkward() { register_parameter("tied", linear->weight); }
  Tensor forward(const Tensor& x) { return norm(linear(x)) * scale; }

  nn::Linear linear = register_module("linear", nn::Linear(nn::LinearOptions(4, 3).bias(false)));
  nn::BatchNorm1d norm = register_module("norm", nn::BatchNorm1d(3));
  Tensor scale = register_parameter("scale", torch::ones({3}));
};

bool all_on(const nn::Module& module, torch::Device device) {
  auto tensors = module.buffers();
  for (const auto& parameter : module.parameters()) {
    tensors.push_back(parameter);
    if (parameter.grad().defined()) tensors.push_back(parameter.grad());
  }
  return std::ranges::all_of(tensors,
                             [&](const Tensor& tensor) { return tensor.device() == device; });
}

struct Viewing : nn::Module {
  Tensor forward(const Tensor& x) { return conv(x).view({x.size(0), -1}); }
  nn::Conv2d conv = register_module("conv", nn::Conv2d(2, 3, 1));
};

}  // namespace

TEST_CASE("a device that is absent is a failure that lists the others") {
  const auto name = GENERATE("cuda:99", "mps", "gpu", "cuda:300", "");
  CHECK_FAILS(tl::Runtime({.device = name}), c10::str("cpu, ", accelerator()));
}

TEST_CASE("auto takes the accelerator, and describe says why", "[device]") {
  const c10::DeviceGuard first(accelerator());
  const tl::Runtime rt;
  CHECK(rt.device() == accelerator());
  CHECK_THAT(rt.describe(), ContainsSubstring("prefers an accelerator"));
  CHECK(tl::Runtime({.device = torch::kCPU}).device() == torch::kCPU);
}

TEST_CASE("the simulated device throws at a misplaced tensor, and counts a read") {
  needs_simulated();
  const simulated::Counting counting;
  const auto there = torch::ones({2}).to(simulated::device());
  CHECK_THROWS_WITH(there + torch::ones({2}), ContainsSubstring("same device"));
  CHECK_THROWS_WITH(there.dot(torch::ones({2})), ContainsSubstring("mixes devices"));
  CHECK_THROWS_WITH(there.dot(there.to(simulated::device(1))), ContainsSubstring("mixes devices"));
  CHECK(there.sum().item<int>() == 2);
  CHECK(counting->waits == 1);
  CHECK(counting->uploads == 1);

  Tensor unordered;
  {
    const c10::StreamGuard side(
        c10::impl::VirtualGuardImpl(there.device().type()).getStreamFromGlobalPool(there.device()));
    unordered = torch::ones({2}).to(there.device());
  }
  CHECK_THROWS_WITH(unordered + 1, ContainsSubstring("no event"));
}

TEST_CASE("100 updates read nothing and move each batch once") {
  needs_simulated();
  const auto train = rows(small_data(800), {.batch_size = 8, .shuffle = true});
  const auto run = [&](torch::Device device, tl::Precision precision) {
    Usual usual({.device = device, .precision = precision});
    usual.opt.clip_norm(0.5);
    usual.opt.schedule(tl::warmup(10, tl::cosine({.updates = 90})));
    simulated::Counters last;
    usual.trainer.add(Hooks([&](tl::Run&) { last = simulated::counters(); }));
    usual.trainer.add(tl::GradientNorm(usual.opt));
    usual.trainer.add(tl::WeightAverage());
    usual.trainer.add(tl::StopOnNonFinite());
    const simulated::Counting counting;
    usual.trainer.fit(train);
    return std::pair{last, weights(*usual.net)};
  };
  const c10::DeviceGuard current(simulated::device());
  const auto [counters, found] = run(simulated::device(GENERATE(0, 1)), tl::Precision::fp32);
  CHECK(counters.waits == 0);
  CHECK(counters.uploads == 200);
  CHECK(counters.side_uploads == 200);
  CHECK(distance(found, run(torch::kCPU, tl::Precision::fp32).second) == 0);
  CHECK(run(simulated::device(), tl::Precision::fp16).first.waits <= 100);
}

TEST_CASE("fp16 with tensor weights reads once an update, and data on the device stays there") {
  needs_simulated();
  const Usual usual({.device = simulated::device(), .precision = tl::Precision::fp16});
  const auto data = small_data(80);
  const auto train = rows({data.input.to(usual.rt.device()), data.target.to(usual.rt.device())},
                          {.batch_size = 8, .shuffle = true});
  const simulated::Counting counting;
  tl::Accumulator<1> total;
  for (const auto& [x, y] : usual.rt.batches(train)) {
    const auto loss = tl::cross_entropy(usual.net(x), y);
    usual.opt.backward(loss, {.weight = (y >= 0).sum()});
    usual.opt.step();
    total.add(loss);
  }
  CHECK(counting->waits == 10);
  CHECK(counting->uploads == 1);  // the epoch's order
}

TEST_CASE("a range may refill one buffer, on the host or on the device", "[device]") {
  const OneWeight one({.device = accelerator()});
  const auto buffer = torch::zeros({1}, each_device());
  const auto refilled = std::views::iota(1, 4) | std::views::transform([&](int value) {
                          return tl::Batch{buffer.fill_(value)};
                        });
  tl::Trainer(one.rt, one.step()).fit(refilled);
  CHECK(one.value() == -6);
}

TEST_CASE("DeviceGuard moves weights, gradients and state there and back", "[device]") {
  const auto data = small_data(8);
  const bool fused = GENERATE(true, false);
  const auto train = [&](torch::Device device) {
    torch::manual_seed(0);
    auto model = std::make_shared<Awkward>();
    nn::CrossEntropyLoss loss(nn::CrossEntropyLossOptions().weight(torch::tensor({1.F, 2.F, 3.F})));
    const Tensors parameters{model->scale, model->linear->weight};
    std::shared_ptr<torch::optim::Optimizer> optimizer =
        std::make_shared<torch::optim::Adam>(parameters, 0.1);
    if (fused) optimizer = std::make_shared<tl::Adam>(parameters, tl::AdamOptions{.lr = 0.1});
    const auto update = [&](const tl::Batch& batch) {
      loss(model->forward(batch.input), batch.target).backward();
      optimizer->step();
    };
    update(data);
    {
      const tl::DeviceGuard guard(device, model, loss, optimizer);
      CHECK(all_on(*model, device));
      CHECK(model->scale.is_same(model->named_parameters()["scale"]));
      CHECK(model->linear->weight.is_same(model->named_parameters()["tied"]));
      update(guard(data));
    }
    CHECK(all_on(*model, torch::kCPU));
    update(data);
    return weights(*model);
  };
  CHECK(distance(train(accelerator()), train(torch::kCPU)) < 1e-5);
}

TEST_CASE("DeviceGuard nests, survives exceptions, and can be released") {
  needs_simulated();
  Awkward model;
  auto tensor = torch::ones({2});
  const auto current = [] { return torch::empty({1}, simulated::device().type()).device(); };
  const c10::DeviceGuard first(simulated::device(0));
  try {
    const tl::DeviceGuard outer(simulated::device(0), model, tensor);
    {
      const tl::DeviceGuard inner("sim:1", model);
      CHECK(all_on(model, simulated::device(1)));
      CHECK(current() == simulated::device(1));
      const auto moved =
          inner(std::map<std::string, std::tuple<Tensor, int, std::optional<Tensor>>>{
              {"a", {tensor, 1, tensor}}});
      CHECK(std::get<2>(moved.at("a")).value_or(tensor).device() == simulated::device(1));
    }
    CHECK(all_on(model, simulated::device(0)));
    CHECK(current() == simulated::device(0));
    throw std::domain_error("leaves the scope");
  } catch (const std::domain_error&) {
    CHECK(all_on(model, torch::kCPU));
    CHECK(tensor.is_cpu());
  }
  tl::DeviceGuard(simulated::device(1), model).release();
  CHECK(all_on(model, simulated::device(1)));
}

TEST_CASE("a move that fails half way leaves all where it was") {
  needs_simulated();
  Awkward model;
  const simulated::Counting counting;
  counting->byte_limit = simulated::used_bytes() + 70;
  CHECK_THROWS_AS(tl::DeviceGuard(simulated::device(), model), c10::OutOfMemoryError);
  CHECK(counting->uploads > 0);
  CHECK(all_on(model, torch::kCPU));
}

TEST_CASE("an awkward module is moved, averaged, saved and loaded", "[device]") {
  const Folder folder;
  const tl::Runtime rt({.device = each_device()});
  const auto net = rt.model("net", std::make_shared<Awkward>());
  const auto opt = rt.optimizer<tl::Adam>("opt", net, {.lr = 0.1});
  tl::Trainer trainer(rt, tl::supervised(net, opt, tl::cross_entropy));
  trainer.add(tl::WeightAverage());
  const Batches batches{small_data(8)};
  trainer.fit(batches, batches);
  rt.save(folder / "all");
  tl::save_weights(net, folder / "net.pt");
  const auto saved = weights(*net);
  for (const bool all : {true, false}) {
    trainer.fit(batches, batches);
    CHECK(distance(weights(*net), saved) > 0.01);
    all ? rt.load(folder / "all") : tl::load_weights(net, folder / "net.pt");
    CHECK(distance(weights(*net), saved) == 0);
    CHECK(net->scale.is_same(net->named_parameters()["scale"]));
  }
}

TEST_CASE("a forward that calls view trains, or the failure names channels_last") {
  const tl::Runtime rt({.device = "cpu"});
  const tl::Batch batch{torch::randn({4, 2, 2, 2}), torch::randint(12, {4})};
  const auto step = [&](const std::string& name, bool channels_last) {
    const auto net = rt.model(name, Viewing(), {.channels_last = channels_last});
    return tl::Trainer(rt, tl::supervised(net, rt.optimizer<tl::SGD>(name, net), tl::cross_entropy))
        .step(batch);
  };
  CHECK(step("plain", false)["train/loss"] > 0);
  CHECK_FAILS(step("tuned", true), "channels_last");
}

}  // namespace testing
