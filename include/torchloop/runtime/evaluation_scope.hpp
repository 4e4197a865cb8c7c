#pragma once

#include <torch/nn/module.h>

#include <memory>
#include <torchloop/core/access.hpp>
#include <torchloop/core/modes.hpp>
#include <utility>
#include <vector>

namespace torchloop { inline namespace v1 {

/// While it lives there are no gradients, and a runtime's models are in eval mode. Made by
/// `Runtime::evaluating`.
class [[nodiscard]] EvaluationScope {
 private:
  friend detail::Access;

  using Models = std::vector<std::pair<std::string, std::shared_ptr<torch::nn::Module>>>;

  explicit EvaluationScope(const Models& models) : modes_(modules_of(models)) {}

  static std::vector<torch::nn::Module*> modules_of(const Models& models) {
    std::vector<torch::nn::Module*> modules;
    modules.reserve(models.size());
    for (const auto& model : models) modules.push_back(model.second.get());
    return modules;
  }

  torch::NoGradGuard no_gradients_;
  detail::EvalMode modes_;
};

}}  // namespace torchloop::v1
