// What large models need: recomputation, sharded optimizers and background saves.

#include <torch/torch.h>

#include <atomic>
#include <thread>
#include <torchloop/torchloop.hpp>

#include "benchmarks/cases.hpp"

namespace bench {
namespace {

namespace tl = torchloop;
namespace nn = torch::nn;
using torch::Tensor;
using Figures = std::map<std::string, double>;

/// 12 layers of width 128 on 16 sequences of 256, whose activations are a hundred times their
/// weights.
auto transformer_trial(bool recomputes, bool cached) {
  return [=](const Setting& setting) {
    const tl::Runtime rt({.device = setting.device, .seed = 0, .group = setting.group});
    const nn::ModuleList made;
    for (int i = 0; i < (setting.small ? 1 : 12); ++i)
      made.ptr()->push_back(nn::TransformerEncoderLayer(
          nn::TransformerEncoderLayerOptions(128, 4).dim_feedforward(512)));
    const auto layers = rt.model("net", made);
    const auto opt = rt.optimizer<tl::AdamW>("opt", layers);
    const auto input = torch::randn({setting.small ? 2 : 256, 16, 128}).to(rt.device());
    const auto last = std::make_shared<Tensor>();
    return repeating(
        [=] {
          // With room for all that the kept side frees, so that neither side waits for new pages.
          if (cached && !setting.small) tl::cache_cpu_memory({.limit = std::int64_t{4} << 30});
          auto x = input;
          for (const auto& module : *layers) {
            const auto layer = [module](const Tensor& h) {
              return module->as<nn::TransformerEncoderLayer>()->forward(h);
            };
            x = recomputes ? tl::recompute(layer, x) : layer(x);
          }
          const auto loss = tl::mse(x, input);
          opt.backward(loss);
          opt.step();
          *last = loss.detach();
        },
        [=] { return last->item<double>(); });
  };
}

/// 100 million parameters under AdamW. It gives the largest peak of any process while the run
/// trains, saves, and loads into a new runtime.
auto sharding_trial(bool shards) {
  return [=](const Setting& setting) {
    const auto figures = std::make_shared<Figures>();
    const auto run = [=] {
      for (const bool loads : {false, true}) {
        const tl::Runtime rt({.device = setting.device,
                              .seed = 0,
                              .group = setting.group,
                              .shard_optimizers = shards});
        const auto note_peak = [&](const std::string& name) {
          const auto peaks = torch::zeros({rt.size()}, torch::kDouble);
          peaks[rt.rank()] = megabytes("VmHWM:");
          (*figures)[name] = rt.sum(peaks).max().item<double>();
          restart_peak();
        };
        const auto path =
            std::filesystem::temp_directory_path() /
            c10::str("torchloop-", static_cast<int>(rt.sum(rt.rank() == 0 ? getpid() : 0))) /
            "state";
        const std::int64_t width = setting.small ? 8 : 2000;
        nn::Sequential layers;
        for (int i = 0; i < 25; ++i) layers->push_back(nn::Linear(width, width));
        const auto net = rt.model("net", layers);
        tl::Trainer trainer(rt, tl::supervised(net, rt.optimizer<tl::AdamW>("opt", net), tl::mse));
        const auto rows = torch::ones({8, width});
        if (loads) {
          restart_peak();
          rt.load(path);
          note_peak("load_mb");
          rt.on_rank_zero([&] { std::filesystem::remove_all(path.parent_path()); });
        }
        (*figures)["loss"] = trainer.fit(std::vector(2, tl::Batch{rows, rows})).last("train/loss");
        if (loads) continue;
        note_peak("train_mb");
        rt.save(path);
        note_peak("save_mb");
      }
    };
    auto trial = repeating(run, [=] { return figures->at("loss"); });
    trial.figures = [=] { return *figures; };
    return trial;
  };
}

/// The time for which a save of 400 MB holds its caller up: the first one, and the latest.
auto holding_trial(bool background) {
  return [=](const Setting& setting) {
    const tl::Runtime rt({.device = setting.device, .group = setting.group});
    const auto net = rt.model("net", nn::Module());
    for (int i = 0; i < 40; ++i)
      net->register_buffer(std::to_string(i),
                           torch::rand({setting.small ? 10'000 : 2'500'000}, rt.device()));
    const auto file = scratch_file(".checkpoint");
    const auto figures = std::make_shared<Figures>();
    const auto save = [=] {
      std::filesystem::remove(*file);
      const auto written = std::make_shared<std::atomic<bool>>();
      const auto start = std::chrono::steady_clock::now();
      rt.save(*file, {.background = background, .after_write = [written] { *written = true; }});
      const auto held =
          std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start)
              .count();
      figures->try_emplace("first_held_ms", held);
      (*figures)["held_ms"] = held;
      // In place of training. `wait_for_saves` would free the copy's memory, which a run keeps.
      for (int waits = 0; !*written && waits < 6000; ++waits)
        std::this_thread::sleep_for(std::chrono::milliseconds(10));
    };
    auto trial =
        repeating(save, [=] { return static_cast<double>(std::filesystem::file_size(*file)); });
    trial.figures = [=] { return *figures; };
    return trial;
  };
}

}  // namespace

std::vector<Case> large_cases() {
  std::vector<Case> cases{
      {"transformer", "kept", 1, transformer_trial(false, false)},
      {"transformer", "recomputed", 1, transformer_trial(true, false)},
      {"cached_transformer", "kept", 1, transformer_trial(false, true), Tuning::cache},
      {"cached_transformer", "recomputed", 1, transformer_trial(true, true), Tuning::cache},
      {"sharding", "whole", 1, sharding_trial(false)},
      {"sharding", "sharded", 1, sharding_trial(true)},
      {"holding", "plain", 1, holding_trial(false)},
      {"holding", "background", 1, holding_trial(true)}};
  for (auto& entry : cases) entry.takes_seconds = true;
  return cases;
}

}  // namespace bench
