#include <random>

#include "tests/support/testing.hpp"

namespace testing {
namespace {

/// Gives 0, 1, 2 and so on in one tensor that it refills, and cannot be saved.
struct LiveCount {
  std::optional<tl::Batch> next(torch::Generator&) {
    if (given < end) return tl::Batch{memory.fill_(given++)};
    if (restarts) given = 0;
    return std::nullopt;
  }
  std::int64_t end = 1'000'000, given = 0;
  bool restarts = false;
  Tensor memory = torch::zeros({});
};

/// A random walk that is thrown off by any sample that is skipped or made twice.
struct Walk {
  std::optional<tl::Batch> next(torch::Generator& generator) {
    if (++steps % lap == 0) return std::nullopt;
    place.mul_(0.9).add_(torch::randn({4}, generator));
    return tl::Batch{place, place.slice(0, 0, 3).argmax()};
  }
  void save(tl::State& state) const {
    state.set("place", place);
    state.set("steps", steps);
  }
  void load(const tl::State& state) {
    place = state.get("place");
    steps = state.get<std::int64_t>("steps");
  }
  std::int64_t lap = 1000, steps = 0;
  Tensor place = torch::zeros({4});
};

struct Numbered {
  std::int64_t size() const { return count; }
  tl::Batch get(std::int64_t index, torch::Generator& generator) const {
    return {torch::full({}, index), torch::rand({}, generator)};
  }
  std::int64_t count;
};

template <class Range>
std::vector<int> numbers_in(const Range& batches) {
  std::vector<int> numbers;
  for (const auto& batch : batches) {
    for (const auto& number : batch.input.unbind()) numbers.push_back(number.template item<int>());
  }
  return numbers;
}

std::vector<int> up_to(int count) {
  std::vector<int> numbers(static_cast<std::size_t>(count));
  std::iota(numbers.begin(), numbers.end(), 0);
  return numbers;
}

}  // namespace

TEST_CASE("a stream gives each sample once, whatever its options") {
  std::mt19937 random(GENERATE(range(0U, 30U)));
  const auto below = [&](unsigned limit) { return static_cast<int>(random() % limit); };
  const int count = 1 + below(60);
  const tl::StreamOptions options{1 + below(9), below(4), below(2) * below(20), random()};
  const tl::StreamLoader loader(LiveCount{.end = count}, options);
  std::vector<int> all;
  for (auto epoch = numbers_in(loader); !epoch.empty(); epoch = numbers_in(loader)) {
    if (options.epoch_batches > 0)
      CHECK(std::ssize(epoch) <= options.epoch_batches * options.batch_size);
    all.insert(all.end(), epoch.begin(), epoch.end());
  }
  if (options.shuffle_buffer > 4 && count > 20) CHECK(!std::ranges::is_sorted(all));
  if (options.shuffle_buffer > 1) std::ranges::sort(all);
  CHECK(all == up_to(count));
}

TEST_CASE("a source that starts over gives whole epochs, and one that stays empty ends the fit",
          "[device]") {
  const bool restarts = GENERATE(false, true);
  const OneWeight one({.device = each_device()});
  const tl::StreamLoader loader(LiveCount{.end = 6, .restarts = restarts},
                                {.batch_size = 2, .epoch_batches = GENERATE(0, 3)});
  const auto history = tl::Trainer(one.rt, one.step()).fit(loader, {.epochs = 3});
  CHECK(history.series("train/loss") == std::vector<double>(restarts ? 3 : 1, 2.5));
  CHECK(history.stopped_by() == (restarts ? "" : "the end of the stream"));
  CHECK_FAILS(tl::Trainer(one.rt, one.step()).fit(tl::StreamLoader(LiveCount{.end = 0})),
              "no batches");
  CHECK_FAILS(tl::StreamLoader(LiveCount{}, {.shuffle_buffer = -1}), "shuffle_buffer");
}

TEST_CASE("a program of fits on streams resumes bit for bit", "[device]") {
  const auto device = each_device();
  std::mt19937 random(GENERATE(range(0U, 10U)));
  const auto below = [&](unsigned limit) { return static_cast<std::int64_t>(random() % limit); };
  const tl::StreamOptions options{2 + below(4), below(2) * 4, below(2) * 7, 1};
  const auto lap = 18 + below(9), accumulate = 1 + below(2), every = 1 + below(3);
  const auto run = [&](const std::filesystem::path& folder, std::int64_t crash) {
    Usual usual({.device = device});
    usual.trainer.add(
        tl::Checkpointing({.directory = folder, .every_updates = every, .resume = true}));
    usual.trainer.add(crash_at(crash));
    const tl::StreamLoader live(Walk{lap}, options),
        valid(Walk{}, {.batch_size = 5, .epoch_batches = 2});
    usual.trainer.fit(live, valid, {.epochs = 2, .accumulate = accumulate});
    usual.trainer.fit(rows(small_data(12), {.batch_size = 6}), {.epochs = 3});
    const auto history = usual.trainer.fit(live, valid, {.epochs = 6, .accumulate = accumulate});
    CHECK(usual.trainer.evaluate(valid).last("valid/loss") == history.last("valid/loss"));
    return std::tuple(weights(*usual.net), history, usual.opt.updates());
  };
  const Folder folder;
  const auto [expected, history, updates] = run(folder / "whole", -1);
  CHECK_THROWS_AS(run(folder / "broken", 1 + below(static_cast<unsigned>(updates))),
                  std::domain_error);
  const auto resumed = run(folder / "broken", -1);
  CHECK(distance(std::get<0>(resumed), expected) == 0);
  CHECK(std::get<1>(resumed) == history);
}

TEST_CASE("a live source goes on from where it is, and its buffer comes back") {
  const Folder folder;
  std::vector<int> seen;
  const auto run = [&](std::int64_t first, std::int64_t updates) {
    const OneWeight one;
    tl::Trainer trainer(one.rt, [&](tl::Step& step, const tl::Batch& batch) {
      one.step()(step, batch);
      seen.push_back(batch.input.item<int>());
    });
    trainer.add(tl::Checkpointing({.directory = folder.path, .resume = true}));
    trainer.fit(tl::StreamLoader(LiveCount{.end = 10, .given = first}, {.shuffle_buffer = 4}),
                {.updates = updates});
  };
  run(0, 3);  // which takes 0 to 5
  run(8, 99);
  std::ranges::sort(seen);
  CHECK(seen == std::vector{0, 1, 2, 3, 4, 5, 8, 9});
}

TEST_CASE("a tracked stream resumes inside a loop of one's own", "[device]") {
  const Folder folder;
  const tl::Runtime rt({.device = each_device()});
  tl::StreamLoader live(Walk{}, {.batch_size = 2, .epoch_batches = 5, .shuffle_buffer = 3});
  rt.track("live", live);
  Tensors first, second;
  for (const auto& batch : rt.batches(live)) {
    first.push_back(batch.input);
    if (first.size() == 2) rt.save(folder / "state");
  }
  rt.load(folder / "state");
  for (const auto& batch : rt.batches(live)) second.push_back(batch.input);
  CHECK(distance(second, {first.begin() + 2, first.end()}) == 0);
}

TEST_CASE("split and subset pick the right samples, of tensors and of any source") {
  const auto check = [](const auto& source) {
    const auto read = [](const auto& part, bool shuffle = false) {
      return numbers_in(tl::Loader(part, {.batch_size = 7, .shuffle = shuffle}));
    };
    const auto [most, rest] = tl::split(source, {.fraction = 0.8, .seed = 1});
    CHECK(rest.size() == 10);
    CHECK(read(rest) != read(tl::split(source, {.fraction = 0.8, .seed = 2}).second));
    auto all = read(most, true);
    std::ranges::copy(read(rest), std::back_inserter(all));
    std::ranges::sort(all);
    CHECK(all == up_to(50));
    CHECK(read(tl::split(source, {.fraction = 0.5, .shuffle = false}).first) == up_to(25));
    CHECK(read(tl::subset(tl::subset(source, std::vector<std::int64_t>{9, 4, 4, 30}),
                          torch::tensor({true, false, true, true}))) == std::vector{9, 4, 30});
    CHECK_FAILS(tl::subset(source, torch::tensor({3, 50})), "index 50");
    CHECK_FAILS(tl::subset(source, torch::ones({2})), "integers");
    CHECK_FAILS(tl::split(source, {.fraction = 0.999}), "empty");
  };
  check(Numbered{50});
  check(tl::tensors(torch::arange(50)));
  static_assert(
      std::same_as<decltype(tl::split(tl::tensors(Tensor())).first), tl::TensorSource<tl::Batch>>);
}

TEST_CASE("weights draw samples in proportion") {
  constexpr tl::LoaderOptions constant{.batch_size = 500};
  auto options = constant;
  options.weights = torch::tensor({0., 1., 3., 0.}).repeat({1000});
  const tl::Loader loader(Numbered{4000}, options);
  std::array<int, 4> counts{};
  for (const int number : numbers_in(loader)) ++counts.at(static_cast<std::size_t>(number % 4));
  CHECK(counts[0] + counts[3] == 0);
  CHECK(counts[2] == Approx(3000).margin(110));  // four standard deviations
  CHECK(numbers_in(loader.epoch(1)) ==
        numbers_in(tl::Loader(tl::tensors(torch::arange(4000)), options).epoch(1)));
  CHECK(numbers_in(loader.epoch(1)) != numbers_in(loader.epoch(0)));

  const tl::Loader one_sample(Numbered{2}, {.batch_size = 2, .weights = std::vector{0., 1.}});
  const auto noise = one_sample.begin()->target;
  CHECK(!noise[0].equal(noise[1]));
  CHECK(tl::predict(
            tl::Runtime({.device = "cpu"}), [](const tl::Batch& batch) { return batch.input; },
            one_sample)
            .equal(torch::arange(2)));
  CHECK_FAILS(tl::Loader(Numbered{3}, options).begin(), "3 samples");
  CHECK_FAILS(tl::Loader(Numbered{2}, {.weights = std::vector{1., -1.}}).begin(), "negative");
}

}  // namespace testing
