// A program written for release 0.1. It uses what the docs of that release showed.
//
//   release_0_1 DATA SCRATCH   uses every public name, and resumes the checkpoints in DATA

#include <torch/torch.h>

#include <chrono>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <iterator>
#include <random>
#include <sstream>
#include <torchloop/accumulator.hpp>
#include <torchloop/captured.hpp>
#include <torchloop/device_guard.hpp>
#include <torchloop/distributed.hpp>
#include <torchloop/script.hpp>
#include <torchloop/torchloop.hpp>
#include <torchloop/trainer.hpp>

namespace release_0_1 {

namespace fs = std::filesystem;
namespace nn = torch::nn;
namespace tl = torchloop;
using torch::Tensor;

void expect(bool holds, const std::string& what) {
  if (!holds) throw std::logic_error("release 0.1 is broken: " + what);
}

bool near(double a, double b) { return std::abs(a - b) <= 1e-10; }

/// Uniform doubles, which are the same bits on every processor.
Tensor uniform(c10::IntArrayRef shape) { return torch::rand(shape, torch::kDouble) - 0.5; }

nn::Sequential network() {
  nn::Sequential net{nn::Linear(4, 6), nn::BatchNorm1d(6), nn::Tanh(), nn::Linear(6, 3)};
  net->to(torch::kDouble);
  for (const auto& parameter : net->parameters())
    parameter.detach().copy_(uniform(parameter.sizes()));
  return net;
}

tl::Batch labelled(std::int64_t rows) {
  const auto input = uniform({rows, 4});
  return {.input = input, .target = (input + uniform({rows, 4})).slice(1, 0, 3).argmax(1)};
}

/// Overrides every hook, and has state.
struct Counting : tl::Callback {
  void on_setup(tl::Run&) override { hooks += 'S'; }
  void on_fit_begin(tl::Run&) override { hooks += 'F'; }
  void on_epoch_begin(tl::Run&) override { hooks += 'E'; }
  void on_batch_end(tl::Run&) override { hooks += 'b'; }
  void on_update_end(tl::Run& run) override {
    hooks += 'u';
    run.mean("count", ++count);
  }
  void on_evaluation_begin(tl::Run&) override { hooks += '('; }
  void on_validation_end(tl::Run&) override { hooks += 'v'; }
  void on_evaluation_end(tl::Run&) override { hooks += ')'; }
  void on_epoch_end(tl::Run&) override { hooks += 'e'; }
  void before_save(tl::Run&) override { hooks += '?'; }
  void on_save(tl::Run&) override { hooks += 's'; }
  void on_fit_end(tl::Run&) override { hooks += 'f'; }
  void on_fit_abort(tl::Run&) noexcept override { aborted = true; }
  void save(tl::State& state) const override { state.set("count", count); }
  void load(const tl::State& state) override { count = state.get<int>("count"); }

  std::string hooks;
  int count = 0;
  bool aborted = false;
};

struct Outcome {
  tl::State values;
  int steps = 0;
};

/// A run with every callback that has state. An epoch has three updates.
Outcome long_run(const fs::path& folder, bool two_fits) {
  const tl::Runtime rt({.device = "cpu", .seed = 3});
  const auto [x, y] = labelled(44);
  const auto [vx, vy] = labelled(20);
  const tl::Loader train(tl::tensors(x, y), {.batch_size = 8, .shuffle = true, .seed = 5});
  const tl::Loader valid(tl::tensors(vx, vy), {.batch_size = 16});
  const auto net = rt.model("net", network());
  const auto opt = rt.optimizer<tl::AdamW>("opt", net, {.lr = 0.3, .eps = 1e-3});
  opt.schedule(tl::warmup(3, tl::cosine({.updates = 60})));
  tl::Accumulator<1> seen;
  rt.track("seen", seen);

  Outcome outcome;
  tl::Trainer trainer(rt, [&](tl::Step& step, const tl::Batch& batch) {
    const auto noise = step.training() ? 0.1 : 0;
    const auto loss =
        tl::cross_entropy(net(batch.input + noise * uniform(batch.input.sizes())), batch.target);
    step.minimize(opt, loss);
    step.mean("loss", loss);
    if (!step.training()) return;
    seen.add(batch.target.sum());
    ++outcome.steps;
  });
  trainer.add(tl::Checkpointing({.directory = folder,
                                 .every_updates = 1,
                                 .keep = 99,
                                 .resume = true,
                                 .best = "valid/loss",
                                 .goal = tl::Goal::minimize}));
  const auto& stopping =
      trainer.add(tl::EarlyStopping({.patience = 20, .restore_best = !two_fits}));
  trainer.add(tl::ReduceOnPlateau(opt, {.patience = 2, .min_delta = 0.05, .factor = 0.5}));
  const auto& average = trainer.add(tl::WeightAverage({.decay = 0.6}));
  trainer.add(Counting());
  if (two_fits) trainer.fit(train, valid, {.epochs = 2, .accumulate = 2});
  const auto history = trainer.fit(train, valid, {.epochs = 10, .accumulate = 2});

  const auto keep_weights = [&](const std::string& name) {
    outcome.values.set(name, nn::utils::parameters_to_vector(net->parameters()).detach());
  };
  keep_weights("weights");
  average.apply();
  keep_weights("average");
  outcome.values.set("variance", net->named_buffers()["1.running_var"]);
  outcome.values.set("numbers", std::vector{opt.lr(), stopping.best(), seen[0]});
  for (const auto& name : history.names()) outcome.values.set(name, history.series(name));
  return outcome;
}

std::vector<double> flattened(const tl::State& state) {
  std::vector<double> all;
  for (const auto& entry : state.tensors()) {
    for (const double value : state.get<std::vector<double>>(entry.first)) all.push_back(value);
  }
  return all;
}

constexpr std::string_view kept = "checkpoint-00000014.safetensors";  // inside the fifth epoch

/// The same run as a plain loop. Up to `last_old_update` it averages as release 0.1 did: the
/// parameters alone, with no warm-up.
tl::State plain_run(bool restores_best, int last_old_update) {
  torch::manual_seed(3);
  const auto [x, y] = labelled(44);
  const auto [vx, vy] = labelled(20);
  auto net = network();
  torch::optim::AdamW adam(net->parameters(), torch::optim::AdamWOptions(0.3).eps(1e-3));
  auto live = net->parameters();
  const auto parameters = live.size();
  live.insert(live.end(),
              {net->named_buffers()["1.running_mean"], net->named_buffers()["1.running_var"]});
  const auto copies = [&] {
    std::vector<Tensor> all;
    all.reserve(live.size());
    for (const auto& tensor : live) all.push_back(tensor.detach().clone());
    return all;
  };
  const auto put = [&](const std::vector<Tensor>& values, std::size_t count) {
    for (std::size_t i = 0; i < count; ++i) live[i].detach().copy_(values[i]);
  };

  std::vector<Tensor> average, best;
  std::map<std::string, std::vector<double>> series;
  double scale = 1, lowest = INFINITY, plateau = INFINITY;
  int update = 0, waited = 0;
  const auto rate = [&] {
    return 0.3 * scale *
           (update < 3 ? (update + 1) / 3. : (1 + std::cos(M_PI * (update - 3) / 60)) / 2);
  };
  const auto averaged = [&] { return update > last_old_update ? live.size() : parameters; };
  for (int epoch = 0; epoch < 10; ++epoch) {
    double total = 0;
    int batches = 0;
    for (const auto& [input, target] :
         tl::Loader(tl::tensors(x, y), {.batch_size = 8, .shuffle = true, .seed = 5})
             .epoch(epoch)) {
      const auto summed =
          torch::cross_entropy_loss(net->forward(input + 0.1 * uniform(input.sizes())), target) *
          input.size(0);
      total += summed.item<double>();
      (summed / (batches < 4 ? 16 : 12)).backward();
      if (++batches % 2 == 1) continue;
      adam.param_groups()[0].options().set_lr(rate());
      adam.step();
      adam.zero_grad();
      const auto now = copies();
      if (++update == 1) average = now;
      const double decay = update > last_old_update ? std::min(0.6, update / (update + 9.)) : 0.6;
      for (std::size_t i = 0; i < now.size(); ++i)
        average[i] = i < averaged() ? now[i].lerp(average[i], decay) : now[i];
    }
    const auto trained = copies();
    put(average, averaged());
    net->eval();
    for (const auto& part : vx.split(16))
      uniform(part.sizes());  // the step draws in validation too
    const auto loss = torch::cross_entropy_loss(net->forward(vx), vy).item<double>();
    net->train();
    if (loss < lowest) best = copies();
    lowest = std::min(lowest, loss);
    put(trained, live.size());
    if (plateau - loss > 0.05) {
      plateau = loss;
      waited = 0;
    } else if (++waited == 2) {
      scale /= 2;
      waited = 0;
    }
    series["train/loss"].push_back(total / 44);
    series["train/count"].push_back(update - 1);
    series["valid/loss"].push_back(loss);
  }

  tl::State values;
  if (restores_best) put(best, live.size());
  values.set("weights", nn::utils::parameters_to_vector(net->parameters()).detach());
  put(average, averaged());
  values.set("average", nn::utils::parameters_to_vector(net->parameters()).detach());
  values.set("variance", live.back());
  values.set("numbers", std::vector{rate(), lowest, 10 * y.sum().item<double>()});
  for (const auto& [name, list] : series) values.set(name, list);
  return values;
}

void resume(const fs::path& data, const fs::path& scratch, const std::string& name) {
  fs::create_directories(scratch / name);
  fs::copy(data / (name + ".safetensors"), scratch / name / kept);
  const auto outcome = long_run(scratch / name, name == "two_fits");
  expect(outcome.steps == 2 * (30 - 14), name + " does not go on from its checkpoint");
  expect(std::ranges::equal(flattened(outcome.values), flattened(plain_run(name == "one_fit", 14)),
                            near),
         name + " ends with other values");
  // What release 0.1 itself ended with.
  std::ifstream file(data / (name + ".txt"));
  const std::vector<double> recorded(std::istream_iterator<double>(file), {});
  expect(std::ranges::equal(flattened(plain_run(name == "one_fit", 30)), recorded, near),
         "the plain loop is not that of " + name);
}

struct Pair {
  Tensor left, right;
  auto tensors() { return std::tie(left, right); }
};

struct Squares {
  std::int64_t size() const { return 5; }
  Pair get(std::int64_t index, torch::Generator&) const {
    return {torch::tensor(index), torch::tensor(index * index)};
  }
};

static_assert(tl::BatchLike<Pair> && tl::SampleSource<Squares> && !tl::BatchLike<int>);
static_assert(std::derived_from<tl::Failure, std::runtime_error>);

void use_data() {
  const tl::Loader<Squares> squares(std::make_shared<Squares>(),
                                    tl::LoaderOptions{2, false, true, 1, 0, true});
  static_assert(std::same_as<tl::Loader<Squares>::value_type, Pair>);
  expect(squares.size() == 2 && squares.samples() == 5, "Loader's sizes");
  expect((*squares.epoch(3).begin()).right.sum().item<int>() == 1, "Loader::epoch");
  tl::State place;
  auto first = squares.begin();
  squares.save(place);
  expect(first != squares.end() && first->left.numel() == 2, "Loader::begin");
  squares.load(place);
  expect(squares.begin()->right.sum().item<int>() == 4 + 9, "Loader::load");

  const tl::TensorSource<Pair> source(Pair{torch::arange(3), torch::arange(3) * 2});
  expect(source.size() == 3 && source.get(2, {}).right.item<int>() == 4, "TensorSource");
  expect(tl::tensors<Pair>(torch::ones({2}), torch::ones({2})).size() == 2, "tensors");
  expect(std::get<1>(tl::Batch{{}, torch::ones({1})}.tensors()).defined(), "Batch::tensors");

  tl::State state;
  state.set("text", "a");
  state.set("inner", place);
  expect(state.get<std::string>("text") == "a" && state.contains("inner") &&
             state.get("text").numel() == 1 && !state.get<tl::State>("inner").tensors().empty(),
         "State");
}

void use_metrics(const tl::Runtime& rt) {
  const auto scores = torch::tensor({{2., 0.}, {2., 0.}}, torch::kDouble);
  const auto classes = torch::tensor({0, 1});
  const auto read = [](const Tensor& tensor) { return tensor.item<double>(); };
  expect(near(read(tl::cross_entropy(scores, classes)), std::log(1 + std::exp(2)) - 1), "loss");
  expect(read(tl::mse(scores, scores * 0)) == 2 && read(tl::mae(scores, scores * 0)) == 1,
         "errors");
  expect(read(tl::accuracy(scores, classes)) == 0.5 && read(tl::top_k(2)(scores, classes)) == 1 &&
             read(tl::named("hits", tl::accuracy)(scores, classes)) == 0.5,
         "accuracies");

  tl::State state;
  tl::ConfusionMatrix matrix(2);
  matrix.add(scores, classes);
  matrix.save(state);
  matrix.reset();
  matrix.load(state);
  expect(read(rt.sum(matrix).counts().sum()) == 2 && read(matrix.precision()[0]) == 0.5 &&
             read(matrix.recall()[0]) == 1 && near(read(matrix.f1()[0]), 2. / 3),
         "ConfusionMatrix");
  tl::Accumulator<2> totals;
  totals.add(scores, 3);
  totals.save(state);
  totals.reset();
  totals.load(state);
  expect(rt.sum(totals)[0] == 4 && totals[1] == 3, "Accumulator");
}

void use_schedules() {
  const tl::Schedule flat = tl::constant();
  expect(flat(9) == 1 && tl::warmup(2)(0) == 0.5, "constant and warmup");
  expect(tl::linear(tl::DecayOptions{4, 0.5})(2) == 0.75, "linear");
  expect(near(tl::cosine({.updates = 4, .floor = 0})(2), 0.5), "cosine");
  expect(tl::step_decay(tl::StepDecayOptions{.every = 2, .factor = 0.5})(4) == 0.25, "step_decay");
  const tl::OneCycleOptions cycle{.updates = 10, .rise = 0.3, .start = 0.25, .floor = 0};
  expect(near(tl::one_cycle(cycle)(0), 0.25), "one_cycle");
}

void use_optimizers_alone() {
  const auto weight = torch::zeros({1}, torch::dtype(torch::kDouble).requires_grad(true));
  const std::vector<torch::optim::OptimizerParamGroup> groups{std::vector{weight}};
  const tl::SGD::Options plain{
      .lr = 1, .momentum = 0, .dampening = 0, .weight_decay = 0, .nesterov = false};
  tl::SGD first({weight}, tl::SGDOptions{plain}), second(groups, plain);
  tl::Adam third(
      {weight},
      tl::AdamOptions{.lr = 1, .betas = {0.9, 0.9}, .eps = 0, .weight_decay = 0, .amsgrad = true});
  tl::AdamW fourth(
      groups, tl::AdamWOptions{
                  .lr = 1, .betas = {0.9, 0.9}, .eps = 0, .weight_decay = 0, .amsgrad = false});
  for (auto* optimizer :
       std::initializer_list<torch::optim::Optimizer*>{&first, &second, &third, &fourth}) {
    optimizer->zero_grad();
    weight.sum().backward();
    optimizer->step();
  }
  expect(near(weight.item<double>(), -4), "the optimizers");
}

void use_own_loop(const fs::path& scratch) {
  const tl::Group group = tl::join(tl::JoinOptions{.timeout = std::chrono::seconds(5)});
  expect(group.rank() == 0 && group.size() == tl::alone().size(), "Group");
#ifdef TORCHLOOP_WITH_MPI
  static_assert(requires { tl::join(MPI_COMM_WORLD, {}); });
#endif
  const tl::Runtime rt(tl::RuntimeOptions{
      .device = torch::kCPU, .precision = tl::Precision::fp32, .seed = 1, .group = group});
  std::ostringstream names;
  names << rt.precision() << tl::Precision::bf16 << tl::Precision::fp16;
  expect(names.str() == "fp32bf16fp16" && rt.device() == tl::devices().front() && rt.rank() == 0 &&
             rt.size() == 1 && rt.describe().starts_with("cpu"),
         "Runtime");
  use_metrics(rt);

  const tl::Model<nn::SequentialImpl> net =
      rt.model("net", network(), tl::ModelOptions{.channels_last = false});
  const auto all = net->parameters();
  const tl::ParameterGroup head(net->ptr(3),
                                tl::ParameterGroupOptions{.lr = 0.5, .weight_decay = 0});
  expect(head.parameters().size() == 2 && head.options().lr == 0.5, "ParameterGroup");
  const tl::Optimizer opt = rt.optimizer<tl::SGD>(
      "opt", {head, tl::ParameterGroup(all[0]), tl::ParameterGroup({all[1], all[2]})},
      {.lr = 0.25});
  rt.optimizer<torch::optim::RMSprop>("stock", all[3], torch::optim::RMSpropOptions(0.1));
  rt.optimizer("existing", std::make_shared<torch::optim::SGD>(std::vector{all[3]}, 0.1));
  opt.scale_lr(0.5);
  opt.clip_norm(10);
  opt.clip_value(10);
  int count = 0;
  const auto shared = std::make_shared<tl::Accumulator<1>>();
  rt.track("count", count);
  rt.track("shared", shared);
  for (const auto& [input, target] : rt.batches(std::vector{labelled(8), labelled(8)})) {
    const auto scope = rt.autocast();
    const auto loss = tl::cross_entropy(net(input), target);
    opt.backward(loss, tl::BackwardOptions{.weight = target.numel(), .retain_graph = true});
    opt.backward(loss, {.weight = torch::ones({})});
    opt.step();
    ++count;
  }
  rt.synchronize();
  expect(opt.updates() == 2 && opt.lr() == 0.25 && opt.lr(1) == 0.125 &&
             opt->param_groups().size() == 3 && (*opt).param_groups().size() == 3,
         "Optimizer");
  rt.save(scratch / "own.safetensors");
  count = 0;
  rt.load(scratch / "own.safetensors");
  expect(count == 2, "track");
  {
    const auto scope = rt.evaluating();
    expect(!(*net).is_training() && !net.ptr()->is_training(), "evaluating");
  }

  auto other = network();
  tl::save_weights(net, scratch / "weights.pt");
  tl::load_weights(
      other, scratch / "weights.pt",
      tl::LoadOptions{.skip = {"3."}, .rename = [](const std::string& key) { return key; }});
  expect(other->parameters()[0].equal(all[0]) && !other->parameters()[4].equal(all[4]), "weights");
  tl::copy_weights(net, other);
  expect(other->parameters()[4].equal(all[4]) && tl::summary(net) == tl::summary(other), "copies");

  tl::DeviceGuard guard("cpu", other);
  expect(guard(labelled(1)).input.device() == guard.device(), "DeviceGuard");
  guard.restore();
  guard.release();

  torch::jit::Module script("Twice");
  script.register_attribute("training", c10::BoolType::get(), true);
  script.define("def forward(self, x):\n  return x * 2\n");
  tl::ScriptModule wrapped(script);
  expect(wrapped.forward(torch::ones({})).item<int>() == 2 && wrapped.script().is_training() &&
             rt.model("script", script)(torch::ones({})).item<int>() == 2,
         "ScriptModule");
}

struct Asking : tl::Callback {
  void on_update_end(tl::Run& run) override {
    if (run.updates() < 3) return;
    expect(run.epochs() == 1 && run.batches() == 3 && run.samples() == 24 &&
               run.epoch_batches() == 1 && run.epoch_size() == 2 && run.validates() &&
               run.options().epochs == 5 && run.runtime().size() == 1 &&
               run.means().contains("train/loss") && !run.history().records().empty(),
           "Run");
    run.save();
    run.stop("Asking");
    run.stop();
  }
  void before_save(tl::Run& run) override {
    if (run.updates() == 3) run.abandon_save();
  }
};

void use_trainer(const fs::path& scratch) {
  const tl::Runtime rt({.device = "cpu", .seed = 2});
  const auto net = rt.model("net", network());
  const auto opt = rt.optimizer<tl::Adam>("opt", net);
  const auto [x, y] = labelled(16);
  const tl::Loader data(tl::tensors(x, y), {.batch_size = 8});
  const auto step = tl::supervised(net, opt, tl::cross_entropy, tl::accuracy);

  tl::Trainer<tl::Batch> trainer(rt, tl::captured(step));
  const auto counting = std::make_shared<Counting>();
  trainer.add(counting);
  trainer.add(Asking());
  trainer.add(tl::GradientNorm(opt, "norm"));
  trainer.add(tl::Progress(tl::ProgressOptions{.every_epochs = 2}));
  trainer.add(tl::CsvLog(scratch / "log.csv"));
  trainer.add(tl::TensorBoardLog(scratch / "board"));
  trainer.add(tl::StopOnSignal());
  trainer.add(tl::TimeLimit(std::chrono::hours(1)));
  trainer.add(tl::StopOnNonFinite(tl::NonFiniteOptions{"train/loss", 10}));
  trainer.add(tl::EarlyStopping(
      tl::EarlyStoppingOptions{"valid/accuracy", tl::Goal::maximize, 9, 0, false}));
  trainer.add(
      tl::ReduceOnPlateau(opt, tl::PlateauOptions{"valid/loss", tl::Goal::automatic, 9, 0, 0.5}));
  trainer.add(tl::WeightAverage(tl::WeightAverageOptions{0.5}));
  trainer.add(tl::Checkpointing(tl::CheckpointingOptions{scratch / "run", 0, 1, false, ""}));
  const tl::Timings& timings = trainer.add(tl::Profile()).timings();
  const tl::History history =
      trainer.fit(data, data, tl::FitOptions{5, std::nullopt, 1, tl::auto_micro_batch, 0, 1});
  expect(counting->hooks == "SFEbubu(v)e?sEbu??f" && !counting->aborted, "the order of hooks");
  expect(history.stopped_by() == "Asking" && history.series("train/norm").size() == 2 &&
             history.names().front() == "train/loss" && history.last("train/count") == 3,
         "History");
  const tl::Record last{.name = "train/norm",
                        .epoch = 2,
                        .updates = 3,
                        .value = history.last("train/norm"),
                        .provisional = true};
  expect(history.records().back() == last, "Record");
  expect(std::min({timings.data, timings.step, timings.update, timings.validation,
                   timings.callbacks}) > 0,
         "Timings");
  try {
    trainer.fit(data, {.epochs = 1, .updates = 9});
    expect(false, "a fit past its limit");
  } catch (const tl::Failure&) {  // one of the changelog's upgrade steps
    expect(opt.updates() == 3, "a fit past its limit");
  }

  tl::Trainer<Pair> own(rt, [&](tl::Step& context, const Pair& batch) {
    const auto loss = tl::cross_entropy(net(batch.left), batch.right);
    context.minimize(opt, loss, {.weight = context.samples()});
    context.mean("loss", loss, context.samples());
    context.mean("training", context.training());
  });
  const tl::Means means = own.step({x, y});
  expect(means.names().size() == 2 && means["train/training"] == 1, "Means");
  expect(own.evaluate(data, tl::EvaluateOptions{.micro_batch = 4, .batches = 1})
                 .last("valid/training") == 0,
         "evaluate");
  for (own.begin(2, {.updates = 5,
                     .accumulate = 1,
                     .micro_batch = 0,
                     .validate_every_updates = 0,
                     .validation_batches = 0});
       !own.finished();) {
    own.step({x, y});
  }
  expect(own.end().series("train/loss").size() == 2, "begin and end");
  const tl::LrRange range = tl::find_lr(
      own, opt, data,
      tl::FindLrOptions{.from = 1e-4, .to = 1e-2, .updates = 3, .metric = "train/loss"});
  expect(range.rates.size() == 3 && range.losses.size() == 3 && range.suggestion > 0, "find_lr");
  expect(tl::predict(rt, net, data).size(0) == 16, "predict");
}

void check(const fs::path& data, const fs::path& scratch) {
  resume(data, scratch, "one_fit");
  resume(data, scratch, "two_fits");
  tl::cache_cpu_memory(tl::CpuCacheOptions{.limit = 1 << 20});
  tl::tune_cpu_kernels();
  expect(!tl::version.empty(), "version");
  use_data();
  use_schedules();
  use_optimizers_alone();
  use_own_loop(scratch);
  use_trainer(scratch);
}

}  // namespace release_0_1

int main(int argc, char** argv) try {
  const std::vector<std::string> words(argv + 1, argv + argc);
  torch::set_num_threads(1);
  release_0_1::check(words.at(0), words.at(1));
  std::cout << "release 0.1 holds\n";
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
