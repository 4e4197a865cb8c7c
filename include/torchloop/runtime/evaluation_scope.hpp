#pragma once

#include <torch/nn/module.h>

#include <memory>
#include <torchloop/core/access.hpp>
#include <utility>
#include <vector>

namespace torchloop { inline namespace v1 {

/// While it lives there are no gradients, and a runtime's models are in eval mode. Made by
/// `Runtime::evaluating`.
class [[nodiscard]] EvaluationScope {
 public:
  ~EvaluationScope() {
    // Parents come first, since `train` also sets all below it.
    for (const auto& [module, training] : modes_) {
      if (module->is_training() != training) module->train(training);
    }
  }
  EvaluationScope(const EvaluationScope&) = delete;
  EvaluationScope& operator=(const EvaluationScope&) = delete;

 private:
  friend detail::Access;

  explicit EvaluationScope(
      const std::vector<std::pair<std::string, std::shared_ptr<torch::nn::Module>>>& models) {
    for (const auto& model : models) remember(*model.second);
    for (const auto& model : models) model.second->eval();
  }

  void remember(torch::nn::Module& module) {
    modes_.emplace_back(&module, module.is_training());
    for (const auto& child : module.children()) remember(*child);
  }

  torch::NoGradGuard no_gradients_;
  std::vector<std::pair<torch::nn::Module*, bool>> modes_;
};

}}  // namespace torchloop::v1
