// Gradients that are hidden, complex, huge or missing.

#include "tests/support/recompute.hpp"
#include "tests/support/recorded.hpp"

namespace testing {
namespace {

struct TwoLayers : nn::Module {
  Tensor forward(const Tensor& input) { return head(body(input)); }
  nn::Linear body = register_module("body", nn::Linear(4, 8));
  nn::Linear head = register_module("head", nn::Linear(8, 5));
};

struct PassThrough : torch::autograd::Function<PassThrough> {
  static Tensor forward(torch::autograd::AutogradContext*, const Tensor& input) {
    return input.clone();
  }
  static Tensors backward(torch::autograd::AutogradContext*, const Tensors& gradients) {
    return gradients;
  }
};

}  // namespace

TEST_CASE("a Function that runs its own backward pass gives the gradients of loss.backward()",
          "[device]") {
  const auto device = each_device();
  const bool also_plain = GENERATE(false, true), capture = GENERATE(false, true);
  const auto batches = split(small_data(48, torch::kDouble), std::vector<std::int64_t>(6, 8));
  const auto fresh = [&] {
    return torch::manual_seed(0), std::make_shared<Recomputing>(also_plain);
  };
  const auto plain = fresh();
  torch::optim::SGD stock(plain->parameters(), 0.5);
  for (const auto& [input, target] : batches) {
    stock.zero_grad();
    torch::cross_entropy_loss(plain->forward(input), target).backward();
    stock.step();
  }
  const tl::Runtime rt({.device = device});
  const auto net = rt.model("net", fresh());
  const StepFunction step =
      tl::supervised(net, rt.optimizer<tl::SGD>("opt", net, {.lr = 0.5}), tl::cross_entropy);
  tl::Trainer(rt, capture ? recorded(step) : step).fit(batches, {.micro_batch = 4});
  CHECK(distance(*net, *plain) < 1e-12);
}

TEST_CASE("a recomputed block gets no gradient from another optimizer's loss") {
  const tl::Runtime rt({.device = "cpu", .seed = 0});
  const auto net = rt.model("net", Recomputing(false));
  const auto of_block = rt.optimizer<tl::SGD>("block", net->block, {.lr = 1});
  const auto of_head = rt.optimizer<tl::SGD>("head", net->head, {.lr = 1});
  const auto input = small_data(5, torch::kDouble).input;
  net(input).sum().backward();
  const auto expected = (net->block->weight - net->block->weight.grad()).detach();
  of_block.backward(net(input).sum());
  of_head.backward(net(input).square().sum());
  of_block.step();
  CHECK(distance({net->block->weight}, {expected}) < 1e-12);
}

TEST_CASE("a Function in a generator whose graph is freed does not hinder the critic") {
  const tl::Runtime rt({.device = "cpu"});
  const auto made = torch::full({}, 2., torch::requires_grad()),
             judge = torch::full({}, 3., torch::requires_grad());
  const auto generator = rt.optimizer<tl::SGD>("generator", made, {.lr = 1}),
             critic = rt.optimizer<tl::SGD>("critic", judge, {.lr = 1});
  const auto fake = PassThrough::apply(made.square());
  generator.backward(-fake * judge);
  critic.backward(fake * judge);
  generator.step();
  critic.step();
  CHECK(made.item<double>() == 2 + 2 * 2 * 3);
  CHECK(judge.item<double>() == 3 - 4);
}

TEST_CASE("a complex weight trains as the pair of its parts does") {
  const int kind = GENERATE(0, 1, 2, 3);
  const bool clip = GENERATE(false, true);
  const auto train = [&](bool complex) {
    const tl::Runtime rt({.device = "cpu", .seed = 0});
    const auto start = torch::randn({5}, torch::kComplexDouble), input = torch::randn_like(start);
    const auto weight = (complex ? start : torch::view_as_real(start).clone()).requires_grad_();
    const auto opt =
        !complex && kind == 0
            ? rt.optimizer<torch::optim::AdamW>("opt", weight, torch::optim::AdamWOptions(0.1))
        : kind == 0 ? rt.optimizer<tl::AdamW>("opt", weight, {.lr = 0.1})
        : complex && kind == 1
            ? rt.optimizer<tl::SGD>("opt", weight, {.lr = 0.1, .momentum = 0.9})
            : rt.optimizer<torch::optim::SGD>(
                  "opt", weight, torch::optim::SGDOptions(0.1).momentum(kind == 3 ? 0 : 0.9));
    if (clip) opt.clip_norm(0.1);
    for (int update = 0; update < 3; ++update) {
      opt.backward(
          tl::mae((complex ? weight : torch::view_as_complex(weight)).conj() * input, input));
      opt.step();
    }
    return complex ? torch::view_as_real(weight) : weight;
  };
  CHECK(distance({train(true)}, {train(false)}) < 1e-7);
}

TEST_CASE("what is not defined for complex tensors is a failure") {
  const auto complex = torch::full({2, 2}, c10::complex<float>(1, 2), torch::kComplexFloat),
             real = torch::ones({2, 2});
  const auto classes = torch::zeros({2}, torch::kLong);
  CHECK_FAILS(tl::mse(complex, complex), "complex");
  CHECK_FAILS(tl::mse(real, complex), "complex");
  CHECK_FAILS(tl::cross_entropy(complex, classes), "complex");
  CHECK_FAILS(tl::accuracy(complex, classes), "complex");
  CHECK_FAILS(tl::top_k(1)(complex, classes), "complex");
  CHECK_FAILS(tl::ConfusionMatrix(2).add(complex, classes), "complex");
  CHECK_FAILS(tl::Accumulator<1>().add(complex), "complex");
  CHECK_FAILS(tl::Number(complex.sum()), "complex");

  const tl::Runtime rt({.device = "cpu"});
  const auto weight = complex.clone().requires_grad_();
  const auto stock = rt.optimizer<torch::optim::Adam>("stock", weight, torch::optim::AdamOptions());
  CHECK_FAILS(stock.backward(weight.sum(), {.weight = 2}), "must be real");
  stock.backward(weight.abs().sum());
  CHECK_FAILS(stock.step(), "use tl::Adam");
  const auto clipped = rt.optimizer<tl::SGD>("clipped", weight);
  clipped.clip_value(1);
  clipped.backward(weight.abs().sum());
  CHECK_FAILS(clipped.step(), "use clip_norm");
  CHECK(weight.equal(complex));
}

TEST_CASE(
    "clip_norm takes a step of its norm however large the gradient, and none if that is not finite",
    "[device]") {
  const auto device = each_device();
  const auto [dtype, size] = GENERATE(table<torch::Dtype, double>({{torch::kFloat, 10},
                                                                   {torch::kFloat, 1e25},
                                                                   {torch::kFloat, 5e37},
                                                                   {torch::kDouble, 1e300},
                                                                   {torch::kFloat, INFINITY},
                                                                   {torch::kFloat, NAN}}));
  const Warnings warnings;
  const tl::Runtime rt({.device = device});
  const auto zero = [&, type = dtype] {
    return torch::zeros({}, torch::device(device).dtype(type)).requires_grad_();
  };
  const auto first = zero(), second = zero();
  const auto opt = rt.optimizer<tl::SGD>("opt", {first, second}, {.lr = 1});
  opt.clip_norm(1);
  tl::Trainer(rt, [&, factor = size](tl::Step& step, const tl::Batch&) {
    step.minimize(opt, first * (3 * factor) + second * (4 * factor));
  }).fit(Batches(2, filled(1, 0)));
  const bool finite = std::isfinite(size);
  CHECK(first.item<double>() == Approx(finite ? -2 * 0.6 : 0));
  CHECK(second.item<double>() == Approx(finite ? -2 * 0.8 : 0));
  CHECK(opt.skipped_updates().value() == (finite ? 0 : 2));
  CHECK(warnings.count() == 0);
}

TEST_CASE("a layer that is replaced after the optimizer was made is a failure with its name") {
  const tl::Runtime rt({.device = "cpu"});
  const auto net = rt.model("net", TwoLayers());
  const StepFunction step =
      tl::supervised(net, rt.optimizer<tl::SGD>("opt", net), tl::cross_entropy);
  tl::Trainer trainer(rt, GENERATE(false, true) ? recorded(step) : step);
  const auto data = rows(small_data(8), {.batch_size = 2});
  if (GENERATE(false, true)) trainer.fit(data);
  net->head = nn::Linear(8, 3);
  if (GENERATE(false, true)) net->replace_module("head", net->head);
  const auto before = weights(*net);
  for (int attempt = 0; attempt < 2; ++attempt) CHECK_FAILS(trainer.fit(data), "net/head.weight");
  CHECK(distance(before, weights(*net)) == 0);
}

TEST_CASE("parameters that were left out on purpose, or have a new optimizer, are no failure") {
  const tl::Runtime rt({.device = "cpu"});
  const auto net = rt.model("net", TwoLayers());
  const auto first = rt.optimizer<tl::SGD>("first", net->head);
  const auto teacher = rt.model("teacher", TwoLayers());
  first.backward((net(small_data(4).input.requires_grad_()) - teacher(small_data(4).input)).sum());
  first.step();
  net->head = net->replace_module("head", nn::Linear(8, 3));
  const auto second = rt.optimizer<tl::SGD>("second", net->head);
  net->register_module("for_later", nn::Linear(8, 3));
  tl::Trainer(rt, tl::supervised(net, second, tl::cross_entropy)).fit(Batches{small_data(4)});
  CHECK(second.updates() == 1);
}

TEST_CASE("BatchNorm on a slice of one sample is a failure that names the options") {
  Usual usual({.device = "cpu"}, nn::Sequential{nn::BatchNorm1d(4), nn::Linear(4, 3)});
  CHECK_FAILS(usual.trainer.fit(Batches{small_data(3)}, {.micro_batch = 2}), "micro_batch at 3");
  CHECK_FAILS(usual.net(small_data(1).input), "drop_last");
  usual.trainer.fit(split(small_data(21), {2, 3, 4, 5, 7}), {.micro_batch = 3});
  CHECK(usual.opt.updates() == 5);
}

TEST_CASE("auto_micro_batch runs each batch once, though its memory is refilled or changed") {
  const OneWeight one;
  const auto buffer = torch::zeros({4});
  const auto refilled = std::views::iota(0, 2) | std::views::transform([&](int i) {
                          return tl::Batch{buffer.fill_(i == 0 ? 1 : 10)};
                        });
  tl::Trainer(one.rt, [&](tl::Step& step, const tl::Batch& batch) {
    batch.input.mul_(2);
    TORCH_CHECK_WITH(OutOfMemoryError, batch.input.sum().item<int>() < 80, "out of memory");
    one.step()(step, batch);
  }).fit(refilled, {.accumulate = 2, .micro_batch = tl::auto_micro_batch});
  CHECK(one.value() == -(2 + 20) / 2.);
}

TEST_CASE("a step carries a hidden state over batches, slice by slice", "[device]") {
  const OneWeight one({.device = each_device()});
  const auto hidden = torch::zeros({6}, one.rt.device());
  const StepFunction step = [&](tl::Step& context, const tl::Batch& batch) {
    CHECK(context.batch_samples() == 6);
    hidden.narrow(0, context.first_row(), context.samples()).add_(batch.input);
    one.step()(context, batch);
  };
  tl::Trainer(one.rt, GENERATE(false, true) ? recorded(step) : step)
      .fit(Batches(8, {torch::arange(6.)}), {.micro_batch = GENERATE(0, 2)});
  CHECK(hidden.cpu().equal(8 * torch::arange(6.)));
}

TEST_CASE("a gradient that is a view of the backward pass's first one can be scaled") {
  const OneWeight one;
  one.opt.clip_norm(0.25);
  for (int update = 0; update < 2; ++update) {
    one.opt.backward(one.weight.view({1}));
    one.opt.step();
    CHECK(one.opt.gradient_norm().item<double>() == 1);
  }
}

}  // namespace testing
