#pragma once

#include <functional>
#include <memory>
#include <torchloop/core/weights.hpp>
#include <unordered_map>

namespace torchloop { inline namespace v1 { namespace detail {

/// The same values, for a backward pass to fail at if it needs their gradient.
inline torch::Tensor refusing_gradient(const torch::Tensor& tensor,
                                       std::shared_ptr<const std::string> message) {
  auto view = tensor.alias();
  view.register_hook([message = std::move(message)](const torch::Tensor&) { fail(*message); });
  return view;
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

}}}  // namespace torchloop::v1::detail
