#include <dlfcn.h>
#include <sys/resource.h>

#include <csignal>
#include <set>
#include <thread>

#include "tests/driver/driver.hpp"

namespace driver {
namespace {

struct Augmented {
  std::int64_t size() const { return inputs.size(0); }
  tl::Batch get(std::int64_t index, torch::Generator& generator) const {
    return {inputs[index] + 0.1 * torch::randn({4}, generator),
            inputs[index].slice(0, 0, 3).argmax()};
  }
  Tensor inputs;
};

/// Brings the process to an end, a halt or a signal at a batch of the test's choosing.
struct Mishap : tl::Callback {
  explicit Mishap(Arguments given) : arguments(std::move(given)) {}

  void on_batch_end(tl::Run& run) override {
    if (++batches == arguments.number("at")) strike(run);
  }

  void before_save(tl::Run& run) override {
    if (++saves == arguments.number("at_save")) strike(run);
  }

  void on_fit_end(tl::Run& run) override {
    if (arguments.text("when") == "fit_end") strike(run);
  }

  void strike(tl::Run& run) const {
    if (run.runtime().rank() != arguments.number("victim")) return;
    // So that a launcher's second attempt goes well.
    if (arguments.number("once") != 0 &&
        !std::filesystem::create_directory(arguments.path("out") / "struck"))
      return;
    const auto kind = arguments.text("mishap");
    if (kind == "throw") throw std::runtime_error("the victim throws");
    if (kind == "hang") std::this_thread::sleep_for(std::chrono::minutes(5));
    if (kind == "wait") {
      std::cout << "waiting\n" << std::flush;
      std::this_thread::sleep_for(std::chrono::seconds(3));
    }
    if (kind == "stop") run.stop("the victim");
    if (kind == "term") signal_self(SIGTERM);
    if (kind == "interrupt") signal_self(SIGINT);
    if (kind == "kill") signal_self(SIGKILL);
    if (kind == "kill_in_parts") kill_in_parts();
    if (kind == "interrupt_twice") signal_self(SIGINT), signal_self(SIGINT);
    if (kind == "kill_in_save") {
      // The next save passes this size, and the signal for that becomes a SIGKILL.
      static_cast<void>(std::signal(SIGXFSZ, [](int) { signal_self(SIGKILL); }));
      const rlimit limit{static_cast<rlim_t>(arguments.number("bytes")), RLIM_INFINITY};
      setrlimit(RLIMIT_FSIZE, &limit);
    }
  }

  /// Some microseconds after any process has begun to write the next checkpoint's parts.
  void kill_in_parts() const {
    const auto parts = [out = arguments.path("out")] {
      std::set<std::filesystem::path> found;
      for (const auto& entry : std::filesystem::directory_iterator(out)) {
        if (entry.path().extension() == ".parts") found.insert(entry.path());
      }
      return found;
    };
    std::thread([parts, before = parts(), delay = arguments.number("microseconds")] {
      while (std::ranges::includes(before, parts())) std::this_thread::yield();
      std::this_thread::sleep_for(std::chrono::microseconds(delay));
      signal_self(SIGKILL);
    }).detach();
  }

  static void signal_self(int number) { static_cast<void>(std::raise(number)); }

  Arguments arguments;
  std::int64_t batches = 0, saves = 0;
};

/// A run with all the state that there can be. Unless `noisy`, ranks make no difference to it.
void long_run(const Arguments& arguments) {
  const tl::Runtime rt({.device = arguments.text("device", "cpu"),
                        .seed = 0,
                        .group = join(arguments),
                        .shard_optimizers = arguments.number("shard") != 0});
  const tl::Loader train(Augmented{torch::randn({100, 4})},
                         {.batch_size = 8, .shuffle = true, .workers = 2});
  const tl::Loader valid(Augmented{torch::randn({31, 4})}, {.batch_size = 16});
  nn::Sequential model{nn::Linear(4, 16), nn::Tanh()};
  if (arguments.number("noisy", 1) != 0) {
    model->extend(*nn::Sequential{nn::BatchNorm1d(16), nn::Dropout(0.2)});
  }
  model->push_back(nn::Linear(16, 3));
  const auto net = rt.model("net", model, {.sync_batch_norm = arguments.number("sync") != 0});
  const auto opt = rt.optimizer<tl::AdamW>("opt", net, {.lr = 0.02});
  opt.schedule(tl::warmup(5, tl::cosine({.updates = 200})));

  const auto out = arguments.path("out");
  tl::Trainer trainer(rt, as_asked<tl::Batch>(arguments, tl::supervised(net, opt, tl::cross_entropy,
                                                                        tl::accuracy)));
  trainer.add(tl::Checkpointing({.directory = out,
                                 .every_updates = 3,
                                 .resume = true,
                                 .best = "valid/loss",
                                 .background = arguments.number("background") != 0}));
  trainer.add(tl::EarlyStopping({.patience = 20, .min_delta = 0.01}));
  trainer.add(tl::WeightAverage({.decay = 0.9}));
  trainer.add(tl::StopOnSignal());
  trainer.add(tl::CsvLog(out / "metrics.csv"));
  trainer.add(tl::TensorBoardLog(out / "tensorboard"));
  trainer.add(tl::Progress());
  trainer.add(Mishap(arguments));
  const auto history =
      trainer.fit(train, valid, {.epochs = arguments.number("epochs", 100), .accumulate = 2});
  report(arguments, rt.rank(),
         {{"history", as_json(history)},
          {"stopped_by", history.stopped_by()},
          {"updates", opt.updates()}},
         *net);
  if (arguments.text("when") == "exit" && rt.rank() == arguments.number("victim"))
    std::this_thread::sleep_for(std::chrono::minutes(5));
}

/// Has two plugins each turn the memory cache on, unloads them, and goes on using tensors.
void unload_plugins(const Arguments& arguments) {
  std::vector<Tensor> made;
  for (const auto* name : {"first", "second"}) {
    void* plugin = dlopen(arguments.text(name).c_str(), RTLD_NOW | RTLD_LOCAL);
    if (plugin == nullptr) throw std::runtime_error("cannot load the plugin");
    reinterpret_cast<void (*)()>(dlsym(plugin, "cache_memory"))();
    made.push_back(torch::ones({1 << 20}));
    dlclose(plugin);
  }
  made.clear();
  std::cout << torch::ones({1 << 20}).sum().item<int>() << '\n';
}

void without_group(const Arguments&) {
  std::cout << tl::Runtime({.device = "cpu"}).describe() << '\n';
}

/// Returns without waiting for a save to `path=`.
void save_and_leave(const Arguments& arguments) {
  tl::Runtime({.device = "cpu"}).save(arguments.path("path"), {.background = true});
}

void describe(const Arguments& arguments) {
  std::cout << tl::Runtime({.device = arguments.text("device", "cpu"), .group = join(arguments)})
                       .describe() +
                   '\n';
}

}  // namespace

Commands run_commands() {
  return {{"long_run", long_run},
          {"without_group", without_group},
          {"describe", describe},
          {"save_and_leave", save_and_leave},
          {"unload_plugins", unload_plugins}};
}

}  // namespace driver
