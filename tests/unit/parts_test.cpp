// A step on parts of a batch gives the whole batch's update, or is refused.

#include "tests/support/recorded.hpp"
#include "tests/support/testing.hpp"

namespace testing {
namespace {

struct Recurrent : nn::Module {
  explicit Recurrent(bool batch_first)
      : gru(register_module("gru", nn::GRU(nn::GRUOptions(3, 1).batch_first(batch_first)))) {}
  Tensor forward(const Tensor& input) { return std::get<0>(gru(input)); }
  nn::GRU gru;
};

/// The weights after two updates on `data`.
Tensors trained_in_slices(const tl::RuntimeOptions& options, const auto& make, const auto& loss,
                          const tl::Batch& data, std::int64_t slice, bool compiles = false) {
  const tl::Runtime rt(options);
  torch::manual_seed(1);
  const auto net = rt.model("net", make());
  const StepFunction step =
      tl::supervised(net, rt.optimizer<tl::SGD>("opt", net, {.lr = 0.05}), loss);
  tl::Trainer(rt, compiles ? recorded(step) : step)
      .fit(Batches{data}, {.epochs = 2, .micro_batch = slice});
  return weights(*net);
}

using Loss = std::function<Tensor(const Tensor&, const Tensor&)>;

}  // namespace

TEST_CASE("a loss that is no mean over the rows is refused in slices, unless it says so",
          "[device]") {
  const tl::RuntimeOptions options{.device = each_device(),
                                   .precision = GENERATE(tl::Precision::fp32, tl::Precision::bf16)};
  const auto slice = GENERATE(1, 4, 12);
  const bool compiles = GENERATE(false, true);
  const auto loss = GENERATE(
      Loss([](const Tensor& output, const Tensor& target) {
        return torch::cross_entropy_loss(output, target, {}, at::Reduction::Sum);
      }),
      Loss([](const Tensor& output, const Tensor& target) {
        return torch::cross_entropy_loss(output, target, torch::arange(1, 20, 9, output.options()));
      }),
      Loss([](const Tensor& output, const Tensor&) {
        return (output + 3 + 0.1 * torch::randn_like(output)).square().sum();
      }),
      Loss([](const Tensor& output, const Tensor&) {
        return output.mm(output.t()).logsumexp(1).mean();
      }));
  const auto make = [] { return small_net(); };
  CHECK_FAILS(trained_in_slices(options, make, loss, small_data(24), slice, compiles),
              "tl::per_slice");
  CHECK(distance(trained_in_slices(options, make, tl::per_slice(loss), small_data(24), 12),
                 weights(*small_net())) > 0);
  CHECK(distance(trained_in_slices(options, make, loss, small_data(24), 0), weights(*small_net())) >
        0);
}

TEST_CASE("a difference that the first slices hide is found later") {
  const Loss weighted = [](const Tensor& output, const Tensor& target) {
    return torch::cross_entropy_loss(output, target, torch::tensor({1.F, 9.F, 20.F}));
  };
  const Loss plain = [](const Tensor& output, const Tensor& target) {
    return torch::cross_entropy_loss(output, target);
  };
  const auto from_zero = [] {
    const nn::Linear layer(4, 3);
    for (const auto& parameter : layer->parameters()) parameter.detach().zero_();
    return layer;
  };
  CHECK_FAILS(trained_in_slices({.device = "cpu"}, from_zero, weighted, small_data(32), 8),
              "WeightedMean");
  const auto padded_late = small_data(56);
  padded_late.target[53] = -100;
  CHECK_FAILS(trained_in_slices(
                  {.device = "cpu"}, [] { return small_net(); }, plain, padded_late, 8),
              "WeightedMean");
}

TEST_CASE("a time-major batch is refused in slices, and one with its samples first is not") {
  const auto slice = GENERATE(1, 4);
  const tl::Batch data{torch::randn({10, 8, 3}), torch::randn({10, 8, 1})};
  const auto run = [&](bool batch_first, std::int64_t rows) {
    return trained_in_slices(
        {.device = "cpu"}, [=] { return Recurrent(batch_first); }, tl::mse, data, rows);
  };
  CHECK_FAILS(run(false, slice), "batch_first");
  CHECK(distance(run(true, slice), run(true, 0)) < 1e-6);
}

TEST_CASE("the trial passes right steps, and leaves no trace in them", "[device]") {
  const tl::RuntimeOptions options{
      .device = each_device(),
      .precision = GENERATE(tl::Precision::fp32, tl::Precision::bf16, tl::Precision::fp16)};
  const auto seed = GENERATE(range(0, 6));
  const auto make = [&] {
    return nn::Sequential{
        nn::ReLU(nn::ReLUOptions(true)),
        nn::Linear(4, 16),
        nn::BatchNorm1d(nn::BatchNormOptions(16).track_running_stats(seed % 2 == 0)),
        nn::Dropout(0.3),
        nn::Functional([=](const Tensor& x) { return seed == 2 ? x + torch::randn_like(x) : x; }),
        nn::Linear(16, 3)};
  };
  const Loss loss = [&](const Tensor& output, const Tensor& target) {
    return torch::cross_entropy_loss(output * (1 + 20 * seed), target) +
           0.1 * output.square().mean() + 3;
  };
  const auto found =
      trained_in_slices(options, make, loss, small_data(30), 3 + seed, seed % 3 == 1);
  CHECK(distance(found, trained_in_slices(options, make, tl::per_slice(loss), small_data(30),
                                          3 + seed, seed % 3 == 1)) == 0);
}

TEST_CASE("the trial leaves a loss's own generator and sums as they were") {
  const auto run = [](bool is_tried) {
    const Usual usual;
    auto generator = at::detail::createCPUGenerator(1);
    usual.rt.track("generator", generator);
    tl::Accumulator<1> seen;
    const Loss loss = [&](const Tensor& output, const Tensor& target) {
      seen.add(target.size(0));
      return torch::cross_entropy_loss(output + torch::randn(output.sizes(), generator), target);
    };
    const StepFunction step = is_tried ? StepFunction(tl::supervised(usual.net, usual.opt, loss))
                                       : tl::supervised(usual.net, usual.opt, tl::per_slice(loss));
    tl::Trainer(usual.rt, step).fit(Batches(2, small_data(8)), {.micro_batch = 4});
    CHECK(seen[0] == 16);
    return weights(*usual.net);
  };
  CHECK(distance(run(true), run(false)) == 0);
}

TEST_CASE("a step that works in place never changes the data", "[device]") {
  const OneWeight one({.device = each_device()});
  const auto input =
      torch::arange(12., GENERATE(false, true) ? one.rt.device() : torch::kCPU).view({6, 2});
  const auto before = input.clone();
  const auto step = [&](tl::Step& context, const tl::Batch& batch) {
    batch.input.mul_(2);
    one.step()(context, batch);
  };
  auto trainer = GENERATE(false, true) ? tl::Trainer(one.rt, simulated::compiled(step))
                                       : tl::Trainer(one.rt, step);
  const auto data = rows({input}, {.batch_size = 2});
  trainer.fit(data, data, {.epochs = 5});
  trainer.fit(Batches{{input}}, {.more_epochs = 12});
  trainer.step({input});
  CHECK(one.value() == -2 * (5 * (1.5 + 5.5 + 9.5) + 13 * 5.5));
  tl::predict(one.rt, [](const tl::Batch& batch) { return batch.input.zero_(); }, data);
  for (const auto& batch : data) batch.input.zero_();
  for (const auto& batch : one.rt.batches(data)) batch.input.zero_();
  CHECK(input.equal(before));
}

TEST_CASE("an update whose gradient is NaN changes nothing under clip_norm", "[device]") {
  const auto device = each_device();
  const auto kind = GENERATE(0, 1, 2);
  const bool compiles = GENERATE(false, true), has_fused_kernels = GENERATE(true, false);
  if (simulated::install()) simulated::set_fused_kernels(has_fused_kernels);
  const auto restore = c10::make_scope_exit([] {
    if (simulated::install()) simulated::set_fused_kernels(true);
  });
  const auto run = [&](const Batches& batches, bool stops = false) {
    const tl::Runtime rt({.device = device});
    const auto net = rt.model("net", small_net());
    const auto opt =
        kind == 0 ? rt.optimizer<tl::AdamW>("opt", net, {.lr = 0.1})
        : kind == 1
            ? rt.optimizer<tl::SGD>("opt", net, {.lr = 0.1, .momentum = 0.9, .weight_decay = 0.1})
            : rt.optimizer<torch::optim::AdamW>("opt", net, torch::optim::AdamWOptions(0.1));
    opt.clip_norm(1);
    const StepFunction step = [=](tl::Step& context, const tl::Batch& batch) {
      const auto loss = (net(batch.input) - batch.target).square().nanmean();
      context.minimize(opt, loss);
      context.mean("loss", loss);
    };
    tl::Trainer trainer(rt, compiles ? recorded(step) : step);
    if (stops) trainer.add(tl::StopOnNonFinite());
    const auto stopped_by = trainer.fit(batches).stopped_by();
    return std::pair(weights(*net), stopped_by);
  };
  const tl::Batch good{small_data(4).input, torch::ones({4, 3})},
      bad{good.input, good.target.clone()};
  bad.target[0] = NAN;
  CHECK(distance(run({bad, good, good, good, good, bad, good, bad}).first,
                 run(Batches(5, good)).first) < 1e-6);
  CHECK_THAT(run({good, bad, good}, true).second,
             ContainsSubstring("a gradient of optimizer \"opt\""));
  if (kind == 0) CHECK_FAILS(run(Batches(60, bad)), "in a row");
}

TEST_CASE("statistics that a skipped update has spoilt are a failure, and are not saved",
          "[device]") {
  const Folder folder;
  Usual usual({.device = each_device()}, nn::Sequential{nn::BatchNorm1d(4), nn::Linear(4, 3)});
  usual.opt.clip_norm(1);
  usual.trainer.add(tl::Checkpointing({.directory = folder.path, .every_updates = 2}));
  const Batches batches{small_data(4), small_data(4), small_data(4)};
  batches[1].input[0] = NAN;
  CHECK_FAILS(usual.trainer.fit(batches), "net/0.running_mean");
  CHECK(folder.names() == std::set<std::string>{".lock"});
}

}  // namespace testing
