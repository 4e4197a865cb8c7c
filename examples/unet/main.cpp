#include "examples/common/job.hpp"
#include "examples/unet/unet.hpp"

namespace {

struct Timed {
  torch::Device device;
  double seconds;
};

/// `--out` and `--save` belong to the `main` run alone.
Timed train(example::Job& job, const tl::Runtime& rt, const example::UNet& start,
            const example::Denoising& data, const std::filesystem::path& save, bool main) {
  const auto net = rt.model("net", example::UNet(), {.channels_last = true});
  tl::copy_weights(start, net);
  const auto opt = rt.optimizer<tl::Adam>("opt", net, {.lr = job.lr});
  const tl::Loader batch(tl::tensors<example::Denoising>(data.images, data.timesteps, data.noise),
                         {.batch_size = job.batch_size});
  const auto step = [=](tl::Step& context, const example::Denoising& noisy) {
    const auto loss = tl::mse(net(noisy.images, noisy.timesteps), noisy.noise);
    context.minimize(opt, loss);
    context.mean("loss", loss);
  };
  auto trainer = job.trainer<example::Denoising>(rt, step, /*plain=*/!main);
  trainer.add(tl::Progress());

  // A warm-up, which changes no weight.
  net(data.images.to(rt.device()), data.timesteps.to(rt.device())).sum().backward();
  rt.synchronize();
  job.print() << "on " << rt.device() << ":\n";
  const auto begun = std::chrono::steady_clock::now();
  const auto history = trainer.fit(batch, job.limits());
  rt.synchronize();
  const Timed timed{rt.device(), example::seconds_since(begun)};
  if (main && job.finish(history, net, {data.images, data.timesteps}) && !save.empty() &&
      rt.rank() == 0) {
    tl::save_weights(net, save);
  }
  return timed;
}

}  // namespace

int main(int argc, char** argv) {
  std::filesystem::path weights, save;
  example::Job job(
      "Is this machine as fast as advertised? Trains a U-Net on one batch, a step an "
      "epoch, on the CPU and on each accelerator.",
      {.epochs = 10, .batch_size = 4, .lr = 1e-3},
      {{"--weights", &weights, "Start from diffusers' weights"},
       {"--save", &save, "Write the trained weights, for diffusers"}});

  return job.run(argc, argv, [&](const tl::Runtime& rt) {
    const example::UNet start;
    if (!weights.empty()) tl::load_weights(start, weights);
    const auto data = example::random_denoising(job.batch_size);

    // A group has its own devices, and a device that was asked for is compared with the CPU alone.
    auto devices =
        job.device == "auto" ? tl::devices() : std::vector<torch::Device>{torch::kCPU, rt.device()};
    if (rt.size() > 1 || rt.device().is_cpu()) devices = {rt.device()};
    std::vector<Timed> table;
    for (const auto device : devices) {
      const bool main = device == rt.device();
      const auto precision = device.is_cpu() ? tl::Precision::fp32 : rt.precision();
      table.push_back(train(job,
                            main ? rt : tl::Runtime({.device = device, .precision = precision}),
                            start, data, save, main));
    }

    job.print() << "device    seconds  speed-up\n" << std::fixed << std::setprecision(2);
    for (const auto& [device, seconds] : table) {
      job.results["devices"][device.str()] = seconds;
      job.print() << std::left << std::setw(8) << device.str() << std::right << std::setw(9)
                  << seconds << std::setw(10) << table.front().seconds / seconds << '\n';
    }
    if (tl::devices().size() == 1) job.print() << "There is no accelerator here to compare with.\n";
  });
}
