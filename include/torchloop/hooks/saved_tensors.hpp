#pragma once

#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/saved_variable_hooks.h>

#include <atomic>
#include <functional>
#include <memory>
#include <utility>

namespace torchloop { inline namespace v1 { namespace detail {

/// While it lives, each tensor that this thread saves for a backward pass goes to a hook.
///
/// LibTorch asks its default autograd engine for such hooks, and only Python's has any. So inside
/// a scope the default is a stand-in, which leaves all else to the real one.
class [[nodiscard]] SavedTensorScope {
 public:
  using Hook = std::unique_ptr<torch::autograd::SavedVariableHooks>;

  explicit SavedTensorScope(std::function<Hook()> make_hook) : make_hook_(std::move(make_hook)) {
    current_ = nullptr;
    real_ = &Engine::get_default_engine();
    torch::autograd::set_default_engine_stub(&engine_of_thread);
    current_ = this;
  }
  ~SavedTensorScope() { current_ = outer_; }
  SavedTensorScope(const SavedTensorScope&) = delete;
  SavedTensorScope& operator=(const SavedTensorScope&) = delete;

 private:
  using Engine = torch::autograd::Engine;

  struct StandIn final : Engine {
    Hook get_default_saved_variable_hooks() override { return current_->make_hook_(); }
    torch::autograd::variable_list execute(const torch::autograd::edge_list& roots,
                                           const torch::autograd::variable_list& inputs,
                                           bool keep_graph, bool create_graph, bool accumulate_grad,
                                           const torch::autograd::edge_list& outputs) override {
      return real_.load()->execute(roots, inputs, keep_graph, create_graph, accumulate_grad,
                                   outputs);
    }
  };

  static Engine& engine_of_thread() {
    static auto* const stand_in = new StandIn;  // never freed, since LibTorch asks until it exits
    return current_ != nullptr ? *stand_in : *real_.load();
  }

  static inline std::atomic<Engine*> real_;
  static inline thread_local SavedTensorScope* current_ = nullptr;

  std::function<Hook()> make_hook_;
  SavedTensorScope* outer_ = current_;
};

}}}  // namespace torchloop::v1::detail
