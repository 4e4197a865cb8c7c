#include <random>
#include <torchloop/io/checkpoint_file.hpp>

#include "tests/support/testing.hpp"

namespace testing {
namespace {

nn::Sequential noisy_net() {
  torch::manual_seed(1);
  return nn::Sequential{nn::Linear(4, 8), nn::BatchNorm1d(8), nn::Dropout(0.3), nn::Linear(8, 3)};
}

Rows shuffled() { return rows(small_data(38), {.batch_size = 8, .shuffle = true}); }

/// Runs `usual` to `epochs` with checkpoints in `folder`, unless it crashes at an update.
tl::History resume(Usual& usual, const Folder& folder, std::int64_t epochs,
                   std::int64_t crash = 0) {
  usual.trainer.add(
      tl::Checkpointing({.directory = folder.path, .every_updates = 2, .resume = true}));
  usual.trainer.add(crash_at(crash));
  return usual.trainer.fit(shuffled(), shuffled(), {.epochs = epochs});
}

void damage(const std::filesystem::path& path) {
  auto bytes = read_file(path);
  bytes.back() = static_cast<char>(~bytes.back());
  write_file(path, bytes);
}

}  // namespace

TEST_CASE("a run that crashes at any update resumes bit for bit", "[device]") {
  const tl::RuntimeOptions options{.device = each_device(),
                                   .precision = GENERATE(tl::Precision::fp32, tl::Precision::fp16)};
  const auto run = [&](const Folder& folder, std::int64_t crash) {
    Usual usual(options, noisy_net());
    usual.opt.schedule(tl::cosine({.updates = 15}));
    usual.trainer.add(tl::WeightAverage({.decay = 0.5}));
    const auto history = resume(usual, folder, 3, crash);
    return std::pair{history, weights(*usual.net)};
  };
  const auto expected = run(Folder(), 0);
  for (std::int64_t crash = 1; crash <= 12; ++crash) {
    CAPTURE(crash);
    const Folder folder;
    CHECK_THROWS_AS(run(folder, crash), std::domain_error);
    const auto found = run(folder, 0);
    CHECK(found.first == expected.first);
    CHECK(distance(found.second, expected.second) == 0);
  }
}

TEST_CASE("a LibTorch loader that shuffles is resumed by skipping") {
  const auto run = [](const Folder& folder, std::int64_t crash) {
    Usual usual({.device = "cpu"}, noisy_net());
    usual.trainer.add(
        tl::Checkpointing({.directory = folder.path, .every_updates = 1, .resume = true}));
    usual.trainer.add(crash_at(crash));
    return usual.trainer.fit(torch::data::make_data_loader(StockDataset(38), 8), {.epochs = 3});
  };
  const Folder folder;
  CHECK_THROWS_AS(run(folder, 8), std::domain_error);
  const auto found = run(folder, 0);
  CHECK(found == run(Folder(), 0));
}

TEST_CASE("saved after epoch 2, a run of 2 epochs does none and a run of 3 does one") {
  const Folder folder;
  for (const auto& [epochs, expected] : {std::pair{2, 10}, {2, 0}, {3, 5}}) {
    Usual usual;
    int updates = 0;
    usual.trainer.add(Hooks([&](tl::Run&) { ++updates; }));
    CHECK(std::ssize(resume(usual, folder, epochs).series("valid/loss")) == epochs);
    CHECK(updates == expected);
  }
  CHECK(folder.names() == std::set<std::string>{".lock", "checkpoint-00000014.safetensors",
                                                "checkpoint-00000015.safetensors"});
}

TEST_CASE("a program with two fits resumes in the second") {
  const auto run = [](const Folder& folder, std::int64_t crash) {
    Usual usual;
    usual.trainer.add(tl::EarlyStopping({.goal = tl::Goal::maximize, .patience = 9}));
    resume(usual, folder, 2, crash);
    return usual.trainer.fit(shuffled(), shuffled(), {.epochs = 4});
  };
  const Folder folder;
  CHECK_THROWS_AS(run(folder, 14), std::domain_error);
  const auto found = run(folder, 0);
  CHECK(found == run(Folder(), 0));
}

TEST_CASE("a checkpoint of one device resumes on another", "[device]") {
  const auto [first, second] = GENERATE(std::pair{torch::Device("cpu"), accelerator()},
                                        std::pair{accelerator(), torch::Device("cpu")});
  const Folder folder;
  Usual before({.device = first});
  before.trainer.add(tl::WeightAverage());
  CHECK_THROWS_AS(resume(before, folder, 3, 8), std::domain_error);
  Usual after({.device = second});
  after.trainer.add(tl::WeightAverage());
  resume(after, folder, 3);
  Usual whole;
  whole.trainer.fit(shuffled(), {.epochs = 3});
  CHECK(distance(*after.net, *whole.net) < 1e-5);
}

TEST_CASE("each optimizer's moments are found by parameter name", "[device]") {
  namespace optim = torch::optim;
  const int kind = GENERATE(range(0, 6));
  const auto device = each_device();
  const auto run = [&](bool reversed, const std::function<void(const tl::Runtime&)>& before,
                       const std::function<void(const tl::Runtime&)>& after) {
    const tl::Runtime rt({.device = device});
    const auto net = rt.model("net", small_net());
    auto parameters = net->parameters();
    if (reversed) std::ranges::reverse(parameters);
    const auto opt =
        kind == 0
            ? rt.optimizer<optim::SGD>("opt", parameters, optim::SGDOptions(0.1).momentum(0.9))
        : kind == 1
            ? rt.optimizer<optim::Adam>("opt", parameters, optim::AdamOptions().amsgrad(true))
        : kind == 2 ? rt.optimizer<optim::AdamW>("opt", parameters, optim::AdamWOptions())
        : kind == 3 ? rt.optimizer<optim::RMSprop>(
                          "opt", parameters, optim::RMSpropOptions().centered(true).momentum(0.5))
        : kind == 4
            ? rt.optimizer<optim::Adagrad>("opt", parameters, optim::AdagradOptions().lr_decay(0.1))
            : rt.optimizer<tl::SGD>("opt", parameters,
                                    {.lr = 0.1, .momentum = 0.9, .dampening = 0.5});
    before(rt);
    tl::Trainer trainer(rt, tl::supervised(net, opt, tl::cross_entropy));
    trainer.fit(shuffled(), {.epochs = 1});
    after(rt);
    trainer.fit(shuffled(), {.epochs = 2});
    return weights(*net);
  };
  const Folder folder;
  const auto nothing = [](const tl::Runtime&) {};
  const auto expected =
      run(false, nothing, [&](const tl::Runtime& rt) { rt.save(folder / "saved"); });
  CHECK(distance(run(
                     true, [&](const tl::Runtime& rt) { rt.load(folder / "saved"); }, nothing),
                 expected) == 0);
}

TEST_CASE("a loop of one's own resumes with what it tracks") {
  const Folder folder;
  const auto run = [&](bool load) {
    const Usual usual({.device = "cpu"}, noisy_net());
    auto train = shuffled();
    int epoch = 0;
    std::mt19937 random(1);  // NOLINT(cert-msc*,bugprone-random-generator-seed)
    auto generator = at::detail::createCPUGenerator(2);
    tl::Accumulator<1> total;
    Tensor trace;
    usual.rt.track("train", train);
    usual.rt.track("epoch", epoch);
    usual.rt.track("random", random);
    usual.rt.track("generator", generator);
    usual.rt.track("total", total);
    usual.rt.track("trace", trace);
    if (load) usual.rt.load(folder / "saved");
    for (; epoch < 3; ++epoch) {
      for (const auto& [x, y] : usual.rt.batches(train)) {
        const auto loss = tl::cross_entropy(usual.net(x + torch::rand({4}, generator)), y) *
                          static_cast<double>(random() % 3);
        usual.opt.backward(loss);
        if (usual.opt.updates() == 6) {
          CHECK_FAILS(usual.rt.save(folder / "saved"), "middle of an update");
        }
        usual.opt.step();
        total.add(loss);
        trace = trace.defined() ? torch::cat({trace, y}) : y;
        if (usual.opt.updates() == 7) usual.rt.save(folder / "saved");
      }
    }
    auto all = weights(*usual.net);
    all.insert(all.end(), {trace, torch::tensor(total[0])});
    return all;
  };
  const auto expected = run(false);
  CHECK(distance(run(true), expected) == 0);
}

TEST_CASE("a checkpoint with any one byte changed is refused") {
  const Folder folder;
  const OneWeight one;
  one.rt.save(folder / "saved");
  const auto bytes = read_file(folder / "saved");
  for (std::size_t i = 0; i < bytes.size(); ++i) {
    auto changed = bytes;
    changed[i] = static_cast<char>(changed[i] ^ (1 << i % 8));
    write_file(folder / "changed", changed);
    CAPTURE(i);
    REQUIRE_THAT(failure_of([&] { one.rt.load(folder / "changed"); }),
                 ContainsSubstring("cannot use"));
  }
}

TEST_CASE("a damaged newest checkpoint is reported, and the one before it used") {
  const Folder folder;
  Usual first, second, whole;
  resume(first, folder, 1);
  damage(folder / "checkpoint-00000005.safetensors");
  const Warnings warnings;
  CHECK(resume(second, folder, 2) == resume(whole, Folder(), 2));
  CHECK_THAT(warnings.text(),
             ContainsSubstring("00000005.safetensors: its checksum does not match"));

  for (const auto* name : {"checkpoint-00000008.safetensors", "checkpoint-00000010.safetensors"}) {
    damage(folder / name);
  }
  for (int attempt = 0; attempt < 2; ++attempt) {
    Usual third;
    CHECK_FAILS(resume(third, folder, 3), "every checkpoint");
  }
}

TEST_CASE("no run overwrites another, finished or live") {
  const Folder folder;
  Usual first, second, third;
  first.trainer.add(Hooks([&](tl::Run& run) {
    if (run.updates() == 1) CHECK_FAILS(resume(second, folder, 1), "another run");
  }));
  resume(first, folder, 1);
  third.trainer.add(tl::Checkpointing({.directory = folder.path}));
  CHECK_FAILS(third.trainer.fit(shuffled()), "already holds checkpoints");
  CHECK(third.opt.updates() == 0);
}

TEST_CASE("a checkpoint that does not match is refused with nothing changed") {
  const Folder folder;
  Usual saved;
  int count = 7;
  std::string text = "saved";
  saved.rt.track("count", count);
  saved.rt.track("other", text);
  resume(saved, folder, 1);
  const auto file = folder / "checkpoint-00000005.safetensors";

  Usual wider({.device = "cpu"}, nn::Sequential{nn::Linear(4, 8), nn::Tanh(), nn::Linear(8, 5)});
  const auto before = weights(*wider.net);
  CHECK_FAILS(wider.rt.load(file), "2.bias has shape [3] where the model has [5]");
  CHECK(distance(weights(*wider.net), before) == 0);

  Usual usual;
  CHECK_FAILS(resume(usual, folder, 2), "lacks its tracked object: count, other");
  int own_count = 1;
  double other = 2;
  usual.rt.track("count", own_count);
  usual.rt.track("other", other);
  CHECK_FAILS(usual.rt.load(file), "not one number");
  CHECK(own_count == 1);
  CHECK(distance(*usual.net, *small_net()) == 0);

  const tl::Runtime rt({.device = "cpu"});
  const auto net = rt.model("net", small_net());
  rt.load(file);  // the model alone
  CHECK(distance(*net, *saved.net) == 0);
  rt.optimizer<tl::SGD>("opt", net);
  CHECK_FAILS(rt.load(file), "was a AdamW");
}

TEST_CASE("a checkpoint from a newer torchloop is refused, and is not taken for damage") {
  const Folder folder;
  Usual first, second;
  resume(first, folder, 1);
  const auto file = folder / "checkpoint-00000005.safetensors";
  auto bytes = read_file(file);
  const auto [old_text, new_text, message] = GENERATE(table<std::string, std::string, std::string>(
      {{R"("torchloop":"3")", R"("torchloop":"4")", "format version 4"},
       {R"("fit":"0")", R"("needs":"omitted,wings")", R"(needs "wings")"}}));
  bytes.replace(bytes.find(old_text), old_text.size(), new_text);
  std::uint64_t header = 0;
  std::memcpy(&header, bytes.data(), sizeof(header));
  header += new_text.size() - old_text.size();
  std::memcpy(bytes.data(), &header, sizeof(header));
  const auto digits = bytes.find(R"("crc32c":")") + 10;
  bytes.replace(digits, 8, "00000000");
  write_file(file,
             bytes.replace(digits, 8, tl::detail::checksum_digits(tl::detail::crc32c(bytes))));
  CHECK_FAILS(resume(second, folder, 2), message);
  CHECK(second.opt.updates() == 0);
}

TEST_CASE("the kept checkpoint of format version 1 resumes") {
  // It is this very run, as it saved at update 4: one batch into its second epoch.
  const Folder folder;
  const std::filesystem::path kept = TORCHLOOP_TEST_DATA "/checkpoint-v1.safetensors";
  std::filesystem::copy(kept, folder / "checkpoint-00000004.safetensors");
  const OneWeight one({.device = "cpu", .precision = tl::Precision::fp16});
  const auto extra = torch::zeros({1}, torch::requires_grad());
  const auto adam = one.rt.optimizer<tl::Adam>("adam", extra, {.lr = 0.5});
  int steps = 0;
  int steps_here = 0;
  one.rt.track("steps", steps);
  tl::Trainer trainer(one.rt, [&](tl::Step& step, const tl::Batch& batch) {
    one.step()(step, batch);
    step.minimize(adam, extra.sum());
    step.mean("weight", one.weight);
    if (step.training()) ++steps, ++steps_here;
  });
  trainer.add(tl::EarlyStopping({.patience = 2, .restore_best = false}));
  trainer.add(tl::WeightAverage({.decay = 0.5}));
  trainer.add(
      tl::Checkpointing({.directory = folder.path, .every_updates = 4, .keep = 9, .resume = true}));
  const auto data = rows({torch::tensor({1.F, 2.F, 3.F})}, {});
  const auto history = trainer.fit(data, data, {.epochs = 9});

  CHECK(history.stopped_by() == "EarlyStopping");
  CHECK(history.series("train/loss") == std::vector<double>{2, 2, 2});
  std::vector<double> averages{-4};
  double weight = -7, average = (-4 - 7) / 2.;
  for (int update = 5; update <= 9; ++update) {
    weight -= (update - 1) % 3 + 1;
    average = std::lerp(weight, average, std::min(0.5, update / (update + 9.)));
    if (update % 3 == 0) averages.push_back(average);
  }
  CHECK(torch::allclose(torch::tensor(history.series("valid/weight")), torch::tensor(averages)));
  CHECK(one.value() == -18);
  CHECK(extra.item<double>() == Approx(-4.5));
  CHECK(steps == 9);
  CHECK(steps_here == 5);
}

}  // namespace testing
