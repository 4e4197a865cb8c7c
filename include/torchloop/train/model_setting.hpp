#pragma once

#include <memory>
#include <torchloop/checkpoint/saved_optimizer.hpp>
#include <torchloop/runtime/runtime_state.hpp>
#include <vector>

namespace torchloop { inline namespace v1 { namespace detail {

/// What a recorded step takes for granted: where the weights are, which are frozen, and each mode.
class StepFingerprint {
 public:
  void take(const RuntimeState& runtime) {
    modules_.clear();
    weights_.clear();
    for (const auto& [name, module] : runtime.replica->models) {
      for (const auto& inner : module->modules()) modules_.push_back(inner);
    }
    for (const auto& weight : runtime.replica->weights()) weights_.push_back(weight.second);
    for (const auto& updater : runtime.optimizers) {
      for (const auto& named : loose_among(named_parameters_of(*updater)))
        weights_.push_back(named.second);
    }
    numbers_.clear();
    visit(runtime, [&](std::int64_t number) { numbers_.push_back(number); });
  }

  bool matches(const RuntimeState& runtime) const {
    std::size_t next = 0;
    bool same = true;
    visit(runtime, [&](std::int64_t number) {
      same = same && next < numbers_.size() && numbers_[next] == number;
      ++next;
    });
    return same;
  }

  const Tensors& weights() const { return weights_; }

 private:
  template <class Visit>
  void visit(const RuntimeState& runtime, const Visit& one) const {
    one(std::ssize(runtime.replica->models));
    one(std::ssize(runtime.optimizers));
    for (const auto& module : modules_) one(module->is_training());
    for (const auto& tensor : weights_) {
      one(tensor.has_storage() ? reinterpret_cast<std::intptr_t>(tensor.const_data_ptr()) : 0);
      one(tensor.requires_grad());
    }
    for (const auto& updater : runtime.optimizers)
      one(std::ssize(updater->optimizer->param_groups()));
  }

  std::vector<std::shared_ptr<torch::nn::Module>> modules_;
  Tensors weights_;
  std::vector<std::int64_t> numbers_;
};

}}}  // namespace torchloop::v1::detail
