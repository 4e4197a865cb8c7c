#pragma once

#include <memory>
#include <string>
#include <torchloop/core/optimizer_state.hpp>
#include <torchloop/optim/fused.hpp>
#include <torchloop/optim/rule.hpp>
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

/// For an update rule, the rule's name.
inline std::string kind_of(const torch::optim::Optimizer& optimizer) {
  const auto* rule = dynamic_cast<const RuleOptimizer*>(&optimizer);
  return class_name(rule != nullptr ? rule->rule_type() : typeid(optimizer));
}

template <class... Kinds>
bool is_one_of(const torch::optim::Optimizer& optimizer) {
  return ((dynamic_cast<const Kinds*>(&optimizer) != nullptr) || ...);
}

/// Whether a checkpoint can hold what it keeps in LibTorch's map of states.
inline bool is_known(const torch::optim::Optimizer& optimizer) {
  namespace optim = torch::optim;
  return is_one_of<FusedOptimizer, RuleOptimizer, optim::SGD, optim::Adam, optim::AdamW,
                   optim::RMSprop, optim::Adagrad, optim::LBFGS>(optimizer);
}

/// Whether a class of the user's may have data members. `bytes` is its size, or 0 if unknown.
inline bool may_have_own_members(const torch::optim::Optimizer& optimizer, std::size_t bytes) {
  namespace optim = torch::optim;
  if (is_one_of<FusedOptimizer, RuleOptimizer>(optimizer)) return false;
  for (const auto* type : {&typeid(optim::SGD), &typeid(optim::Adam), &typeid(optim::AdamW),
                           &typeid(optim::RMSprop), &typeid(optim::Adagrad)}) {
    if (typeid(optimizer) == *type) return false;
  }
  if (is_one_of<optim::LBFGS>(optimizer))
    return typeid(optimizer) != typeid(optim::LBFGS) && bytes != sizeof(optim::LBFGS);
  return bytes != sizeof(optim::Optimizer);
}

inline void require_saveable(const std::string& name, const torch::optim::Optimizer& optimizer) {
  if (optimizer.state().empty() || is_known(optimizer)) return;
  fail("checkpoint: the state of optimizer \"", name, "\", a ", kind_of(optimizer),
       ", cannot be saved. ", advice_for_own_optimizers);
}

/// LibTorch's adaptive optimizers square a complex gradient as a complex number. PyTorch's square
/// its two parts, as torchloop's do.
inline void require_support_of_complex(const torch::optim::Optimizer& optimizer) {
  namespace optim = torch::optim;
  const auto& type = typeid(optimizer);
  require(type != typeid(optim::Adam) && type != typeid(optim::AdamW) &&
              type != typeid(optim::RMSprop) && type != typeid(optim::Adagrad) &&
              type != typeid(optim::LBFGS),
          "optimizer: ", class_name(type),
          " updates complex parameters wrongly; use tl::Adam, tl::AdamW or SGD");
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

/// Calls `visit(name, option)` on each option of one of LibTorch's optimizers but the rate. An
/// option is a reference to a number or a bool.
template <class Visit>
void for_each_stock_option(torch::optim::OptimizerOptions& options, const Visit& visit) {
  namespace optim = torch::optim;
  const auto of_adam = [&](auto& adam) {
    visit("beta1", std::get<0>(adam.betas()));
    visit("beta2", std::get<1>(adam.betas()));
    visit("eps", adam.eps());
    visit("weight_decay", adam.weight_decay());
    visit("amsgrad", adam.amsgrad());
  };
  if (auto* adam = dynamic_cast<optim::AdamOptions*>(&options)) of_adam(*adam);
  if (auto* adamw = dynamic_cast<optim::AdamWOptions*>(&options)) of_adam(*adamw);
  if (auto* sgd = dynamic_cast<optim::SGDOptions*>(&options)) {
    visit("momentum", sgd->momentum());
    visit("dampening", sgd->dampening());
    visit("weight_decay", sgd->weight_decay());
    visit("nesterov", sgd->nesterov());
  }
  if (auto* rms = dynamic_cast<optim::RMSpropOptions*>(&options)) {
    visit("alpha", rms->alpha());
    visit("eps", rms->eps());
    visit("weight_decay", rms->weight_decay());
    visit("momentum", rms->momentum());
    visit("centered", rms->centered());
  }
  if (auto* adagrad = dynamic_cast<optim::AdagradOptions*>(&options)) {
    visit("lr_decay", adagrad->lr_decay());
    visit("weight_decay", adagrad->weight_decay());
    visit("eps", adagrad->eps());
  }
  if (auto* lbfgs = dynamic_cast<optim::LBFGSOptions*>(&options)) {
    visit("max_iter", lbfgs->max_iter());
    visit("tolerance_grad", lbfgs->tolerance_grad());
    visit("tolerance_change", lbfgs->tolerance_change());
  }
}

/// A group's options but the rate, for comparing them between processes.
inline std::vector<double> fixed_options_of(torch::optim::OptimizerOptions& options) {
  if (const auto* fused = dynamic_cast<const FusedOptions*>(&options)) return fused->fixed();
  std::vector<double> values;
  for_each_stock_option(
      options, [&](const char*, auto value) { values.push_back(static_cast<double>(value)); });
  return values;
}

}}}  // namespace torchloop::v1::detail
