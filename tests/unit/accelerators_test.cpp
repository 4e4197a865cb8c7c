#include <bit>
#include <future>

#include "tests/support/recorded.hpp"

// Where real accelerators differ from the CPU, and from each other.

namespace testing {
namespace {

/// Each sample is the index of the device that a plain `torch::kCUDA` would mean.
struct DeviceIndices {
  static std::int64_t size() { return 8; }
  static tl::Batch get(std::int64_t, torch::Generator&) {
    return {torch::full({},
                        c10::impl::VirtualGuardImpl(simulated::device().type()).getDevice().index(),
                        torch::kFloat)};
  }
};

}  // namespace

TEST_CASE("all passes upload on one stream") {
  needs_simulated();
  Usual usual({.device = simulated::device()});
  const auto data = rows(small_data(8), {.batch_size = 4});
  const simulated::Counting counting;
  usual.trainer.fit(data, data, {.epochs = 20});
  CHECK(std::popcount(counting->upload_streams) == 1);
}

TEST_CASE("the runtime's device is current in a loader's workers, and in a thread that trains") {
  needs_simulated();
  const c10::DeviceGuard first(simulated::device(0));
  const OneWeight one({.device = simulated::device(1)});
  const tl::Loader data(DeviceIndices(), {.batch_size = 2, .workers = GENERATE(0, 2)});
  for (const auto& batch : data) CHECK(batch.input.sum().item<int>() == 2);
  tl::Trainer trainer(one.rt, [&](tl::Step& step, const tl::Batch& batch) {
    one.step()(step, {batch.input * torch::ones({2}, simulated::device().type())});
  });
  std::async(std::launch::async, [&] { trainer.fit(data); }).get();
  CHECK(one.value() == -4);
}

TEST_CASE("auto_micro_batch halves where running out of memory is a plain error") {
  needs_simulated();
  const simulated::WithTraits as_mps({.typed_out_of_memory = false});
  const OneWeight one({.device = simulated::device()});
  const simulated::Counting counting;
  counting->byte_limit = simulated::used_bytes() + 100'000;
  tl::Trainer(one.rt, [&](tl::Step& step, const tl::Batch& batch) {
    one.step()(step, {batch.input.repeat({1000})});
  }).fit(Batches(2, filled(64, 1)), {.micro_batch = tl::auto_micro_batch});
  CHECK(one.value() == Approx(-2).epsilon(1e-3));
}

TEST_CASE("a device without doubles trains and sums") {
  needs_simulated();
  const simulated::WithTraits as_some_xpus({.doubles = false});
  const bool fused = GENERATE(true, false), capture = GENERATE(false, true);
  simulated::set_fused_kernels(fused);
  const auto restore = c10::make_scope_exit([] { simulated::set_fused_kernels(true); });
  auto data = small_data(37);
  data.target.slice(0, 0, 37, 3).fill_(-100);
  const auto run = [&](torch::Device device) {
    const Folder folder;
    const Usual usual({.device = device});
    usual.opt.clip_norm(0.5);
    tl::Accumulator<1> total;
    const StepFunction step = [&](tl::Step& context, const tl::Batch& batch) {
      tl::supervised(usual.net, usual.opt, tl::cross_entropy, tl::accuracy)(context, batch);
      context.mean("input", batch.input.mean(), (batch.target >= 0).sum());
      total.add(batch.input);
    };
    tl::Trainer trainer(usual.rt, capture ? recorded(step) : step);
    trainer.add(tl::GradientNorm(usual.opt));
    trainer.add(tl::WeightAverage());
    trainer.add(tl::StopOnNonFinite());
    trainer.add(tl::Checkpointing({.directory = folder.path}));
    const auto train = rows(data, {.batch_size = 8});
    const auto history = trainer.fit(train, train, {.epochs = 3, .accumulate = 2});
    usual.rt.load(folder / *folder.names().rbegin());
    auto results = weights(*usual.net);
    for (const auto& name : history.names()) results.push_back(torch::tensor(history.last(name)));
    results.push_back(torch::tensor(total[0]));
    return results;
  };
  CHECK(distance(run(simulated::device()), run(torch::kCPU)) < 1e-4);
}

TEST_CASE("a loss that autocast bans works in supervised, and is explained elsewhere", "[device]") {
  const tl::Batch batch{small_data(8).input, torch::rand({8, 3})};
  const auto run = [&](torch::Device device) {
    auto model = small_net();
    model->push_back(nn::Sigmoid());
    const Usual usual({.device = device, .precision = tl::Precision::bf16}, model);
    const auto own = [](const Tensor& output, const Tensor& target) {
      return torch::binary_cross_entropy(output, target);
    };
    const auto means =
        tl::Trainer(usual.rt, tl::supervised(usual.net, usual.opt, nn::BCELoss(), own)).step(batch);
    CHECK(means["train/metric1"] == means["train/loss"]);
    tl::Trainer trainer(usual.rt, [&](tl::Step&, const tl::Batch& given) {
      own(usual.net(given.input), given.target);
    });
    if (!device.is_cpu()) CHECK_FAILS(trainer.step(batch), "AutocastScope");
    return means["train/loss"];
  };
  CHECK(run(accelerator()) == Approx(run(torch::kCPU)).epsilon(0.02));
}

}  // namespace testing
