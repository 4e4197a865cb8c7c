#pragma once

#include <c10/util/ScopeExit.h>
#include <torch/torch.h>
#undef CHECK  // LibTorch's

#include <catch2/catch_approx.hpp>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/generators/catch_generators_range.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <filesystem>
#include <fstream>
#include <functional>
#include <iostream>
#include <thread>
#include <torchloop/torchloop.hpp>

#include "tests/support/simulated.hpp"

namespace tl = torchloop;

namespace testing {

namespace nn = torch::nn;
using Catch::Approx;
using Catch::Matchers::ContainsSubstring;
using torch::Tensor;
using Net = tl::Model<nn::SequentialImpl>;
using Tensors = std::vector<Tensor>;
using Batches = std::vector<tl::Batch>;
using Rows = tl::Loader<tl::TensorSource<tl::Batch>>;
using StepFunction = std::function<void(tl::Step&, tl::Batch)>;

/// The simulated device, or CUDA where there is a GPU.
inline torch::Device accelerator() {
  return simulated::install() ? simulated::device() : torch::Device("cuda:0");
}

inline torch::Device each_device() { return GENERATE(torch::Device(torch::kCPU), accelerator()); }

inline void needs_simulated() {
  if (!simulated::install()) SKIP("the simulated device cannot be registered beside a real GPU");
}

/// The message of the `tl::Failure` that `work` throws.
inline std::string failure_of(const std::function<void()>& work) {
  try {
    work();
  } catch (const tl::Failure& failure) {
    return failure.what();
  }
  return "(no failure)";
}

#define CHECK_FAILS(expression, text)                                     \
  CHECK_THAT(testing::failure_of([&] { static_cast<void>(expression); }), \
             testing::ContainsSubstring(text))

/// The same weights on each call with one seed.
inline nn::Sequential small_net(torch::Dtype dtype = torch::kFloat, std::uint64_t seed = 1) {
  torch::manual_seed(seed);
  nn::Sequential net{nn::Linear(4, 8), nn::Tanh(), nn::Linear(8, 3)};
  net->to(dtype);
  return net;
}

inline tl::Batch small_data(std::int64_t samples, torch::Dtype dtype = torch::kFloat) {
  auto generator = at::detail::createCPUGenerator(7);
  const auto input = torch::randn({samples, 4}, generator, dtype);
  return {input, input.slice(1, 0, 3).argmax(1)};
}

/// `small_data` as a LibTorch data set.
struct StockDataset : torch::data::Dataset<StockDataset> {
  explicit StockDataset(std::int64_t samples) : data(small_data(samples)) {}
  torch::data::Example<> get(std::size_t index) override {
    return {data.input[static_cast<std::int64_t>(index)],
            data.target[static_cast<std::int64_t>(index)]};
  }
  std::optional<std::size_t> size() const override { return data.input.size(0); }
  tl::Batch data;
};

inline Rows rows(const tl::Batch& data, const tl::LoaderOptions& options) {
  return Rows(tl::tensors(data.input, data.target), options);
}

inline Batches split(const tl::Batch& data, const std::vector<std::int64_t>& sizes) {
  Batches batches;
  const auto inputs = data.input.split_with_sizes(sizes);
  const auto targets = data.target.split_with_sizes(sizes);
  for (std::size_t i = 0; i < sizes.size(); ++i) batches.push_back({inputs[i], targets[i]});
  return batches;
}

/// Copies of the parameters and buffers, on the CPU.
inline Tensors weights(const nn::Module& module) {
  Tensors copies;
  for (const auto& list : {module.parameters(), module.buffers()}) {
    for (const auto& tensor : list) copies.push_back(tensor.detach().cpu().clone());
  }
  return copies;
}

/// The largest difference. It is NaN, and so below no limit, where either side has one.
inline double distance(const Tensors& a, const Tensors& b) {
  REQUIRE(a.size() == b.size());
  Tensors differences;
  for (std::size_t i = 0; i < a.size(); ++i) {
    differences.push_back((a[i].cpu() - b[i].cpu()).abs().to(torch::kDouble).flatten());
  }
  return torch::cat(differences).max().item<double>();
}

inline double distance(const nn::Module& a, const nn::Module& b) {
  return distance(weights(a), weights(b));
}

/// The loop that a LibTorch user writes.
inline void plain_loop(
    nn::Sequential& net, torch::optim::Optimizer& optimizer, const Batches& batches, int epochs = 1,
    const std::function<void()>& before_update = [] {}) {
  for (int epoch = 0; epoch < epochs; ++epoch) {
    for (const auto& batch : batches) {
      optimizer.zero_grad();
      torch::cross_entropy_loss(net->forward(batch.input), batch.target).backward();
      before_update();
      optimizer.step();
    }
  }
}

/// The usual case, on `small_net`.
struct Usual {
  explicit Usual(const tl::RuntimeOptions& options = {.device = "cpu"},
                 const nn::Sequential& model = small_net())
      : rt(options),
        net(rt.model("net", model)),
        opt(rt.optimizer<tl::AdamW>("opt", net, {.lr = 0.01})),
        trainer(rt, tl::supervised(net, opt, tl::cross_entropy, tl::accuracy)) {}

  tl::Runtime rt;
  Net net;
  tl::Optimizer opt;
  tl::Trainer<> trainer;
};

/// One weight, which starts at 0, under SGD at rate 1: it ends as minus the sum of the updates'
/// gradients.
struct OneWeight {
  explicit OneWeight(const tl::RuntimeOptions& options = {.device = "cpu"})
      : rt(options),
        weight(rt.model("net", nn::Module())
                   ->register_parameter("weight", torch::zeros({}, rt.device()))),
        opt(rt.optimizer<tl::SGD>("opt", weight, {.lr = 1})) {}

  /// A step whose gradient is the mean of the batch's input.
  StepFunction step() const {
    return [*this](tl::Step& context, const tl::Batch& batch) {
      context.minimize(opt, (weight * batch.input).mean());
      context.mean("loss", batch.input.mean());
    };
  }
  double value() const { return weight.item<double>(); }

  tl::Runtime rt;
  Tensor weight;
  tl::Optimizer opt;
};

inline tl::Batch filled(std::int64_t samples, double value) {
  return {torch::full({samples}, value)};
}

/// Hooks from lambdas.
struct Hooks : tl::Callback {
  using Hook = std::function<void(tl::Run&)>;
  Hooks(
      Hook after_update, Hook after_epoch = [](tl::Run&) {})
      : update(std::move(after_update)), epoch(std::move(after_epoch)) {}
  void on_update_end(tl::Run& run) override { update(run); }
  void on_epoch_end(tl::Run& run) override { epoch(run); }
  Hook update, epoch;
};

/// Ends a run with no final save, as a kill does.
inline Hooks crash_at(std::int64_t update) {
  return {[update](tl::Run& run) {
    if (run.updates() == update) throw std::domain_error("crash");
  }};
}

/// A run whose weight is minus the epochs so far, and whose validation losses are given.
struct Scripted : OneWeight {
  explicit Scripted(const std::vector<double>& losses)
      : trainer(rt, [this, losses](tl::Step& context, const tl::Batch&) {
          context.minimize(opt, weight * 1);
          const double loss =
              context.training() ? 0 : losses.at(static_cast<std::size_t>(opt.updates() - 1));
          context.mean("loss", loss);
          context.mean("accuracy", loss);
        }) {}

  tl::History fit(std::int64_t epochs) {
    const Batches one{filled(1, 1)};
    return trainer.fit(one, one, {.epochs = epochs});
  }

  tl::Trainer<> trainer;
};

/// Collects LibTorch's warnings while it lives.
class Warnings : c10::WarningHandler {
 public:
  std::string text() const { return c10::Join("\n", all_); }
  std::size_t count() const { return all_.size(); }

 private:
  void process(const c10::Warning& warning) override { all_.push_back(warning.msg()); }

  mutable std::vector<std::string> all_;
  c10::WarningUtils::WarningHandlerGuard listening_{this};
};

class Folder {
 public:
  Folder() {
    auto name = (std::filesystem::temp_directory_path() / "torchloop-XXXXXX").string();
    REQUIRE(mkdtemp(name.data()) != nullptr);
    path = name;
  }
  ~Folder() {
    std::error_code ignored;
    std::filesystem::remove_all(path, ignored);
  }
  Folder(const Folder&) = delete;
  Folder& operator=(const Folder&) = delete;

  std::filesystem::path operator/(const std::string& name) const { return path / name; }
  std::set<std::string> names() const {
    std::set<std::string> found;
    for (const auto& entry : std::filesystem::directory_iterator(path)) {
      found.insert(entry.path().filename());
    }
    return found;
  }

  std::filesystem::path path;
};

inline std::string read_file(const std::filesystem::path& path) {
  std::ostringstream text;
  text << std::ifstream(path, std::ios::binary).rdbuf();
  return text.str();
}

inline void write_file(const std::filesystem::path& path, const std::string& bytes) {
  std::ofstream(path, std::ios::binary) << bytes;
}

inline std::string printed_by(const std::function<void()>& work, std::ostream& out = std::cout) {
  const std::ostringstream text;
  const auto restore =
      c10::make_scope_exit([&, before = out.rdbuf(text.rdbuf())] { out.rdbuf(before); });
  work();
  return text.str();
}

/// Sets `TORCHLOOP_COMPILE` for the steps that are compiled while it lives.
inline auto compile_switch(const char* value) {
  setenv("TORCHLOOP_COMPILE", value, /*replace=*/1);
  return c10::make_scope_exit([] { unsetenv("TORCHLOOP_COMPILE"); });
}

/// The plans of the steps that `work` compiles, in words.
inline std::string plans_in(const std::function<void()>& work) {
  const auto explaining = compile_switch("explain");
  return printed_by(work, std::cerr);
}

/// A thread that draws from the default generator for as long as it lives.
class Actor {
 public:
  /// Ends the thread, and counts the numbers that it got more than once.
  std::size_t repeats() {
    thread_.request_stop();
    thread_.join();
    return drawn_.size() - std::set(drawn_.begin(), drawn_.end()).size();
  }

 private:
  std::vector<double> drawn_;
  std::jthread thread_{[this](const std::stop_token& stop) {
    for (; !stop.stop_requested(); std::this_thread::sleep_for(std::chrono::microseconds(50)))
      drawn_.push_back(torch::rand({}, torch::kDouble).item<double>());
  }};
};

inline double resident_megabytes() {
  double total = 0;
  double resident = 0;
  std::ifstream("/proc/self/statm") >> total >> resident;
  REQUIRE(resident > 0);
  return resident * static_cast<double>(sysconf(_SC_PAGE_SIZE)) / 1e6;
}

}  // namespace testing
