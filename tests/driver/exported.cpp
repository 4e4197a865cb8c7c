// Models from and for Python, for comparing with it.

#include <csignal>
#include <torchloop/compiled.hpp>
#include <torchloop/exported.hpp>

#include "examples/fashion_mnist/mlp.hpp"
#include "examples/finetune/resnet.hpp"
#include "examples/simple_cnn/cnn.hpp"
#include "examples/text/transformer.hpp"
#include "examples/unet/unet.hpp"
#include "tests/driver/driver.hpp"

namespace driver {
namespace {

using Named = std::map<std::string, Tensor>;

/// `model=` and, if it is given, `evaluation=`.
tl::Exported exported_of(const Arguments& arguments) {
  if (arguments.text("evaluation").empty())
    return tl::Exported(arguments.path("model"), {.unchecked = arguments.number("unchecked") != 0});
  return {arguments.path("model"), arguments.path("evaluation")};
}

/// The file has each batch's tensors as "NUMBER/NAME".
std::vector<Named> batches_in(const std::filesystem::path& path) {
  std::vector<Named> batches;
  for (const auto& [key, tensor] : tl::load_tensors(path)) {
    const auto number = std::stoul(key);
    batches.resize(std::max(batches.size(), number + 1));
    batches[number][key.substr(key.find('/') + 1)] = tensor;
  }
  return batches;
}

Tensor loss_of(const Named& outputs) {
  Tensor loss;
  for (const auto& [name, output] : outputs) {
    const auto term = (output - 0.5).square().mean();
    loss = loss.defined() ? loss + term : term;
  }
  return loss;
}

/// Takes an update on each batch, and leaves the outputs in both modes before and after.
void train_exported(const Arguments& arguments) {
  const tl::Runtime rt(
      {.device = arguments.text("device", "cpu"),
       .precision = arguments.number("bf16") != 0 ? tl::Precision::bf16 : tl::Precision::fp32,
       .seed = 0,
       .group = join(arguments)});
  const auto net = rt.model("net", exported_of(arguments),
                            {.channels_last = arguments.number("channels_last") != 0,
                             .save_frozen = arguments.number("save_frozen", 1) != 0,
                             .sync_batch_norm = arguments.number("sync") != 0});
  if (const auto pattern = arguments.text("recompute"); !pattern.empty()) net->recompute({pattern});
  for (const auto& module : net->named_modules("", /*include_self=*/false)) {
    if (module.key() == arguments.text("resting")) module.value()->eval();
    if (module.key() == arguments.text("waking")) module.value()->train();
  }
  for (auto& weight : net->parameters())
    weight.requires_grad_(weight.requires_grad() || arguments.number("unfreeze") != 0);
  const auto opt = rt.optimizer<tl::SGD>("opt", net, {.lr = 0.02, .momentum = 0.9});
  auto batches = batches_in(arguments.path("input"));
  // Under `sync=1` the processes split each batch, and one may get no rows.
  for (auto& batch : batches) {
    for (auto& entry : batch) {
      if (arguments.number("sync") != 0)
        entry.second = entry.second.tensor_split(rt.size())[static_cast<std::size_t>(rt.rank())];
    }
  }

  Named outputs;
  const auto keep = [&](const std::string& when, const Named& batch) {
    auto inputs = batch;
    for (auto& input : inputs) input.second = input.second.to(rt.device());
    for (const auto& [name, output] : net(inputs)) outputs[when + name] = output.detach();
  };
  const auto evaluate = [&](const std::string& when) {
    const auto scope = rt.evaluating();
    keep(when, batches.back());
  };
  if (arguments.number("outputs") != 0) {
    keep("training/", batches.front());
    evaluate("before/");
  }

  tl::Trainer<Named> trainer(rt,
                             as_asked<Named>(arguments, [&](tl::Step& step, const Named& batch) {
                               const auto loss = loss_of(net(batch));
                               step.minimize(opt, loss);
                               step.mean("loss", loss);
                             }));
  struct Killer : tl::Callback {
    void on_update_end(tl::Run& run) override {
      if (run.updates() == update) static_cast<void>(std::raise(SIGKILL));
    }
    std::int64_t update = 0;
  } killer;
  killer.update = arguments.number("kill_at");
  trainer.add(killer);
  trainer.add(tl::Checkpointing(
      {.directory = arguments.path("out") / "run", .every_updates = 2, .resume = true}));
  const auto history = trainer.fit(batches, {.epochs = 1});
  evaluate("after/");

  report(arguments, rt.rank(),
         {{"history", as_json(history)},
          {"inputs", net->input_names()},
          {"outputs", net->output_names()},
          {"replays", simulated::counters().replays},
          {"peak_bytes", simulated::counters().peak_bytes}},
         *net);
  if (rt.rank() > 0) return;
  tl::save_tensors(outputs, arguments.path("out") / "outputs.pt");
  tl::save_weights(net, arguments.path("out") / "weights.pt");
}

/// Calls a model once, with nothing said of its mode.
void run_exported(const Arguments& arguments) {
  auto batch = batches_in(arguments.path("input")).front();
  for (auto& input : batch) {
    if (arguments.number("by_columns") != 0) input.second = input.second.t().contiguous().t();
  }
  const tl::Runtime rt(
      {.device = "cpu",
       .precision = arguments.number("bf16") != 0 ? tl::Precision::bf16 : tl::Precision::fp32});
  auto alone = exported_of(arguments);
  tl::save_tensors(
      arguments.number("in_runtime") != 0 ? rt.model("net", alone)(batch) : alone.forward(batch),
      arguments.path("out"));
}

/// The 20 updates of tests/bindings/host.c, from C++.
void train_as_host(const Arguments& arguments) {
  const tl::Runtime rt({.device = "cpu", .seed = 0});
  const auto net = rt.model("net", exported_of(arguments));
  const auto opt = rt.optimizer<tl::AdamW>("opt", net, {.lr = 0.01, .betas = {0.8, 0.99}});
  opt.schedule(tl::cosine({.updates = 20}));
  opt.clip_norm(0.25);
  tl::Trainer trainer(rt, tl::compiled(tl::supervised(net, opt, tl::mse)));
  for (int update = 0; update < 20; ++update) {
    trainer.step({((7 * torch::arange(24) + 3 * update) % 17 - 8).view({8, 3}) / 8,
                  ((5 * torch::arange(16) + update) % 13 - 6).view({8, 2}) / 8});
  }
  tl::save_weights(net, arguments.path("out"));
}

/// Trains a model a little and saves it. `out`/N.pt has inputs of N rows and their output.
template <class Module, class Inputs>
void save_trained(const Arguments& arguments, Module module, const Inputs& inputs,
                  const tl::SaveModelOptions& options = {}) {
  const tl::Runtime rt({.device = arguments.text("device", "cpu")});
  const auto net = rt.model("net", std::move(module), {.channels_last = true});
  const auto opt = rt.optimizer<tl::SGD>("opt", net, {.lr = 1e-3});
  const auto call = [&](const auto& given) {
    return std::apply([&](const auto&... each) { return net(each.to(rt.device())...); }, given);
  };
  for (int update = 0; update < 2; ++update) {
    opt.backward(call(inputs(4)).square().mean());
    opt.step();
  }
  const auto example = inputs(4);
  tl::save_model(net, {example.begin(), example.end()}, arguments.path("out") / "model.pt2",
                 options);
  tl::save_weights(net, arguments.path("out") / "weights.pt");
  const auto scope = rt.evaluating();
  for (const std::int64_t rows : {1, 7}) {
    const auto given = inputs(rows);
    Named tensors{{"output", call(given)}};
    for (const auto& input : given) tensors["input_" + std::to_string(tensors.size())] = input;
    tl::save_tensors(tensors, arguments.path("out") / (std::to_string(rows) + ".pt"));
  }
}

void save_example_model(const Arguments& arguments) {
  torch::manual_seed(0);
  const auto images = [](std::int64_t rows) { return std::array{torch::randn({rows, 3, 32, 32})}; };
  const auto name = arguments.text("name");
  if (name == "mlp")
    save_trained(arguments, example::mlp(),
                 [](auto rows) { return std::array{torch::rand({rows, 784})}; });
  if (name == "cnn") save_trained(arguments, example::cnn(), images);
  if (name == "resnet") save_trained(arguments, example::ResNet18(10), images);
  if (name == "unet")
    save_trained(arguments, example::UNet(), [&](auto rows) {
      return std::array{images(rows)[0], torch::randint(1000, {rows})};
    });
  if (name == "transformer") {
    save_trained(arguments, example::ByteTransformer(64),
                 [](auto rows) { return std::array{torch::randint(256, {rows, 9 * rows})}; },
                 {.varying = {{.dimension = 1}}});
  }
}

/// Prints a line of JSON with what each archive in `models=`, or each batch for `model=`, fails
/// with.
void try_exported(const Arguments& arguments) {
  nlohmann::json failures;
  const auto attempt = [&](const std::string& name, const std::function<void()>& work) {
    failures[name] = "";
    try {
      work();
    } catch (const tl::Failure& failure) {
      failures[name] = failure.what();
    }
  };
  if (arguments.values.contains("models")) {
    for (const auto& entry : std::filesystem::directory_iterator(arguments.path("models"))) {
      attempt(entry.path().stem(), [&] { const tl::Exported net(entry.path()); });
    }
  } else {
    auto net = exported_of(arguments);
    int number = 0;
    for (const auto& batch : batches_in(arguments.path("input")))
      attempt(std::to_string(number++), [&] { net.forward(batch); });
    attempt("count", [&] { net.forward(); });
    attempt("dtype", [&] { net.to(torch::kDouble); });
  }
  std::cout << failures.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace) << '\n';
}

}  // namespace

Commands exported_commands() {
  return {{"train_exported", train_exported},
          {"run_exported", run_exported},
          {"train_as_host", train_as_host},
          {"try_exported", try_exported},
          {"save_example_model", save_example_model}};
}

}  // namespace driver
