#include <atomic>
#include <random>
#include <thread>

#include "examples/online/puck.hpp"
#include "tests/support/testing.hpp"

namespace testing {
namespace {

Tensor sorted_contents(const tl::ReplayBuffer<>& buffer) {
  return std::get<0>(
      tl::Loader(buffer, {.batch_size = 1000, .shuffle = true}).begin()->input.cpu().sort());
}

}  // namespace

TEST_CASE("a replay buffer holds the newest samples, also after a load at another capacity",
          "[device]") {
  const auto device = each_device();
  std::mt19937 random(GENERATE(range(0U, 15U)));
  const auto up_to = [&](unsigned most) { return static_cast<std::int64_t>(1 + random() % most); };
  const auto capacity = up_to(12);
  const tl::ReplayBuffer buffer({.capacity = capacity});
  std::int64_t pushed = 0;
  for (auto pushes = up_to(5); pushes > 0; --pushes) {
    const auto count = up_to(15);
    buffer.push({torch::arange(pushed, pushed + count).to(device)});
    pushed += count;
  }
  const auto newest = [&](std::int64_t count) {
    return torch::arange(std::max<std::int64_t>(pushed - count, 0), pushed);
  };
  CHECK(sorted_contents(buffer).equal(newest(capacity)));
  CHECK(torch::isin(buffer.sample(40).input.cpu(), newest(capacity)).all().item<bool>());

  tl::State state;
  buffer.save(state);
  const tl::ReplayBuffer same({.capacity = capacity});
  same.load(state);
  CHECK(same.sample(9).input.equal(buffer.sample(9).input.cpu()));
  const auto other_capacity = up_to(12);
  const tl::ReplayBuffer other({.capacity = other_capacity});
  other.load(state);
  other.push_one({torch::full({}, pushed++)});
  CHECK(sorted_contents(other).equal(newest(std::min(capacity + 1, other_capacity))));
}

TEST_CASE("a replay buffer refuses what does not fit, and stays as it was") {
  const tl::ReplayBuffer buffer({.capacity = 4});
  CHECK_FAILS(buffer.sample(1), "empty");
  buffer.push({torch::ones({4, 2}), torch::ones({4})});
  CHECK_FAILS(buffer.push({torch::zeros({1, 2}), torch::zeros({1, 1})}), "tensor 1");
  CHECK_FAILS(buffer.push({torch::zeros({1, 2}), torch::zeros({1}, torch::kLong)}), "Long");
  CHECK_FAILS(buffer.push({torch::zeros({2}), torch::zeros({})}), "tensor 0");
  CHECK_FAILS(buffer.push({torch::zeros({1, 2})}), "defined");
  CHECK(buffer.sample(50).input.min().item<int>() == 1);
  CHECK(buffer.pushed() == 4);
}

TEST_CASE("a loader over a buffer that grows during the epoch resumes bit for bit") {
  const Folder folder;
  const auto run = [&](const char* name, std::int64_t crash) {
    Usual usual;
    tl::ReplayBuffer buffer({.capacity = 40});
    buffer.push(small_data(20));
    usual.rt.track("buffer", buffer);
    usual.trainer.add(Hooks([&](tl::Run&) { buffer.push(small_data(3)); }));
    usual.trainer.add(
        tl::Checkpointing({.directory = folder / name, .every_updates = 1, .resume = true}));
    usual.trainer.add(crash_at(crash));
    usual.trainer.fit(tl::Loader(buffer, {.batch_size = 4, .shuffle = true}), {.epochs = 2});
    return weights(*usual.net);
  };
  CHECK_THROWS_AS(run("broken", 3), std::domain_error);
  CHECK(distance(run("broken", -1), run("whole", -1)) == 0);
}

TEST_CASE("one thread acts on whole weights while another trains on whole samples") {
  const Folder folder;
  const tl::Runtime rt({.device = "cpu"});
  // Each update moves all weights alike, and each sample has one value throughout.
  const auto make = [] {
    nn::Linear layer(64, 8);
    for (const auto& parameter : layer->parameters()) parameter.detach().zero_();
    return layer;
  };
  const auto net = rt.model("net", make());
  const auto opt = rt.optimizer<tl::SGD>("opt", net, {.lr = 1});
  tl::ReplayBuffer buffer({.capacity = 16});
  rt.track("buffer", buffer);
  const tl::PublishedWeights newest(net);
  std::atomic<int> torn = 0;
  std::atomic<std::int64_t> seen = 0;

  std::jthread actor([&, own = make()](const std::stop_token& stop) {
    const c10::InferenceMode acting;
    for (int i = 0; !stop.stop_requested(); ++i) {
      const auto version = newest.copy_to(own);
      torn += own->weight.min().item<float>() != own->bias.max().item<float>();
      buffer.push_one({torch::full({64}, i), torch::full({}, i)});
      seen = version;
    }
  });

  tl::Trainer trainer(rt, [&](tl::Step& step, const tl::Batch& batch) {
    torn += !batch.input.equal(batch.target.unsqueeze(1).expand_as(batch.input));
    step.minimize(opt, net->weight.sum() + net->bias.sum());
  });
  trainer.add(newest);
  trainer.add(tl::Checkpointing({.directory = folder.path}));
  while (buffer.size() == 0) std::this_thread::yield();
  for (trainer.begin(100, {.updates = 300}); !trainer.finished();) trainer.step(buffer.sample(8));
  trainer.end();
  while (seen < newest.version()) std::this_thread::yield();
  actor = {};
  CHECK(torn == 0);
  const auto last = make();
  newest.copy_to(last);
  CHECK(last->bias[0].item<float>() == -300);
  CHECK_FAILS(newest.copy_to(small_net()), "the models differ");
}

TEST_CASE("the online example reads the replay buffer that release 0.1 saved") {
  tl::State old;
  old.set("rows", torch::arange(60.).view({10, 6}));
  old.set("added", 3);
  const example::SavedReplay saved{tl::ReplayBuffer<example::Transitions>()};
  saved.load(old);
  CHECK(saved.buffer.size() == 3);
  CHECK(saved.buffer.get(2, {}).next.equal(torch::tensor({16.F, 17.F})));
}

}  // namespace testing
