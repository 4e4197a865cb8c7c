#pragma once

#include <torch/nn/cloneable.h>

#include <memory>
#include <mutex>
#include <optional>
#include <torchloop/core/modes.hpp>
#include <torchloop/core/weights.hpp>
#include <vector>

namespace torchloop { inline namespace v1 { namespace detail {
struct Children;
}}}  // namespace torchloop::v1::detail

/// A module's own ways to list its children allocate, which a predictor's call must not. This
/// template is its friend.
template <>
class torch::nn::Cloneable<torchloop::detail::Children> {
 public:
  static const auto& of(const Module& module) { return module.children_; }
};

namespace torchloop { inline namespace v1 { namespace detail {

inline const auto& children_of(const torch::nn::Module& module) {
  return torch::nn::Cloneable<Children>::of(module);
}

/// While it lives, each `Model` that this thread calls is in eval mode for that call.
class [[nodiscard]] Predicting {
 public:
  /// Keeps a module in eval mode. Threads that would each change a shared one's mode take turns.
  class [[nodiscard]] Call {
   public:
    explicit Call(torch::nn::Module& module) {
      if (any_trains(module)) mode_.emplace(std::vector{&module});
      else turn_.unlock();
    }

   private:
    static bool any_trains(const torch::nn::Module& module) {
      return module.is_training() || std::ranges::any_of(module.children(), [](const auto& child) {
               return any_trains(*child);
             });
    }

    static inline std::recursive_mutex mutex_;
    std::unique_lock<std::recursive_mutex> turn_{mutex_};
    std::optional<EvalMode> mode_;
  };

  Predicting() { current_ = this; }
  ~Predicting() { current_ = outer_; }
  Predicting(const Predicting&) = delete;
  Predicting& operator=(const Predicting&) = delete;

  /// Nothing outside such a scope.
  template <class Module>
  static std::unique_ptr<Call> enter(const std::shared_ptr<Module>& module) {
    if (current_ == nullptr) return nullptr;
    for (const auto& weight : weights_of(*module)) current_->weights.push_back(weight.second);
    current_->modules.push_back(module);
    for (auto& inner : module->modules(/*include_self=*/false))
      current_->modules.push_back(std::move(inner));
    return std::make_unique<Call>(*module);
  }

  /// The modules that were entered, with all that they hold.
  std::vector<std::shared_ptr<torch::nn::Module>> modules;
  Tensors weights;

 private:
  static inline thread_local Predicting* current_ = nullptr;
  Predicting* outer_ = current_;
};

}}}  // namespace torchloop::v1::detail
