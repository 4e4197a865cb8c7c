// Streams, whole-set metrics, tensor files and optimizers, for comparing with Python and across
// ranks.

#include <csignal>

#include "tests/driver/driver.hpp"
#include "tests/support/lion.hpp"

namespace driver {
namespace {

tl::Runtime runtime_of(const Arguments& arguments) {
  return tl::Runtime(
      {.device = arguments.text("device", "cpu"), .seed = 0, .group = join(arguments)});
}

/// Evaluates each "CASE.METRIC.output" of a file against its target, at several batch sizes.
void set_metrics(const Arguments& arguments) {
  const auto rt = runtime_of(arguments);
  const auto tensors = tl::load_tensors(arguments.path("input"));
  const auto median = tl::whole_set("median", [](const Tensor& output, const Tensor& target) {
    return (output - target).median();
  });
  auto results = nlohmann::json::object();
  for (const auto& metric :
       {tl::auroc, tl::average_precision, tl::macro_f1, tl::r2, tl::perplexity, median}) {
    tl::Trainer trainer(rt, [&](tl::Step& step, const tl::Batch& batch) {
      step.metric(metric, batch.input, batch.target);
    });
    for (const auto& [key, output] : tensors) {
      if (!key.ends_with('.' + metric.name + ".output")) continue;
      const auto name = key.substr(0, key.rfind('.'));
      for (const std::int64_t size : {1, 7, 1000}) {
        const tl::Loader data(tl::tensors(output, tensors.at(name + ".target")),
                              {.batch_size = size});
        results[name].push_back(trainer.evaluate(data).last("valid/" + metric.name));
      }
    }
  }
  report(arguments, rt.rank(), results, nn::Module());
}

/// Copies each file of a folder to one in `out`, or writes down why it cannot.
void copy_tensors(const Arguments& arguments) {
  for (const auto& entry : std::filesystem::directory_iterator(arguments.path("input"))) {
    const auto name = (arguments.path("out") / entry.path().filename()).string();
    try {
      tl::save_tensors(tl::load_tensors(entry.path()), name + arguments.text("ending"));
    } catch (const tl::Failure& failure) {
      std::ofstream(name + ".failure") << failure.what();
    }
  }
}

/// Prints the sum of the first column, and the most memory in kB that was no page cache.
void mapped_epoch(const Arguments& arguments) {
  const auto [most, rest] = tl::split(tl::tensors(tl::load_tensor(arguments.path("input"))));
  double total = 0;
  std::int64_t peak = 0;
  for (const auto& part : {most, rest}) {
    for (const auto& batch : tl::Loader(part, {.batch_size = 1024, .shuffle = true})) {
      total += batch.input.select(1, 0).sum().item<double>();
      std::ifstream status("/proc/self/status");
      std::int64_t own = 0;
      for (std::string line; std::getline(status, line);) {
        if (line.starts_with("RssAnon:") || line.starts_with("VmPTE:"))
          own += std::stoll(line.substr(line.find(':') + 1));
      }
      peak = std::max(peak, own);
    }
  }
  std::cout << total << ' ' << peak << '\n';
}

/// Updates "weight" with each of "gradients".
void muon(const Arguments& arguments) {
  const auto rt = runtime_of(arguments);
  const auto weight =
      tl::load_tensor(arguments.path("input"), "weight").to(rt.device()).requires_grad_();
  const auto other = arguments.number("other") != 0;
  const auto opt = rt.optimizer<tl::Muon>(
      "opt", weight, {.lr = 0.02, .nesterov = !other, .match_rms_adamw = other});
  for (const auto& gradient : tl::load_tensor(arguments.path("input"), "gradients").unbind()) {
    opt.backward((weight * gradient.to(rt.device())).sum());
    opt.step();
  }
  tl::save_tensors({{"weight", weight}}, arguments.path("output"));
}

struct NoisyDescent {
  double lr = 0.01;
  void update(torch::Tensor& weight, const torch::Tensor& gradient, tl::State& /*state*/,
              double rate) const {
    weight.sub_(gradient + torch::randn_like(weight), rate);
  }
};

/// Trains with `kind` of update. The last batch has one sample, so some ranks get a filler.
void optimize(const Arguments& arguments) {
  const auto rt = runtime_of(arguments);
  const auto x = torch::randn({21, 4}, torch::kDouble), y = x.sum(1, true).sin();
  nn::Sequential model{nn::Linear(4, 8), nn::Tanh(), nn::Linear(8, 1)};
  model->to(torch::kDouble);
  const auto net = rt.model("net", model);
  const auto kind = arguments.text("kind");
  const auto opt =
      kind == "lbfgs"
          ? rt.optimizer<torch::optim::LBFGS>(
                "opt", net,
                torch::optim::LBFGSOptions(1).max_iter(4).line_search_fn("strong_wolfe"))
      : kind == "noisy" ? rt.optimizer("opt", net, NoisyDescent{})
      : kind == "lion"  ? rt.optimizer<testing::Lion>("opt", net, {.lr = 0.01})
                        : rt.optimizer<tl::SGD>("opt", net, {.lr = 0.1});
  const bool compiles = kind == "compiled";
  using StepFunction = std::function<void(tl::Step&, const tl::Batch&)>;
  const StepFunction train = [&](tl::Step& step, const tl::Batch& batch) {
    for (int i = 0; (compiles || kind == "several") && i < 2; ++i) {
      const auto loss = tl::mse(net(batch.input), batch.target);
      if (compiles || i == 0) step.minimize(opt, loss);
      else opt.backward(loss);
      step.update(opt);
    }
    const auto loss = tl::mse(net(batch.input), batch.target);
    step.minimize(opt, loss);
    step.mean("loss", loss);
  };
  tl::Trainer trainer(rt, compiles ? StepFunction(tl::compiled(train)) : train);
  const auto history =
      trainer.fit(tl::Loader(tl::tensors(x, y), {.batch_size = 5}),
                  {.epochs = 2, .accumulate = kind == "lbfgs" ? 5 : 1, .log_every_updates = 2});
  report(arguments, rt.rank(), {{"history", as_json(history)}, {"updates", opt.updates()}}, *net);
}

/// So many random samples in all.
struct Finite {
  std::optional<tl::Batch> next(torch::Generator& generator) {
    if (left == 0) return std::nullopt;
    --left;
    const auto x = torch::randn({4}, generator);
    return tl::Batch{x, x.slice(0, 0, 3).argmax()};
  }
  void save(tl::State& state) const { state.set("left", left); }
  void load(const tl::State& state) { left = state.get<std::int64_t>("left"); }
  std::int64_t left;
};

struct RecordAndKill : tl::Callback {
  explicit RecordAndKill(std::int64_t update) : at(update) {}
  void on_update_end(tl::Run& run) override {
    if (run.updates() == at) static_cast<void>(std::raise(SIGKILL));
  }
  void on_epoch_end(tl::Run& run) override {
    if (run.runtime().rank() == run.runtime().size() - 1)
      run.record("last/rank", run.runtime().rank());
  }
  std::int64_t at;
};

/// Each rank has a source of its own, and rank 0's ends in the second epoch.
void streams(const Arguments& arguments) {
  const auto rt = runtime_of(arguments);
  const auto net = rt.model("net", nn::Linear(4, 3));
  const auto opt = rt.optimizer<tl::Adam>("opt", net, {.lr = 0.05});
  const tl::StreamLoader live(Finite{rt.rank() == 0 ? 30 : 70},
                              {.batch_size = 4, .epoch_batches = 5, .shuffle_buffer = 6});
  if (arguments.number("own") != 0) {
    for (int epoch = 0; epoch < 4; ++epoch) {
      for (const auto& [input, target] : rt.batches(live)) {
        opt.backward(tl::cross_entropy(net(input), target));
        opt.step();
      }
    }
    return report(arguments, rt.rank(), {{"updates", opt.updates()}}, *net);
  }
  tl::Trainer trainer(
      rt, tl::supervised(net, opt, tl::cross_entropy, tl::macro_f1, tl::auroc.in_training()));
  const auto out = arguments.path("out");
  trainer.add(tl::Checkpointing({.directory = out, .every_updates = 1, .resume = true}));
  trainer.add(tl::TensorBoardLog(out / "tensorboard"));
  trainer.add(RecordAndKill(arguments.number("at")));
  const auto history = trainer.fit(live, {.epochs = 9, .log_every_updates = 3});
  report(arguments, rt.rank(),
         {{"history", as_json(history)},
          {"updates", opt.updates()},
          {"stopped_by", history.stopped_by()}},
         *net);
}

}  // namespace

Commands science_commands() {
  return {{"set_metrics", set_metrics},   {"copy_tensors", copy_tensors},
          {"mapped_epoch", mapped_epoch}, {"muon", muon},
          {"optimize", optimize},         {"streams", streams}};
}

}  // namespace driver
