#include <torch/library.h>

#include <random>
#include <torchloop/hooks/caching_allocator.hpp>
#include <torchloop/hooks/tuning.hpp>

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

void tune_every_kernel() {
  tl::tune_cpu_kernels();
  tl::detail::blas_has_slow_paths = tl::detail::cpu_has_avx512() = true;
}

void throw_first_shape(const c10::OperatorHandle&, torch::jit::Stack* stack) {
  throw std::domain_error(c10::str(stack->front().toTensor().sizes()));
}

/// The shape of the first argument that LibTorch's own kernel got, if `work` reached it.
std::string stock_kernel_got(const char* operation, const std::function<void()>& work) {
  const Warnings of_overriding;
  torch::Library trap(torch::Library::IMPL, "aten", c10::DispatchKey::CPU, __FILE__, __LINE__);
  trap.impl(operation, torch::CppFunction::makeFromBoxedFunction<&throw_first_shape>());
  try {
    work();
  } catch (const std::domain_error& reached) {
    return reached.what();
  }
  return "nothing";
}

TEST_CASE("each tuned kernel takes its shapes away from LibTorch's, and leaves the others",
          "[.][tunes]") {
  tune_every_kernel();
  const auto product = [](std::int64_t height, std::int64_t inner, std::int64_t width) {
    const auto left = torch::ones({height, inner}), right = torch::ones({inner, width});
    return std::pair{stock_kernel_got("mm", [&] { left.mm(right); }),
                     stock_kernel_got("addmm", [&] { right[0].addmm(left, right); })};
  };
  for (const auto& [height, inner, width] :
       {std::array{8, 4, 5}, {131'072, 2, 1}, {1, 600, 600}, {256, 784, 512}, {100, 601, 999}}) {
    CAPTURE(height);
    CHECK(product(height, inner, width) ==
          std::pair<std::string, std::string>{"nothing", "nothing"});
  }
  CHECK(product(257, 784, 512) == std::pair<std::string, std::string>{"[257, 784]", "[512]"});
  for (const auto& [height, got] : {std::pair{8, "nothing"}, {9000, "[9000, 2]"}}) {
    const auto values = torch::ones({height, 2});
    CHECK(stock_kernel_got("mse_loss", [&] { torch::mse_loss(values, values); }) == got);
    CHECK(stock_kernel_got("sum.dim_IntList", [&] { values.sum(0, /*keepdim=*/true); }) == got);
  }
  const auto heads = torch::ones({1, 1, 256, 8}).requires_grad_();
  const auto attend = [&] {
    torch::scaled_dot_product_attention(heads, heads, heads).sum().backward();
  };
  CHECK(stock_kernel_got("_scaled_dot_product_flash_attention_for_cpu", attend) ==
        "[1, 1, 256, 16]");
  CHECK(stock_kernel_got("_scaled_dot_product_flash_attention_for_cpu_backward", attend) ==
        "[1, 1, 256, 16]");
}

TEST_CASE("tuned products of ever new shapes take little memory", "[.][tunes]") {
  tune_every_kernel();
  const double before = resident_megabytes();
  for (std::int64_t height = 1024; height < 1624; ++height) {
    const auto input = torch::ones({height, 128});
    input.t().mm(input.mm(torch::ones({128, 256})));
  }
  CHECK(resident_megabytes() - before < 100);
}

// Hidden from a run of all tests, since it cannot be undone; CTest runs each file by itself.
TEST_CASE("tuned products, and their gradients, equal those in double", "[.][tunes]") {
  tune_every_kernel();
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
    const auto height = seed % 4 == 0 ? 1 : small ? length(20) : 64 * (3 + length(5));
    const auto inner = small ? length(12) : 64 * (6 + length(2)),
               width = small ? length(12) : 256 + length(500);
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

/// `operation`'s result and gradients in fp32, which is tuned, must equal those in double.
void check_against_double(const Tensors& inputs,
                          const std::function<Tensor(const Tensors&)>& operation) {
  tune_every_kernel();
  const auto results = [&](torch::Dtype dtype) {
    Tensors given;
    for (const auto& input : inputs) given.push_back(input.to(dtype).detach().requires_grad_());
    const Tensor output = operation(given);
    auto all = torch::autograd::grad({output.sin().mean()}, given);
    all.push_back(output);
    return all;
  };
  const auto tuned = results(torch::kFloat), exact = results(torch::kDouble);
  CHECK(tuned.back().strides() == exact.back().strides());
  for (std::size_t i = 0; i < exact.size(); ++i) {
    REQUIRE(tuned[i].sizes() == exact[i].sizes());
    CHECK((tuned[i] - exact[i]).norm().item<double>() <= 1e-4 * exact[i].norm().item<double>());
  }
}

TEST_CASE("a tuned product with one column has every row", "[.][tunes]") {
  torch::manual_seed(0);
  const std::int64_t rows = GENERATE(131'072, 131'073, 150'015), inner = GENERATE(2, 7);
  const Tensors inputs{torch::randn({1}), torch::randn({rows, inner}), torch::randn({1, inner})};
  check_against_double(inputs, [](const Tensors& x) { return x[0].addmm(x[1], x[2].t()); });
  check_against_double({inputs[1], inputs[2]}, [](const Tensors& x) { return x[0].mm(x[1].t()); });
  check_against_double({inputs[1], torch::randn({inner, 1})},
                       [](const Tensors& x) { return x[0].mm(x[1]); });
}

TEST_CASE("a large product is left to a BLAS that has no slow paths", "[.][tunes]") {
  tl::tune_cpu_kernels();
  tl::detail::blas_has_slow_paths = false;
  torch::manual_seed(0);
  const std::int64_t rows = GENERATE(1, 256), columns = 600;
  const auto left = torch::randn({rows, 1000}), right = torch::randn({1000, columns});
  auto stock = torch::empty({rows, columns});
  torch::mm_out(stock, left, right);  // The form with an output is never tuned.
  CHECK(left.mm(right).equal(stock));
}

TEST_CASE("tuned sums equal those in double", "[.][tunes]") {
  const auto seed = GENERATE(range(0U, 24U));
  torch::manual_seed(seed);
  const auto values = torch::randn({1 + 7 * seed, 1 + seed % 5 * 4});
  const auto matrix = seed % 4 == 3 ? values.t() : values;
  check_against_double({matrix, torch::randn(matrix.sizes())}, [&](const Tensors& x) {
    return torch::mse_loss(x[0], x[1], seed % 3 == 2 ? at::Reduction::None : at::Reduction::Mean);
  });
  check_against_double({matrix}, [&](const Tensors& x) {
    return x[0].sum(seed % 6 == 4 ? 1 : 0, /*keepdim=*/seed % 6 != 5);
  });
}

TEST_CASE("tuned attention equals that in double, and keeps its layout", "[.][tunes]") {
  const auto seed = GENERATE(range(0U, 12U));
  torch::manual_seed(seed);
  const auto heads = [width = 4 + seed, seed](std::int64_t length) {
    return seed % 2 == 0 ? torch::randn({2, length, 3, width}).transpose(1, 2)
                         : torch::randn({2, 3, length, width});
  };
  const auto mask = seed % 3 == 0 ? std::optional(torch::rand({260, 300}) < 0.8) : std::nullopt;
  const auto scale = seed % 4 == 1 ? std::optional(0.2) : std::nullopt;
  check_against_double({heads(260), heads(300), heads(300)}, [&](const Tensors& x) {
    return torch::scaled_dot_product_attention(x[0], x[1], x[2], mask, 0, seed % 3 == 1, scale);
  });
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
