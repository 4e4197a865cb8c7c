#pragma once

#include "tests/driver/driver.hpp"

// Models and rules that reach every way in which a parameter can be sharded.

namespace driver {

/// Elementwise, and with a number in its state.
struct Damped {
  double lr = 0.02;
  static constexpr bool elementwise = true;
  void update(Tensor& weight, const Tensor& gradient, tl::State& state, double rate) const {
    if (!state.contains("mean")) state.set("mean", torch::zeros_like(weight));
    state.set("count", state.contains("count") ? state.get<double>("count") + 1 : 1.);
    weight.sub_(state.get("mean").lerp_(gradient, 1 / state.get<double>("count")).tanh(), rate);
  }
};

/// It needs whole tensors, in their own shapes.
struct RowNormalized {
  double lr = 0.01;
  void update(Tensor& weight, const Tensor& gradient, tl::State& state, double rate) const {
    const auto squares = gradient.abs().square().mean(-1, /*keepdim=*/true);
    state.set("rows", state.contains("rows") ? state.get("rows") + squares : squares + 1e-3);
    weight.sub_(gradient / state.get("rows").sqrt(), rate);
  }
};

/// On rows of 18 numbers. With a `width` of 384, one weight is large enough to travel by itself.
struct Mixed : nn::Module {
  explicit Mixed(std::int64_t width = 11)
      : first(register_module("first", nn::Linear(20, width))),
        second(register_module("second", nn::Linear(width, width))),
        head(register_module("head", nn::Linear(width, 3))) {
    to(torch::kDouble);
  }

  Tensor forward(const Tensor& x) {
    const auto hidden = first(conv(x.view({-1, 2, 3, 3})).flatten(1).tanh()).tanh();
    const auto block = [this](const Tensor& h) { return second(h).tanh(); };
    return head(recomputes ? tl::recompute(block, hidden) : block(hidden)) * gain;
  }

  bool recomputes = false;
  nn::Conv2d conv = register_module("conv", nn::Conv2d(2, 5, 2));
  nn::Linear first, second, head;
  nn::Linear unused = register_module("unused", nn::Linear(7, 7));
  Tensor gain = register_parameter("gain", torch::ones({}));
};

/// 71 leaves a last batch of one sample, so that some ranks run a filler.
inline auto mixed_rows(std::int64_t samples = 71, std::int64_t batch_size = 10) {
  auto generator = at::detail::createCPUGenerator(3);
  const auto input = torch::randn({samples, 18}, generator, torch::kDouble);
  const auto target = input.slice(1, 0, 3).argmax(1).masked_fill(input.select(1, 4) > 0.3, -100);
  return tl::Loader(tl::tensors(input, target), {.batch_size = batch_size, .shuffle = true});
}

}  // namespace driver
