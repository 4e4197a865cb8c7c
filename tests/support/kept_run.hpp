// The program that wrote the checkpoints in tests/data/scheduled-v2 and scheduled-v3, at update 6.
#pragma once

#include <torch/torch.h>

#include <torchloop/torchloop.hpp>

namespace testing {

/// Two fits on a stream, with a schedule set between them. Each gradient is 1.
struct KeptRun {
  /// Its samples are numbered, and their two scores have the wrong class at each third.
  struct Counting {
    std::optional<torchloop::Batch> next(torch::Generator&) {
      ++count;
      return torchloop::Batch{torch::tensor({count, 0}).to(torch::kFloat),
                              torch::tensor(count % 3 == 0 ? 1 : 0)};
    }
    void save(torchloop::State& state) const { state.set("count", count); }
    void load(const torchloop::State& state) { count = state.get<int>("count"); }
    int count = 0;
  };

  KeptRun(const std::filesystem::path& folder, std::int64_t crash) {
    namespace tl = torchloop;
    const tl::Runtime rt({.device = "cpu", .seed = 0});
    const auto own = rt.model("net", torch::nn::Module())
                         ->register_parameter("weight", torch::zeros({}, torch::kDouble));
    const auto opt = rt.optimizer<tl::SGD>("opt", own, {.lr = 1});
    tl::Trainer trainer(rt, [&](tl::Step& step, const tl::Batch& batch) {
      if (opt.updates() == crash) throw std::domain_error("crash");
      step.minimize(opt, own * 1);
      step.metric(tl::macro_f1, batch.input, batch.target);
      samples.push_back(batch.input[0][0].item<int>());
    });
    const auto& averaging = trainer.add(tl::WeightAverage({.decay = 0.5}));
    trainer.add(
        tl::Checkpointing({.directory = folder, .every_updates = 1, .keep = 1, .resume = true}));
    const tl::StreamLoader stream(Counting(), {.epoch_batches = 4, .shuffle_buffer = 3});
    trainer.fit(stream, {.epochs = 1});
    opt.schedule(tl::linear({.updates = 20}));
    f1 = trainer.fit(stream, {.epochs = 3}).series("train/macro_f1");
    weight = own.item<double>();
    averaging.apply();
    average = own.item<double>();
  }

  std::vector<int> samples;
  std::vector<double> f1;
  double weight = 0, average = 0;
};

}  // namespace testing
