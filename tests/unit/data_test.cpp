#include <atomic>
#include <random>
#include <thread>

#include "tests/support/testing.hpp"

namespace testing {
namespace {

/// A sample is a random number and its own index.
struct Noisy {
  std::int64_t size() const { return count; }
  tl::Batch get(std::int64_t index, torch::Generator& generator) const {
    ++*calls;
    if (index == throws_at) throw std::out_of_range("sample 7 is unreadable");
    return {torch::rand({1}, generator), torch::tensor(index)};
  }

  std::int64_t count = 40;
  std::int64_t throws_at = -1;
  std::shared_ptr<std::atomic<int>> calls = std::make_shared<std::atomic<int>>();
};

struct Ragged {
  static std::size_t size() { return 5; }
  static Tensor get(std::int64_t index, const torch::Generator&) {
    return torch::ones({index + 1});
  }
};

struct Padded : Ragged {
  static Tensor collate(const Tensors& samples) { return torch::pad_sequence(samples, true); }
};

template <class Range>
tl::Batch joined(const Range& range) {
  Tensors inputs, targets;
  for (const auto& batch : range) {
    inputs.push_back(batch.input);
    targets.push_back(batch.target);
  }
  return {torch::cat(inputs), torch::cat(targets)};
}

}  // namespace

TEST_CASE("an epoch has each sample once, with its own target", "[loader]") {
  for (unsigned seed = 0; seed < 40; ++seed) {
    std::mt19937 random(seed);
    const auto samples = 10 + static_cast<std::int64_t>(random() % 50);
    const tl::LoaderOptions options{1 + static_cast<std::int64_t>(random() % 10), random() % 2 == 0,
                                    random() % 2 == 0, 0, seed};
    const auto loader = rows({torch::arange(samples) * 2, torch::arange(samples)}, options);
    const auto [input, target] = joined(loader);
    const auto expected = options.drop_last ? samples - samples % options.batch_size : samples;
    CAPTURE(seed);
    CHECK(target.size(0) == expected);
    CHECK(target.bincount().max().item<int>() == 1);
    CHECK(input.equal(target * 2));
    CHECK(target.equal(torch::arange(expected)) == !options.shuffle);
    CHECK(loader.size() == (expected + options.batch_size - 1) / options.batch_size);
  }
}

TEST_CASE("the batches are a function of seed and epoch, whatever the workers", "[loader]") {
  const auto loader = [](std::int64_t workers, std::int64_t batch_size, std::uint64_t seed = 3) {
    return tl::Loader(
        Noisy(), {.batch_size = batch_size, .shuffle = true, .workers = workers, .seed = seed});
  };
  const auto first = joined(loader(0, 6).epoch(0));
  const auto second = joined(loader(0, 6).epoch(1));
  const auto before = at::detail::getDefaultCPUGenerator().get_state();
  const auto other = loader(GENERATE(0, 1, 4), GENERATE(6, 7));
  for (const auto& expected : {first, second}) {
    const auto found = joined(other);
    CHECK(found.input.equal(expected.input));
    CHECK(found.target.equal(expected.target));
  }
  CHECK(at::detail::getDefaultCPUGenerator().get_state().equal(before));
  CHECK(!first.target.equal(second.target));
  CHECK(!first.target.equal(joined(loader(0, 6, 4)).target));
  CHECK(!torch::isin(first.input, second.input).any().item<bool>());
}

TEST_CASE("an exception in get reaches the caller in its batch's place", "[loader]") {
  const tl::Loader loader(Noisy{.throws_at = 7}, {.batch_size = 2, .workers = GENERATE(0, 1, 4)});
  int batches = 0;
  const auto read = [&] {
    for ([[maybe_unused]] const auto& batch : loader) ++batches;
  };
  CHECK_THROWS_AS(read(), std::out_of_range);
  CHECK(batches == 3);
}

TEST_CASE("workers stay a bounded way ahead, and a break ends them", "[loader]") {
  const Noisy source{.count = 1000};
  const tl::Loader loader(source, {.batch_size = 2, .workers = 4});
  for ([[maybe_unused]] const auto& batch : loader) {
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
    break;
  }
  CHECK(*source.calls <= 2 * (1 + 2 * 4));
  CHECK(joined(loader).target.equal(torch::arange(1000)));
}

TEST_CASE("samples of several lengths need a collate", "[loader]") {
  CHECK(tl::Loader(Padded(), {.batch_size = 3, .workers = 2})
            .begin()
            ->equal(torch::ones({3, 3}).tril()));
  CHECK_FAILS(tl::Loader(Ragged(), {.batch_size = 3}).begin(), "collate");
}

TEST_CASE("data that cannot make an epoch is a failure that says why", "[loader]") {
  CHECK_FAILS(rows(small_data(3), {.batch_size = 8, .drop_last = true}).begin(),
              "empty, because drop_last leaves out all 3 samples");
  CHECK_FAILS(rows({torch::zeros({0, 4})}, {}).begin(), "no samples");
  CHECK_FAILS(tl::tensors(torch::zeros({3}), torch::zeros({4})), "3 rows");
  CHECK_FAILS(rows(small_data(3), {.workers = -1}), "workers");
}

TEST_CASE("a shuffled source of a billion samples needs no table of its order", "[loader]") {
  struct Numbers {
    static std::int64_t size() { return 1'000'000'000; }
    static Tensor get(std::int64_t index, torch::Generator&) { return torch::tensor(index); }
  };
  const double before = resident_megabytes();
  const tl::Loader loader(Numbers{}, {.batch_size = 4000, .shuffle = true});
  const auto pass = loader.begin();
  CHECK(resident_megabytes() - before < 100);
  const Tensor& first = *pass;
  CHECK(std::get<0>(torch::_unique(first)).numel() == 4000);
  CHECK(first.to(torch::kDouble).mean().item<double>() == Approx(5e8).epsilon(0.05));
  CHECK(first.equal(*loader.epoch(0).begin()));
  CHECK(!first.equal(*loader.epoch(1).begin()));
  const tl::Loader gathered(tl::tensors(torch::ones({1}).expand({Numbers::size()})),
                            {.batch_size = 5, .shuffle = true});
  CHECK(gathered.begin()->input.equal(torch::ones({5})));
}

TEST_CASE("a computed order has each sample once", "[loader]") {
  for (std::int64_t size = 1; size < 5000; size += 1 + size / 3) {
    const tl::detail::EpochOrder order{.seed = static_cast<std::uint64_t>(size),
                                       .computed_size = size};
    CHECK(std::get<0>(order.indices(0, size).sort()).equal(torch::arange(size)));
  }
}

}  // namespace testing
