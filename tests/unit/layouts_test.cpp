// Batches of any type, and weights of any type, come back from a checkpoint.

#include <random>
#include <unordered_map>

#include "tests/support/testing.hpp"

namespace testing {
namespace {

struct Episode {
  std::vector<Tensor> frames;
  std::unordered_map<std::string, std::optional<Tensor>> extras;
  std::string name;
  int steps = 0;
  auto tensors() { return std::tie(frames, extras, name, steps); }
};

Episode random_episode(std::uint64_t seed, torch::Device device = torch::kCPU) {
  std::mt19937_64 dice(seed);
  const auto tensor = [&] {
    const auto size = static_cast<std::int64_t>(dice() % 3);
    return torch::full({size}, static_cast<int>(dice() % 99),
                       torch::device(device).dtype(dice() % 2 == 0 ? torch::kFloat : torch::kLong));
  };
  // Its frames are one tensor at first.
  Episode episode{Tensors(dice() % 4, tensor()),
                  {},
                  std::string(dice() % 3, 'x'),
                  static_cast<int>(dice() % 99)};
  if (!episode.frames.empty() && seed % 2 == 0) episode.frames.back() = tensor();
  for (auto left = dice() % 4; left > 0; --left) {
    const auto key = std::to_string(dice() % 5);
    episode.extras[key] = dice() % 3 == 0 ? std::nullopt : std::optional(tensor());
  }
  return episode;
}

std::string described(const Episode& episode) {
  auto text = c10::str(episode.name, episode.steps);
  for (const auto& frame : episode.frames) text += c10::str(frame.cpu(), frame.device());
  for (const auto& [key, extra] : std::map(episode.extras.begin(), episode.extras.end()))
    text += key + (extra ? c10::str(extra->cpu()) : "none");
  return text;
}

using ByName = std::map<std::string, Tensor>;

}  // namespace

TEST_CASE("a tracked batch comes back, whatever it has become", "[device]") {
  const Folder folder;
  const tl::Runtime rt({.device = each_device()});
  Episode episode;
  rt.track("episode", episode);
  for (std::uint64_t seed = 0; seed < 40; ++seed) {
    episode = random_episode(seed, rt.device());
    rt.save(folder / "state");
    episode = random_episode(seed + 101, rt.device());
    rt.load(folder / "state");
    CHECK(described(episode) == described(random_episode(seed, rt.device())));
  }
}

TEST_CASE("a batch with members that its tensors() leaves out is not tracked") {
  struct Partial {
    Tensor values;
    int steps = 0;
    auto tensors() { return std::tie(values); }
  } partial;
  CHECK_FAILS(OneWeight().rt.track("partial", partial), "tie every member");
}

TEST_CASE("a stream of samples of any layout goes on where it was saved") {
  struct Source {
    std::optional<Episode> next(torch::Generator& generator) const {
      return random_episode(
          static_cast<std::uint64_t>(torch::randint(1000, {}, generator).item<int>()));
    }
    Episode collate(std::vector<Episode> samples) const { return samples.front(); }
  };
  const tl::StreamOptions options{.epoch_batches = 20, .shuffle_buffer = 10};
  const tl::StreamLoader first(Source(), options), second(Source(), options);
  const auto epoch_of = [](const auto& stream) {
    std::string text;
    for (const auto& episode : stream) text += described(episode);
    return text;
  };
  epoch_of(first);
  tl::State state;
  first.save(state);
  second.load(state);
  CHECK(epoch_of(second) == epoch_of(first));
}

TEST_CASE("a replay buffer of maps and optionals is sampled at once after a load") {
  using Sample = std::pair<ByName, std::optional<Tensor>>;
  const tl::ReplayBuffer<Sample> first, second, third;
  first.push({{{"b", torch::arange(5)}, {"a", -torch::arange(5)}}, torch::ones({5})});
  for (const auto& [from, to] : {std::pair{first, second}, {second, third}}) {
    tl::State state;
    from.save(state);
    to.load(state);
  }
  const auto expected = first.sample(9), found = third.sample(9);
  CHECK(found.first.at("a").equal(expected.first.at("a")));
  CHECK(found.second.has_value());
}

TEST_CASE("a replay buffer of hash maps from format 2 keeps each tensor under its key") {
  using Hashed = std::unordered_map<std::string, Tensor>;
  Hashed sample;
  for (const int key : {3, 1, 4, 2}) sample[std::to_string(key)] = torch::full({1}, key);
  tl::State old;
  old.set("pushed", 1);
  old.set("drawn", 0);
  old.set("tensors", 4);
  int column = 0;
  for (const auto& entry : sample) old.set(std::to_string(column++), entry.second);
  const tl::ReplayBuffer<Hashed> buffer;
  buffer.load(old);
  buffer.push(std::move(sample));
  for (const auto& [key, values] : buffer.sample(9))
    CHECK((values == std::stoi(key)).all().item<bool>());
}

TEST_CASE("one source for training and validation is refused, unless it has no state") {
  struct Counting {
    std::optional<tl::Batch> next(torch::Generator&) { return tl::Batch{torch::full({}, ++count)}; }
    double count = 0;
  };
  struct Drawing {
    std::optional<tl::Batch> next(torch::Generator& generator) const {
      return tl::Batch{scale * torch::rand({}, generator)};
    }
    double scale = 1;
  };
  const OneWeight one;
  tl::Trainer trainer(one.rt, one.step());
  const auto stream = [](const auto& source) {
    return tl::StreamLoader(source, {.epoch_batches = 2});
  };
  const auto counting = std::make_shared<Counting>();
  const auto drawing = std::make_shared<Drawing>();
  const auto same = stream(drawing);
  CHECK_FAILS(trainer.fit(stream(counting), stream(counting)), "a source of its own");
  CHECK_FAILS(trainer.fit(same, same), "a source of its own");
  trainer.fit(same, stream(drawing));
  CHECK(one.opt.updates() == 2);
}

TEST_CASE("a range that draws for each batch resumes to the same bits") {
  const auto run = [](const Folder& folder, std::int64_t crash) {
    const OneWeight one({.device = "cpu", .seed = 0});
    struct Drawn {
      Drawn begin() const { return {torch::rand({2}), 0}; }
      int end() const { return 5; }
      tl::Batch operator*() const { return {values}; }
      void operator++() { *this = {torch::rand({2}), count + 1}; }
      bool operator!=(int last) const { return count != last; }
      Tensor values;
      int count;
    };
    tl::Trainer trainer(one.rt, one.step());
    trainer.add(tl::Checkpointing({.directory = folder.path, .every_updates = 1, .resume = true}));
    trainer.add(crash_at(crash));
    trainer.fit(Drawn{}, {.epochs = 2});
    return one.value();
  };
  const Folder whole, broken;
  CHECK_THROWS_AS(run(broken, GENERATE(3, 6, 8)), std::domain_error);
  CHECK(run(broken, 0) == run(whole, 0));
}

TEST_CASE("a complex128 weight resumes, and loads from a checkpoint") {
  const auto run = [](const Folder& folder, std::int64_t epochs) {
    const tl::Runtime rt({.device = "cpu", .seed = 0});
    const auto net = rt.model("net", nn::Module());
    const auto weight = net->register_parameter("weight", torch::randn({3}, torch::kComplexDouble));
    const auto opt = rt.optimizer<tl::Adam>("opt", net);
    tl::Trainer trainer(
        rt, [&](tl::Step& step, const tl::Batch&) { step.minimize(opt, weight.abs().sum()); });
    trainer.add(tl::Checkpointing({.directory = folder.path, .resume = true}));
    trainer.fit(Batches{filled(1, 0)}, {.epochs = epochs});
    auto trained = weight.detach().clone();
    weight.detach().zero_();
    tl::load_weights(net, folder / c10::str("checkpoint-0000000", epochs, ".safetensors"));
    CHECK(weight.equal(trained));
    return trained;
  };
  const Folder whole, broken;
  run(broken, 2);
  CHECK(run(broken, 4).equal(run(whole, 4)));
}

TEST_CASE("load_weights takes a checkpoint's model, by name where it has several") {
  const Folder folder;
  const auto file = folder / "state.safetensors";
  const tl::Runtime rt({.device = "cpu"});
  const auto net = rt.model("net", small_net(), {.save_frozen = false});
  net->parameters()[0].requires_grad_(false);
  const auto opt = rt.optimizer<tl::SGD>("opt", net, {.lr = 1});
  tl::Trainer(rt, tl::supervised(net, opt, tl::cross_entropy)).fit(Batches{small_data(8)});
  rt.save(file);
  const auto same_base = small_net(), other_base = small_net(torch::kFloat, 2);
  tl::load_weights(same_base, file);
  CHECK(distance(*same_base, *net) == 0);
  CHECK_FAILS(tl::load_weights(other_base, file), "another frozen 0.weight");
  CHECK(distance(*other_base, *small_net(torch::kFloat, 2)) == 0);

  const auto second = rt.model("second", small_net(torch::kFloat, 3));
  rt.save(file);
  CHECK_FAILS(tl::load_weights(other_base, file), "net, second. Name one");
  tl::load_weights(other_base, file, {.model = "second"});
  CHECK(distance(*other_base, *second) == 0);
  auto bytes = read_file(file);
  bytes.back() ^= 1;
  write_file(file, bytes);
  CHECK_FAILS(tl::load_weights(other_base, file, {.model = "second"}), "checksum");
}

TEST_CASE("an adapter's file has the statistics that trained beside it") {
  const auto make = [] {
    torch::manual_seed(3);
    return nn::Sequential{nn::Linear(4, 4), nn::BatchNorm1d(4), nn::Linear(4, 3)};
  };
  Usual usual({.device = "cpu"}, make());
  for (std::size_t i = 0; i < 4; ++i) usual.net->parameters()[i].requires_grad_(false);
  usual.trainer.fit(Batches{small_data(8)});
  const Folder folder;
  tl::save_weights(usual.net, folder / "adapter.pt", {.trainable_only = true});
  const auto base = make();
  tl::load_weights(base, folder / "adapter.pt", {.partial = true});
  CHECK(distance(*base, *usual.net) == 0);
  tl::save_weights(usual.net, folder / "bare.pt", {.trainable_only = true, .buffers = false});
  CHECK(tl::load_tensors(folder / "bare.pt").size() == 2);
}

}  // namespace testing
