#include <thread>
#include <torchloop/distributed.hpp>

#include "tests/driver/driver.hpp"

namespace driver {
namespace {

using Batches = std::vector<tl::Batch>;

struct Weighted {
  Tensor input, target, tokens;
  auto tensors() { return std::tie(input, target, tokens); }
};

/// 50 updates in double precision. `style` is how the gradients come about.
void train_weighted(const Arguments& arguments, const tl::Runtime& rt, std::int64_t name,
                    std::int64_t width) {
  // 71 leaves a last batch of one sample, so that some ranks run a filler.
  const Weighted data{torch::randn({71, 4}, torch::kDouble), torch::randint(3, {71}),
                      torch::randint(5, {71})};
  const tl::Loader train(tl::tensors<Weighted>(data.input, data.target, data.tokens),
                         {.batch_size = 10, .shuffle = true});
  if (rt.rank() > 0) {
    torch::manual_seed(static_cast<std::uint64_t>(rt.rank()));  // rank 0's weights must win
  }
  nn::Sequential model{nn::Linear(4, width), nn::Tanh(), nn::Linear(width, width), nn::Tanh(),
                       nn::Linear(width, 3)};
  model->to(torch::kDouble);
  const auto net = rt.model("net", model);
  const auto style = arguments.text("style");
  const auto opt = rt.optimizer<tl::SGD>("opt", style == "two" ? net->ptr(0) : net.ptr(),
                                         {.lr = 0.05, .momentum = 0.9});
  opt.clip_norm(0.3);
  std::optional<tl::Optimizer> second;
  if (style == "two") {
    second = rt.optimizer<tl::SGD>("second", {net->ptr(2), net->ptr(4)}, {.lr = 0.05});
  }

  tl::Trainer<Weighted> trainer(
      rt, as_asked<Weighted>(arguments, [&](tl::Step& step, const Weighted& batch) {
        const auto count = batch.tokens.sum();
        const auto loss =
            (torch::cross_entropy_loss(net(batch.input), batch.target, {}, at::Reduction::None) *
             batch.tokens)
                .sum() /
            count;
        if (second) step.minimize(*second, loss, {.weight = count, .retain_graph = true});
        step.minimize(opt, loss, {.weight = count});
        if (style == "twice") step.minimize(opt, net(batch.input).square().mean());
        step.mean("loss", loss, count);
      }));
  nlohmann::json results;
  if (style == "own") {
    tl::Accumulator<1> samples;
    trainer.evaluate(train);
    while (opt.updates() < 48) {
      for (const auto& batch : rt.batches(train)) {
        for ([[maybe_unused]] const auto& inner : rt.batches(Batches{{batch.input}})) continue;
        opt.backward(tl::cross_entropy(net(batch.input), batch.target));
        opt.step();
        samples.add(batch.target.numel());
      }
    }
    results["history"] = {{"samples", 0, 0, rt.sum(samples)[0]}};
  } else {
    results["history"] = as_json(trainer.fit(
        train, train, {.updates = 50, .accumulate = 3, .micro_batch = style == "sliced" ? 2 : 0}));
  }
  report(arguments, name, results, *net);
}

void weighted(const Arguments& arguments) {
  const tl::Runtime rt(
      {.device = arguments.text("device", "cpu"), .seed = 0, .group = join(arguments)});
  train_weighted(arguments, rt, rt.rank(), arguments.number("width", 8));
}

double uneven_batches(const tl::Group& group) {
  const tl::Runtime rt({.device = "cpu", .group = group});
  const auto weight = torch::zeros({}, torch::requires_grad());
  const auto opt = rt.optimizer<tl::SGD>("opt", weight, {.lr = 1});
  const auto batch = [](std::int64_t samples, double value) {
    return tl::Batch{torch::full({samples}, value)};
  };
  tl::Trainer trainer(rt, [&](tl::Step& step, const tl::Batch& given) {
    step.minimize(opt, (weight * given.input).mean());
  });
  trainer.fit(rt.rank() == 0 ? Batches{batch(1, 4), batch(1, 10), batch(2, 100)}
                             : Batches{batch(3, 8), batch(1, 30)});
  return weight.item<double>();
}

std::string failure_when(const tl::Group& group, std::int64_t width, double momentum,
                         std::int64_t batch_size) {
  const tl::Runtime rt({.device = "cpu", .group = group});
  const auto net = rt.model("net", nn::Linear(2, width));
  const auto opt =
      rt.optimizer<torch::optim::SGD>("opt", net, torch::optim::SGDOptions(0.1).momentum(momentum));
  try {
    tl::Trainer(rt, tl::supervised(net, opt, tl::mse))
        .fit(tl::Loader(tl::tensors(torch::ones({4, 2}), torch::ones({4, width})),
                        {.batch_size = batch_size}));
  } catch (const tl::Failure& failure) {
    return failure.what();
  }
  return "";
}

/// Small cases for two ranks, each with a known answer.
void cases(const Arguments& arguments) {
  const auto group = join(arguments);
  const auto rank = group.rank();
  nlohmann::json results{{"uneven", uneven_batches(group)},
                         {"other_model", failure_when(group, 2 + rank, 0, 2)},
                         {"other_momentum", failure_when(group, 2, rank == 0 ? 0 : 0.5, 2)},
                         {"other_batch_size", failure_when(group, 2, 0, 2 + rank)}};

  const tl::Runtime rt({.device = "cpu", .seed = 0, .group = group});
  const auto net = rt.model("net", nn::Module());
  const auto one_rank = net->register_parameter("one_rank", torch::ones({}));
  net->register_parameter("no_rank", torch::ones({}));
  auto norm = net->register_module("norm", nn::BatchNorm1d(1));
  const auto opt = rt.optimizer<tl::AdamW>("opt", net, {.lr = 0.1, .weight_decay = 0.5});
  tl::ConfusionMatrix matrix(2);
  tl::Trainer trainer(rt, [&](tl::Step& step, const tl::Batch& batch) {
    if (!step.training()) {
      step.mean("accuracy", tl::accuracy(batch.input, batch.target));
      matrix.add(batch.input, batch.target);
      return;
    }
    results["dropout"] = c10::str(torch::dropout(torch::ones({64}), 0.5, true));
    step.minimize(opt,
                  norm->forward(batch.input).sum() + (rank == 1 ? one_rank : torch::zeros({})));
  });
  const tl::Loader train(tl::tensors(torch::tensor({{1.F}, {3.F}, {10.F}, {50.F}})),
                         {.batch_size = 4});
  const tl::Loader valid(
      tl::tensors(torch::tensor({{1.F, 0.F}}).repeat({5, 1}), torch::tensor({0, 1, 1, 1, 1})),
      {.batch_size = 2});
  results["accuracy"] = trainer.fit(train, valid).last("valid/accuracy");
  for (const auto& [scores, classes] : rt.batches(valid)) matrix.add(scores, classes);
  const auto told = torch::full({3}, rank + 5, torch::kHalf);
  rt.broadcast(told, 1);
  results["collectives"] = {
      rt.sum(static_cast<double>(rank) + 0.5), told.sum().item<double>(),
      rt.sum(torch::tensor({rank, std::int64_t{1} << 60}) + 1)[1].item<std::int64_t>(),
      rt.sum(torch::tensor({true})).item<int>()};
  for (const auto& work : std::initializer_list<std::function<void()>>{
           [&] { rt.sum(torch::ones({rank + 1})); },
           [&] { rt.on_rank_zero([] { throw tl::Failure("on the first"); }); }}) {
    try {
      work();
    } catch (const tl::Failure& failure) {
      results["failures"].push_back(failure.what());
    }
  }
  results["counted"] = rt.sum(matrix).counts().sum().item<int>();
  report(arguments, rank, results, *net);
}

/// Each collective of the transport itself, where rank r has the numbers 10 r, 10 r + 1 and so on.
void collectives(const Arguments& arguments) {
  const auto group = join(arguments);
  const auto& state = tl::detail::Access::state(group);
  const auto device = tl::detail::choose_device(arguments.text("device", "cpu"));
  const auto own_device =
      device.is_cpu()
          ? device
          : torch::Device(device.type(), static_cast<c10::DeviceIndex>(state.place.local_rank));
  const tl::detail::CurrentDevice current(own_device);
  const auto communicator = state.connect(own_device);
  const auto there = at::device(arguments.text("tensors", "cpu")).dtype(torch::kLong);
  const auto numbers = [&] { return torch::arange(group.size(), there) + 10 * group.rank(); };
  const auto sum = numbers(), at_root = numbers(), last = numbers(), own = torch::zeros({1}, there);
  const auto all = torch::zeros({group.size(), group.size()}, there);
  for (const auto& wait :
       {communicator->all_reduce(sum), communicator->reduce(at_root, group.size() - 1),
        communicator->broadcast(last, group.size() - 1), communicator->all_gather(all, numbers()),
        communicator->reduce_scatter(own, numbers().unsqueeze(1))}) {
    wait();
  }
  const auto list = [](const Tensor& tensor) {
    const auto on_host = tensor.cpu();
    const auto* first = on_host.data_ptr<std::int64_t>();
    return std::vector(first, first + tensor.numel());
  };
  report(arguments, group.rank(),
         {{"all_reduce", list(sum)},
          {"reduce", group.rank() + 1 < group.size() ? std::vector<std::int64_t>() : list(at_root)},
          {"broadcast", list(last)},
          {"all_gather", list(all)},
          {"reduce_scatter", list(own)}},
         nn::Module());
}

/// Counts its samples on each process, in a callback's state.
struct SampleCount : tl::Callback {
  void on_update_end(tl::Run& run) override {
    if (run.updates() == stop_at) run.interrupt();
  }
  void save(tl::State& state) const override { samples.save(state); }
  void load(const tl::State& state) override { samples.load(state); }

  tl::Accumulator<1> samples;
  std::int64_t stop_at = 0;
};

/// An epoch over the numbers 0 to 59, with totals of each kind, which stops at the update `at`.
void totals(const Arguments& arguments) {
  const tl::Runtime rt({.device = "cpu", .group = join(arguments)});
  const auto net = rt.model("net", nn::Linear(1, 2));
  const auto opt = rt.optimizer<tl::SGD>("opt", net, {.lr = 0});
  tl::Accumulator<1> numbers, processes;
  tl::ConfusionMatrix matrix(2);
  processes.add(1);
  rt.track("numbers", numbers);
  rt.track("processes", rt.sum(processes));
  rt.track("matrix", matrix);
  const auto count = std::make_shared<SampleCount>();
  count->stop_at = arguments.number("at");
  tl::Trainer trainer(rt, [&](tl::Step& step, const tl::Batch& batch) {
    step.minimize(opt, net(batch.input).mean());
    numbers.add(batch.input);
    matrix.add(net(batch.input), batch.target);
    count->samples.add(step.samples());
  });
  trainer.add(count);
  trainer.add(tl::Checkpointing({.directory = arguments.path("out"), .resume = true}));
  trainer.fit(
      tl::Loader(tl::tensors(torch::arange(60.F).view({-1, 1}), torch::zeros({60}, torch::kLong)),
                 {.batch_size = 6}));
  report(arguments, rt.rank(),
         {rt.sum(numbers)[0], rt.sum(matrix).counts().sum().item<int>(), rt.sum(count->samples)[0],
          processes[0]},
         *net);
}

/// Two fits, of which rank 1 alone stops the first and, at the update `at`, interrupts the second.
void phases(const Arguments& arguments) {
  struct Steering : tl::Callback {
    explicit Steering(std::int64_t update) : at(update) {}
    void on_update_end(tl::Run& run) override {
      if (run.runtime().rank() == 1 && run.updates() == 7) run.stop("rank 1");
      if (run.runtime().rank() == 1 && run.updates() == at) run.interrupt("later");
    }
    void on_epoch_end(tl::Run& run) override {
      if (run.runtime().rank() == 1) run.mean("late", 3);
    }
    std::int64_t at;
  };
  const tl::Runtime rt({.device = "cpu", .seed = 0, .group = join(arguments)});
  const auto data = [](std::int64_t rows) {
    return tl::Loader(tl::tensors(torch::randn({rows, 4}), torch::randint(3, {rows})),
                      {.batch_size = 8, .shuffle = true});
  };
  const auto first = data(40), second = data(24);
  const auto net =
      rt.model("net", nn::Sequential{nn::Linear(4, 8), nn::Dropout(0.2), nn::Linear(8, 3)});
  auto opt = rt.optimizer<tl::Adam>("first", net, {.lr = 0.1});
  tl::Trainer trainer(rt, [&](tl::Step& step, const tl::Batch& batch) {
    tl::supervised(net, opt, tl::cross_entropy)(step, batch);
  });
  trainer.add(Steering(arguments.number("at")));
  trainer.add(tl::WeightAverage({.decay = 0.5}));
  trainer.add(tl::Checkpointing(
      {.directory = arguments.path("out"), .keep = 1, .resume = true, .best = "valid/loss"}));
  nlohmann::json results;
  results["stopped_by"].push_back(trainer.fit(first, first, {.epochs = 9}).stopped_by());
  opt = rt.optimizer<tl::Adam>("second", net, {.lr = 0.01});
  results["stopped_by"].push_back(trainer.fit(second, second, {.epochs = 4}).stopped_by());
  const auto history = trainer.fit(first, second, {.epochs = 5});
  results["stopped_by"].push_back(history.stopped_by());
  results["history"] = as_json(history);
  report(arguments, rt.rank(), results, *net);
}

#ifdef TORCHLOOP_WITH_MPI
/// A host program that owns MPI, and trains another model on each half of its ranks.
void embedded(const Arguments& arguments) {
  MPI_Init(nullptr, nullptr);
  int rank = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm half = MPI_COMM_NULL;
  MPI_Comm_split(MPI_COMM_WORLD, rank % 2, rank, &half);
  const tl::Runtime rt({.device = "cpu", .seed = 0, .group = tl::join(half)});
  train_weighted(arguments, rt, rank, 8 + rank % 2);
  MPI_Comm_free(&half);
  MPI_Finalize();  // with the runtime still alive
}

/// A host at MPI's lowest thread level, and tensors that are larger than one call of MPI may be.
void mpi_limits(const Arguments& arguments) {
  MPI_Init(nullptr, nullptr);
  const auto group = tl::join(MPI_COMM_WORLD);
  tl::detail::MpiCommunicator communicator(MPI_COMM_WORLD, {}, /*most=*/5);
  const auto numbers = torch::arange(7 * group.size()).view({-1, 7}) + 100 * group.rank();
  const auto all = torch::zeros_like(numbers), own = torch::zeros_like(numbers[0]);
  communicator.all_gather(all, numbers[0])();
  communicator.reduce_scatter(own, numbers)();
  const auto list = [](const Tensor& tensor) {
    return std::vector(tensor.data_ptr<std::int64_t>(),
                       tensor.data_ptr<std::int64_t>() + tensor.numel());
  };
  nlohmann::json results{{"all_gather", list(all)}, {"reduce_scatter", list(own)}};
  const auto attempt = [&](const char* name, const std::function<void()>& work) {
    try {
      work();
    } catch (const tl::Failure& failure) {
      results[name] = failure.what();
    }
  };
  std::thread([&] { attempt("other_thread", [&] { communicator.all_reduce(own)(); }); }).join();
  attempt("accelerator",
          [&] { const tl::Runtime rt({.device = simulated::device(), .group = group}); });
  report(arguments, group.rank(), results, nn::Module());
  MPI_Finalize();
}
#endif

}  // namespace

Commands group_commands() {
  Commands commands{{"weighted", weighted},
                    {"cases", cases},
                    {"collectives", collectives},
                    {"totals", totals},
                    {"phases", phases}};
#ifdef TORCHLOOP_WITH_MPI
  commands["embedded"] = embedded;
  commands["mpi_limits"] = mpi_limits;
#endif
  return commands;
}

}  // namespace driver
