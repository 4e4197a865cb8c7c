// A training step on each workload: the loop that a competent LibTorch user writes, and torchloop.

#include <torch/torch.h>
#include <unistd.h>

#include <numbers>
#include <torchloop/captured.hpp>
#include <torchloop/compiled.hpp>
#include <torchloop/exported.hpp>
#include <torchloop/torchloop.hpp>

#include "benchmarks/cases.hpp"
#include "examples/fashion_mnist/mlp.hpp"
#include "examples/linear_regression/plane.hpp"
#include "examples/simple_cnn/cnn.hpp"
#include "examples/unet/unet.hpp"

namespace bench {
namespace {

namespace tl = torchloop;
namespace nn = torch::nn;
using torch::Tensor;
using Tensors = std::vector<Tensor>;

/// A model and one batch: the model's inputs, and then the target.
struct Workload {
  nn::AnyModule model;
  Tensors batch;
  bool classifies = false;
  bool sgd = false;
  double lr = 1e-3;
  /// Whether the loss is of Burgers' residual, and not of the model's output.
  bool physics = false;
};

/// Lets a Sequential, whose forward is a template, go where a plain module can.
struct Layers : nn::Module {
  explicit Layers(const nn::Sequential& given) : layers(register_module("layers", given)) {}
  Tensor forward(const Tensor& x) { return layers->forward(x); }
  nn::Sequential layers;
};

/// A model that scripts/bench has had Python export.
struct FromPython : nn::Module {
  explicit FromPython(const std::string& name) {
    const char* folder = std::getenv("TORCHLOOP_ARCHIVES");
    TORCH_CHECK(folder != nullptr, "run the exported models with scripts/bench --exported");
    model = register_module(
        "model", std::make_shared<tl::Exported>(std::filesystem::path(folder) / (name + ".pt2")));
  }
  /// A language model takes tokens alone, and scores each of them.
  Tensor forward(const Tensor& x, const Tensor& second) {
    return x.is_floating_point() ? model->forward(x, second) : model->forward(x).flatten(0, 1);
  }
  std::shared_ptr<tl::Exported> model;
};

template <class Activation>
Workload regression(std::int64_t rows, const std::vector<std::int64_t>& widths) {
  nn::Sequential layers;
  for (std::size_t i = 1; i < widths.size(); ++i) {
    if (i > 1) layers->push_back(Activation());
    layers->push_back(nn::Linear(widths[i - 1], widths[i]));
  }
  const auto x = torch::randn({rows, widths.front()});
  return {nn::AnyModule(Layers(layers)), {x, torch::randn({rows, widths.back()})}};
}

Workload workload(const std::string& name, const Setting& setting) {
  torch::manual_seed(0);
  const auto rows = [&](std::int64_t count) { return setting.small ? 2 : count; };
  Workload made;
  if (name == "tiny") {
    const auto x = torch::randn({32, 2});
    made = {nn::AnyModule(Layers(nn::Sequential{nn::Linear(2, 5), nn::ReLU(), nn::Linear(5, 1)})),
            {x, x.prod(1, true)}};
  } else if (name == "policy") {
    made = regression<nn::Tanh>(64, {17, 64, 64, 6});
  } else if (name == "critic") {
    made = regression<nn::ReLU>(rows(256), {23, 256, 256, 1});
  } else if (name == "pinn") {
    made = regression<nn::Tanh>(rows(1024), {2, 32, 32, 32, 1});
    made.physics = true;
  } else if (name == "linreg") {
    const auto [x, y] = example::noisy_plane(rows(1'000'000));
    made = {.model = nn::AnyModule(example::plane_model()), .batch = {x, y}, .lr = 0.01};
  } else if (name == "mlp") {
    made = {nn::AnyModule(Layers(example::mlp())),
            {torch::rand({rows(256), 784}), torch::randint(10, {rows(256)})},
            true,
            true,
            0.01};
  } else if (name == "cnn") {
    made = {nn::AnyModule(Layers(example::cnn())),
            {torch::randn({rows(64), 3, 32, 32}), torch::randint(10, {rows(64)})},
            true};
  } else if (name == "gpt2") {
    const auto tokens = torch::arange(4 * 65).mul(197).remainder(50257).view({4, 65});
    made = {.model = nn::AnyModule(FromPython(name)),
            .batch = {tokens.slice(1, 0, -1).contiguous(), tokens.slice(1, 1).flatten()},
            .classifies = true,
            .lr = 1e-5};
  } else if (name == "exported_unet") {
    const auto [images, timesteps, noise] = example::random_denoising(rows(4));
    made = {nn::AnyModule(FromPython("unet")), {images, timesteps, noise}};
  } else {
    const auto [images, timesteps, noise] = example::random_denoising(rows(4));
    made = {nn::AnyModule(example::UNet()), {images, timesteps, noise}};
    // By name, so that diffusers' model can be given the same weights.
    const auto named = made.model.ptr()->named_parameters().pairs();
    torch::manual_seed(0);
    for (const auto& [key, weight] : std::map(named.begin(), named.end())) {
      nn::init::uniform_(weight, -0.1, 0.1);
    }
  }
  for (auto& tensor : made.batch) tensor = tensor.to(setting.device);
  return made;
}

/// u_t + u u_x - 0.01 / pi u_xx, at points (x, t).
Tensor burgers_residual(Layers& net, const Tensor& given) {
  const auto points = given.detach().requires_grad_();
  const auto slopes_of = [&](const Tensor& values) {
    return torch::autograd::grad({values}, {points}, {torch::ones_like(values)}, true,
                                 /*create_graph=*/true)[0];
  };
  const auto u = net.forward(points), slopes = slopes_of(u), u_x = slopes.slice(1, 0, 1);
  return slopes.slice(1, 1, 2) + u * u_x - 0.01 / std::numbers::pi * slopes_of(u_x).slice(1, 0, 1);
}

/// Calls the model on a batch, the same way on both sides.
struct Net : nn::Module {
  explicit Net(const Workload& work)
      : module(register_module("module", work.model.ptr())), physics(work.physics) {}
  Tensor forward(const Tensor& x, const Tensor& second) const {
    if (physics) return burgers_residual(*module->as<Layers>(), x);
    if (auto* layers = module->as<Layers>()) return layers->forward(x);
    if (auto* linear = module->as<nn::Linear>()) return linear->forward(x);
    if (auto* exported = module->as<FromPython>()) return exported->forward(x, second);
    return module->as<example::UNet>()->forward(x, second);
  }
  std::shared_ptr<nn::Module> module;
  bool physics;
};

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
  const auto last = std::make_shared<Tensor>();
  return {[=](std::int64_t steps) {
            for (std::int64_t step = 0; step < steps; ++step) {
              optimizer->zero_grad();
              *last = stock_loss(work.classifies, net->forward(work.batch[0], work.batch[1]),
                                 work.batch.back());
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
  bool captured = false;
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
  const auto step = [=, classifies = work.classifies](tl::Step& context, const Tensors& batch) {
    const auto output = net(batch[0], batch[1]);
    const auto loss = !levers.fused ? stock_loss(classifies, output, batch.back())
                      : classifies  ? tl::cross_entropy(output, batch.back())
                                    : tl::mse(output, batch.back());
    context.minimize(opt, loss);
    context.mean("loss", loss);
    if (levers.compiled) *last = loss.detach();
  };
  if (levers.compiled) return compiled_trial(rt, step, last, work.batch, setting.compared);
  const auto trainer = levers.captured
                           ? std::make_shared<tl::Trainer<Tensors>>(rt, tl::captured(step))
                           : std::make_shared<tl::Trainer<Tensors>>(rt, step);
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
  const auto times = std::make_shared<std::vector<double>>();
  const auto timed_step = [=, batch = tl::Batch{work.batch[0], work.batch[1]}] {
    const auto start = std::chrono::steady_clock::now();
    trainer->step(batch);
    times->push_back(
        std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start)
            .count());
  };
  auto trial = repeating(timed_step, [=] { return static_cast<double>(times->size()); });
  trial.figures = [=]() -> std::map<std::string, double> {
    std::ranges::sort(*times);
    return {{"median_us", (*times)[times->size() / 2]},
            {"rare_us", (*times)[times->size() * 999 / 1000]}};
  };
  return trial;
}

}  // namespace

std::vector<Case> step_cases() {
  std::vector<Case> cases;
  for (const auto& entry : std::vector<std::pair<std::string, std::int64_t>>{{"tiny", 200},
                                                                             {"policy", 100},
                                                                             {"critic", 20},
                                                                             {"pinn", 10},
                                                                             {"linreg", 8},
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
    add("captured", {.captured = true}, Tuning::all);
    add("compiled", {.channels_last = false, .compiled = true}, Tuning::none);
    add("compiled_levers", {.compiled = true}, Tuning::all);
  }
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
