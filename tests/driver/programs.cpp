// Random programs with several phases. Each is run once unbroken, and once broken and run again.

#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <random>

#include "tests/driver/driver.hpp"

namespace driver {
namespace {

namespace fs = std::filesystem;

class Dice {
 public:
  explicit Dice(std::int64_t seed) : engine_(static_cast<std::uint64_t>(seed)) {}

  std::int64_t from(std::int64_t low, std::int64_t high) {
    return low + static_cast<std::int64_t>(engine_() % static_cast<std::uint64_t>(high - low + 1));
  }
  bool one_in(std::int64_t count) { return from(1, count) == 1; }

 private:
  std::mt19937_64 engine_;
};

enum class Break : std::uint8_t { signal, exception, kill };

/// Counts the moments at which a program can break, and breaks it at one of them.
struct Fuse {
  void burn() {
    if (moments++ != breaks_at) return;
    if (kind == Break::exception) throw std::domain_error("the break");
    static_cast<void>(std::raise(kind == Break::signal ? SIGTERM : SIGKILL));
  }

  std::int64_t breaks_at = -1;
  Break kind = Break::kill;
  std::int64_t moments = 0;
};

struct AtEveryHook : tl::Callback {
  explicit AtEveryHook(Fuse& given) : fuse(given) {}

  void on_setup(tl::Run&) override { fuse.burn(); }
  void on_fit_begin(tl::Run&) override { fuse.burn(); }
  void on_epoch_begin(tl::Run&) override { fuse.burn(); }
  void on_batch_end(tl::Run&) override { fuse.burn(); }
  void on_update_end(tl::Run&) override { fuse.burn(); }
  void on_evaluation_begin(tl::Run&) override { fuse.burn(); }
  void on_validation_end(tl::Run&) override { fuse.burn(); }
  void on_evaluation_end(tl::Run&) override { fuse.burn(); }
  void on_epoch_end(tl::Run&) override { fuse.burn(); }
  void after_epoch(tl::Run&) override { fuse.burn(); }
  void before_save(tl::Run&) override { fuse.burn(); }
  void on_save(tl::Run&) override { fuse.burn(); }
  void on_fit_end(tl::Run&) override { fuse.burn(); }

  Fuse& fuse;
};

/// Changes the model and the optimizers in one epoch, and keeps no state about it.
struct Meddler : tl::Callback {
  Meddler(nn::Sequential given, Dice& dice)
      : model(std::move(given)), epoch(dice.from(0, 3)), freezes_first(dice.one_in(2)) {}

  void on_fit_begin(tl::Run&) override {
    if (freezes_first) model->parameters()[0].requires_grad_(false);
  }
  void on_epoch_begin(tl::Run& run) override {
    if (run.epochs() != epoch) return;
    const auto weight = model->parameters()[0];
    weight.requires_grad_(!weight.requires_grad());
    model->ptr(1)->eval();
    model->at<nn::DropoutImpl>(2).options.p(0.4);
    for (const auto& [name, optimizer] : run.runtime().optimizers()) {
      optimizer.clip_norm(0.3);
      auto& options = optimizer->param_groups()[0].options();
      options.set_lr(options.get_lr() * 0.7);
      if (auto* sgd = dynamic_cast<torch::optim::SGDOptions*>(&options)) sgd->momentum(0.5);
    }
  }

  nn::Sequential model;
  std::int64_t epoch;
  bool freezes_first;
};

struct Reporter : tl::Callback {
  void on_update_end(tl::Run& run) override { run.mean("mixed", ++count); }
  void on_validation_end(tl::Run& run) override { run.mean("validated", run.updates()); }
  void on_epoch_end(tl::Run& run) override {
    run.mean("ended", run.epochs());
    run.mean("mixed", -1);
  }
  void save(tl::State& state) const override { state.set("count", count); }
  void load(const tl::State& state) override { count = state.get<int>("count"); }

  int count = 0;
};

/// Stops one fit at an update, in the way that the manual gives for a stop that is to hold.
struct StopAt : tl::Callback {
  explicit StopAt(std::int64_t given) : update(given) {}

  void on_fit_begin(tl::Run& run) override {
    if (stopping) run.stop("StopAt");
  }
  void on_update_end(tl::Run& run) override {
    stopping = run.updates() == update;
    on_fit_begin(run);
  }
  void on_fit_end(tl::Run&) override { stopping = false; }
  void save(tl::State& state) const override { state.set("stopping", stopping); }
  void load(const tl::State& state) override { stopping = state.get<bool>("stopping"); }

  std::int64_t update;
  bool stopping = false;
};

/// Keeps no state, so its stop holds only until the program has ended.
struct StopOnceAt : tl::Callback {
  explicit StopOnceAt(std::int64_t given) : update(given) {}

  void on_update_end(tl::Run& run) override {
    if (run.updates() == update) run.stop("StopOnceAt");
  }

  std::int64_t update;
};

bool stops_once(std::int64_t seed) { return seed % 4 == 3; }

/// The counts at which the last fit ended, from which the next one's totals are drawn.
struct Counts : tl::Callback {
  void on_fit_end(tl::Run& run) override { on_fit_abort(run); }
  void on_fit_abort(tl::Run& run) noexcept override {
    epochs = std::max(epochs, run.epochs() + 1);
    updates = std::max(updates, run.updates());
  }

  std::int64_t epochs = 0, updates = 0;
};

/// Four samples of a series. All windows have one type and size.
struct Window {
  std::int64_t size() const { return 4; }
  tl::Batch get(std::int64_t index, torch::Generator&) const {
    const auto row = (first + index) % series.input.size(0);
    return {series.input[row], series.target[row]};
  }
  tl::Batch series;
  std::int64_t first;
};

struct Rollout {
  std::vector<Tensor> rewards;
  std::map<std::string, Tensor> latest;
  std::int64_t steps = 0;
  auto tensors() { return std::tie(rewards, latest, steps); }
};

struct Jittered {
  std::int64_t size() const { return data.input.size(0); }
  tl::Batch get(std::int64_t index, torch::Generator& generator) const {
    return {data.input[index] + 0.1 * torch::rand({4}, generator), data.target[index]};
  }
  tl::Batch data;
};

/// Even sizes, since BatchNorm cannot train on one sample.
tl::Batch random_samples(Dice& dice) {
  auto generator =
      at::detail::createCPUGenerator(static_cast<std::uint64_t>(dice.from(0, 1 << 30)));
  const auto input = torch::randn({2 * dice.from(3, 9), 4}, generator);
  return {input, (input + torch::randn(input.sizes(), generator)).slice(1, 0, 3).argmax(1)};
}

/// All its choices come from its seed, and none from what training does.
class Program {
 public:
  Program(std::int64_t seed, fs::path out, Fuse& fuse, bool save_frozen)
      : dice_(seed),
        out_(std::move(out)),
        fuse_(fuse),
        options_{.save_frozen = save_frozen},
        stops_once_(stops_once(seed)) {
    if (seed % 3 == 0) net_->parameters()[0].requires_grad_(false);
    rt_.track("target", target_);
    rt_.track("rollout", rollout_);
  }

  void run() {
    nlohmann::json results;
    for (std::int64_t fit = 0, fits = dice_.from(1, 3); fit < fits; ++fit) {
      if (fit > 0) change_things(fit);
      if (fit == 0 || dice_.one_in(4)) new_optimizer(fit);
      if (fit == 0 || dice_.one_in(3)) train_ = random_samples(dice_);
      if (fit == 0 || dice_.one_in(4)) valid_ = random_samples(dice_);
      const bool validates = !dice_.one_in(4);
      if (fit == 0 || dice_.one_in(3)) new_trainer(fit, validates);
      const auto history = train(validates);
      interrupted_ = history.stopped_by() == "StopOnSignal";
      results.push_back({as_json(history), history.stopped_by()});
      fuse_.burn();
      // Without the earlier fits' checkpoints, only the end is promised to be the same.
      if (keeps_fits() || fit + 1 == fits) {
        tl::save_weights(net_, out_ / c10::str("weights-", fit, ".safetensors"));
      }
    }
    std::ofstream(out_ / "results.json") << results;
  }

 private:
  const tl::Optimizer& opt() const { return optimizers_.back(); }

  void change_things(std::int64_t fit) {
    const auto best = folder_ / "best.safetensors";
    const bool rolls_back = dice_.one_in(5) && watched_best_ &&
                            optimizers_.size() == optimizers_at_best_ && !added_model_;
    // After a signal the fits that were to write it have not run. A rerun may find a later fit's
    // file, so the first run to come here notes whether there was one.
    const auto note = out_ / c10::str("had-best-", fit);
    if (!interrupted_ && !fs::exists(note)) std::ofstream(note) << (fs::exists(best) ? "yes" : "");
    if (rolls_back && !interrupted_ && fs::file_size(note) > 0) rt_.load(best);
    if (dice_.one_in(3) && average_ != nullptr) average_->apply();
    if (dice_.one_in(2)) net_->parameters()[0].requires_grad_(dice_.one_in(2));
    if (dice_.one_in(2)) net_->parameters().back().detach().add_(0.1 * torch::randn({3}));
    if (dice_.one_in(3)) opt().scale_lr(0.5);
    if (dice_.one_in(3)) opt()->param_groups()[0].options().set_lr(0.02);
    if (dice_.one_in(4)) opt().schedule(tl::cosine({.updates = 40, .floor = 0.1}));
    if (dice_.one_in(5)) {
      // Its weights can be had again only from the earlier fit's checkpoint.
      teacher_ = rt_.model(c10::str("teacher", fit), layers(),
                           keeps_fits() ? options_ : tl::ModelOptions());
      tl::copy_weights(net_, *teacher_);
      (*teacher_)->eval();
      added_model_ = true;
    }
  }

  void new_optimizer(std::int64_t fit) {
    const auto name = c10::str("opt", fit);
    optimizers_.push_back(dice_.one_in(2)
                              ? rt_.optimizer<tl::AdamW>(name, net_, {.lr = 0.05})
                              : rt_.optimizer<torch::optim::SGD>(
                                    name, net_, torch::optim::SGDOptions(0.1).momentum(0.9)));
    if (dice_.one_in(2)) opt().schedule(tl::warmup(3, tl::linear({.updates = 60, .floor = 0.1})));
  }

  void new_trainer(std::int64_t fit, bool validates) {
    if (dice_.one_in(2)) trainers_.clear();
    auto& trainer = trainers_.emplace_back(
        rt_, [this, in_place = dice_.one_in(3)](tl::Step& step, const tl::Batch& batch) {
          fuse_.burn();
          if (in_place) batch.input.mul_(0.8);
          const auto scores = net_(batch.input + 0.01 * torch::rand({4})) + 0.1 * target_;
          auto loss = tl::cross_entropy(scores, batch.target);
          if (teacher_) loss = loss + 0.1 * tl::mse(scores, (*teacher_)(batch.input).detach());
          step.minimize(opt(), loss);
          step.mean("loss", loss);
          step.mean("margin", scores.gather(1, batch.target.unsqueeze(1)).mean() - scores.mean());
        });
    if (fit == 0 || dice_.one_in(2)) folder_ = out_ / c10::str("checkpoints-", fit);
    const auto goal = dice_.one_in(3) ? tl::Goal::maximize : tl::Goal::automatic;
    const auto metric = c10::str(validates && !dice_.one_in(4) ? "valid/" : "train/",
                                 goal == tl::Goal::maximize ? "margin" : "loss");
    watched_best_ = dice_.one_in(2);
    optimizers_at_best_ = optimizers_.size();
    added_model_ = false;
    average_ = nullptr;

    std::vector<std::shared_ptr<tl::Callback>> callbacks;
    const auto add = [&]<class T>(std::int64_t rarity, T callback) {
      if (!dice_.one_in(rarity)) return;
      const auto shared = std::make_shared<T>(std::move(callback));
      if constexpr (std::same_as<T, tl::WeightAverage>) average_ = shared;
      callbacks.insert(callbacks.begin() + dice_.from(0, std::ssize(callbacks)), shared);
    };
    add(1, tl::Checkpointing({.directory = folder_,
                              .every_updates = dice_.from(0, 3),
                              .keep = dice_.from(1, 2),
                              .resume = true,
                              .best = watched_best_ ? metric : "",
                              .goal = goal,
                              .keep_fits = keep_fits_}));
    add(1, tl::StopOnSignal());
    add(1, AtEveryHook(fuse_));
    add(2, AtEveryHook(fuse_));
    add(1, tl::CsvLog(out_ / c10::str("log-", fit, ".csv")));
    add(2, tl::TensorBoardLog(out_ / c10::str("board-", fit)));
    add(2, tl::EarlyStopping({.metric = metric,
                              .goal = goal,
                              .patience = dice_.from(1, 2),
                              .min_delta = 0.02,
                              .restore_best = !dice_.one_in(4)}));
    add(2, tl::ReduceOnPlateau(
               opt(),
               {.metric = metric, .goal = goal, .patience = 1, .min_delta = 0.05, .factor = 0.5}));
    add(2, tl::WeightAverage({.decay = 0.7}));
    add(5, tl::WeightAverage({.decay = 0.3}));
    add(3, tl::GradientNorm(opt()));
    add(3, tl::StopOnNonFinite());
    add(3, Meddler(nn::Sequential(net_.ptr()), dice_));
    add(3, Reporter());
    if (!stops_once_) add(4, StopAt(dice_.from(1, 12)));
    else add(2, StopOnceAt(dice_.from(1, 12)));
    for (const auto& callback : callbacks) trainer.add(callback);
    trainer.add(counts_);
  }

  tl::History train(bool validates) {
    tl::FitOptions options{
        .accumulate = dice_.from(1, 2),
        .validate_every_updates = validates && dice_.one_in(3) ? dice_.from(1, 4) : 0};
    const auto epochs = dice_.from(1, 3), updates = dice_.from(1, 9), limits = dice_.from(0, 7);
    if (limits == 1 || limits == 2 || limits == 4) options.epochs = counts_->epochs + epochs;
    if (limits == 3 || limits == 4) options.updates = counts_->updates + updates;
    if (limits == 5) options.more_epochs = epochs;
    if (limits == 6 || limits == 7) options.more_updates = updates - 1;

    auto& trainer = trainers_.back();
    const tl::Loader valid(tl::tensors(valid_.input, valid_.target), {.batch_size = 8});
    const auto fit = [&](const auto& data) {
      return validates ? trainer.fit(data, valid, options) : trainer.fit(data, options);
    };
    const tl::LoaderOptions shuffled{.batch_size = 2 * dice_.from(2, 3), .shuffle = true};
    const tl::Loader rows(tl::tensors(train_.input, train_.target), shuffled);
    std::vector<tl::Batch> batches;
    for (const auto& batch : rows.epoch(0)) batches.push_back(batch);

    const auto kind = dice_.from(0, validates ? 5 : 8);
    if (kind == 0) return fit(rows);
    if (kind == 1)
      return fit(tl::Loader(tl::tensors(train_.input, train_.target), {.batch_size = 4}));
    if (kind == 2) return fit(batches);
    if (kind == 3) return fit(tl::Loader(Jittered{train_}, shuffled));
    if (kind <= 5) return slide_window(trainer, validates);
    return control(trainer, options, batches);
  }

  /// With curves, the history soon grows so large that earlier fits' checkpoints leave it out.
  tl::History slide_window(tl::Trainer<>& trainer, bool validates) {
    tl::FitOptions options{.log_every_updates = dice_.from(0, 1)};
    if (dice_.one_in(2)) options.more_epochs = dice_.from(1, 2);
    else options.more_updates = dice_.from(1, 5);
    const bool schedules = dice_.one_in(2);
    tl::History history;
    for (std::int64_t first = 0, windows = dice_.from(2, 7); first < windows; ++first) {
      if (schedules) opt().schedule(tl::cosine({.updates = 4, .floor = 0.1}));
      const tl::Loader window(Window{train_, first}, {.batch_size = 2}),
          next(Window{train_, first + 4}, {.batch_size = 4});
      history = validates ? trainer.fit(window, next, options) : trainer.fit(window, options);
      fuse_.burn();
      if (keeps_fits())
        std::ofstream(out_ / c10::str("weights-window-", windows_++)) << net_->parameters().back();
    }
    return history;
  }

  tl::History control(tl::Trainer<>& trainer, const tl::FitOptions& options,
                      const std::vector<tl::Batch>& batches) {
    const auto steps = options.accumulate == 1 ? dice_.from(1, 2) : 1;
    for (trainer.begin(3, options); !trainer.finished();) {
      const auto chosen = torch::randint(std::ssize(batches), {}).item<std::int64_t>();
      for (int step = 0; step < steps; ++step)
        trainer.step(batches.at(static_cast<std::size_t>(chosen)));
      fuse_.burn();
      target_.lerp_(net_->parameters().back().detach(), 0.3).add_(0.01 * torch::randn({3}));
      rollout_.rewards.push_back(target_.sum());
      rollout_.latest[std::to_string(++rollout_.steps % 3)] = rollout_.rewards.front() + target_;
      target_ += 0.01 * rollout_.latest.begin()->second;
    }
    return trainer.end();
  }

  bool keeps_fits() const { return keep_fits_ > 0; }

  static nn::Sequential layers() {
    return nn::Sequential{nn::Linear(4, 6), nn::BatchNorm1d(6), nn::Dropout(0.2), nn::Tanh(),
                          nn::Linear(6, 3)};
  }

  Dice dice_;
  fs::path out_, folder_;
  Fuse& fuse_;
  tl::ModelOptions options_;
  bool stops_once_;
  std::int64_t keep_fits_ = dice_.one_in(4) ? 0 : tl::CheckpointingOptions().keep_fits;
  tl::Runtime rt_{{.device = "cpu", .seed = 0}};
  tl::Model<nn::SequentialImpl> net_ = rt_.model("net", layers(), options_);
  std::optional<tl::Model<nn::SequentialImpl>> teacher_;
  std::vector<tl::Optimizer> optimizers_;
  std::shared_ptr<tl::WeightAverage> average_;
  std::vector<tl::Trainer<>> trainers_;
  tl::Batch train_, valid_;
  Tensor target_ = torch::zeros({3});
  Rollout rollout_;
  std::shared_ptr<Counts> counts_ = std::make_shared<Counts>();
  std::int64_t windows_ = 0;
  std::size_t optimizers_at_best_ = 0;
  bool watched_best_ = false, added_model_ = false, interrupted_ = false;
};

struct Quiet : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

/// Half of the broken runs leave frozen weights out of their checkpoints, which must not show.
bool saves_frozen(std::int64_t seed) { return seed / 4 % 2 == 0; }

/// Returns whether the fuse was reached.
bool run_broken(std::int64_t seed, const fs::path& out, Fuse fuse) {
  const pid_t child = fork();
  if (child < 0) throw std::runtime_error("cannot fork");
  if (child == 0) {
    alarm(60);
    torch::set_num_threads(1);  // OpenMP forgets it in a child, and the rounding depends on it
    try {
      Program(seed, out, fuse, saves_frozen(seed)).run();
    } catch (const std::domain_error&) {
      _exit(1);
    } catch (const std::exception& error) {
      std::cerr << "program " << seed << ": " << error.what() << '\n';
      _exit(2);
    }
    _exit(fuse.moments > fuse.breaks_at ? 1 : 0);
  }
  int status = 0;
  waitpid(child, &status, 0);
  if (WIFEXITED(status) ? WEXITSTATUS(status) > 1
                        : WTERMSIG(status) != SIGKILL && WTERMSIG(status) != SIGTERM) {
    throw std::runtime_error(c10::str("program ", seed, " failed with status ", status));
  }
  return status != 0;
}

/// Leaves `out`/SEED/whole and `out`/SEED/broken for `count` seeds from `first` on.
void programs(const Arguments& arguments) {
  Quiet quiet;
  const c10::WarningUtils::WarningHandlerGuard no_warnings(&quiet);
  const auto first = arguments.number("first");
  std::int64_t breaks = 0;
  for (auto seed = first; seed < first + arguments.number("count"); ++seed) {
    const auto out = arguments.path("out") / std::to_string(seed);
    try {
      Fuse whole, last;
      Program(seed, out / "whole", whole, /*save_frozen=*/true).run();
      Dice dice(~seed);
      bool ended = false;
      for (auto left = dice.from(1, 2), most = whole.moments; left > 0 && !ended;
           --left, most = most / 2 + 1) {
        const bool broke = run_broken(
            seed, out / "broken", {dice.from(0, most - 1), static_cast<Break>(dice.from(0, 2))});
        breaks += broke ? 1 : 0;
        // Running a program again that has ended would take it past a `StopOnceAt`.
        ended = !broke && stops_once(seed);
      }
      if (!ended) Program(seed, out / "broken", last, saves_frozen(seed)).run();
    } catch (const std::exception& error) {
      throw std::runtime_error(c10::str("program ", seed, ": ", error.what()));
    }
  }
  std::cout << breaks << " breaks\n";
}

}  // namespace

Commands program_commands() { return {{"programs", programs}}; }

}  // namespace driver
