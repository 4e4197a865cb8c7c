#include <numeric>

#include "examples/common/job.hpp"
#include "examples/simple_cnn/cnn.hpp"

namespace {

/// A device works on after the host has moved ahead, so the clock is read only when it is idle.
struct EpochTimer : tl::Callback {
  void on_fit_begin(tl::Run& run) override { on_epoch_begin(run); }
  void on_epoch_begin(tl::Run& run) override {
    run.runtime().synchronize();
    start = std::chrono::steady_clock::now();
  }
  void on_epoch_end(tl::Run& run) override {
    run.runtime().synchronize();
    seconds.push_back(example::seconds_since(start));
  }

  std::chrono::steady_clock::time_point start;
  std::vector<double> seconds;
};

}  // namespace

int main(int argc, char** argv) {
  std::int64_t samples = 64;
  example::Job job("Times a small convolutional net on random images.",
                   {.epochs = 5, .batch_size = 64, .lr = 1e-3},
                   {{"--samples", &samples, "The images in an epoch"}});

  return job.run(argc, argv, [&](const tl::Runtime& rt) {
    const auto images = torch::randn({samples, 3, 32, 32}).to(rt.device());
    const auto labels = torch::randint(10, {samples}).to(rt.device());
    const tl::Loader train(tl::tensors(images, labels), {.batch_size = job.batch_size});

    const auto net = rt.model("net", example::cnn(), {.channels_last = true});
    const auto opt = rt.optimizer<tl::Adam>("opt", net, {.lr = job.lr});
    // The warm-up picks kernels and allocates memory. It changes no weight.
    for (int i = 0; i < 3; ++i) net(images.slice(0, 0, job.batch_size)).sum().backward();

    auto trainer = job.trainer(rt, tl::supervised(net, opt, tl::cross_entropy));
    const auto& seconds = trainer.add(EpochTimer()).seconds;
    trainer.add(tl::Progress());
    job.finish(trainer.fit(train, job.limits()), net, {images.slice(0, 0, 1)});

    job.results["epoch_seconds"] = seconds;
    if (seconds.empty()) return;
    const double total = std::accumulate(seconds.begin(), seconds.end(), 0.);
    job.print() << "epoch times in ms:" << std::fixed << std::setprecision(2);
    for (const double each : seconds) job.print() << ' ' << 1000 * each;
    job.print() << "\nmean " << 1000 * total / static_cast<double>(seconds.size()) << " ms, total "
                << 1000 * total << " ms\n";
  });
}
