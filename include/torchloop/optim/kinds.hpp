#pragma once

#include <memory>
#include <string>
#include <torchloop/core/optimizer_state.hpp>
#include <torchloop/optim/fused.hpp>
#include <typeinfo>

// What torchloop knows of each class of optimizer.

namespace torchloop { inline namespace v1 { namespace detail {

/// A class's name as users write it, which is also its name in a checkpoint.
inline std::string class_name(const std::type_info& type) {
  auto name = c10::demangle(type.name());
  constexpr std::string_view version_namespace = "torchloop::v1::";
  if (name.starts_with(version_namespace)) name.erase(0, version_namespace.size());
  return name;
}

/// An empty state for one parameter.
inline std::unique_ptr<torch::optim::OptimizerParamState> new_state(
    const torch::optim::Optimizer& optimizer) {
  namespace optim = torch::optim;
  const auto* any = &optimizer;
  if (dynamic_cast<const FusedOptimizer*>(any)) return std::make_unique<FusedState>();
  if (dynamic_cast<const optim::SGD*>(any)) return std::make_unique<optim::SGDParamState>();
  if (dynamic_cast<const optim::Adam*>(any)) return std::make_unique<optim::AdamParamState>();
  if (dynamic_cast<const optim::AdamW*>(any)) return std::make_unique<optim::AdamWParamState>();
  if (dynamic_cast<const optim::RMSprop*>(any)) return std::make_unique<optim::RMSpropParamState>();
  if (dynamic_cast<const optim::Adagrad*>(any)) return std::make_unique<optim::AdagradParamState>();
  fail("optimizer: cannot restore the state of a ", class_name(typeid(optimizer)));
}

/// A group's options but the rate, for comparing them between processes.
inline std::vector<double> fixed_options_of(const torch::optim::OptimizerOptions& options) {
  namespace optim = torch::optim;
  const auto list = [](auto... values) { return std::vector{static_cast<double>(values)...}; };
  const auto of_adam = [&](const auto& adam) {
    return list(std::get<0>(adam.betas()), std::get<1>(adam.betas()), adam.eps(),
                adam.weight_decay(), adam.amsgrad());
  };
  if (const auto* fused = dynamic_cast<const FusedOptions*>(&options)) return fused->fixed();
  if (const auto* adam = dynamic_cast<const optim::AdamOptions*>(&options)) return of_adam(*adam);
  if (const auto* adam = dynamic_cast<const optim::AdamWOptions*>(&options)) return of_adam(*adam);
  if (const auto* sgd = dynamic_cast<const optim::SGDOptions*>(&options)) {
    return list(sgd->momentum(), sgd->dampening(), sgd->weight_decay(), sgd->nesterov());
  }
  if (const auto* rms = dynamic_cast<const optim::RMSpropOptions*>(&options)) {
    return list(rms->alpha(), rms->eps(), rms->weight_decay(), rms->momentum(), rms->centered());
  }
  if (const auto* adagrad = dynamic_cast<const optim::AdagradOptions*>(&options)) {
    return list(adagrad->lr_decay(), adagrad->weight_decay(), adagrad->eps());
  }
  return {};
}

}}}  // namespace torchloop::v1::detail
