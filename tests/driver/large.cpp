// Sharded optimizers and synced BatchNorm, against one process.

#include "tests/driver/large.hpp"

#include <sys/resource.h>

#include <csignal>

#include "examples/finetune/resnet.hpp"

namespace driver {
namespace {

namespace optim = torch::optim;
using Training = std::function<void(const tl::Runtime&)>;
using StepOnBatch = std::function<void(tl::Step&, tl::Batch)>;
using MixedNet = tl::Model<Mixed>;

void fit_fifty(const tl::Runtime& rt, const StepOnBatch& step, std::int64_t samples = 71,
               std::int64_t batch_size = 10) {
  tl::Trainer(rt, step).fit(mixed_rows(samples, batch_size), {.updates = 50, .accumulate = 2});
}

Training with_optimizer(
    const std::function<tl::Optimizer(const tl::Runtime&, const MixedNet&)>& make,
    std::int64_t width = 11) {
  return [=](const tl::Runtime& rt) {
    const auto net = rt.model("net", std::make_shared<Mixed>(width), {.channels_last = true});
    net->recomputes = width != 11;
    const auto opt = make(rt, net);
    opt.clip_norm(0.3);
    fit_fifty(rt, tl::supervised(net, opt, tl::cross_entropy));
  };
}

/// Two optimizers, whose gradients overlap the backward passes once they have been regular.
Training with_two(const std::function<void(tl::Step&, const std::function<Tensor()>&,
                                           const tl::Optimizer&, const tl::Optimizer&)>& step) {
  return [=](const tl::Runtime& rt) {
    const auto net = rt.model("net", std::make_shared<Mixed>());
    const auto early =
        rt.optimizer<tl::Adam>("early", {net->conv, net->first, net->second}, {.lr = 0.01});
    const auto late =
        rt.optimizer<tl::SGD>("late", {net->second, net->head}, {.lr = 0.05, .momentum = 0.9});
    fit_fifty(rt, [&](tl::Step& context, const tl::Batch& batch) {
      step(context, [&] { return (net(batch.input) - 1).square().mean(); }, early, late);
    });
  };
}

std::map<std::string, Training> optimizer_programs() {
  using Rt = const tl::Runtime&;
  using Net = const MixedNet&;
  return {
      {"groups", with_optimizer([](Rt rt, Net net) {
         return rt.optimizer<tl::AdamW>("opt",
                                        {tl::ParameterGroup(net->conv, {.lr = 0.03}), net->first,
                                         net->second, net->head, net->unused, net->gain},
                                        {.lr = 0.01, .amsgrad = true});
       })},
      {"wide", with_optimizer(
                   [](Rt rt, Net net) {
                     return rt.optimizer<tl::SGD>("opt", net, {.lr = 0.05, .momentum = 0.9});
                   },
                   384)},
      {"adagrad", with_optimizer([](Rt rt, Net net) {
         return rt.optimizer<optim::Adagrad>(
             "opt", net, optim::AdagradOptions(0.05).initial_accumulator_value(0.1));
       })},
      {"clip_value", with_optimizer([](Rt rt, Net net) {
         auto opt =
             rt.optimizer<optim::RMSprop>("opt", net, optim::RMSpropOptions(0.002).eps(1e-4));
         opt.clip_value(0.05);
         return opt;
       })},
      {"elementwise",
       with_optimizer([](Rt rt, Net net) { return rt.optimizer("opt", net, Damped{}); })},
      {"whole",
       with_optimizer([](Rt rt, Net net) { return rt.optimizer("opt", net, RowNormalized{}); })},
      {"two", with_two([](tl::Step& step, const auto& loss, const auto& early, const auto& late) {
         step.minimize(late, loss());
         step.minimize(early, loss());
         step.minimize(late, 0.5 * loss());
       })},
      {"now_and_then",
       with_two([](tl::Step& step, const auto& loss, const auto& early, const auto& late) {
         step.minimize(early, loss());
         if (early.updates() % 13 != 12) step.minimize(late, loss());
       })},
      {"inner_update",
       with_two([](tl::Step& step, const auto& loss, const auto& early, const auto& late) {
         step.minimize(early, loss());
         step.minimize(late, loss());
         if (early.updates() == 20) step.update(late);
       })},
      {"unfreezing", [](Rt rt) {
         const auto net = rt.model("net", std::make_shared<Mixed>());
         const auto phase = net->register_parameter(
             "phase", torch::randn({20}).to(rt.device(), torch::kComplexDouble));
         const auto opt = rt.optimizer<tl::Adam>("opt", net, {.lr = 0.01});
         while (opt.updates() < 50) {
           for (const auto& batch : rt.batches(mixed_rows())) {
             net->first->weight.requires_grad_(opt.updates() / 10 % 2 == 1);
             opt.backward((net(batch.input) - 1).square().mean() +
                          (phase - c10::complex<double>(0, 1)).abs().square().mean());
             opt.step();
           }
         }
       }}};
}

struct SmallResNet : nn::Module {
  SmallResNet() { to(torch::kDouble); }
  Tensor forward(const Tensor& x) {
    auto hidden = bn(stem(x.view({-1, 2, 3, 3}))).relu();
    for (const auto& block : {first, second})
      hidden = recomputes
                   ? tl::recompute([block](const Tensor& h) { return block->forward(h); }, hidden)
                   : block->forward(hidden);
    return head(hidden.mean({2, 3}));
  }

  bool recomputes = false;
  nn::Conv2d stem = register_module("stem", example::resnet::conv(2, 4, 3, 1));
  nn::BatchNorm2d bn = register_module("bn", nn::BatchNorm2d(4));
  std::shared_ptr<example::resnet::Block> first = register_module(
                                              "first",
                                              std::make_shared<example::resnet::Block>(4, 4)),
                                          second = register_module(
                                              "second",
                                              std::make_shared<example::resnet::Block>(4, 8));
  nn::Linear head = register_module("head", nn::Linear(8, 3));
};

/// Batches of 7 and a last one of 3 give shares of one sample, empty ones, and ones that are all
/// padding.
std::map<std::string, Training> norm_programs() {
  const auto resnet = [](bool recomputes) {
    return [=](const tl::Runtime& rt) {
      const auto net = rt.model("net", std::make_shared<SmallResNet>(),
                                {.channels_last = recomputes, .sync_batch_norm = true});
      net->recomputes = recomputes;
      const auto opt = rt.optimizer<tl::SGD>("opt", net, {.lr = 0.02, .momentum = 0.9});
      opt.clip_norm(1);
      fit_fifty(rt, tl::supervised(net, opt, tl::cross_entropy), 31, 7);
    };
  };
  const auto flat = [](const tl::Runtime& rt) {
    const nn::Sequential layers{
        nn::Linear(18, 6),
        nn::BatchNorm1d(nn::BatchNorm1dOptions(6).momentum(std::nullopt)),
        nn::Tanh(),
        nn::Linear(6, 5),
        nn::BatchNorm1d(nn::BatchNorm1dOptions(5).track_running_stats(false)),
        nn::Linear(5, 3)};
    layers.ptr()->to(torch::kDouble);
    const auto net = rt.model("net", layers, {.sync_batch_norm = true});
    return std::pair(net, rt.optimizer<tl::SGD>("opt", net, {.lr = 0.01}));
  };
  return {{"resnet", resnet(false)},
          {"resnet_recomputed", resnet(true)},
          {"weight_on_device",
           [=](const tl::Runtime& rt) {
             const auto [net, opt] = flat(rt);
             fit_fifty(
                 rt,
                 [&, model = net, optimizer = opt](tl::Step& step, const tl::Batch& batch) {
                   const auto counts = batch.target >= 0;
                   const auto scores = tl::recompute(model, batch.input);
                   step.minimize(optimizer, (scores.sum(1).square() * counts).sum() / counts.sum(),
                                 {.weight = counts.sum()});
                 },
                 31, 7);
           }},
          {"own_batches",
           [=](const tl::Runtime& rt) {
             const auto net =
                 rt.model("net", std::make_shared<SmallResNet>(), {.sync_batch_norm = true});
             net->recomputes = true;
             const auto opt = rt.optimizer<tl::SGD>("opt", net, {.lr = 0.02});
             std::vector<Tensor> own;  // with shares of one row, and of none
             for (const auto& rows :
                  torch::randn({28, 18}, torch::kDouble).split_with_sizes({2, 3, 4, 5, 7, 7}))
               own.push_back(rows.tensor_split(rt.size())[static_cast<std::size_t>(rt.rank())]);

             while (opt.updates() < 50) {
               for (const auto& rows : rt.batches(own)) {
                 opt.backward((net(rows) - 1).square().mean());
                 opt.step();
               }
             }
           }},
          {"own_loop", [=](const tl::Runtime& rt) {
             const auto [net, opt] = flat(rt);
             while (opt.updates() < 50) {
               for (const auto& batch : rt.batches(mixed_rows(31, 7))) {
                 const auto input = batch.input.detach().requires_grad_();
                 const auto scores = net(input);
                 const auto slopes = torch::autograd::grad({scores.tanh().sum()}, {input}, {}, true,
                                                           /*create_graph=*/true)[0];
                 opt.backward((scores - 1).square().mean() + 0.01 * slopes.square().mean());
                 opt.step();
               }
             }
           }}};
}

/// For each program, how far from one process's its weights end.
void against_one(const Arguments& arguments) {
  const auto group = join(arguments);
  auto programs = optimizer_programs();
  programs.merge(norm_programs());
  nlohmann::json results;
  for (const auto& [name, program] : programs) {
    if (!name.starts_with(arguments.text("only"))) continue;
    const auto weights = [&, run = program](const std::string& device, const tl::Group& processes,
                                            bool shards) {
      const tl::Runtime rt(
          {.device = device, .seed = 0, .group = processes, .shard_optimizers = shards});
      run(rt);
      std::vector<Tensor> all;
      for (const auto& entry : rt.weights())
        all.push_back(entry.second.detach().cpu().flatten().to(torch::kComplexDouble));
      return torch::cat(all);
    };
    const auto expected = weights("cpu", tl::alone(), false);
    for (const bool shards : {false, true})
      results[name + (shards ? ", sharded" : "")] =
          (weights(arguments.text("device", "cpu"), group, shards) - expected)
              .abs()
              .max()
              .item<double>();
  }
  report(arguments, group.rank(), results, nn::Module());
}

/// A program with an optimizer of each kind, which goes on from `out` up to `updates`.
void resharded(const Arguments& arguments) {
  const tl::Runtime rt({.device = arguments.text("device", "cpu"),
                        .seed = 0,
                        .group = join(arguments),
                        .shard_optimizers = arguments.number("shard") != 0});
  const auto net = rt.model("net", std::make_shared<Mixed>(),
                            {.channels_last = arguments.number("channels_last") != 0});
  const std::vector optimizers{
      rt.optimizer<tl::AdamW>("fused", {net->conv, net->gain, net->unused}, {.lr = 0.01}),
      rt.optimizer<optim::Adam>("stock", net->first, optim::AdamOptions(0.01)),
      rt.optimizer("elementwise", net->second, Damped{}),
      rt.optimizer("whole", net->head, RowNormalized{})};
  tl::Trainer trainer(rt, [&](tl::Step& step, const tl::Batch& batch) {
    const auto loss = (net(batch.input) - 1).square().mean();
    for (const auto& opt : optimizers) step.minimize(opt, loss, {.retain_graph = true});
    step.mean("loss", loss);
  });
  if (arguments.number("find_lr") != 0)
    tl::find_lr(trainer, optimizers[0], mixed_rows(), {.to = 1e-3, .updates = 3});
  trainer.add(tl::Checkpointing({.directory = arguments.path("out"),
                                 .every_updates = 3,
                                 .resume = true,
                                 .background = arguments.number("background") != 0}));
  const auto history =
      trainer.fit(mixed_rows(), {.updates = arguments.number("updates"), .accumulate = 2});
  report(arguments, rt.rank(), {{"history", as_json(history)}}, *net);
}

/// Counts what passes through another communicator.
struct Counted final : tl::detail::Communicator {
  Wait all_reduce(const Tensor& tensor) override {
    return note("all_reduce", tensor), inner->all_reduce(tensor);
  }
  Wait reduce(const Tensor& tensor, std::int64_t root) override {
    return note("reduce", tensor), inner->reduce(tensor, root);
  }
  Wait broadcast(const Tensor& tensor, std::int64_t root) override {
    return note("broadcast", tensor), inner->broadcast(tensor, root);
  }
  Wait all_gather(const Tensor& all, const Tensor& own) override {
    return note("all_gather", all), inner->all_gather(all, own);
  }
  Wait reduce_scatter(const Tensor& own, const Tensor& all) override {
    return note("reduce_scatter", all), inner->reduce_scatter(own, all);
  }
  void note(const char* kind, const Tensor& tensor) { log.push_back({kind, tensor.nbytes()}); }

  std::shared_ptr<Communicator> inner;
  nlohmann::json log;
};

/// The messages of one late update of two optimizers, and what becomes of buffers.
void traffic(const Arguments& arguments) {
  const auto group = join(arguments);
  auto state = tl::detail::Access::state(group);
  const auto counted = std::make_shared<Counted>();
  counted->inner = state.connect(torch::kCPU);
  state.connect = [shared = std::shared_ptr<tl::detail::Communicator>(counted)](torch::Device) {
    return shared;
  };
  const auto watched = tl::detail::Access::make<tl::Group>(state);
  const tl::Runtime rt({.device = "cpu", .seed = 0, .group = watched});
  const auto net = rt.model("net", nn::Sequential{nn::Linear(4, 4), nn::Linear(4, 2)});
  const auto table = net->register_buffer("table", torch::ones({50'000})),
             count = net->register_buffer("count", torch::zeros({3}));
  const std::vector optimizers{rt.optimizer<tl::SGD>("first", net->ptr(0)),
                               rt.optimizer<tl::SGD>("second", net->ptr(1))};
  nlohmann::json results;
  tl::Trainer trainer(rt, [&](tl::Step& step, const tl::Batch& batch) {
    const auto updates = optimizers[0].updates();
    if (updates == 13) results["update"] = counted->log;
    counted->log.clear();
    count.add_(rt.rank() + 1);
    if (updates == 15) table.data_ptr<float>()[7] = static_cast<float>(rt.rank() + 5);
    for (const auto& opt : {optimizers[1], optimizers[0]}) {
      step.minimize(opt, net(batch.input).sum());
      counted->log.push_back({"minimized", 0});
    }
  });
  trainer.fit(tl::Loader(tl::tensors(torch::ones({80, 4}), torch::ones({80})), {.batch_size = 4}));
  results["buffers"] = {table[7].item<double>(), count[0].item<double>()};

  const tl::Runtime sharding({.device = "cpu", .group = watched, .shard_optimizers = true});
  const auto stem = sharding.model("stem", nn::Linear(4, 512));
  const auto body = sharding.model(
      "body", nn::Sequential{nn::Linear(512, 512), nn::Linear(512, 512), nn::Linear(512, 512)});
  const auto opt = sharding.optimizer<tl::SGD>("opt", {stem, body});
  tl::Trainer(sharding, [&](tl::Step& step, const tl::Batch& batch) {
    const auto hidden = stem(batch.input);
    hidden.register_hook([&](const Tensor&) { results["before_stem"] = counted->log; });
    counted->log.clear();
    step.minimize(opt, body(hidden).mean());
  }).fit(std::vector(2, tl::Batch{torch::ones({2, 4}), torch::ones({2})}));
  report(arguments, rt.rank(), results, nn::Module());
}

/// Small cases of sharding and syncing, for two ranks.
void large_cases(const Arguments& arguments) {
  const auto group = join(arguments);
  nlohmann::json results;
  const auto failure = [](const std::function<void()>& work) -> std::string {
    try {
      work();
    } catch (const tl::Failure& caught) {
      return caught.what();
    }
    return "";
  };
  {
    const tl::Runtime rt({.device = "cpu",
                          .precision = tl::Precision::fp16,
                          .group = group,
                          .shard_optimizers = true});
    const auto weight = torch::zeros({64}, torch::requires_grad());
    const auto opt = rt.optimizer<tl::SGD>("opt", weight, {.lr = 1, .momentum = 0.5});
    for (const double last : {static_cast<double>(INFINITY), 3.}) {  // in rank 1's part alone
      opt.backward(weight.sum() + weight[63] * last);
      opt.step();
    }
    results["fp16"] = {opt.updates(), weight[0].item<double>(), weight[63].item<double>()};
    results["own_state"] = dynamic_cast<tl::detail::FusedState&>(*opt->state().begin()->second)
                               .momentum_buffer.numel();

    const auto path = arguments.path("out") / "own/state.safetensors";
    rt.save(path);
    rt.on_rank_zero([&] { std::filesystem::copy(path, path.parent_path() / "copy"); });
    for (const bool background : {false, true, true}) rt.save(path, {.background = background});
    rt.load(path.parent_path() / "copy");
    const auto limit_files = [&](rlim_t bytes) {
      static_cast<void>(std::signal(SIGXFSZ, SIG_IGN));
      const rlimit limit{bytes, RLIM_INFINITY};
      if (rt.rank() == 1) setrlimit(RLIMIT_FSIZE, &limit);
    };
    limit_files(100);
    rt.save(path, {.background = true});
    results["failed_part"] = failure([&] { rt.wait_for_saves(); });
    limit_files(RLIM_INFINITY);
    rt.load(path);

    const auto other = arguments.path("out") / "other";
    rt.save(other / std::to_string(rt.rank()));
    rt.load(other / "0");
    const auto hide_parts = [&] {
      for (const auto& parts : std::filesystem::directory_iterator(other)) {
        if (parts.is_directory()) std::filesystem::remove(parts.path() / "1.safetensors");
      }
    };
    results["unseen_part"] = failure([&] { rt.save(other / "new", {.before_write = hide_parts}); });
    tl::Runtime({.device = "cpu", .group = group}).load(other / "0");  // it needs no parts
    results["alone"] = failure([&] { rt.on_rank_zero([&] { rt.save(path); }); });
  }
  const tl::Runtime rt({.device = "cpu", .group = group});
  const auto net = rt.model("net", nn::BatchNorm1d(2), {.sync_batch_norm = true});
  tl::Trainer trainer(rt, tl::supervised(net, rt.optimizer<tl::SGD>("opt", net), tl::mse));
  const auto data = [](std::int64_t samples) {
    return tl::Loader(tl::tensors(torch::ones({samples, 2}), torch::ones({samples, 2})),
                      {.batch_size = 8});
  };
  results["slices"] = failure([&] { trainer.fit(data(8), {.micro_batch = 3}); });
  results["norm_alone"] = failure([&] { rt.on_rank_zero([&] { net(torch::ones({2, 2})); }); });
  results["one_sample"] = failure([&] { trainer.fit(data(1)); });
  // Rank 0's data runs out first, and its statistics must still follow.
  const tl::Batch batch{torch::full({2, 2}, 10.), torch::ones({2, 2})};
  net->reset_running_stats();
  trainer.fit(std::vector(rt.rank() == 0 ? 1U : 2U, batch));
  results["running_mean"] = net->running_mean[0].item<double>();
  report(arguments, rt.rank(), results, nn::Module());
}

}  // namespace

Commands large_commands() {
  return {{"against_one", against_one},
          {"resharded", resharded},
          {"traffic", traffic},
          {"large_cases", large_cases}};
}

}  // namespace driver
