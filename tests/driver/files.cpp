#include <c10/util/ScopeExit.h>

#include <torchloop/io/weight_files.hpp>
#include <torchloop/script.hpp>

#include "examples/finetune/resnet.hpp"
#include "examples/unet/unet.hpp"
#include "tests/driver/driver.hpp"

namespace driver {
namespace {

/// A module whose buffers are a file's tensors. Their names must have no dots.
nn::Module holder_of(const std::filesystem::path& path, bool empty) {
  nn::Module module;
  for (const auto& stored : tl::detail::open_weights(path).tensors) {
    module.register_buffer(
        stored.name, empty ? torch::zeros(stored.shape, stored.dtype) : stored.read().clone());
  }
  return module;
}

void save_output(const Tensor& output, const Arguments& arguments) {
  nn::Module holder;
  holder.register_buffer("output", output.detach());
  tl::save_weights(holder, arguments.path("output"));
}

/// The twin of `nested()` in the Python tests.
nn::Sequential nested() {
  struct Inner : nn::Module {
    Tensor forward(const Tensor& x) { return layers->forward(x); }
    nn::Sequential layers = register_module(
        "layers", nn::Sequential(nn::Conv2d(2, 4, 3), nn::BatchNorm2d(4), nn::Flatten()));
  };
  nn::Linear first(nn::LinearOptions(16, 16).bias(false));
  nn::Linear second(16, 16);
  second->weight.set_data(first->weight);
  return nn::Sequential{Inner(), first, nn::Tanh(), second};
}

/// Loads `weights`, runs the model on `input`, and saves the output and the weights again.
void forward(const Arguments& arguments) {
  const tl::Runtime rt({.device = "cpu"});
  const auto inputs = holder_of(arguments.path("input"), false).named_buffers();
  const auto run = [&](const auto& module, const auto&... names) {
    const auto net = rt.model("net", module, {.channels_last = true});
    tl::load_weights(net, arguments.path("weights"));
    const auto scope = rt.evaluating();
    save_output(net(inputs[names]...), arguments);
    tl::save_weights(net, arguments.path("save"));
  };
  const auto model = arguments.text("model");
  if (model == "unet") run(example::UNet(), "x", "t");
  else if (model == "resnet") run(example::ResNet18(1000), "x");
  else run(nested(), "x");
}

void new_resnet(const Arguments& arguments) {
  tl::save_weights(example::ResNet18(1000), arguments.path("save"));
}

void convert(const Arguments& arguments) {
  const auto module = holder_of(arguments.path("from"), true);
  tl::load_weights(module, arguments.path("from"));
  tl::save_weights(module, arguments.path("to"));
}

/// Loads `from` into buffers like those of `like`, and saves them.
void load_like(const Arguments& arguments) {
  const auto module = holder_of(arguments.path("like"), true);
  tl::load_weights(module, arguments.path("from"),
                   {.skip = {"skipped"}, .rename = [](const std::string& key) {
                      return key.starts_with("model.") ? key.substr(6) : key;
                    }});
  tl::save_weights(module, arguments.path("to"));
}

/// What C++ programs write with `pickle_save`.
void pickle_dict(const Arguments& arguments) {
  c10::Dict<std::string, Tensor> dict;
  for (const auto& item : holder_of(arguments.path("from"), false).named_buffers())
    dict.insert(item.key(), item.value());
  const auto bytes = torch::pickle_save(dict);
  std::ofstream(arguments.path("to"), std::ios::binary).write(bytes.data(), std::ssize(bytes));
}

void train_script(const Arguments& arguments) {
  const tl::Runtime rt({.device = "cpu"});
  const auto data = holder_of(arguments.path("input"), false).named_buffers();
  const auto net = rt.model("net", torch::jit::load(arguments.text("script")));
  tl::Trainer trainer(rt,
                      tl::supervised(net, rt.optimizer<tl::SGD>("opt", net, {.lr = 0.1}), tl::mse));
  const tl::Loader batches(tl::tensors(data["x"], data["y"]), {.batch_size = 100});
  trainer.fit(batches, batches, {.epochs = 5});
  save_output(tl::predict(rt, net, batches), arguments);
  tl::save_weights(net, arguments.path("save"));
}

/// Prints the peak memory, in kB, that loading adds to a model's own.
void measure_load(const Arguments& arguments) {
  const auto peak = [] {
    std::ifstream status("/proc/self/status");
    std::string word;
    while (status >> word && word != "VmHWM:") continue;
    status >> word;
    return std::stoll(word);
  };
  nn::Module module;
  for (int i = 0; i < 8; ++i) module.register_buffer(std::to_string(i), torch::ones({10'000'000}));
  const auto before = peak();
  const auto print = c10::make_scope_exit([&] { std::cout << peak() - before << '\n'; });
  tl::load_weights(module, arguments.path("weights"));
}

}  // namespace

Commands file_commands() {
  return {{"forward", forward},         {"convert", convert},     {"load_like", load_like},
          {"pickle_dict", pickle_dict}, {"script", train_script}, {"measure_load", measure_load},
          {"new_resnet", new_resnet}};
}

}  // namespace driver
