#include "examples/common/fashion_mnist.hpp"
#include "examples/common/job.hpp"
#include "examples/fashion_mnist/mlp.hpp"

int main(int argc, char** argv) {
  auto data = example::fashion_mnist_folder();
  example::Job job("Trains a 784-1000-600-200-10 MLP on FashionMNIST.",
                   {.epochs = 10, .batch_size = 256, .lr = 0.01},
                   {{"--data", &data, "The folder of the four IDX files"}});

  return job.run(argc, argv, [&](const tl::Runtime& rt) {
    const auto [images, labels] = example::read_fashion_mnist(data, "train");
    const auto [test_images, test_labels] = example::read_fashion_mnist(data, "t10k");
    const tl::Loader train(tl::tensors(images, labels),
                           {.batch_size = job.batch_size, .shuffle = true, .seed = job.seed});
    const tl::Loader test(tl::tensors(test_images, test_labels), {.batch_size = 1000});

    const auto net = rt.model("net", example::mlp());
    const auto opt = rt.optimizer<tl::SGD>("opt", net, {.lr = job.lr});

    auto trainer = job.trainer(rt, tl::supervised(net, opt, tl::cross_entropy, tl::accuracy));
    trainer.add(tl::Progress());
    job.finish(trainer.fit(train, test, job.limits()), net, {images.slice(0, 0, 1)});
  });
}
