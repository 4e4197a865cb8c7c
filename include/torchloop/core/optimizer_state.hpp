#pragma once

#include <torch/optim/adagrad.h>
#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/lbfgs.h>
#include <torch/optim/rmsprop.h>
#include <torch/optim/sgd.h>

#include <cstdint>
#include <functional>
#include <torchloop/core/batch.hpp>
#include <torchloop/core/failure.hpp>
#include <torchloop/core/state.hpp>
#include <typeinfo>
#include <vector>

namespace torchloop { inline namespace v1 { namespace detail {

inline std::vector<torch::Tensor> parameters_of(const torch::optim::Optimizer& optimizer) {
  std::vector<torch::Tensor> all;
  for (const auto& group : optimizer.param_groups()) {
    all.insert(all.end(), group.params().begin(), group.params().end());
  }
  return all;
}

/// What torchloop's optimizers keep for one parameter.
struct FusedState : torch::optim::OptimizerCloneableParamState<FusedState> {
  torch::Tensor step;
  torch::Tensor exp_avg;
  torch::Tensor exp_avg_sq;
  torch::Tensor max_exp_avg_sq;
  torch::Tensor momentum_buffer;
};

/// What is kept for an update rule and one parameter.
struct RuleState : torch::optim::OptimizerCloneableParamState<RuleState> {
  explicit RuleState(torch::Dtype of_weight) : weight_type(of_weight) {}

  /// Visits the tensors that belong on the weight's device. A `State` also holds its numbers as
  /// tensors, and reading those there would wait for it.
  void for_each_on_device(const std::function<void(torch::Tensor&)>& visit) {
    for (auto [name, tensor] : std::map(values.tensors())) {
      const auto type = tensor.scalar_type();
      if (tensor.dim() == 1 && tensor.numel() == 1 && type != weight_type &&
          (type == torch::kLong || type == torch::kDouble))
        continue;
      visit(tensor);
      values.set(name, tensor);
    }
  }

  State values;
  torch::Dtype weight_type;
};

/// The members of what an optimizer keeps for one parameter, under PyTorch's names.
struct StateFields {
  std::vector<std::pair<const char*, torch::Tensor*>> tensors;
  std::int64_t* step = nullptr;  // LibTorch's optimizers count on the host
};

template <class Adam>
StateFields adam_fields(Adam& state) {
  return {{{"exp_avg", &state.exp_avg()},
           {"exp_avg_sq", &state.exp_avg_sq()},
           {"max_exp_avg_sq", &state.max_exp_avg_sq()}},
          &state.step()};
}

inline constexpr std::string_view advice_for_own_optimizers =
    "Write it as an update rule: a struct with lr and update(weight, gradient, state, rate). Or "
    "keep its state in members, and rt.track those, or give it save(tl::State&) and load(const "
    "tl::State&), and rt.track the optimizer itself";

inline StateFields fields_of(torch::optim::OptimizerParamState& state) {
  namespace optim = torch::optim;
  if (auto* fused = dynamic_cast<FusedState*>(&state)) {
    return {{{"step", &fused->step},
             {"exp_avg", &fused->exp_avg},
             {"exp_avg_sq", &fused->exp_avg_sq},
             {"max_exp_avg_sq", &fused->max_exp_avg_sq},
             {"momentum_buffer", &fused->momentum_buffer}}};
  }
  if (auto* sgd = dynamic_cast<optim::SGDParamState*>(&state)) {
    return {{{"momentum_buffer", &sgd->momentum_buffer()}}};
  }
  if (auto* adam = dynamic_cast<optim::AdamParamState*>(&state)) return adam_fields(*adam);
  if (auto* adamw = dynamic_cast<optim::AdamWParamState*>(&state)) return adam_fields(*adamw);
  if (auto* rmsprop = dynamic_cast<optim::RMSpropParamState*>(&state)) {
    return {{{"square_avg", &rmsprop->square_avg()},
             {"momentum_buffer", &rmsprop->momentum_buffer()},
             {"grad_avg", &rmsprop->grad_avg()}},
            &rmsprop->step()};
  }
  if (auto* adagrad = dynamic_cast<optim::AdagradParamState*>(&state)) {
    return {{{"sum", &adagrad->sum()}}, &adagrad->step()};
  }
  fail("optimizer: cannot find the tensors in a state of type ",
       c10::demangle(typeid(state).name()), ". ", advice_for_own_optimizers);
}

inline void for_each_state_tensor(torch::optim::OptimizerParamState& state,
                                  const std::function<void(torch::Tensor&)>& visit) {
  if (auto* rule = dynamic_cast<RuleState*>(&state)) return rule->for_each_on_device(visit);
  if (auto* lbfgs = dynamic_cast<torch::optim::LBFGSParamState*>(&state)) {
    auto members = std::tie(lbfgs->d(), lbfgs->H_diag(), lbfgs->prev_flat_grad(), lbfgs->old_dirs(),
                            lbfgs->old_stps(), lbfgs->ro(), lbfgs->al());
    for_each_tensor(members, visit);
    return;
  }
  for (const auto& field : fields_of(state).tensors) for_each_tensor(*field.second, visit);
}

}}}  // namespace torchloop::v1::detail
