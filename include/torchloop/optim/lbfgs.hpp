#pragma once

#include <c10/util/FunctionRef.h>
#include <torch/optim/lbfgs.h>

#include <functional>
#include <memory>
#include <torchloop/core/optimizer_state.hpp>
#include <torchloop/core/state.hpp>
#include <torchloop/distributed/collectives.hpp>
#include <torchloop/metrics/weight.hpp>
#include <utility>

// LibTorch's L-BFGS computes the loss many times in one update, and needs its value too.

namespace torchloop { inline namespace v1 { namespace detail {

/// Runs an update's backward passes again.
using Closure = c10::function_ref<void()>;

/// The loss of one update, weighted as its gradient is. It reads each on the host, as L-BFGS does.
class UpdateLoss {
 public:
  void add(const torch::Tensor& loss, const Weight& weight) {
    const double count =
        weight.count.value() * (weight.fraction.defined() ? weight.fraction.item<double>() : 1);
    if (count == 0) return;
    count_ += count;
    summed_ = weight.summed;
    // A running mean, which leaves a single loss unrounded.
    value_ += summed_ ? loss.item<double>() : (loss.item<double>() - value_) * (count / count_);
  }

  double over(const Collectives& group) const {
    if (!group.several()) return value_;
    const auto sums =
        group.all_reduce({summed_ ? value_ : value_ * count_, count_, summed_ ? 1. : 0.});
    return sums[2] > 0 ? sums[0] : sums[0] / sums[1];
  }

 private:
  double value_ = 0, count_ = 0;
  bool summed_ = false;
};

/// Calls `visit(name, member)` on all of the state but a scratch list.
template <class Visit>
void for_each_member(torch::optim::LBFGSParamState& state, const Visit& visit) {
  visit("func_evals", state.func_evals());
  visit("n_iter", state.n_iter());
  visit("t", state.t());
  visit("prev_loss", state.prev_loss());
  visit("d", state.d());
  visit("H_diag", state.H_diag());
  visit("prev_flat_grad", state.prev_flat_grad());
  visit("old_dirs", state.old_dirs());
  visit("old_stps", state.old_stps());
  visit("ro", state.ro());
}

inline State saved_lbfgs(torch::optim::LBFGSParamState& state) {
  State saved;
  for_each_member(state, [&]<class T>(const std::string& name, const T& member) {
    if constexpr (std::same_as<T, std::deque<torch::Tensor>>) {
      for (std::size_t i = 0; i < member.size(); ++i) saved.set(text_of(name, '/', i), member[i]);
    } else {
      saved.set(name, member);
    }
  });
  return saved;
}

/// Makes copies, which are like the parameter in type and device.
inline std::unique_ptr<torch::optim::LBFGSParamState> loaded_lbfgs(const State& saved,
                                                                   const torch::Tensor& parameter) {
  auto state = std::make_unique<torch::optim::LBFGSParamState>();
  const auto tensor = [&](const std::string& name) {
    return saved.get(name).to(parameter.device(), parameter.scalar_type(), /*non_blocking=*/false,
                              /*copy=*/true);
  };
  for_each_member(*state, [&]<class T>(const std::string& name, T& member) {
    if constexpr (std::same_as<T, std::deque<torch::Tensor>>) {
      while (saved.contains(text_of(name, '/', member.size())))
        member.push_back(tensor(text_of(name, '/', member.size())));
    } else if constexpr (std::same_as<T, torch::Tensor>) {
      if (saved.contains(name)) member = tensor(name);
    } else {
      member = saved.get<T>(name);
    }
  });
  return state;
}

/// One update. `evaluate` leaves the gradients in the parameters, and returns the loss. If it
/// throws, the weights and the history are as they were, and not at some point of a line search.
inline void step_lbfgs(torch::optim::Optimizer& optimizer,
                       const std::function<double()>& evaluate) {
  const auto parameters = parameters_of(optimizer);
  Tensors before;
  for (const auto& parameter : parameters) before.push_back(parameter.clone());
  std::optional<torch::optim::LBFGSParamState> history;
  for (const auto& entry : optimizer.state()) {
    auto& gradient = history.emplace(dynamic_cast<torch::optim::LBFGSParamState&>(*entry.second))
                         .prev_flat_grad();
    if (gradient.defined()) gradient = gradient.clone();  // the only one that changes in place
  }
  try {
    optimizer.step([&] {
      const double loss = evaluate();
      // It takes a flat view of each.
      for (const auto& parameter : parameters) {
        if (auto& gradient = parameter.mutable_grad(); gradient.defined())
          gradient = gradient.contiguous();
      }
      return at::scalar_tensor(loss, torch::kDouble);
    });
  } catch (...) {
    for (std::size_t i = 0; i < before.size(); ++i) parameters[i].copy_(before[i]);
    optimizer.state().clear();
    if (history)
      optimizer.state()[parameters.front().unsafeGetTensorImpl()] =
          std::make_unique<torch::optim::LBFGSParamState>(*history);
    throw;
  }
}

}}}  // namespace torchloop::v1::detail
