#pragma once

#include <torch/optim/adagrad.h>
#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/lbfgs.h>
#include <torch/optim/rmsprop.h>
#include <torch/optim/sgd.h>

#include <array>
#include <torchloop/core/batch.hpp>
#include <torchloop/core/failure.hpp>
#include <typeinfo>

namespace torchloop::inline v1::detail {

/// What torchloop's optimizers keep for one parameter.
struct FusedState : torch::optim::OptimizerCloneableParamState<FusedState> {
  torch::Tensor step;
  std::array<torch::Tensor, 3> moments;
};

/// Calls `visit(torch::Tensor&)` on each tensor that an optimizer keeps for one parameter.
template <class Visit>
void for_each_state_tensor(torch::optim::OptimizerParamState& state, const Visit& visit) {
  namespace optim = torch::optim;
  const auto each = [&](auto&... members) { (for_each_tensor(members, visit), ...); };
  if (auto* fused = dynamic_cast<FusedState*>(&state)) {
    each(fused->step, fused->moments);
  } else if (auto* sgd = dynamic_cast<optim::SGDParamState*>(&state)) {
    each(sgd->momentum_buffer());
  } else if (auto* adam = dynamic_cast<optim::AdamParamState*>(&state)) {
    each(adam->exp_avg(), adam->exp_avg_sq(), adam->max_exp_avg_sq());
  } else if (auto* adamw = dynamic_cast<optim::AdamWParamState*>(&state)) {
    each(adamw->exp_avg(), adamw->exp_avg_sq(), adamw->max_exp_avg_sq());
  } else if (auto* rmsprop = dynamic_cast<optim::RMSpropParamState*>(&state)) {
    each(rmsprop->square_avg(), rmsprop->momentum_buffer(), rmsprop->grad_avg());
  } else if (auto* adagrad = dynamic_cast<optim::AdagradParamState*>(&state)) {
    each(adagrad->sum());
  } else if (auto* lbfgs = dynamic_cast<optim::LBFGSParamState*>(&state)) {
    each(lbfgs->d(), lbfgs->H_diag(), lbfgs->prev_flat_grad(), lbfgs->old_dirs(),
         lbfgs->old_stps(), lbfgs->ro(), lbfgs->al());
  } else {
    fail("optimizer: cannot find the tensors in a state of type ",
         c10::demangle(typeid(state).name()));
  }
}

}  // namespace torchloop::inline v1::detail
