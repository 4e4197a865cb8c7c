#pragma once

// The models and batches whose training steps are timed.

#include <torch/torch.h>

#include <numbers>
#include <torchloop/exported.hpp>

#include "benchmarks/cases.hpp"
#include "examples/fashion_mnist/mlp.hpp"
#include "examples/linear_regression/plane.hpp"
#include "examples/simple_cnn/cnn.hpp"
#include "examples/text/transformer.hpp"
#include "examples/unet/unet.hpp"

namespace bench {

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
  /// Whether the accuracy is kept too.
  bool counts_hits = false;
};

/// Lets a Sequential, whose forward is a template, go where a plain module can.
struct Layers : nn::Module {
  explicit Layers(const nn::Sequential& given) : layers(register_module("layers", given)) {}
  Tensor forward(const Tensor& x) { return layers->forward(x); }
  nn::Sequential layers;
};

/// A file that scripts/bench has had Python write.
inline std::filesystem::path archive(const std::string& name) {
  const char* folder = std::getenv("TORCHLOOP_ARCHIVES");
  TORCH_CHECK(folder != nullptr, "run the exported models with scripts/bench");
  return std::filesystem::path(folder) / name;
}

struct FromPython : nn::Module {
  explicit FromPython(const std::string& name) {
    model = register_module("model", std::make_shared<tl::Exported>(archive(name + ".pt2")));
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

/// In the order of their names, so that a model in Python can be given the same weights.
inline void fill_by_name(const nn::Module& model) {
  const auto named = model.named_parameters().pairs();
  torch::manual_seed(0);
  for (const auto& [key, weight] : std::map(named.begin(), named.end()))
    nn::init::uniform_(weight, -0.1, 0.1);
}

inline Workload workload(const std::string& name, const Setting& setting) {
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
  } else if (name == "classifier") {
    nn::Sequential layers;
    for (const std::int64_t inputs : {64, 128})
      layers->extend(*nn::Sequential{nn::Linear(inputs, 128),
                                     nn::LayerNorm(std::vector<std::int64_t>{128}), nn::GELU(),
                                     nn::Dropout(setting.small ? 0 : 0.1)});
    layers->push_back(nn::Linear(128, 10));
    made = {.model = nn::AnyModule(Layers(layers)),
            .batch = {torch::randn({64, 64}), torch::randint(10, {64})},
            .classifies = true,
            .counts_hits = true};
  } else if (name == "text") {
    const auto bytes = torch::randint(256, {rows(16), 97});
    made = {nn::AnyModule(example::ByteTransformer(96)),
            {bytes.slice(1, 0, -1).contiguous(), bytes.slice(1, 1).flatten()},
            true};
    fill_by_name(*made.model.ptr());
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
    fill_by_name(*made.model.ptr());
  }
  for (auto& tensor : made.batch) tensor = tensor.to(setting.device);
  return made;
}

/// u_t + u u_x - 0.01 / pi u_xx, at points (x, t).
inline Tensor burgers_residual(Layers& net, const Tensor& given) {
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
    if (auto* text = module->as<example::ByteTransformer>()) return text->forward(x).flatten(0, 1);
    if (auto* exported = module->as<FromPython>()) return exported->forward(x, second);
    return module->as<example::UNet>()->forward(x, second);
  }
  std::shared_ptr<nn::Module> module;
  bool physics;
};

}  // namespace bench
