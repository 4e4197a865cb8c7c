#pragma once

#include <map>
#include <random>

#include "tests/support/lion.hpp"
#include "tests/support/random_step.hpp"
#include "tests/support/simulated_capture.hpp"

namespace testing {

/// A short run around a `RandomNet`, with all that a recording could miss. Its seed decides all.
class RandomRun {
 public:
  struct Batch {
    Tensor input, target, extra;
    int task = 0;
    std::map<std::string, Tensor> more;
    auto tensors() { return std::tie(input, target, extra, task, more); }
  };

  /// What the batch's `extra` shares its memory with.
  enum class Extra : std::uint8_t { nothing, input, state, result, weight, trained_weight, kinds };

  explicit RandomRun(std::uint64_t seed) : seed_(seed), dice_(seed) {}

  /// The weights, the step's own state, and the losses.
  Tensors results(bool compiles) const {
    auto dice = dice_;
    const tl::Runtime rt({.device = "cpu", .seed = seed_});
    const auto net = rt.model("net", RandomNet(seed_, torch::kDouble, /*most_rows=*/20));
    net->train(!has_actor);  // whose draws would change those of the net
    const auto norm = rt.model("norm", nn::BatchNorm1d(net->columns));
    norm->to(torch::kDouble);
    const auto opt =
        optimizer_ == 0   ? rt.optimizer<tl::SGD>("opt", {net, norm}, {.lr = 0.01, .momentum = 0.5})
        : optimizer_ == 1 ? rt.optimizer<tl::AdamW>("opt", {net, norm}, {.lr = 0.01, .eps = 0.01})
                          : rt.optimizer("opt", {net, norm}, HeavyBall{});
    opt.schedule(tl::cosine({.updates = 90}));
    if (clips_) opt.clip_norm(0.3);
    auto state = torch::zeros({3}, torch::kDouble), result = state.clone();
    double factor = 1;
    const auto step = [&](tl::Step& context, const Batch& batch) {
      if (writes_to_batch_) batch.input.mul_(0.5);
      for (std::uint64_t round = 0; round < std::max<std::uint64_t>(inner_updates_, 1); ++round) {
        const auto output = net(norm(batch.input)).tanh();
        auto loss = factor * (output - batch.target + 0.1 * batch.task).square().mean();
        state.mul_(0.5).add_(output.detach().mean());
        loss = loss + output.mean() * batch.extra.sin().mean();
        for (const auto& [name, tensor] : batch.more)
          loss = loss + output.mean() * tensor.mean() * std::ssize(name);
        context.minimize(opt, loss);
        if (inner_updates_ > 0) context.update(opt);
        context.mean("loss", loss);
        result = (state + loss).detach();
      }
    };
    using Erased = std::function<void(tl::Step&, Batch)>;
    auto trainer = !compiles    ? tl::Trainer<Batch>(rt, step)
                   : is_erased_ ? tl::Trainer<Batch>(rt, Erased(tl::compiled(step)))
                                : tl::Trainer<Batch>(rt, tl::compiled(step));
    auto generator = at::detail::createCPUGenerator(seed_);
    const auto random = [&](c10::IntArrayRef sizes) {
      return torch::randn(sizes, generator, torch::kDouble);
    };
    std::int64_t rows = net->rows + 1;
    std::string key = "a";
    int task = 0;
    Tensors seen;
    const auto actor = compiles && has_actor ? std::make_unique<Actor>() : nullptr;
    trainer.begin(/*epoch_steps=*/1, {.epochs = steps});
    for (std::int64_t i = 0; !trainer.finished(); ++i) {
      const auto change = dice() % rarity_;
      if (change == 0) rows = net->rows + 1 + static_cast<std::int64_t>(dice() % 2);
      if (change == 1) norm->train(!norm->is_training());
      if (change == 2) norm->weight.requires_grad_(!norm->weight.requires_grad());
      if (change == 3) task = 1 - task;
      if (change == 4) key = key == "a" ? "bb" : "a";
      if (changes_a_number && i == change_at_) factor = 2;
      Batch batch{random({rows, net->columns}), random({rows, 1}), {}, task, {{key, random({2})}}};
      batch.extra =
          std::array{random({3}), batch.input, state, result, norm->bias.detach(), norm->bias}.at(
              static_cast<std::size_t>(extra));
      trainer.step(std::move(batch));
      seen.push_back(result.clone());
    }
    const auto losses = trainer.end().series("train/loss");
    if (actor) CHECK(actor->repeats() == 0);
    auto all = weights(*net);
    std::ranges::copy(weights(*norm), std::back_inserter(all));
    all.insert(all.end(), {state, torch::stack(seen), torch::tensor(losses, torch::kDouble)});
    return all;
  }

 private:
  bool one_in(std::uint64_t count) { return dice_() % count == 0; }

  static constexpr std::int64_t steps = 24;

  std::uint64_t seed_;
  std::mt19937_64 dice_;
  std::uint64_t optimizer_ = dice_() % 3, inner_updates_ = dice_() % 3,
                rarity_ = one_in(3) ? 15 : 60;
  std::int64_t change_at_ = 1 + static_cast<std::int64_t>(dice_() % (steps - 1));
  bool clips_ = one_in(2), writes_to_batch_ = one_in(3), is_erased_ = one_in(2);

 public:
  const Extra extra = static_cast<Extra>(dice_() % static_cast<std::uint64_t>(Extra::kinds));
  /// The second breaks a compiled step's contract.
  const bool has_actor = one_in(5), changes_a_number = one_in(8);
};

}  // namespace testing
