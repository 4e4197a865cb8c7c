// The compiler's passes, each by itself, on traces of plain functions.

#include <random>
#include <torchloop/compile/passes.hpp>
#include <torchloop/compile/recording.hpp>

#include "tests/support/testing.hpp"

namespace testing { namespace {

namespace compiler = tl::detail;

/// A function's trace on one matrix, with its result held.
struct Traced {
  explicit Traced(const std::function<Tensor(const Tensor&)>& function,
                  const Tensor& input = torch::ones({32, 8})) {
    recording = std::make_unique<compiler::Recording>(
        [&](const Tensors& inputs) { result = function(inputs[0]); }, Tensors{input}, torch::kCPU,
        compiler::ThreadMode::Run::real, nullptr);
  }

  const compiler::Trace& trace() const { return recording->trace; }

  Tensor result;
  std::unique_ptr<compiler::Recording> recording;
};

/// The stages, each as its calls' names. Those of LibTorch are in brackets.
std::string outline_of(const compiler::Program& program) {
  std::vector<std::string> stages;
  for (const auto& stage : program.stages) {
    std::vector<std::string> names;
    names.reserve(stage.ops.size());
    for (const auto& op : stage.ops) names.push_back(op.source->op()->schema().name().substr(6));
    stages.push_back(stage.call != nullptr ? '[' + stage.call->op()->schema().name().substr(6) + ']'
                                           : c10::Join("+", names));
  }
  return c10::Join(" ", stages);
}

std::int64_t workspace_of(const Traced& traced) {
  compiler::Program program(traced.trace());
  compiler::optimize(program);
  compiler::plan_memory(program);
  return program.bytes;
}

TEST_CASE("a trace has no views, and knows what each buffer is") {
  const auto weight = torch::ones({8}), total = torch::zeros({});
  const Traced traced([&](const Tensor& x) {
    total.add_(2);
    return (x.t().select(1, 0) * weight).exp().unsqueeze(0);
  });
  CHECK(outline_of(compiler::Program(traced.trace())) == "[add_] [mul] [exp]");
  using Kind = compiler::Buffer::Kind;
  std::vector<std::tuple<Kind, bool, bool>> buffers;
  for (const auto& buffer : traced.trace().buffers)
    buffers.emplace_back(buffer.kind, buffer.is_written, buffer.is_result);
  CHECK(std::ranges::count(buffers, std::tuple(Kind::input, false, false)) == 1);
  CHECK(std::ranges::count(buffers, std::tuple(Kind::external, true, false)) == 1);
  CHECK(std::ranges::count(buffers, std::tuple(Kind::external, false, false)) == 1);
  CHECK(buffers.back() == std::tuple(Kind::made, false, true));
  traced.recording->take_back();
  CHECK(total.item<double>() == 0);
}

TEST_CASE("skip_last_copies reads a number from its source, unless that changes later") {
  const bool changes = GENERATE(false, true);
  const Traced traced([&](const Tensor& x) {
    const auto sum = x.sum();
    auto copy = sum.clone();
    if (changes) sum.add_(1);
    return copy;
  });
  compiler::Program program(traced.trace());
  compiler::skip_last_copies(program);
  compiler::remove_unused(program);
  CHECK(outline_of(program) == (changes ? "[sum] [clone]" : "[sum]"));
}

TEST_CASE("lower_to_rows replaces the calls that have kernels, and says why the others stay") {
  const Traced traced([](const Tensor& x) { return torch::silu(x).cumsum(0).to(torch::kHalf); });
  compiler::Program program(traced.trace());
  compiler::lower_to_rows(program);
  CHECK(outline_of(program) == "silu silu [cumsum] [_to_copy]");
  CHECK(program.stages[2].reason == "it has no kernel");
  CHECK(program.stages[3].reason == "its tensors are not all float, double, bool or int64");
}

TEST_CASE("fold_numbers makes a constant of a number that nothing changes") {
  const bool changes = GENERATE(false, true);
  const Traced traced([&](const Tensor& x) {
    const auto number = torch::full({}, 3.0);
    if (changes) number.mul_(x[0][0]);
    return x * number;
  });
  compiler::Program program(traced.trace());
  compiler::lower_to_rows(program);
  compiler::fold_numbers(program);
  CHECK(outline_of(program) == (changes ? "full mul_ mul" : "mul"));
}

TEST_CASE("remove_unused keeps results, changes and draws") {
  const auto total = torch::zeros({32, 8});
  const Traced traced([&](const Tensor& x) {
    x.exp().sin();
    torch::rand({2});
    total.add_(x.cos());
    return x.tanh();
  });
  compiler::Program program(traced.trace());
  compiler::remove_unused(program);
  CHECK(outline_of(program) == "[rand] [cos] [add_] [tanh]");
}

TEST_CASE("fuse_stages joins operations on the same rows, up to a sum over them") {
  const Traced traced([](const Tensor& x) {
    const auto first = x.exp(), other = x.cumsum(0), bent = first.tanh();
    return (bent - first.mean()) * other;
  });
  compiler::Program program(traced.trace());
  compiler::lower_to_rows(program);
  compiler::fuse_stages(program);
  CHECK(outline_of(program) == "exp+tanh+mean sub [cumsum] mul");
}

TEST_CASE("images get their channels last, and a ReLU joins its pool unless another reads it") {
  const bool is_read = GENERATE(false, true);
  const auto weight = torch::ones({16, 3, 1, 1});
  const Traced traced(
      [&](const Tensor& x) {
        const auto active = torch::conv2d(x, weight).relu();
        const auto total = torch::max_pool2d(active, 2).sum();
        return is_read ? total + active.sum() : total;
      },
      torch::ones({2, 3, 4, 4}));
  compiler::Program program(traced.trace());
  compiler::put_channels_last(program);
  compiler::fuse_image_calls(program);
  CHECK(program.trace.views[program.stages[1].call->outputs[0]].strides ==
        c10::DimVector{256, 1, 64, 16});
  CHECK(outline_of(program) ==
        (is_read ? "[clone] [convolution] [relu] [max_pool2d_with_indices] [sum] [sum] [add]"
                 : "[clone] [convolution] [max_pool2d_with_indices] [sum]"));
}

TEST_CASE("plan_memory needs no more for a long chain than for a short one") {
  const auto bytes_of = [](int length) {
    const Traced traced([&](Tensor x) {
      for (int i = 0; i < length; ++i) x = (x - x.mean()).tanh();
      return x;
    });
    return workspace_of(traced);
  };
  CHECK(bytes_of(4) >= 2 * 32 * 8 * 4);
  CHECK(bytes_of(40) == bytes_of(4));
}

TEST_CASE("an unrolled loop keeps few of its weight's gradients in memory at once") {
  const auto weight = torch::zeros({200, 200}, torch::requires_grad());
  const Traced traced(
      [&](Tensor x) {
        for (int i = 0; i < 300; ++i) x = x.mm(weight).tanh();
        return torch::autograd::grad({x.sum()}, {weight})[0];
      },
      torch::ones({16, 200}));
  CHECK(workspace_of(traced) < 300 * 200 * 200 * 4 / 3);
}

TEST_CASE("the places of a Space never overlap, and are used again") {
  std::mt19937 dice(GENERATE(1U, 2U, 3U));
  compiler::Space space;
  std::map<std::int64_t, std::int64_t> taken;
  for (int i = 0; i < 2000; ++i) {
    if (taken.size() > dice() % 20) {
      const auto one = std::next(taken.begin(), static_cast<std::ptrdiff_t>(dice() % taken.size()));
      space.give_back(taken.extract(one).key());
      continue;
    }
    const auto length = static_cast<std::int64_t>(1 + dice() % 100), start = space.take(length);
    REQUIRE(std::ranges::none_of(taken, [&](const auto& other) {
      return other.first < start + length && start < other.second;
    }));
    taken[start] = start + length;
  }
  CHECK(space.size() < 2 * 20 * 100);
}

}}  // namespace testing
