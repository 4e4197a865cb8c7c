#include "examples/common/fashion_mnist.hpp"
#include "examples/common/job.hpp"
#include "examples/finetune/resnet.hpp"

int main(int argc, char** argv) {
  auto data = example::fashion_mnist_folder();
  std::filesystem::path weights;
  std::int64_t samples = 6000;
  example::Job job(
      "Fine-tunes an ImageNet ResNet-18 on FashionMNIST.",
      {.epochs = 2, .batch_size = 64, .lr = 3e-3},
      {{"--weights", &weights, "model.safetensors of timm's resnet18.a1_in1k", /*required=*/true},
       {"--data", &data, "The folder of the four IDX files"},
       {"--samples", &samples, "The images to train on; a sixth as many validate"}});

  return job.run(argc, argv, [&](const tl::Runtime& rt) {
    const auto net = rt.model("net", example::ResNet18(10), {.channels_last = true});
    tl::load_weights(net, weights, {.skip = {"fc."}});  // the head has other classes now
    const auto opt = rt.optimizer<tl::AdamW>(
        "opt", {tl::ParameterGroup(net->body(), {.lr = job.lr / 5}), net->fc}, {.lr = job.lr});

    const auto first = [&](const std::string& part, std::int64_t count) {
      const auto [images, labels] = example::read_fashion_mnist(data, part);
      return tl::tensors(images.slice(0, 0, count), labels.slice(0, 0, count));
    };
    // BatchNorm cannot train on a last batch of one image.
    const tl::Loader train(
        first("train", samples),
        {.batch_size = job.batch_size, .shuffle = true, .drop_last = true, .seed = job.seed});
    const tl::Loader test(first("t10k", samples / 6 + 1), {.batch_size = 256});

    auto trainer = job.trainer(rt, [=](tl::Step& step, const tl::Batch& batch) {
      // Larger, in three channels, and with about ImageNet's mean and deviation.
      const auto large =
          torch::upsample_bilinear2d(batch.input.view({-1, 1, 28, 28}), {64, 64}, false);
      const auto scores = net((large.expand({-1, 3, -1, -1}) - 0.45) / 0.225);
      const auto loss = tl::cross_entropy(scores, batch.target);
      step.minimize(opt, loss);
      step.mean("loss", loss);
      step.mean("accuracy", tl::accuracy(scores, batch.target));
    });
    trainer.add(tl::Progress());
    job.finish(trainer.fit(train, test, job.limits()), net, {torch::zeros({1, 3, 64, 64})});
  });
}
