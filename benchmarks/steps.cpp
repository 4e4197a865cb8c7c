// A training step on each workload: the loop that a competent LibTorch user writes, and torchloop.

#include <torch/torch.h>
#include <unistd.h>

#include <torchloop/compiled.hpp>
#include <torchloop/torchloop.hpp>

#include "benchmarks/cases.hpp"
#include "benchmarks/workloads.hpp"

namespace bench {
namespace {

std::shared_ptr<torch::optim::Optimizer> stock_optimizer(const Workload& work,
                                                         const Tensors& parameters) {
  if (work.sgd) return std::make_shared<torch::optim::SGD>(parameters, work.lr);
  return std::make_shared<torch::optim::Adam>(parameters, work.lr);
}

Tensor stock_loss(bool classifies, const Tensor& output, const Tensor& target) {
  return classifies ? torch::cross_entropy_loss(output, target) : torch::mse_loss(output, target);
}

Trial plain(const std::string& name, const Setting& setting) {
  const auto work = workload(name, setting);
  const auto net = std::make_shared<Net>(work);
  net->to(setting.device);
  const auto optimizer = stock_optimizer(work, net->parameters());
  const auto last = std::make_shared<Tensor>(),
             hits = std::make_shared<Tensor>(torch::zeros({}, work.batch.back().options()));
  return {[=](std::int64_t steps) {
            for (std::int64_t step = 0; step < steps; ++step) {
              optimizer->zero_grad();
              const auto output = net->forward(work.batch[0], work.batch[1]);
              *last = stock_loss(work.classifies, output, work.batch.back());
              if (work.counts_hits) hits->add_((output.argmax(1) == work.batch.back()).sum());
              last->backward();
              optimizer->step();
            }
          },
          [=] { return last->item<double>(); }};
}

/// The operations of `tiny` with no autograd and no loop around them: the least that replaying a
/// recorded step through the dispatcher could cost on a CPU.
Trial tiny_without_autograd(const Setting& setting) {
  const auto work = workload("tiny", setting);
  work.model.ptr()->to(setting.device);
  const auto weights = work.model.ptr()->parameters();
  const auto optimizer = std::make_shared<tl::Adam>(weights);
  const auto last = std::make_shared<Tensor>();
  return {[=, x = work.batch[0], y = work.batch[1],
           one = torch::ones({}, setting.device)](std::int64_t steps) {
            const at::AutoDispatchBelowADInplaceOrView no_autograd;
            for (std::int64_t step = 0; step < steps; ++step) {
              const auto hidden = torch::addmm(weights[1], x, weights[0].t()).relu();
              const auto output = torch::addmm(weights[3], hidden, weights[2].t());
              *last = torch::mse_loss(output, y);
              const auto late = torch::mse_loss_backward(one, output, y, at::Reduction::Mean);
              const auto early = torch::threshold_backward(late.mm(weights[2]), hidden, 0);
              const Tensors gradients{early.t().mm(x), early.sum(0), late.t().mm(hidden),
                                      late.sum(0)};
              for (std::size_t i = 0; i < weights.size(); ++i) {
                weights[i].mutable_grad() = gradients[i];
              }
              optimizer->step();
            }
          },
          [=] { return last->item<double>(); }};
}

struct Levers {
  /// torchloop's optimizer and loss, and not LibTorch's.
  bool fused = true;
  bool channels_last = true;

  bool compiled = false;
  bool sharded = false;
  /// Whether each process trains by itself on its share of the batch.
  bool unconnected = false;
};

/// A stretch of one long fit, since each fit's end has a recording. The first 8 recordings are not
/// timed, as compiling is not for `torch.compile` and JAX. The later ones are.
Trial compiled_trial(const tl::Runtime& rt, const std::function<void(tl::Step&, Tensors)>& step,
                     const std::shared_ptr<Tensor>& last_loss, const Tensors& batch, bool rewinds) {
  const auto trainer = std::make_shared<tl::Trainer<Tensors>>(rt, tl::compiled(step));
  const auto start =
      std::filesystem::temp_directory_path() / c10::str("torchloop-benchmark-", getpid());
  if (rewinds) rt.save(start);
  for (int i = 0; i < 8; ++i) trainer->step(batch);
  if (rewinds) rt.load(start);
  std::filesystem::remove(start);
  trainer->begin(/*epoch_steps=*/1'000'000'000, {});
  return repeating([=] { trainer->step(batch); }, [=] { return last_loss->item<double>(); });
}

Trial ours(const std::string& name, const Setting& setting, Levers levers) {
  auto work = workload(name, setting);
  const tl::Runtime all(
      {.device = setting.device, .group = setting.group, .shard_optimizers = levers.sharded});
  const auto rt =
      levers.unconnected ? tl::Runtime({.device = all.device(), .group = tl::alone()}) : all;
  for (auto& tensor : work.batch) {
    tensor = tensor.chunk(all.size())[static_cast<std::size_t>(all.rank())];
  }
  const auto net = rt.model("net", Net(work),
                            {.channels_last = levers.channels_last && work.batch[0].dim() == 4});
  const auto opt = !levers.fused ? rt.optimizer("opt", stock_optimizer(work, net->parameters()))
                   : work.sgd    ? rt.optimizer<tl::SGD>("opt", net, {.lr = work.lr})
                                 : rt.optimizer<tl::Adam>("opt", net, {.lr = work.lr});
  const auto last = std::make_shared<Tensor>();
  const auto step = [=, classifies = work.classifies, counts_hits = work.counts_hits](
                        tl::Step& context, const Tensors& batch) {
    const auto output = net(batch[0], batch[1]);
    const auto loss = !levers.fused ? stock_loss(classifies, output, batch.back())
                      : classifies  ? tl::cross_entropy(output, batch.back())
                                    : tl::mse(output, batch.back());
    context.minimize(opt, loss);
    context.mean("loss", loss);
    if (counts_hits) context.mean("accuracy", tl::accuracy(output, batch.back()));
    if (levers.compiled) *last = loss.detach();
  };
  if (levers.compiled) return compiled_trial(rt, step, last, work.batch, setting.compared);
  const auto trainer = std::make_shared<tl::Trainer<Tensors>>(rt, step);
  const auto history = std::make_shared<tl::History>();
  return {[=, batch = work.batch](std::int64_t steps) {
            all.sum(0);  // unconnected processes start together too
            // The last step is an epoch of its own, so that its loss can be compared.
            if (steps > 1) trainer->fit(std::vector(static_cast<std::size_t>(steps - 1), batch));
            *history = trainer->fit(std::vector(1, batch));
            all.sum(0);  // and the time is that until both are done
          },
          [=] { return history->last("train/loss"); }};
}

/// A fit's step and update on one weight, which are all overhead.
Trial overhead(const Setting& setting) {
  const tl::Runtime rt({.device = setting.device});
  const auto weight = torch::zeros({1}, setting.device).requires_grad_();
  const auto opt = rt.optimizer<tl::Adam>("opt", weight);
  const auto last = std::make_shared<Tensor>();
  const auto step = [=](tl::Step& context, const Tensors& batch) {
    const auto loss = tl::mse(weight, batch[0]);
    context.minimize(opt, loss);
    context.mean("loss", loss);
    *last = loss.detach();
  };
  return compiled_trial(rt, step, last, {torch::ones({1}, setting.device)}, /*rewinds=*/false);
}

/// Each call of `trainer.step` on `policy` by itself, as a control loop makes them.
Trial latency(const Setting& setting) {
  const auto work = workload("policy", setting);
  const tl::Runtime rt({.device = setting.device});
  const auto net = rt.model("net", *work.model.ptr<Layers>());
  const auto trainer = std::make_shared<tl::Trainer<>>(
      rt, tl::compiled(tl::supervised(net, rt.optimizer<tl::Adam>("opt", net), tl::mse)));
  return timing_each(
      [=, batch = tl::Batch{work.batch[0], work.batch[1]}] { trainer->step(batch); });
}

/// The first step of an unrolled RNN, which is recorded, planned and checked. Each of its rounds
/// has eleven operations, forward and backward.
auto compiling(std::int64_t operations) {
  return [=](const Setting& setting) {
    const auto rounds = (setting.small ? operations / 50 : operations) / 11;
    const auto updates = std::make_shared<std::int64_t>();
    const auto compile = [=] {
      const tl::Runtime rt({.device = setting.device});
      const auto layer = rt.model("layer", nn::Linear(32, 32));
      const auto opt = rt.optimizer<tl::SGD>("opt", layer);
      const auto step = [&](tl::Step& context, const tl::Batch& batch) {
        auto state = batch.input;
        for (std::int64_t round = 0; round < rounds; ++round)
          state = (layer(state) + batch.input).tanh() / 2;
        context.minimize(opt, state.square().mean());
      };
      tl::Trainer(rt, tl::compiled(step)).step({torch::ones({16, 32})});
      *updates = opt.updates();
    };
    return repeating(compile, [=] { return static_cast<double>(*updates); });
  };
}

}  // namespace

std::vector<Case> step_cases() {
  std::vector<Case> cases;
  for (const auto& entry : std::vector<std::pair<std::string, std::int64_t>>{{"tiny", 200},
                                                                             {"policy", 100},
                                                                             {"critic", 20},
                                                                             {"pinn", 10},
                                                                             {"classifier", 100},
                                                                             {"linreg", 8},
                                                                             {"text", 2},
                                                                             {"mlp", 4},
                                                                             {"cnn", 2},
                                                                             {"unet", 1}}) {
    const auto& [name, steps] = entry;
    const auto add = [&](const char* side, Levers levers, Tuning tuning) {
      cases.push_back({entry.first, side, entry.second,
                       [=](const Setting& setting) { return ours(entry.first, setting, levers); },
                       tuning});
    };
    cases.push_back({name, "plain", steps,
                     [=](const Setting& setting) { return plain(entry.first, setting); }});
    // Each side adds a lever to the one before.
    add("untuned", {.fused = false, .channels_last = false}, Tuning::none);
    add("fused", {.channels_last = false}, Tuning::none);
    add("cache", {.channels_last = false}, Tuning::cache);
    add("channels_last", {}, Tuning::cache);
    add("torchloop", {}, Tuning::all);
    if (name == "mlp" || name == "cnn" || name == "unet") {
      add("sharded", {.sharded = true}, Tuning::all);
      add("unconnected", {.unconnected = true}, Tuning::all);
    }

    add("compiled", {.channels_last = false, .compiled = true}, Tuning::none);
    add("compiled_levers", {.compiled = true}, Tuning::all);
  }
  cases.push_back({"operations", "once", 1, compiling(1000)});
  cases.push_back({"operations", "tenfold", 1, compiling(10'000)});
  cases.push_back({"latency", "compiled", 4000, latency});
  cases.push_back({"overhead", "compiled", 20000, overhead});
  cases.push_back({"tiny", "no_autograd", 200, tiny_without_autograd, Tuning::all});
  return cases;
}

std::vector<Case> exported_cases() {
  const auto of = [](const std::string& name, Levers levers) {
    return [=](const Setting& setting) { return ours(name, setting, levers); };
  };
  return {{"unet", "exported", 1, of("exported_unet", {}), Tuning::all},
          {"gpt2", "untuned", 1, of("gpt2", {.fused = false})},
          {"gpt2", "torchloop", 1, of("gpt2", {}), Tuning::all}};
}

}  // namespace bench
