// How batches that are split among processes count.

#include "tests/driver/driver.hpp"
#include "tests/support/random_loss.hpp"
#include "tests/support/recompute.hpp"

namespace driver {
namespace {

using Rows = tl::Loader<tl::TensorSource<tl::Batch>>;

/// Each seed's distance from one plain pass. With odd seeds, each process has batches of its own.
void random_losses(const Arguments& arguments) {
  const auto group = join(arguments);
  std::vector<double> errors;
  for (unsigned seed = 0; seed < 70; ++seed) {
    const bool own_batches = seed % 2 == 1;
    testing::RandomLoss problem(seed, !own_batches);
    const tl::Runtime rt({.device = arguments.text("device", "cpu"), .group = group});
    tl::Trainer trainer(rt, problem.step(rt));
    const tl::FitOptions options{.accumulate = 4, .micro_batch = problem.draw(0, 2)};
    std::vector<tl::Batch> own;
    std::vector<Tensor> inputs, targets;
    for (const auto& batch : problem.batches) {
      if (std::ssize(inputs) % rt.size() == rt.rank()) own.push_back(batch);
      inputs.push_back(batch.input);
      targets.push_back(batch.target);
    }
    errors.push_back(problem.error(
        own_batches ? trainer.fit(own, options)
                    : trainer.fit(Rows(tl::tensors(torch::cat(inputs), torch::cat(targets)),
                                       {.batch_size = inputs[0].size(0)}),
                                  options)));
  }
  report(arguments, group.rank(), errors, nn::Module());
}

/// One weight under SGD at rate 1, which ends as minus the sum of the updates' mean inputs.
struct Summing {
  explicit Summing(const tl::Group& group, tl::Precision precision = tl::Precision::fp32)
      : rt({.device = "cpu", .precision = precision, .group = group}) {}

  Tensor loss(const tl::Batch& batch) const { return (weight * batch.input).mean(); }
  void update(const tl::Batch& batch, const tl::BackwardOptions& options = {}) const {
    opt.backward(loss(batch), options);
    opt.step();
  }
  void fit(const Rows& data) const {
    tl::Trainer(rt, [this](tl::Step& step, const tl::Batch& batch) {
      step.minimize(opt, loss(batch));
    }).fit(data);
  }

  tl::Runtime rt;
  tl::Model<nn::Module> net = rt.model("net", nn::Module());
  Tensor weight = net->register_parameter("weight", torch::zeros({}));
  tl::Optimizer opt = rt.optimizer<tl::SGD>("opt", weight, {.lr = 1});
};

/// The numbers 0, 3, 6 and so on.
Rows multiples(std::int64_t count, std::int64_t batch_size) {
  return Rows(tl::tensors(torch::arange(count).to(torch::kFloat) * 3), {.batch_size = batch_size});
}

struct OwnSamples {
  static std::int64_t size() { return 4; }
  tl::Batch get(std::int64_t index, torch::Generator&) const {
    return {torch::full({}, index + 4 * rank, torch::kFloat)};
  }
  std::int64_t rank;
};

/// Inputs of 1, with noise on the targets. With `apart`, the inputs differ between ranks.
struct Noisy {
  static std::int64_t size() { return 4; }
  tl::Batch get(std::int64_t, torch::Generator&) const {
    return {torch::full({}, 1 + apart, torch::kFloat), torch::rand({})};
  }
  std::int64_t apart;
};

/// Four samples of 1. On rank 1, its own chance spoils the first few that are read.
struct SpoiltAtFirst {
  static std::int64_t size() { return 4; }
  tl::Batch get(std::int64_t, torch::Generator&) const {
    return {torch::ones({}), torch::full({}, rank == 1 && ++*readings <= 5 ? 1. : 0.)};
  }
  std::int64_t rank;
  std::shared_ptr<int> readings = std::make_shared<int>(0);
};

std::vector<tl::Batch> collected(const Summing& run, const Rows& data) {
  std::vector<tl::Batch> all;
  for (const auto& batch : run.rt.batches(data)) all.push_back(batch);
  return all;
}

void interleave(const Summing& run, const Rows& first, const Rows& second, bool read_both_first) {
  auto a = run.rt.batches(first).begin();
  if (!read_both_first) run.update(*a);
  for (auto b = run.rt.batches(second).begin();;) {
    if (read_both_first) run.update(*a);
    run.update(*b);
    if (++a == std::default_sentinel) return;
    if (!read_both_first) run.update(*a);
    ++b;
  }
}

double distance_from_plain_recompute(const tl::Group& group, bool also_plain) {
  const auto fresh = [&] {
    return torch::manual_seed(0), std::make_shared<testing::Recomputing>(also_plain);
  };
  const auto plain = fresh();
  const auto input = torch::randn({7, 4}, torch::kDouble), target = torch::randint(3, {7});
  torch::cross_entropy_loss(plain->forward(input), target).backward();
  const tl::Runtime rt({.device = "cpu", .group = group});
  const auto net = rt.model("net", fresh());
  tl::Trainer(rt,
              tl::supervised(net, rt.optimizer<tl::SGD>("opt", net, {.lr = 1}), tl::cross_entropy))
      .fit(Rows(tl::tensors(input, target), {.batch_size = 7}));
  return (net->block->weight - plain->block->weight + plain->block->weight.grad())
      .abs()
      .max()
      .item<double>();
}

void fit_batch_norm(const tl::Group& group, std::int64_t samples, const tl::FitOptions& options) {
  const tl::Runtime rt({.device = "cpu", .seed = 0, .group = group});
  const auto net = rt.model("net", nn::BatchNorm1d(2));
  tl::Trainer(rt, tl::supervised(net, rt.optimizer<tl::SGD>("opt", net), tl::mse))
      .fit(Rows(tl::tensors(torch::randn({samples, 2}), torch::randn({samples, 2})),
                {.batch_size = 8}),
           options);
}

/// Whether `supervised` gives the bits of a step that counts rows, where all rows count alike.
bool keeps_its_bits(const tl::Group& group) {
  const auto train = [&](bool by_rows) {
    const tl::Runtime rt({.device = "cpu", .seed = 0, .group = group});
    const auto net = rt.model("net", nn::Linear(4, 7));
    const auto opt = rt.optimizer<tl::SGD>("opt", net, {.lr = 0.3});
    const auto history =
        tl::Trainer(rt,
                    [&](tl::Step& step, const tl::Batch& batch) {
                      if (!by_rows) return tl::supervised(net, opt, tl::mse)(step, batch);
                      const auto loss = tl::mse(net(batch.input), batch.target);
                      step.minimize(opt, loss);
                      step.mean("loss", loss);
                    })
            .fit(Rows(tl::tensors(torch::randn({40, 4}), torch::randn({40, 7})), {.batch_size = 5}),
                 {.accumulate = 2});
    return std::pair(history, net->weight);
  };
  const auto found = train(false), expected = train(true);
  return found.first == expected.first && found.second.equal(expected.second);
}

/// Sequences of another length in each batch. A run is interrupted at the update `at`.
Tensor weight_after_lengths(const tl::Group& group, const std::filesystem::path& folder,
                            std::int64_t at) {
  struct Interrupting : tl::Callback {
    explicit Interrupting(std::int64_t given) : update(given) {}
    void on_update_end(tl::Run& run) override {
      if (run.updates() == update) run.interrupt();
    }
    std::int64_t update;
  };
  const tl::Runtime rt({.device = "cpu", .seed = 0, .group = group});
  const auto net = rt.model("net", nn::Linear(4, 8));
  std::vector<tl::Batch> batches;
  for (const std::int64_t length : {3, 7, 11, 5, 13, 2}) {
    batches.push_back(
        {torch::randn({2, length + rt.rank(), 4}), torch::randn({2, length + rt.rank(), 8})});
  }
  tl::Trainer trainer(rt,
                      tl::supervised(net, rt.optimizer<tl::SGD>("opt", net, {.lr = 0.9}), tl::mse));
  trainer.add(Interrupting(at));
  trainer.add(tl::Checkpointing({.directory = folder, .resume = true}));
  trainer.fit(batches, {.epochs = 1});
  return net->weight;
}

/// Cases for two ranks. Each leaves its weight, or its failure.
void shares(const Arguments& arguments) {
  const auto group = join(arguments);
  const auto rank = group.rank();
  nlohmann::json results;
  const auto attempt = [&](const char* name, const std::function<void(const Summing&)>& work,
                           tl::Precision precision = tl::Precision::fp32) {
    try {
      const Summing run(group, precision);
      work(run);
      results[name] = run.weight.item<double>();
    } catch (const tl::Failure& failure) {
      results[name] = failure.what();
    }
  };
  attempt("collected_alike", [](const Summing& run) {
    for (const auto& batch : collected(run, multiples(6, 3))) run.update(batch);
  });
  attempt("collected_unlike", [](const Summing& run) {
    for (const auto& batch : collected(run, multiples(7, 4))) run.update(batch);
  });
  attempt("collected_with_weights", [](const Summing& run) {
    for (const auto& batch : collected(run, multiples(5, 4)))
      run.update(batch, {.weight = batch.input.size(0)});
  });
  attempt("beside_a_collected_set", [](const Summing& run) {
    const auto valid = collected(run, multiples(7, 4));
    for (const auto& batch : run.rt.batches(multiples(5, 3))) run.update(batch);
  });
  for (const auto& [name, samples] : {std::pair{"ahead_alike", 9}, {"ahead_unlike", 8}}) {
    attempt(name, [count = samples](const Summing& run) {
      tl::Batch held;
      for (const auto& batch : run.rt.batches(multiples(count, 3))) {
        if (held.input.defined()) run.update(held);
        held = batch;
      }
      run.update(held);
    });
  }
  for (const bool alike : {true, false}) {
    attempt(alike ? "own_batches_alike" : "own_batches_ahead", [&](const Summing& run) {
      const auto own = [&](std::int64_t rows) {
        return tl::Batch{torch::full({rows}, rank + 1, torch::kFloat)};
      };
      const std::vector batches{own(1 + rank), own(alike ? 2 + 2 * rank : 2 - rank)};
      tl::Batch held;
      for (const auto& batch : run.rt.batches(batches)) {
        if (held.input.defined()) run.update(held);
        held = batch;
      }
      run.update(held);
    });
  }
  attempt("copies_afterwards", [](const Summing& run) {
    tl::Batch copy;
    for (const auto& batch : run.rt.batches(multiples(3, 3))) copy = {batch.input + 0};
    run.update(copy);
  });
  attempt("summed_lambda", [](const Summing& run) {
    const auto net = run.rt.model("linear", nn::Linear(1, 1));
    const auto summed = [](const Tensor& output, const Tensor& target) {
      return (output - target).square().sum();
    };
    tl::Trainer(run.rt, tl::supervised(net, run.rt.optimizer<tl::SGD>("own", net), summed))
        .fit(Rows(tl::tensors(torch::ones({3, 1}), torch::full({3, 1}, 9.)),
                  {.batch_size = 3}));  // only rank 0 has two rows
  });
  attempt("nan_on_one", [](const Summing& run) {
    run.opt.clip_norm(100);
    run.fit(Rows(tl::tensors(torch::tensor({1.F, NAN, 2.F, 4.F})), {.batch_size = 2}));
  });
  attempt("nested", [](const Summing& run) {
    for (const auto& outer : run.rt.batches(multiples(6, 3))) {
      for (const auto& inner : run.rt.batches(multiples(2, 2))) run.update(inner);
      run.update(outer);
    }
  });
  attempt("in_turn",
          [](const Summing& run) { interleave(run, multiples(6, 3), multiples(4, 2), false); });
  attempt("interleaved_alike",
          [](const Summing& run) { interleave(run, multiples(6, 3), multiples(6, 3), true); });
  attempt("interleaved_unlike",
          [](const Summing& run) { interleave(run, multiples(6, 3), multiples(4, 2), true); });
  attempt("not_sharded", [&](const Summing& run) {
    run.fit(Rows(tl::tensors(rank == 0 ? torch::tensor({1.F, 2.F, 30.F, 40.F, 500.F})
                                       : torch::tensor({6.F})),
                 {.batch_size = 2, .shard = false}));
  });
  const auto own_data = [&](float apart) {
    return Rows(tl::tensors(torch::tensor({1.F, 3.F + apart * static_cast<float>(rank)})),
                {.batch_size = 2});
  };
  attempt("rounded_apart", [&](const Summing& run) { run.fit(own_data(3e-7F)); });
  attempt("other_data", [&](const Summing& run) { run.fit(own_data(1)); });
  attempt("other_pressures", [&](const Summing& run) {
    run.fit(Rows(tl::tensors(torch::tensor({1.F, 3.F * static_cast<float>(rank)}) + 101325)));
  });
  attempt("made_anew_on_one", [&](const Summing& run) {
    const auto data = own_data(0);
    run.fit(data);
    run.fit(rank == 1 ? own_data(0) : data);
  });
  attempt("apart_by_chance", [&](const Summing& run) {
    const tl::Loader data(SpoiltAtFirst{rank}, {.batch_size = 4});
    for (const auto& batch : run.rt.batches(data)) run.update(batch);
  });
  for (const auto& [name, apart] : {std::pair{"noisy", 0}, std::pair{"other_and_noisy", 1}}) {
    attempt(name, [&, own = apart * rank](const Summing& run) {
      torch::manual_seed(static_cast<std::uint64_t>(rank));
      const tl::Loader data(Noisy{own}, {.batch_size = 4});
      for (const auto& batch : run.rt.batches(data)) run.update(batch);
    });
  }
  attempt("other_data_in_own_loop", [&](const Summing& run) { collected(run, own_data(1)); });
  attempt("other_size_in_own_loop",
          [&](const Summing& run) { collected(run, multiples(4 + rank, 2)); });
  attempt("other_samples", [&](const Summing& run) {
    const tl::Loader data(OwnSamples{rank});
    for (const auto& batch : run.rt.batches(data)) run.update(batch);
  });
  attempt(
      "fp16_overflow_on_one",
      [](const Summing& run) {
        run.fit(Rows(tl::tensors(torch::tensor({1.F, 3e38F, 2.F, 4.F})), {.batch_size = 2}));
      },
      tl::Precision::fp16);
  attempt("resized_buffer", [&](const Summing& run) {
    const auto cache = run.net->register_buffer("cache", torch::zeros({2}));
    run.update({torch::ones({1})});
    cache.resize_({2 + 1000 * rank});
    run.update({torch::ones({1})});
  });
  attempt("expanded_buffer", [&](const Summing& run) {
    const auto row =
        run.net->register_buffer("row", torch::full({1}, rank + 5, torch::kFloat).expand({3}));
    run.update({row});
  });
  attempt("batch_norm_share", [&](const Summing&) { fit_batch_norm(group, 11, {}); });
  attempt("batch_norm_slice",
          [&](const Summing&) { fit_batch_norm(group, 7, {.micro_batch = 2}); });
  results["recompute"] = {distance_from_plain_recompute(group, false),
                          distance_from_plain_recompute(group, true)};
  const auto out = arguments.path("out");
  weight_after_lengths(group, out / "broken", 2);
  const auto resumed = weight_after_lengths(group, out / "broken", 0);
  results["lengths_resume"] = resumed.equal(weight_after_lengths(group, out / "whole", 0));
  results["keeps_its_bits"] = keeps_its_bits(group);
  report(arguments, rank, results, nn::Module());
}

}  // namespace

Commands share_commands() { return {{"random_losses", random_losses}, {"shares", shares}}; }

}  // namespace driver
