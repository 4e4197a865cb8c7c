#pragma once

#include <torch/nn/module.h>

#include <optional>
#include <set>
#include <string>
#include <vector>

namespace torchloop { inline namespace v1 { namespace detail {

/// A module, or a part of one, that was read from an archive. Until its mode is chosen, it
/// evaluates by itself and trains in a runtime.
class LoadedModule : public torch::nn::Module {
 public:
  using Module::Module;

  bool is_training() const noexcept override { return chosen_mode.value_or(in_runtime && !rests); }

  void train(bool on = true) override {
    chosen_mode = on;
    Module::train(on);
    for (const auto& child : children()) {
      if (auto* part = child->as<LoadedModule>(); part != nullptr && part->rests)
        part->chosen_mode = false;
    }
  }

  std::optional<bool> chosen_mode;
  bool in_runtime = false;
  /// It alone was in eval mode at the export, as a frozen norm is, and stays so.
  bool rests = false;
  /// The buffers that Python's `state_dict` leaves out. Checkpoints have them, and weight files
  /// not.
  std::set<std::string> not_persistent;
};

/// Calls `visit(path, part)` for each `LoadedModule`. A path that is not empty ends with a dot.
template <class Visit>
void for_each_loaded(const torch::nn::Module& root, const Visit& visit,
                     const std::string& path = {}) {
  if (const auto* part = root.as<LoadedModule>()) visit(path, const_cast<LoadedModule&>(*part));
  for (const auto& child : root.named_children())
    for_each_loaded(*child.value(), visit, path + child.key() + '.');
}

/// While it lives, some models are in eval mode. Then each submodule has its own mode again.
class [[nodiscard]] EvalMode {
 public:
  explicit EvalMode(const std::vector<torch::nn::Module*>& models) {
    for (auto* model : models) remember(*model);
    for (auto* model : models) model->eval();
  }

  ~EvalMode() {
    // Parents come first, since `train` also sets all below it.
    for (const auto& [module, training, chosen] : modes_) {
      if (module->is_training() != training) module->train(training);
      if (auto* part = module->as<LoadedModule>()) part->chosen_mode = chosen;
    }
  }
  EvalMode(const EvalMode&) = delete;
  EvalMode& operator=(const EvalMode&) = delete;

 private:
  struct Mode {
    torch::nn::Module* module;
    bool training;
    std::optional<bool> chosen;
  };

  void remember(torch::nn::Module& module) {
    const auto* part = module.as<LoadedModule>();
    modes_.push_back(
        {&module, module.is_training(), part != nullptr ? part->chosen_mode : std::nullopt});
    for (const auto& child : module.children()) remember(*child);
  }

  std::vector<Mode> modes_;
};

}}}  // namespace torchloop::v1::detail
