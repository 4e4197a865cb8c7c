// torchloop's parts against what LibTorch offers in their place, and how their cost grows.

#include <c10/util/ScopeExit.h>
#include <fcntl.h>
#include <torch/torch.h>
#include <unistd.h>

#include <torchloop/torchloop.hpp>

#include "benchmarks/cases.hpp"
#include "examples/fashion_mnist/mlp.hpp"

namespace bench {
namespace {

namespace tl = torchloop;
namespace nn = torch::nn;
using torch::Tensor;

nn::Sequential mlp_on(const Setting& setting) {
  torch::manual_seed(0);
  auto net = example::mlp();
  net->to(setting.device);
  return net;
}

std::function<double()> norm_of(const nn::Sequential& net) {
  return [net] { return net->parameters()[0].norm().item<double>(); };
}

template <class Optimizer, class Options>
auto optimizer_trial(Options options) {
  return [options](const Setting& setting) {
    const auto net = mlp_on(setting);
    for (const auto& parameter : net->parameters()) {
      parameter.mutable_grad() = parameter.detach().sin();
    }
    const auto optimizer = std::make_shared<Optimizer>(net->parameters(), options);
    return repeating([optimizer] { optimizer->step(); }, norm_of(net));
  };
}

struct Pairs : torch::data::Dataset<Pairs> {
  explicit Pairs(tl::Batch given) : data(std::move(given)) {}
  torch::data::Example<> get(std::size_t index) override {
    return {data.input[static_cast<std::int64_t>(index)],
            data.target[static_cast<std::int64_t>(index)]};
  }
  std::optional<std::size_t> size() const override { return data.input.size(0); }
  tl::Batch data;
};

/// A shuffled epoch of rows as wide as FashionMNIST's, in batches of 256, onto the device.
auto epoch_trial(bool stock, std::int64_t samples) {
  return [=](const Setting& setting) {
    const auto count = setting.small ? samples / 100 : samples;
    const tl::Batch data{torch::ones({count, 784}), torch::arange(count)};
    const auto seen = std::make_shared<double>();
    const auto result = [=] { return *seen / static_cast<double>(count); };
    if (stock) {
      const std::shared_ptr loader =
          torch::data::make_data_loader(Pairs(data).map(torch::data::transforms::Stack<>()), 256);
      return repeating(
          [=] {
            for (const auto& batch : *loader) {
              *seen += static_cast<double>(batch.data.to(setting.device).size(0) +
                                           batch.target.to(setting.device).size(0));
            }
          },
          result);
    }
    const tl::Runtime rt({.device = setting.device, .group = setting.group});
    const tl::Loader loader(tl::tensors(data.input, data.target),
                            {.batch_size = 256, .shuffle = true});
    return repeating(
        [=] {
          for (const auto& [input, target] : rt.batches(loader)) {
            *seen += static_cast<double>(input.size(0) + target.size(0));
          }
        },
        result);
  };
}

/// Adds up the result of a small operation, as a loop does with its loss.
auto total_trial(bool stock) {
  return [=](const Setting& setting) {
    const auto values = torch::ones({256}, setting.device);
    const auto totals = std::make_shared<std::pair<double, tl::Accumulator<1>>>();
    return repeating(
        [=] {
          if (stock) totals->first += values.sum().item<double>();
          else totals->second.add(values.sum());
        },
        [=] { return totals->first + totals->second[0]; });
  };
}

auto there_and_back_trial(bool stock) {
  return [=](const Setting& setting) {
    const auto net = mlp_on({torch::kCPU});
    return repeating(
        [=] {
          if (stock) {
            net.ptr()->to(setting.device);
            net.ptr()->to(torch::kCPU);
          } else {
            const tl::DeviceGuard guard(setting.device, net);
          }
        },
        norm_of(net));
  };
}

/// Batches of 3 MB go to the device, which works on each.
auto transfer_trial(bool stock) {
  return [=](const Setting& setting) {
    const std::vector batches(8, torch::ones({setting.small ? 4 : 1024, 784}));
    const auto total = torch::zeros({}, setting.device);
    const tl::Runtime rt({.device = setting.device, .group = setting.group});
    return repeating(
        [=] {
          if (stock) {
            for (const auto& batch : batches) total.add_(batch.to(setting.device).mean());
          } else {
            for (const auto& batch : rt.batches(batches)) total.add_(batch.mean());
          }
        },
        [=] { return total.item<double>(); });
  };
}

auto file_trial(bool stock, bool load) {
  return [=](const Setting& setting) {
    const auto net = mlp_on(setting);
    const auto file = scratch_file(".safetensors");
    const auto save = [=] {
      stock ? torch::save(net, file->string()) : tl::save_weights(net, *file);
    };
    save();
    if (!load) return repeating(save, norm_of(net));
    return repeating(
        [=, into = net]() mutable {
          stock ? torch::load(into, file->string()) : tl::load_weights(into, *file);
        },
        norm_of(net));
  };
}

/// A state of 400 MB, against writing and syncing that many bytes.
auto checkpoint_trial(bool raw) {
  return [=](const Setting& setting) {
    const std::int64_t elements = setting.small ? 10'000 : 2'500'000;
    const tl::Runtime rt({.device = setting.device, .group = setting.group});
    const auto net = rt.model("net", nn::Module());
    for (int i = 0; i < 40; ++i) {
      net->register_buffer(std::to_string(i),
                           torch::rand({elements}, raw ? torch::kCPU : rt.device()));
    }
    const auto file = scratch_file(".checkpoint");
    const auto size = [=] { return static_cast<double>(std::filesystem::file_size(*file)); };
    return repeating(
        [=] {
          std::filesystem::remove(*file);  // so that both sides write a new file
          if (!raw) {
            rt.save(*file);
            return;
          }
          const int descriptor = open(file->c_str(), O_WRONLY | O_CREAT | O_TRUNC, 0600);
          TORCH_CHECK(descriptor >= 0, "cannot write ", *file);
          for (const auto& buffer : net->buffers()) {
            TORCH_CHECK(write(descriptor, buffer.data_ptr(), buffer.nbytes()) == 4 * elements);
          }
          TORCH_CHECK(fsync(descriptor) == 0 && close(descriptor) == 0);
        },
        size);
  };
}

/// A fit of `updates` updates of a model with `tensors` small parameters.
auto growth_trial(int tensors, std::int64_t updates) {
  return [=](const Setting& setting) {
    const tl::Runtime rt({.device = setting.device, .group = setting.group});
    const auto net = rt.model("net", nn::Module());
    for (int i = 0; i < tensors; ++i) {
      net->register_parameter(std::to_string(i), torch::ones({16}, rt.device()));
    }
    const auto opt = rt.optimizer<tl::Adam>("opt", net);
    const auto count = setting.small ? updates / 10 : updates;
    const tl::Loader data(tl::tensors<Tensor>(torch::ones({count})), {});
    const auto trainer = std::make_shared<tl::Trainer<Tensor>>(
        rt, [opt, parameters = net->parameters()](tl::Step& step, const Tensor&) {
          const auto loss = torch::cat(parameters).square().sum();
          step.minimize(opt, loss);
          step.mean("loss", loss);
        });
    return repeating(
        [=] { trainer->fit(data); },
        [=] { return static_cast<double>(opt.updates()) / static_cast<double>(count); });
  };
}

/// A sliding window: so many fits of 5 epochs, each with a schedule, a validation and checkpoints.
auto windows_trial(std::int64_t fits) {
  return [=](const Setting& setting) {
    const auto count = setting.small ? fits / 100 : fits;
    const auto epochs = std::make_shared<std::size_t>();
    return repeating(
        [=] {
          const auto folder =
              std::filesystem::temp_directory_path() / c10::str("torchloop-windows-", getpid());
          const auto remove = c10::make_scope_exit([&] { std::filesystem::remove_all(folder); });
          const tl::Runtime rt({.device = setting.device, .group = setting.group});
          const auto net = rt.model("net", nn::Linear(8, 1));
          const auto opt = rt.optimizer<tl::Adam>("opt", net);
          tl::Trainer trainer(rt, tl::supervised(net, opt, tl::mse));
          trainer.add(tl::Checkpointing({.directory = folder}));
          const auto series = torch::randn({count + 64, 8});
          for (std::int64_t first = 0; first < count; ++first) {
            const auto window = series.narrow(0, first, 64);
            const tl::Loader data(tl::tensors(window, window.sum(1, true)), {.batch_size = 16});
            opt.schedule(tl::cosine({.updates = 20}));
            *epochs = trainer.fit(data, data, {.more_epochs = 5}).records().size() / 2;
          }
        },
        [=] { return static_cast<double>(*epochs) / static_cast<double>(count); });
  };
}

/// The same work by hand, which shows how much of the growth is the machine's.
auto growth_by_hand_trial(int tensors, std::int64_t updates) {
  return [=](const Setting& setting) {
    std::vector<Tensor> parameters(static_cast<std::size_t>(tensors));
    for (auto& parameter : parameters)
      parameter = torch::ones({16}, setting.device).requires_grad_();
    const auto optimizer = std::make_shared<torch::optim::Adam>(parameters);
    const auto count = setting.small ? updates / 10 : updates;
    return repeating(
        [=] {
          for (std::int64_t update = 0; update < count; ++update) {
            optimizer->zero_grad();
            torch::cat(parameters).square().sum().backward();
            optimizer->step();
          }
        },
        [=] { return parameters[0].sum().item<double>(); });
  };
}

auto gather_by_hand_trial(std::int64_t samples) {
  return [=](const Setting& setting) {
    const auto count = setting.small ? samples / 100 : samples;
    const auto rows = torch::ones({count, 784});
    const auto seen = std::make_shared<double>();
    return repeating(
        [=] {
          for (const auto& indices : torch::randperm(count).split(256)) {
            *seen += static_cast<double>(rows.index_select(0, indices).to(setting.device).size(0));
          }
        },
        [=] { return *seen / static_cast<double>(count); });
  };
}

/// The machine's limits: a product of 2 GFLOP, and a copy that moves 200 MB.
Trial product_trial(const Setting& setting) {
  const auto matrix = torch::ones({setting.small ? 10 : 1000, 1000}, setting.device);
  const auto product = std::make_shared<Tensor>();
  return repeating([=] { *product = matrix.mm(matrix.t()); },
                   [=] { return product->max().item<double>(); });
}

Trial copy_trial(const Setting& setting) {
  const auto from = torch::ones({setting.small ? 10 : 25'000'000}, setting.device);
  const auto to = torch::zeros_like(from);
  return repeating([=] { to.copy_(from); }, [=] { return to[0].item<double>(); });
}

}  // namespace

std::vector<Case> part_cases() {
  namespace optim = torch::optim;
  std::vector<Case> cases{{"limit_flops", "plain", 3, product_trial},
                          {"limit_flops", "torchloop", 3, product_trial, Tuning::all},
                          {"limit_memory", "plain", 3, copy_trial}};
  std::ranges::move(data_cases(), std::back_inserter(cases));
  const auto compare = [&](const char* name, std::int64_t repeats, const auto& stock,
                           const auto& own) {
    cases.push_back({name, "plain", repeats, stock});
    cases.push_back({name, "torchloop", repeats, own});
  };
  compare("sgd", 40, optimizer_trial<optim::SGD>(optim::SGDOptions(1e-4).momentum(0.9)),
          optimizer_trial<tl::SGD>(tl::SGDOptions{.lr = 1e-4, .momentum = 0.9}));
  compare("adam", 8, optimizer_trial<optim::Adam>(optim::AdamOptions()),
          optimizer_trial<tl::Adam>(tl::AdamOptions()));
  compare("adamw", 8, optimizer_trial<optim::AdamW>(optim::AdamWOptions()),
          optimizer_trial<tl::AdamW>(tl::AdamWOptions()));
  compare("loader", 1, epoch_trial(true, 60'000), epoch_trial(false, 60'000));
  compare("accumulator", 4000, total_trial(true), total_trial(false));
  compare("device_guard", 200, there_and_back_trial(true), there_and_back_trial(false));
  compare("transfer", 20, transfer_trial(true), transfer_trial(false));
  compare("save_weights", 2, file_trial(true, false), file_trial(false, false));
  compare("load_weights", 20, file_trial(true, true), file_trial(false, true));
  compare("checkpoint", 1, checkpoint_trial(true), checkpoint_trial(false));

  const auto grow = [&](const char* name, std::int64_t repeats, const auto& once,
                        const auto& tenfold) {
    cases.push_back({name, "once", repeats, once});
    cases.push_back({name, "tenfold", repeats, tenfold});
  };
  // Both sizes are far past the processor's cache.
  grow("samples", 1, epoch_trial(false, 60'000), epoch_trial(false, 600'000));
  grow("samples_by_hand", 1, gather_by_hand_trial(60'000), gather_by_hand_trial(600'000));
  grow("tensors", 1, growth_trial(100, 10), growth_trial(1000, 10));
  grow("tensors_by_hand", 1, growth_by_hand_trial(100, 10), growth_by_hand_trial(1000, 10));
  grow("updates", 1, growth_trial(4, 100), growth_trial(4, 1000));
  grow("fits", 1, windows_trial(100), windows_trial(1000));
  for (auto& entry : std::span(cases).last(2)) entry.takes_seconds = true;
  return cases;
}

}  // namespace bench
