#include "examples/common/fashion_mnist.hpp"
#include "tests/support/testing.hpp"

namespace testing {

TEST_CASE("a model runs in the runtime's precision, and gives fp32 back", "[device]") {
  const auto [precision, dtype] = GENERATE(std::pair{tl::Precision::bf16, torch::kBFloat16},
                                           std::pair{tl::Precision::fp16, torch::kHalf});
  std::optional<torch::Dtype> inside;
  const nn::Functional spy([&](const Tensor& x) { return inside = x.scalar_type(), x; });
  const Usual usual({.device = each_device(), .precision = precision},
                    nn::Sequential{nn::Linear(4, 3), spy});
  const auto input = small_data(2).input.to(usual.rt.device());
  CHECK(usual.net(input).scalar_type() == torch::kFloat);
  CHECK(inside == dtype);
  CHECK(input.mm(input.t()).scalar_type() == torch::kFloat);
  const auto scope = usual.rt.autocast();
  CHECK(input.mm(input.t()).scalar_type() == dtype);
}

TEST_CASE("a precision that the device lacks is a failure") {
  needs_simulated();
  // As on a device whose vendor wrote no autocast rules.
  torch::Library library(torch::Library::IMPL, "aten", c10::DispatchKey::AutocastPrivateUse1,
                         __FILE__, __LINE__);
  library.impl("mm", torch::CppFunction::makeFallthrough());
  CHECK_FAILS(tl::Runtime({.device = simulated::device(), .precision = tl::Precision::bf16}),
              "has no bf16");
}

TEST_CASE("an fp16 overflow takes no update, lowers the scale, and leaves the rest still",
          "[device]") {
  const OneWeight one({.device = each_device(), .precision = tl::Precision::fp16});
  one.opt.schedule([](std::int64_t update) { return static_cast<double>(update + 1); });
  tl::Trainer trainer(one.rt, [&](tl::Step& step, const tl::Batch& batch) {
    step.minimize(one.opt, (one.weight.to(torch::kHalf).to(torch::kFloat) * batch.input).sum());
  });
  const auto& average = trainer.add(tl::WeightAverage({.decay = 0.5, .warm_up = false}));
  // A gradient of 1 overflows at the first scale, 65536, and not at half of it.
  trainer.fit(Batches{filled(1, 0.5), filled(1, 1), filled(1, 1)});
  CHECK(one.opt.updates() == 2);
  CHECK(one.value() == -0.5 - 2);
  average.apply();
  CHECK(one.value() == -1.5);
  CHECK_FAILS(trainer.fit(Batches(60, filled(1, NAN))), "50 times in a row");
}

TEST_CASE("token counts do not overflow fp16", "[device]") {
  const OneWeight one({.device = each_device(), .precision = tl::Precision::fp16});
  for (const int count : {3, 100'000}) {
    one.opt.backward(one.weight.to(torch::kHalf).to(torch::kFloat) * (count == 3 ? 0.5 : 0.25),
                     {.weight = torch::tensor(count).to(one.rt.device())});
  }
  one.opt.step();
  CHECK(one.value() == Approx(-0.25).epsilon(1e-3));
}

TEST_CASE("a Conv2d learns under bf16, also after a forward without gradients", "[device]") {
  const tl::Runtime rt({.device = each_device(), .precision = tl::Precision::bf16, .seed = 0});
  const auto net = rt.model("net", nn::Conv2d(2, 2, 1));
  const auto opt = rt.optimizer<tl::SGD>("opt", net, {.lr = 0.3});
  tl::Trainer trainer(rt, [=](tl::Step& step, const tl::Batch& batch) {
    {
      const torch::NoGradGuard no_gradients;
      net(batch.input);
    }
    const auto loss = tl::mse(net(batch.input), batch.input);
    step.minimize(opt, loss);
    step.mean("loss", loss);
  });
  const auto scope = rt.autocast();  // around all updates, where a cached cast would go stale
  const auto losses =
      trainer.fit(Batches{{torch::randn({4, 2, 3, 3})}}, {.epochs = 20}).series("train/loss");
  CHECK(losses.back() < losses.front() / 100);
}

TEST_CASE("bf16 and fp16 come within a point of fp32 on FashionMNIST", "[slow][device]") {
  if (!std::filesystem::exists(example::fashion_mnist_folder())) {
    SKIP("run scripts/fashion-mnist for the data");
  }
  const auto train = rows(example::read_fashion_mnist(example::fashion_mnist_folder(), "train"),
                          {.batch_size = 256, .shuffle = true});
  const auto accuracy = [&](tl::Precision precision) {
    torch::manual_seed(0);
    Usual usual({.device = torch::cuda::is_available() ? "cuda" : "cpu", .precision = precision},
                nn::Sequential{nn::Linear(784, 64), nn::ReLU(), nn::Linear(64, 10)});
    return usual.trainer.fit(train).last("train/accuracy");
  };
  const double full = accuracy(tl::Precision::fp32);
  CHECK(full > 0.75);
  CHECK(accuracy(tl::Precision::bf16) == Approx(full).margin(0.01));
  CHECK(accuracy(tl::Precision::fp16) == Approx(full).margin(0.01));
}

}  // namespace testing
