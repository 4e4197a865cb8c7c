#pragma once

#include <torch/csrc/autograd/autograd.h>
#include <torch/optim/optimizer.h>

#include <functional>
#include <memory>
#include <torchloop/core/number.hpp>
#include <torchloop/core/weights.hpp>
#include <torchloop/device/precision.hpp>
#include <unordered_map>
#include <vector>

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

/// Passes each parameter's gradient through a function as it arrives. The hooks stay, because
/// LibTorch keeps a slot for every hook that was ever removed.
class GradientHooks {
 public:
  using Function = std::function<torch::Tensor(std::size_t, const torch::Tensor&)>;

  GradientHooks() = default;
  GradientHooks(const GradientHooks&) = delete;
  GradientHooks& operator=(const GradientHooks&) = delete;

  /// `function` is called with a parameter's index until the result is destroyed.
  [[nodiscard]] std::shared_ptr<Function> attach(const Tensors& parameters, Function function) {
    auto attached = std::make_shared<Function>(std::move(function));
    for (std::size_t i = 0; i < parameters.size(); ++i) {
      auto& hook = hooks_[parameters[i].unsafeGetTensorImpl()];
      if (!hook) hook = install(parameters[i]);
      hook->index = i;
      hook->function = attached;
    }
    return attached;
  }

 private:
  struct Hook {
    torch::Tensor parameter;
    std::size_t index = 0;
    std::weak_ptr<Function> function{};
  };

  static std::shared_ptr<Hook> install(const torch::Tensor& parameter) {
    auto hook = std::make_shared<Hook>(Hook{parameter});
    parameter.register_hook([weak = std::weak_ptr(hook)](const torch::Tensor& gradient) {
      const auto live = weak.lock();
      const auto function = live ? live->function.lock() : nullptr;
      return function && gradient.defined() ? (*function)(live->index, gradient) : gradient;
    });
    return hook;
  }

  std::unordered_map<const void*, std::shared_ptr<Hook>> hooks_;
};

/// Adds up weighted gradients for one update. The parameters hold sum(w g) / reference, where the
/// reference is of the weights' own size: so nothing overflows, and one batch is not scaled at all.
class WeightedGradients {
 public:
  using Arrived = std::function<void(std::size_t, const torch::Tensor&)>;

  /// Whether there was a backward pass since the last `clear`.
  bool pending() const { return pending_; }
  const Tensors& parameters() const { return parameters_; }
  double reference() const { return reference_ == 0 ? 1 : reference_; }
  Number weight() const { return on_device_.defined() ? Number(on_device_ + on_host_) : on_host_; }

  void begin(const torch::optim::Optimizer& optimizer) {
    if (pending_) return;
    parameters_ = trainable_parameters(optimizer);
    require(!parameters_.empty(), "backward: none of the optimizer's parameters needs a gradient");
    for (const auto& group : optimizer.param_groups()) {
      for (const auto& parameter : group.params()) parameter.mutable_grad().reset();
    }
    pending_ = true;
  }

  /// `arrived`, if given, sees each gradient before it is added to its parameter's.
  void backward(const torch::Tensor& loss, const Number& weight, const torch::Tensor& loss_scale,
                bool retain_graph, const Arrived& arrived) {
    const double factor = admit(weight);
    if (factor == 0) return;
    const BackwardScope scope;
    std::shared_ptr<GradientHooks::Function> attached;
    if (arrived || !weight.on_host()) {
      attached = hooks_.attach(parameters_, [&](std::size_t index, const torch::Tensor& gradient) {
        auto weighted = weight.on_host() ? gradient : weigh(gradient, weight.tensor());
        if (arrived) arrived(index, weighted);
        return weighted;
      });
    }
    const auto wide = at_least_float(loss);
    torch::autograd::backward({wide}, {backward_seed(wide, factor, loss_scale)}, retain_graph,
                              /*create_graph=*/false, parameters_);
  }

  /// Adds gradients that a captured step computed. They land at the same addresses in every
  /// update, so that the update can be captured too.
  void accept(const Tensors& gradients, const Number& weight) {
    const double factor = admit(weight);
    if (factor == 0) return;
    kept_.resize(parameters_.size());
    Tensors fresh, sums, terms;
    for (std::size_t i = 0; i < parameters_.size(); ++i) {
      if (!gradients.at(i).defined()) continue;
      auto& sum = parameters_[i].mutable_grad();
      if (!sum.defined()) fresh.push_back(sum = kept_like(i));
      sums.push_back(sum);
      terms.push_back(weight.on_host() ? gradients[i] : weigh(gradients[i], weight.tensor()));
    }
    if (sums.empty()) return;
    if (fresh.size() == sums.size() && factor == 1) {
      at::_foreach_copy_(sums, terms);
      return;
    }
    if (!fresh.empty()) at::_foreach_zero_(fresh);
    at::_foreach_add_(sums, terms, factor);
  }

  /// The gradients that there are, made dense.
  Tensors list() const {
    Tensors gradients;
    gradients.reserve(parameters_.size());
    for (const auto& parameter : parameters_) {
      auto& gradient = parameter.mutable_grad();
      if (!gradient.defined()) continue;
      if (gradient.is_sparse()) gradient = gradient.to_dense();
      gradients.push_back(gradient);
    }
    return gradients;
  }

  /// Trades the parameters' gradients for this object's own, where another optimizer shares them.
  void swap_with_stash() {
    stash_.resize(parameters_.size());
    for (std::size_t i = 0; i < stash_.size(); ++i) {
      std::swap(stash_[i], parameters_[i].mutable_grad());
    }
  }

  void drop_gradients() {
    for (const auto& parameter : parameters_) parameter.mutable_grad().reset();
  }

  void clear() {
    if (pending_) drop_gradients();
    stash_.clear();
    on_device_.reset();
    reference_ = on_host_ = 0;
    pending_ = false;
  }

 private:
  /// Counts the weight, and returns the factor on the loss: 0 for a batch that adds nothing.
  double admit(const Number& weight) {
    if (!weight.on_host()) {
      const auto& tensor = weight.tensor();
      const auto wide = tensor.to(wide_float(tensor.device()));
      on_device_ = on_device_.defined() ? on_device_ + wide : wide.clone();
      reference_ = reference();
      return 1;
    }
    const double value = weight.value();

    if (value > 2 * reference_) {
      if (reference_ != 0) {
        for (const auto& gradient : list()) gradient.mul_(reference_ / value);
      }
      reference_ = value;
    }
    on_host_ += value;
    return value == 0 ? 0 : value / reference_;
  }

  /// Masked and not only scaled, because 0 * NaN is NaN.
  torch::Tensor weigh(const torch::Tensor& gradient, const torch::Tensor& weight) const {
    const auto dense = gradient.is_sparse() ? gradient.to_dense() : gradient;
    auto weighted = (dense * weight).masked_fill_(weight == 0, 0);
    return reference_ == 1 ? weighted : weighted.div_(reference_);
  }

  const torch::Tensor& kept_like(std::size_t index) {
    auto& kept = kept_[index];
    const auto& parameter = parameters_[index];
    const bool fits = kept.defined() && kept.sizes() == parameter.sizes() &&
                      kept.device() == parameter.device() && kept.dtype() == parameter.dtype();
    if (!fits) kept = at::empty_like(parameter);
    return kept;
  }

  Tensors parameters_, kept_, stash_;
  GradientHooks hooks_;
  double reference_ = 0;
  double on_host_ = 0;
  torch::Tensor on_device_;
  bool pending_ = false;
};

}}}  // namespace torchloop::v1::detail
