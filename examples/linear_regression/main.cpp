#include <random>

#include "examples/common/job.hpp"
#include "examples/linear_regression/plane.hpp"

int main(int argc, char** argv) {
  constexpr std::int64_t points = 1'000'000;
  example::Job job("Fits y = 2 x1 - 3 x2 + 10 to a million noisy points.",
                   {.epochs = 500, .batch_size = points, .lr = 0.01});

  return job.run(argc, argv, [&](const tl::Runtime& rt) {
    const auto [x, y] = example::noisy_plane(points);
    const auto test = example::noisy_plane(1000);
    const tl::Loader train(tl::tensors(x.to(rt.device()), y.to(rt.device())),
                           {.batch_size = job.batch_size});

    const auto net = rt.model("net", example::plane_model());
    const auto opt = rt.optimizer<tl::Adam>("opt", net, {.lr = job.lr});
    auto trainer = job.trainer(rt, tl::supervised(net, opt, tl::mse));
    trainer.add(tl::Progress({.every_epochs = 10}));
    if (!job.finish(trainer.fit(train, job.limits()), net, {test.input})) return;

    const auto file = std::filesystem::temp_directory_path() /
                      ("plane-" + std::to_string(std::random_device()()) + ".safetensors");
    tl::save_weights(net, file);
    auto loaded = example::plane_model();
    tl::load_weights(loaded, file);
    std::filesystem::remove(file);

    const auto loss = tl::mse(loaded(test.input), test.target).item<double>();
    const std::array weight{loaded->weight[0][0].item<double>(),
                            loaded->weight[0][1].item<double>()};
    const auto bias = loaded->bias.item<double>();
    job.results.update({{"weight", weight}, {"bias", bias}, {"test_loss", loss}});
    job.print() << "fitted: weights " << weight[0] << " and " << weight[1] << ", bias " << bias
                << " (the truth: 2, -3 and 10)\nloss of the reloaded model on 1000 new points: "
                << loss << " (the noise alone gives 4)\n";
    if (std::abs(bias - 10) > 0.05) {
      job.print() << "This has not converged: 500 epochs do not, and --epochs 3000 does.\n";
    }
  });
}
