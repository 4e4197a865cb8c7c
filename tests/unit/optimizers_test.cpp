#include "tests/support/testing.hpp"

namespace testing {
namespace {

namespace optim = torch::optim;

/// An optimizer of ours, and the stock one that it must equal.
struct Twins {
  std::string name;
  std::function<tl::Optimizer(const tl::Runtime&, const Net&)> ours;
  std::function<std::unique_ptr<optim::Optimizer>(const Tensors&)> stock;
};

template <class Ours, class Stock, class Options>
Twins twins(std::string name, typename Ours::Options ours, Options stock) {
  return {
      std::move(name),
      [=](const tl::Runtime& rt, const Net& net) { return rt.optimizer<Ours>("opt", net, ours); },
      [=](const Tensors& parameters) { return std::make_unique<Stock>(parameters, stock); }};
}

template <class Ours, class Stock, class Options>
void add_adam_twins(std::vector<Twins>& all, const std::string& name) {
  const auto add = [&](const char* option, typename Ours::Options ours, Options stock) {
    all.push_back(twins<Ours, Stock>(name + option, ours, stock));
  };
  add("", {}, Options());
  add(" lr", {.lr = 0.02}, Options(0.02));
  add(" betas", {.betas = {0.5, 0.8}}, Options().betas({0.5, 0.8}));
  add(" betas of 0", {.betas = {0, 0}, .eps = 1e-3}, Options().betas({0, 0}).eps(1e-3));
  add(" eps", {.eps = 0.1}, Options().eps(0.1));
  add(" weight_decay", {.weight_decay = 0.3}, Options().weight_decay(0.3));
  add(" amsgrad", {.betas = {0.9, 0.5}, .amsgrad = true},
      Options().betas({0.9, 0.5}).amsgrad(true));
}

std::vector<Twins> all_twins() {
  std::vector<Twins> all;
  const auto sgd = [&](const char* name, tl::SGDOptions ours, const optim::SGDOptions& stock) {
    all.push_back(twins<tl::SGD, optim::SGD>(name, ours, stock));
  };
  const auto base = [] { return optim::SGDOptions(0.1); };
  sgd("SGD", {.lr = 0.1}, base());
  sgd("SGD momentum", {.lr = 0.1, .momentum = 0.9}, base().momentum(0.9));
  sgd("SGD dampening", {.lr = 0.1, .momentum = 0.9, .dampening = 0.3},
      base().momentum(0.9).dampening(0.3));
  sgd("SGD weight_decay", {.lr = 0.1, .weight_decay = 0.1}, base().weight_decay(0.1));
  sgd("SGD nesterov", {.lr = 0.1, .momentum = 0.9, .nesterov = true},
      base().momentum(0.9).nesterov(true));
  add_adam_twins<tl::Adam, optim::Adam, optim::AdamOptions>(all, "Adam");
  add_adam_twins<tl::AdamW, optim::AdamW, optim::AdamWOptions>(all, "AdamW");
  return all;
}

void check_parity(torch::Device device) {
  for (const auto& pair : all_twins()) {
    for (const auto dtype : {torch::kFloat, torch::kDouble}) {
      CAPTURE(pair.name, dtype, device);
      const auto batches = split(small_data(29, dtype), {8, 8, 8, 5});
      auto expected = small_net(dtype);
      plain_loop(expected, *pair.stock(expected->parameters()), batches, 3);

      const tl::Runtime rt({.device = device});
      const auto net = rt.model("net", small_net(dtype));
      tl::Trainer(rt, tl::supervised(net, pair.ours(rt, net), tl::cross_entropy))
          .fit(batches, {.epochs = 3});
      // CUDA's fused kernels take the step count in fp32.
      CHECK(distance(*net, *expected) <
            (dtype == torch::kFloat || device.is_cuda() ? 2e-6 : 1e-13));
      CHECK(distance(*net, *small_net(dtype)) > 1e-4);
    }
  }
}

nn::Sequential conv_net() {
  torch::manual_seed(1);
  return nn::Sequential{nn::Conv2d(3, 5, 3), nn::Tanh(), nn::Flatten(), nn::Linear(20, 3)};
}

}  // namespace

TEST_CASE("each fused optimizer, with each option, equals the plain loop", "[device]") {
  check_parity(each_device());
}

TEST_CASE("so they do on a device without fused kernels") {
  needs_simulated();
  simulated::set_fused_kernels(false);
  const auto restore = c10::make_scope_exit([] { simulated::set_fused_kernels(true); });
  check_parity(simulated::device());
}

TEST_CASE("a stock optimizer gives the plain loop's weights bit for bit") {
  const auto batches = split(small_data(29), {8, 8, 8, 5});
  auto expected = small_net();
  optim::RMSprop stock(expected->parameters(), optim::RMSpropOptions(1e-2).momentum(0.5));
  plain_loop(expected, stock, batches, 2);

  const tl::Runtime rt({.device = "cpu"});
  const auto net = rt.model("net", small_net());
  const auto options = optim::RMSpropOptions(1e-2).momentum(0.5);
  const auto opt =
      GENERATE(true, false)
          ? rt.optimizer<optim::RMSprop>("opt", net, options)
          : rt.optimizer("opt", std::make_shared<optim::RMSprop>(net->parameters(), options));
  tl::Trainer(rt, tl::supervised(net, opt, tl::cross_entropy)).fit(batches, {.epochs = 2});
  CHECK(distance(*net, *expected) == 0);
}

TEST_CASE("a group that sets only its rate keeps the optimizer's other options") {
  const auto batches = split(small_data(16), {8, 8});
  auto expected = small_net();
  const auto options = optim::AdamWOptions(0.01).weight_decay(0.5).betas({0.5, 0.6});
  optim::AdamW stock({optim::OptimizerParamGroup(expected[0]->parameters()),
                      optim::OptimizerParamGroup(expected[2]->parameters())},
                     options);
  stock.param_groups()[0].options().set_lr(0.1);
  dynamic_cast<optim::AdamWOptions&>(stock.param_groups()[1].options()).weight_decay(0);
  plain_loop(expected, stock, batches, 2);

  const tl::Runtime rt({.device = "cpu"});
  const auto net = rt.model("net", small_net());
  const std::vector<tl::ParameterGroup> groups{{net->ptr(0), {.lr = 0.1}},
                                               {net->ptr(2), {.weight_decay = 0}}};
  const auto opt = GENERATE(true, false)
                       ? rt.optimizer<optim::AdamW>("opt", groups, options)
                       : rt.optimizer<tl::AdamW>(
                             "opt", groups, {.lr = 0.01, .betas = {0.5, 0.6}, .weight_decay = 0.5});
  tl::Trainer(rt, tl::supervised(net, opt, tl::cross_entropy)).fit(batches, {.epochs = 2});
  CHECK(distance(*net, *expected) < 1e-6);
  CHECK(opt.lr(0) == 0.1);
  CHECK(opt.lr(1) == 0.01);
}

TEST_CASE("fused Adam is right when the layouts of weights, gradients and moments differ") {
  auto ours = conv_net();
  auto expected = conv_net();
  tl::Adam fused(ours->parameters(), {.lr = 0.1});
  optim::Adam stock(expected->parameters(), 0.1);
  for (int update = 0; update < 4; ++update) {
    const auto weight = ours->parameters()[0];
    if (update == 2) weight.set_data(weight.detach().contiguous(torch::MemoryFormat::ChannelsLast));
    weight.mutable_grad() = torch::randn(weight.sizes());
    expected->parameters()[0].mutable_grad() = weight.grad().clone();
    fused.step();
    stock.step();
  }
  CHECK(distance(*ours, *expected) < 1e-6);
}

TEST_CASE("channels_last trains to the same weights", "[device]") {
  const Batches batches{{torch::randn({6, 3, 4, 4}, torch::kDouble), torch::randint(3, {6})}};
  auto expected = conv_net();
  expected->to(torch::kDouble);
  const auto model = conv_net();
  model.ptr()->to(torch::kDouble);
  optim::AdamW stock(expected->parameters(), 0.01);
  plain_loop(expected, stock, batches, 5);

  const tl::Runtime rt({.device = each_device()});
  const auto net = rt.model("net", model, {.channels_last = true});
  const auto opt = rt.optimizer<tl::AdamW>("opt", net, {.lr = 0.01});
  tl::Trainer(rt, tl::supervised(net, opt, tl::cross_entropy)).fit(batches, {.epochs = 5});
  CHECK(net->parameters()[0].is_contiguous(torch::MemoryFormat::ChannelsLast));
  CHECK(distance(*net, *expected) < 1e-6);
}

TEST_CASE("sparse gradients, and complex, 16-bit and strided parameters, are updated") {
  const auto start = GENERATE(0, 1, 2, 3);
  const auto make = [&] {
    torch::manual_seed(0);
    const auto values = torch::randn({50, 2}, start == 1   ? torch::kComplexFloat
                                              : start == 2 ? torch::kBFloat16
                                                           : torch::kFloat);
    return (start == 3 ? values.slice(1, 0, 1) : values).requires_grad_();
  };
  const auto ours = make();
  const auto gradient = torch::randn_like(ours);
  ours.mutable_grad() = start == 0 ? gradient.to_sparse() : gradient;
  tl::SGD({ours}, {.lr = 0.5}).step();
  CHECK(distance({ours}, {make() - 0.5 * gradient}) < (start == 2 ? 0.02 : 1e-6));
}

TEST_CASE("autograd notices a graph from before a fused update") {
  const OneWeight one;
  const auto stale = one.weight * one.weight;
  one.opt.backward(one.weight * 2);
  one.opt.step();
  CHECK_THROWS_WITH(stale.backward(), ContainsSubstring("inplace"));
}

TEST_CASE("a fused optimizer goes through torch::save like a stock one") {
  const auto batches = split(small_data(16), {8, 8});
  auto expected = small_net();
  optim::Adam stock(expected->parameters());
  plain_loop(expected, stock, batches, 2);

  auto net = small_net();
  tl::Adam first(net->parameters());
  plain_loop(net, first, batches);
  std::stringstream stream;
  torch::save(first, stream);
  tl::Adam second(net->parameters());
  torch::load(second, stream);
  plain_loop(net, second, batches);
  CHECK(distance(*net, *expected) < 1e-6);
}

TEST_CASE("bad options are refused when given, by name") {
  Usual usual;

  CHECK_FAILS(usual.rt.optimizer<tl::SGD>("a", usual.net, {.lr = -1}), "lr");
  CHECK_FAILS(usual.rt.optimizer<tl::Adam>("a", usual.net, {.lr = NAN}), "lr");
  CHECK_FAILS(usual.rt.optimizer<tl::Adam>("a", usual.net, {.betas = {0.9, 1}}), "betas");
  CHECK_FAILS(usual.rt.optimizer<tl::SGD>("a", usual.net, {.nesterov = true}), "nesterov");
  CHECK_FAILS(usual.rt.optimizer<optim::SGD>("a", usual.net, optim::SGDOptions(-1)), "lr");
  CHECK_FAILS(usual.rt.optimizer<tl::SGD>("a", Tensors()), "no parameters");
  CHECK_FAILS(usual.rt.optimizer<tl::SGD>("opt", usual.net), "is taken");
  CHECK_FAILS(usual.rt.model("a/b", small_net()), "slash");
  CHECK_FAILS(usual.opt.clip_norm(-1), "clip_norm");
  CHECK_FAILS(usual.opt.clip_value(NAN), "clip_value");
  CHECK_FAILS(usual.opt.step(), "no backward");
  CHECK_FAILS(usual.trainer.fit(Batches{small_data(4)}, {.accumulate = 0}), "accumulate");
  CHECK_FAILS(rows(small_data(4), {.batch_size = 0}), "batch_size");
  CHECK_FAILS(tl::cosine({.updates = 0}), "updates");
}

TEST_CASE("clipping equals LibTorch's", "[device]") {
  const auto batches = split(small_data(16), {8, 8});
  const double limit = GENERATE(0.05, 100.);
  auto expected = small_net();
  optim::SGD stock(expected->parameters(), 0.5);
  std::vector<double> norms;
  plain_loop(expected, stock, batches, 1, [&] {
    nn::utils::clip_grad_value_(expected->parameters(), 0.03);
    norms.push_back(nn::utils::clip_grad_norm_(expected->parameters(), limit));
  });

  const tl::Runtime rt({.device = each_device()});
  const auto net = rt.model("net", small_net());
  const auto opt = rt.optimizer<tl::SGD>("opt", net, {.lr = 0.5});
  opt.clip_value(0.03);
  opt.clip_norm(limit);
  tl::Trainer trainer(rt, tl::supervised(net, opt, tl::cross_entropy));
  trainer.add(tl::GradientNorm(opt));
  CHECK(trainer.fit(batches).last("train/gradient_norm") == Approx((norms[0] + norms[1]) / 2));
  CHECK(distance(*net, *expected) < 1e-6);
}

TEST_CASE("schedules have the values of their formulas") {
  const auto check = [](const tl::Schedule& schedule, const std::vector<double>& expected) {
    for (std::size_t i = 0; i < expected.size(); ++i) {
      CAPTURE(i);
      CHECK(schedule(static_cast<std::int64_t>(i)) == Approx(expected[i]).margin(1e-9));
    }
  };
  check(tl::constant(), {1, 1});
  check(tl::linear({.updates = 4, .floor = 0.2}), {1, 0.8, 0.6, 0.4, 0.2, 0.2});
  check(tl::cosine({.updates = 3}), {1, 0.75, 0.25, 0, 0});
  check(tl::step_decay({.every = 2, .factor = 0.5}), {1, 1, 0.5, 0.5, 0.25});
  check(tl::warmup(4, tl::linear({.updates = 2})), {0.25, 0.5, 0.75, 1, 1, 0.5, 0});
  check(tl::one_cycle({.updates = 6, .rise = 0.5, .start = 0.2, .floor = 0}),
        {0.2, 0.6, 1, 0.75, 0.25, 0, 0});
}

TEST_CASE("a schedule advances once an update") {
  const OneWeight one;
  one.opt.schedule([](std::int64_t update) { return std::pow(10., static_cast<double>(update)); });
  tl::Trainer(one.rt, one.step()).fit(Batches(8, filled(2, 1)), {.accumulate = 4});
  CHECK(one.value() == Approx(-11));
  CHECK(one.opt.lr() == 100);
  one.opt->param_groups()[0].options().set_lr(3);
  CHECK(one.opt.lr() == 300);
}

}  // namespace testing
