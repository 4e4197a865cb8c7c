#pragma once

#include <torch/torch.h>

#include <chrono>
#include <functional>
#include <memory>
#include <nlohmann/json.hpp>
#include <ostream>
#include <torchloop/captured.hpp>
#include <torchloop/compiled.hpp>
#include <torchloop/exported.hpp>
#include <torchloop/torchloop.hpp>
#include <vector>

#include "examples/common/flags.hpp"

namespace tl = torchloop;

namespace example {

/// What the examples share: their flags, their runtime and their output.
class Job : public Flags {
 public:
  Job(std::string description, const Flags& defaults, std::vector<OwnFlag> own = {});

  /// Reads the flags, sets the runtime up and calls `body`. Returns the exit status.
  int run(int argc, char** argv, const std::function<void(const tl::Runtime&)>& body);

  /// A trainer that heeds `--compile`, `--capture` and, unless `plain`, `--out`.
  template <class Batch = tl::Batch, class Step>
  tl::Trainer<Batch> trainer(const tl::Runtime& rt, Step step, bool plain = false) {
    auto made = compile && !capture ? tl::Trainer<Batch>(rt, tl::compiled(step))
                : capture           ? tl::Trainer<Batch>(rt, tl::captured(step))
                                    : tl::Trainer<Batch>(rt, step);
    if (!plain) {
      for (const auto& callback : callbacks()) made.add(callback);
    }
    return made;
  }

  /// With `--out`, the logs get curves too.
  tl::FitOptions limits() const {
    return {.epochs = epochs, .updates = updates, .log_every_updates = out.empty() ? 0 : 50};
  }

  /// Prints the time, and keeps the metrics. Returns whether training ran to its end.
  bool finish(const tl::History& history);
  /// With `--out`, it keeps the weights too, and the model as a `.pt2` for inputs like `example`.
  template <class Module>
  bool finish(const tl::History& history, const tl::Model<Module>& model,
              const std::vector<torch::Tensor>& example, const tl::SaveModelOptions& options = {}) {
    if (!finish(history)) return false;
    if (rank_ > 0 || out.empty()) return true;
    tl::save_weights(model, out / "weights.safetensors");
    tl::save_model(model, example, out / "model.pt2", options);
    return true;
  }

  /// Standard output on rank 0, and nowhere on the others.
  std::ostream& print();

  /// What `--json` writes.
  nlohmann::json results = {{"metrics", nlohmann::json::object()}};

  /// For a program that has processes of its own. By default they are the launcher's.
  std::function<tl::Group()> group;

 private:
  class Meter;

  std::vector<std::shared_ptr<tl::Callback>> callbacks();
  void run_with_flags(const std::function<void(const tl::Runtime&)>& body);

  std::string description_;
  std::vector<OwnFlag> own_;
  std::shared_ptr<Meter> meter_;
  std::int64_t rank_ = 0;
  std::ostream nowhere_{nullptr};
};

inline double seconds_since(std::chrono::steady_clock::time_point start) {
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

}  // namespace example
