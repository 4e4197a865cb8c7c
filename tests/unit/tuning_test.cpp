#include <random>

#include "tests/support/testing.hpp"

namespace testing {

TEST_CASE("the CPU cache reuses blocks, and stays under its limit when all shapes differ") {
  constexpr std::int64_t limit = 8 << 20;
  tl::cache_cpu_memory({.limit = limit});
  auto& cache = tl::detail::CpuCache::instance();
  const auto* block = torch::empty({1 << 20}).data_ptr();
  CHECK(cache.idle_bytes() >= 4 << 20);
  CHECK(torch::empty({1 << 20}).data_ptr() == block);
  std::size_t most = 0;
  for (std::int64_t size = 20'000; size < 3'000'000; size += 9973) {
    torch::empty({size});
    most = std::max(most, cache.idle_bytes());
  }
  CHECK(most <= limit);
  // oneDNN takes its memory through the raw interface.
  CHECK(
      torch::conv2d(torch::ones({8, 16, 32, 32}), torch::ones({16, 16, 3, 3})).min().item<int>() ==
      144);
  tl::cache_cpu_memory({.limit = 0});
  CHECK(cache.idle_bytes() == 0);
}

// Hidden from a run of all tests, since it cannot be undone; CTest runs each file by itself.
TEST_CASE("tuned products, and their gradients, equal those in double", "[.][tunes]") {
  tl::tune_cpu_matmul();

  for (unsigned seed = 0; seed < 60; ++seed) {
    std::mt19937 random(seed);
    const auto length = [&](unsigned most) {
      return 1 + static_cast<std::int64_t>(random() % most);
    };
    const auto matrix = [&](std::int64_t height, std::int64_t width) {
      const auto layout = random() % 3;
      return (layout == 0   ? torch::randn({height, width})
              : layout == 1 ? torch::randn({width, height}).t()
                            : torch::randn({height + 1, width + 3}).slice(0, 1).slice(1, 3))
          .requires_grad_();
    };
    const bool small = seed % 3 != 0;
    const auto height = seed % 4 == 0 ? 1 : small ? length(20) : 200 + length(500);
    const auto inner = small ? length(12) : 400 + length(500),
               width = small ? length(12) : 200 + length(500);
    const Tensors given{
        seed % 5 == 0 ? matrix(height, width) : torch::randn({width}).requires_grad_(),
        matrix(height, inner), matrix(inner, width)};
    const auto weights = torch::randn({height, width}) / std::sqrt(height);
    const auto results = [&](torch::Dtype dtype) {
      const auto output = torch::addmm(given[0].to(dtype), given[1].to(dtype), given[2].to(dtype),
                                       1, seed % 7 == 0 ? 0.5 : 1);
      auto all = torch::autograd::grad({(output * weights).sum()}, given);
      all.push_back(output);
      return all;
    };
    CAPTURE(seed);
    CHECK(distance(results(torch::kFloat), results(torch::kDouble)) < 1e-3);
  }
  CHECK_THROWS_WITH(torch::ones({300, 300}).mm(torch::ones({301, 300})),
                    ContainsSubstring("cannot be multiplied"));
}

TEST_CASE("a large mse has LibTorch's value and first two derivatives") {
  const auto output = torch::randn({70'000, 2}, torch::kDouble).requires_grad_();
  const auto target = torch::randn_like(output);
  const auto derivatives = [&](const Tensor& loss) {
    const auto plain = torch::autograd::grad({3 * loss}, {output}, {}, true)[0];
    const auto first = torch::autograd::grad({loss}, {output}, {}, true, true)[0];
    return Tensors{loss, plain, torch::autograd::grad({(first * target).sum()}, {output})[0]};
  };
  CHECK(distance(derivatives(tl::mse(output, target)),
                 derivatives(torch::mse_loss(output, target))) < 1e-12);
}

}  // namespace testing
