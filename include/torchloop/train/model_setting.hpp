#pragma once

#include <torchloop/checkpoint/saved_optimizer.hpp>
#include <torchloop/runtime/runtime_state.hpp>

namespace torchloop { inline namespace v1 { namespace detail {

/// What a compiled step takes for granted of the models: each module's mode, where the weights
/// are, which are frozen, and which the optimizers have.
class ModelSetting {
 public:
  explicit ModelSetting(const RuntimeState& runtime) {
    for (const auto& [name, module] : runtime.replica->models) {
      for (const auto& inner : module->modules()) modules_.push_back(inner);
    }
    for (const auto& weight : runtime.replica->weights()) weights_.push_back(weight.second);
    for (const auto& updater : runtime.optimizers) {
      groups_.emplace_back(updater->optimizer, updater->optimizer->param_groups().size());
      for (const auto& named : loose_among(named_parameters_of(*updater)))
        weights_.push_back(named.second);
    }
    taken_ = now();
    holds = unchanged([this, &runtime](const auto& one) {
      one(std::ssize(runtime.replica->models));
      for (const auto& updater : runtime.optimizers)
        one(std::ssize(updater->optimizer->param_groups()));
      for (const auto& module : modules_) one(module->is_training());
      for (const auto& weight : weights_) one(address_of(weight) + weight.requires_grad());
    });
  }

  ModelSetting(const ModelSetting&) = delete;
  ModelSetting& operator=(const ModelSetting&) = delete;

  /// Runs `work` in this setting, whatever the models have by now.
  void run_in(c10::function_ref<void()> work) const {
    if (holds()) return work();
    std::vector<std::pair<torch::optim::Optimizer*, torch::optim::OptimizerParamGroup>> added;
    const auto back = c10::make_scope_exit([&, present = now()] {
      put(present);
      for (auto group = added.rbegin(); group != added.rend(); ++group)
        group->first->param_groups().push_back(group->second);
    });
    for (const auto& [optimizer, count] : groups_) {
      for (auto& all = optimizer->param_groups(); all.size() > count; all.pop_back())
        added.emplace_back(optimizer.get(), all.back());
    }
    put(taken_);
    work();
  }

  std::function<bool()> holds;

 private:
  struct Values {
    std::vector<bool> modes;
    /// Handles on each weight's memory, which say whether it trains.
    Tensors weights;
  };

  static std::int64_t address_of(const torch::Tensor& tensor) {
    return tensor.has_storage() ? 2 * reinterpret_cast<std::intptr_t>(tensor.const_data_ptr()) : 0;
  }

  Values now() const {
    Values values;
    for (const auto& module : modules_) values.modes.push_back(module->is_training());
    for (const auto& weight : weights_)
      values.weights.push_back(weight.variable_data().requires_grad_(weight.requires_grad()));
    return values;
  }

  /// A module comes before its children, which `train` also sets.
  void put(const Values& values) const {
    const ThreadMode::Pause unrecorded;
    for (std::size_t i = 0; i < modules_.size(); ++i) {
      if (modules_[i]->is_training() != values.modes[i]) modules_[i]->train(values.modes[i]);
    }
    for (std::size_t i = 0; const auto& weight : weights_) {
      const auto& wanted = values.weights[i++];
      if (address_of(weight) != address_of(wanted)) weight.set_data(wanted);
      if (weight.requires_grad() != wanted.requires_grad())
        weight.requires_grad_(wanted.requires_grad());
    }
  }

  std::vector<std::shared_ptr<torch::nn::Module>> modules_;
  Tensors weights_;
  /// Each optimizer, with the number of its parameter groups.
  std::vector<std::pair<std::shared_ptr<torch::optim::Optimizer>, std::size_t>> groups_;
  Values taken_;
};

}}}  // namespace torchloop::v1::detail
