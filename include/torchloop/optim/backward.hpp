#pragma once

#include <torch/csrc/autograd/autograd.h>
#include <torch/optim/optimizer.h>

#include <algorithm>
#include <torchloop/device/precision.hpp>
#include <torchloop/distributed/replica.hpp>
#include <torchloop/optim/autograd_graph.hpp>

namespace torchloop { inline namespace v1 { namespace detail {

inline Tensors trainable_parameters(const torch::optim::Optimizer& optimizer) {
  Tensors parameters;
  for (const auto& group : optimizer.param_groups()) {
    for (const auto& parameter : group.params()) {
      if (parameter.requires_grad()) parameters.push_back(parameter);
    }
  }
  return parameters;
}

inline void require_loss(const torch::Tensor& loss) {
  require(loss.defined(), "backward: the loss is an undefined tensor");
  require(loss.numel() == 1, "backward: the loss must be one number, got shape ", loss.sizes());
  require(!loss.is_complex(), "backward: the loss must be real, and is ", loss.scalar_type());
  require(loss.requires_grad(),
          "backward: the loss has no gradient; it was detached, or computed with gradients off");
}

/// The scope of a backward pass: no autocast, and on the caller's thread, where hooks may talk to
/// MPI and no other thread needs waking.
class [[nodiscard]] BackwardScope {
 public:
  BackwardScope() { c10::AutogradState::get_tls_state().set_multithreading_enabled(false); }
  ~BackwardScope() { c10::AutogradState::get_tls_state().set_multithreading_enabled(threaded_); }
  BackwardScope(const BackwardScope&) = delete;
  BackwardScope& operator=(const BackwardScope&) = delete;

 private:
  NoAutocast no_autocast_;
  bool threaded_ = c10::AutogradState::get_tls_state().get_multithreading_enabled();
};

/// What the backward pass starts from. It is undefined for 1.
inline torch::Tensor backward_seed(const torch::Tensor& loss, double factor,
                                   const torch::Tensor& loss_scale) {
  if (!loss_scale.defined()) return factor == 1 ? torch::Tensor() : at::full_like(loss, factor);
  return (loss_scale * factor).to(loss.options()).reshape(loss.sizes());
}

/// A scope in which some tensors have no gradient. They get their own back at its end.
class [[nodiscard]] GradientsSetAside {
 public:
  explicit GradientsSetAside(const Tensors& tensors) {
    for (const auto& tensor : tensors)
      kept_.emplace_back(tensor, std::exchange(tensor.mutable_grad(), {}));
  }
  ~GradientsSetAside() {
    // Backwards, since a tensor may be in the list twice.
    for (auto kept = kept_.rbegin(); kept != kept_.rend(); ++kept)
      kept->first.mutable_grad() = kept->second;
  }
  GradientsSetAside(const GradientsSetAside&) = delete;
  GradientsSetAside& operator=(const GradientsSetAside&) = delete;

 private:
  std::vector<std::pair<torch::Tensor, torch::Tensor>> kept_;
};

/// A backward pass that is to reach one optimizer's parameters, and no others.
///
/// Autograd leaves out the nodes that lead to none of them. A user's function among those may still
/// have such parameters inside, so a graph that has one may have to run whole.
class BackwardPass {
 public:
  BackwardPass(const torch::Tensor& loss, const Replica& replica)
      : loss_(at_least_float(loss)), replica_(replica), graph_(loss) {}

  /// In at least fp32.
  const torch::Tensor& loss() const { return loss_; }
  /// Whether a parameter may get its gradient in several parts.
  bool may_nest() const { return graph_.has_users_function; }

  /// Adds to the parameters' gradients.
  void run(const Tensors& parameters, const torch::Tensor& seed, bool retain_graph) const {
    const BackwardScope scope;
    if (may_nest()) return run_with_users_function(parameters, seed, retain_graph);
    // Working out what to leave out costs autograd a twentieth of a small step.
    torch::autograd::backward({loss_}, {seed}, retain_graph, /*create_graph=*/false,
                              graph_.leads_only_to(parameters) ? Tensors() : parameters);
  }

  /// Returns the gradients instead. That of an unused parameter is undefined.
  Tensors gradients_of(const Tensors& parameters, const torch::Tensor& seed,
                       bool retain_graph) const {
    const BackwardScope scope;
    if (!may_nest())
      return torch::autograd::grad({loss_}, parameters, {seed}, retain_graph,
                                   /*create_graph=*/false, /*allow_unused=*/true);
    const GradientsSetAside pending(parameters);
    run_with_users_function(parameters, seed, retain_graph);
    Tensors gradients;
    for (const auto& parameter : parameters) gradients.push_back(parameter.grad());
    return gradients;
  }

 private:
  void run_with_users_function(const Tensors& parameters, const torch::Tensor& seed,
                               bool retain_graph) const {
    const TensorSet own(parameters);
    const auto is_own = [&](const torch::Tensor& tensor) { return own.contains(tensor); };
    auto leaves = leaves_of(loss_), of_others = replica_.optimizers.parameters();
    const TensorSet shown(leaves);
    std::erase_if(leaves, is_own);
    std::erase_if(of_others, is_own);
    const auto is_shown = [&](const torch::Tensor& tensor) { return shown.contains(tensor); };
    // Another optimizer's part of the graph, such as a GAN's generator, may already be freed. It
    // runs only where one of the own parameters could be hidden in it.
    const bool keeps_out =
        std::ranges::any_of(of_others, is_shown) && std::ranges::all_of(parameters, is_shown);
    const bool whole = leaves.empty() || (!keeps_out && would_skip_users_function(own));
    const GradientsSetAside others(of_others), inputs(leaves);
    // A later pass may need the part that this one would not have run.
    torch::autograd::backward({loss_}, {seed}, retain_graph || (whole && !leaves.empty()),
                              /*create_graph=*/false, whole ? Tensors() : parameters);
  }

  bool would_skip_users_function(const TensorSet& own) const {
    return any_node(loss_.grad_fn().get(), [&](AutogradNode& node) {
      return is_users_function(node) && !any_node(&node, [&](const AutogradNode& below) {
               return own.contains(leaf_of(below));
             });
    });
  }

  torch::Tensor loss_;
  const Replica& replica_;
  GraphOutline graph_;
};

}}}  // namespace torchloop::v1::detail
