// Fine-tuning: checkpoints that leave frozen weights out, and files of adapters.

#include "tests/support/testing.hpp"

namespace testing { namespace {

/// A large frozen layer of 1 MB, before a small one that trains.
nn::Sequential pretrained(std::uint64_t seed = 1) {
  torch::manual_seed(seed);
  nn::Sequential net{nn::Linear(4, 512), nn::Tanh(), nn::Linear(512, 512), nn::Tanh(),
                     nn::Linear(512, 3)};
  for (const auto& parameter : net[2]->parameters()) parameter.requires_grad_(false);
  return net;
}

constexpr std::uintmax_t frozen_bytes = std::uintmax_t{512} * 512 * 4;

struct FineTuning {
  FineTuning(torch::Device device, bool save_frozen, const nn::Sequential& model = pretrained())
      : rt({.device = device}), net(rt.model("net", model, {.save_frozen = save_frozen})) {}

  /// With callbacks that each keep a copy of the weights. The first value stays the best.
  void watch(const std::filesystem::path& folder) {
    trainer.add(average);
    trainer.add(tl::EarlyStopping({.patience = 99, .min_delta = 99}));
    trainer.add(tl::Checkpointing({.directory = folder, .resume = true, .best = "valid/loss"}));
  }
  void set_trainable(bool trainable) const {
    for (const auto& parameter : net->ptr(2)->parameters()) parameter.requires_grad_(trainable);
  }
  tl::History fit(std::int64_t epochs) { return trainer.fit(data, data, {.epochs = epochs}); }

  tl::Runtime rt;
  Net net;
  tl::Optimizer opt = rt.optimizer<tl::SGD>("opt", net, {.lr = 0.05});
  tl::Trainer<> trainer{rt, tl::supervised(net, opt, tl::cross_entropy)};
  std::shared_ptr<tl::WeightAverage> average =
      std::make_shared<tl::WeightAverage>(tl::WeightAverageOptions{0.5});
  Batches data = split(small_data(16), {8, 8});
};

std::uintmax_t largest_file(const Folder& folder) {
  std::uintmax_t largest = 0;
  for (const auto& name : folder.names()) largest = std::max(largest, file_size(folder / name));
  return largest;
}

TEST_CASE("checkpoints hold a frozen weight once, or not at all") {
  const bool save_frozen = GENERATE(true, false);
  const Folder folder;
  FineTuning run(each_device(), save_frozen);
  run.watch(folder.path);
  run.fit(2);
  CHECK(largest_file(folder) < (save_frozen ? frozen_bytes : 0) + 120'000);
  CHECK(largest_file(folder) > (save_frozen ? frozen_bytes : 0));
  CHECK(run.rt.unchanged_weights().size() == (save_frozen ? 0 : 2));
}

TEST_CASE("callbacks stay right when a layer is unfrozen, also across a resume") {
  const auto device = each_device();
  const std::int64_t crash = GENERATE(-1, 3, 5, 7);
  const auto train = [&](FineTuning& run, const Folder& folder, std::int64_t crash_update) {
    run.watch(folder.path);
    run.trainer.add(
        Hooks([&](tl::Run& now) { run.set_trainable(now.updates() >= 4 && now.updates() < 6); }));
    run.trainer.add(crash_at(crash_update));
    return run.fit(4);
  };
  const Folder whole, broken;
  FineTuning expected(device, true), crashed(device, false), resumed(device, false);
  const auto history = train(expected, whole, -1);
  if (crash > 0) CHECK_THROWS_AS(train(crashed, broken, crash), std::domain_error);
  CHECK(train(resumed, broken, -1).series("valid/loss") == history.series("valid/loss"));

  // The best weights are those of the first epoch, when the layer was still frozen.
  CHECK(distance(*resumed.net, *expected.net) == 0);
  CHECK(distance(*resumed.net->ptr(2), *pretrained()[2]) == 0);
  resumed.average->apply();
  expected.average->apply();
  CHECK(distance(*resumed.net, *expected.net) == 0);
  CHECK(distance(*resumed.net->ptr(2), *pretrained()[2]) > 0);
}

TEST_CASE("a checkpoint from before a layer was unfrozen still loads afterwards") {
  const Folder folder;
  FineTuning run(each_device(), false);
  run.fit(1);
  run.rt.save(folder / "early");
  const auto early = weights(*run.net);
  run.set_trainable(true);
  run.fit(2);
  run.set_trainable(false);
  run.rt.save(folder / "late");
  CHECK(file_size(folder / "early") < frozen_bytes / 10);
  CHECK(file_size(folder / "late") > frozen_bytes);
  run.rt.load(folder / "early");
  CHECK(distance(weights(*run.net), early) == 0);
}

TEST_CASE("a layer that trained in an earlier run and is now frozen is still saved") {
  const Folder folder;
  FineTuning first(torch::kCPU, false), second(torch::kCPU, false), third(torch::kCPU, false);
  first.set_trainable(true);
  first.fit(1);
  first.rt.save(folder / "first");
  second.rt.load(folder / "first");
  second.fit(2);
  second.rt.save(folder / "second");
  third.rt.load(folder / "second");
  CHECK(distance(*third.net, *second.net) == 0);
}

TEST_CASE("weights that an ordinary checkpoint gave before the first fit are left out") {
  const Folder folder;
  const tl::Runtime source({.device = "cpu"}), rt({.device = "cpu"});
  source.model("net", pretrained(2));
  source.save(folder / "pretrained");
  const auto net = rt.model("net", pretrained(), {.save_frozen = false});
  rt.load(folder / "pretrained");
  const auto opt = rt.optimizer<tl::SGD>("opt", net->ptr(4)->parameters(), {.lr = 0.1});
  const auto [input, target] = small_data(8);
  opt.backward(tl::cross_entropy(net(input), target));
  opt.step();
  rt.save(folder / "tuned");
  const auto saved = tl::load_tensors(folder / "tuned");
  CHECK(saved.contains("model/net/4.weight"));
  CHECK(saved.contains("omitted/net/2.weight"));
  CHECK(saved.contains("omitted/net/0.weight"));  // it has a gradient, but no optimizer
}

TEST_CASE("a resume on other frozen weights is refused, with nothing changed") {
  const bool save_frozen = GENERATE(true, false);
  const Folder folder;
  FineTuning first(torch::kCPU, false), other(torch::kCPU, save_frozen, pretrained(2));
  first.watch(folder.path);
  first.fit(1);
  other.watch(folder.path);
  CHECK_FAILS(other.fit(2), "other frozen weights");
  CHECK_FAILS(other.rt.load(folder / "best.safetensors"), "net/2.weight, net/2.bias");
  CHECK(distance(*other.net, *pretrained(2)) == 0);

  FineTuning same(accelerator(), save_frozen);
  same.rt.load(folder / "best.safetensors");
  CHECK(distance(*same.net, *first.net) == 0);
}

TEST_CASE("a frozen weight that the program changes is saved, and a lost copy is a failure") {
  const Folder folder;
  FineTuning run(torch::kCPU, false), later(torch::kCPU, false);
  run.trainer.add(tl::EarlyStopping());
  run.fit(1);
  run.net->ptr(2)->parameters()[1].add_(1);
  CHECK_FAILS(run.fit(2), "changed net/2.bias");
  run.rt.save(folder / "saved");
  later.rt.load(folder / "saved");
  CHECK(distance(*later.net, *run.net) == 0);
  CHECK(file_size(folder / "saved") < frozen_bytes / 10);
}

TEST_CASE("adapters go to a file of their own, and back") {
  const Folder folder;
  const auto file = folder / GENERATE("adapter.safetensors", "adapter.pt");
  const auto tuned = pretrained(2), base = pretrained();
  const auto prefixed = [](const std::string& key) { return "base." + key; };
  const auto bare = [](const std::string& key) { return key.substr(5); };
  tl::save_weights(tuned, file, {.trainable_only = true, .rename = prefixed});
  CHECK(tl::load_tensors(file).size() == 4);

  CHECK_FAILS(tl::load_weights(base, file, {.rename = bare}), "missing: 2.weight, 2.bias");
  CHECK_FAILS(tl::load_weights(base, file, {.partial = true}), "unexpected: base.0.");
  CHECK_FAILS(tl::load_weights(base, file, {.partial = true}), ".rename can take that off");
  CHECK(distance(*base, *pretrained()) == 0);
  tl::load_weights(base, file, {.rename = bare, .partial = true});
  CHECK(distance(*base->ptr(4), *tuned->ptr(4)) == 0);
  CHECK(distance(*base->ptr(2), *pretrained()[2]) == 0);

  CHECK_FAILS(tl::save_weights(tuned, file, {.rename = [](const std::string&) { return "w"; }}),
              "two keys");
  CHECK_FAILS(tl::save_weights(tuned->ptr(2), file, {.trainable_only = true}),
              "no parameter requires");
  CHECK(tl::load_tensors(file).size() == 4);
}

}}  // namespace testing
