#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/ScopeExit.h>

#include <atomic>
#include <functional>
#include <mutex>
#include <torchloop/core/thread_mode.hpp>
#include <unordered_map>

namespace torchloop { inline namespace v1 { namespace detail {

/// While it lives, each operation that this thread sends to a device, below autograd and autocast,
/// goes through a handler. The handler's own calls go on to the enclosing one, or to the device.
class [[nodiscard]] Interception {
 public:
  using Handler = std::function<void(const c10::OperatorHandle&, torch::jit::Stack*)>;

  /// Only where it `is_available`.
  explicit Interception(Handler handler) : handler_(std::move(handler)) { current_ = this; }
  ~Interception() { current_ = outer_; }
  Interception(const Interception&) = delete;
  Interception& operator=(const Interception&) = delete;

  /// Gives each operator a kernel under the key. That comes before the key's one fallback, which
  /// PyTorch takes for itself after 2.14. False where another library has given one such a kernel.
  static bool is_available() {
    static auto* const registry = new Registry;  // never freed, since operators run until the exit
    const std::scoped_lock lock(registry->mutex);
    auto& dispatcher = c10::Dispatcher::singleton();
    if (!has_new_operators_.exchange(false)) return registry->is_whole;
    for (const auto& name : dispatcher.getAllOpNames()) {
      const auto op = dispatcher.findSchema(name);
      if (!op || registry->kernels.contains(name)) continue;
      if (op->hasKernelForDispatchKey(interception_key)) return registry->is_whole = false;
      registry->kernels.emplace(
          name, dispatcher.registerImpl(name, interception_key,
                                        c10::KernelFunction::makeFromBoxedFunction<&intercept>(),
                                        std::nullopt, nullptr, "torchloop"));
    }
    return registry->is_whole = true;
  }

  /// From a handler: calls an operation, which draws from `generator` and from no other.
  static void call_with(const at::Generator& generator, const c10::OperatorHandle& op,
                        torch::jit::Stack* stack) {
    const auto back = c10::make_scope_exit(
        [before = std::exchange(stand_in_, &generator)] { stand_in_ = before; });
    op.callBoxed(stack);
  }

  using InnerHandler = c10::function_ref<bool(const c10::OperatorHandle&, torch::jit::Stack*)>;

  /// Gives `handler` the operations that `call` makes, and those that their kernels make.
  /// The handler returns false for one that is to go on to the device.
  static void look_inside(InnerHandler handler, c10::function_ref<void()> call) {
    const auto back =
        c10::make_scope_exit([before = std::exchange(inner_, &handler)] { inner_ = before; });
    const c10::impl::IncludeDispatchKeyGuard included(interception_key);
    call();
  }

  /// What an inner handler has given to `call_with`, or null.
  static const at::Generator* stand_in() { return stand_in_; }

 private:
  struct Listener final : c10::OpRegistrationListener {
    void onOperatorRegistered(const c10::OperatorHandle&) override { has_new_operators_ = true; }
    void onOperatorDeregistered(const c10::OperatorHandle&) override { has_new_operators_ = true; }
  };

  struct Registry {
    std::mutex mutex;
    std::unordered_map<c10::OperatorName, c10::RegistrationHandleRAII> kernels;
    bool is_whole = false;
    c10::RegistrationHandleRAII listening =
        c10::Dispatcher::singleton().addRegistrationListener(std::make_unique<Listener>());
  };

  static void intercept(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                        torch::jit::Stack* stack) {
    if (auto* const innermost = current_) {
      current_ = innermost->outer_;
      const auto back = c10::make_scope_exit([&] { current_ = innermost; });
      return innermost->handler_(op, stack);
    }
    keys = keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, interception_key);
    if (stand_in_ != nullptr && op.hasTag(at::Tag::nondeterministic_seeded)) {
      const auto index = op.schema().argumentIndexWithName("generator");
      // One that takes no generator calls one that does, which then comes here.
      if (!index) return op.redispatchBoxed(keys, stack);
      *(stack->end() - std::ssize(op.schema().arguments()) + *index) = *stand_in_;
    }
    if (inner_ != nullptr) return (*inner_)(op, stack) ? void() : op.redispatchBoxed(keys, stack);
    const c10::impl::ExcludeDispatchKeyGuard unseen(interception_key);
    op.redispatchBoxed(keys, stack);
  }

  static inline std::atomic<bool> has_new_operators_;
  static inline thread_local Interception* current_ = nullptr;
  static inline thread_local const at::Generator* stand_in_ = nullptr;
  static inline thread_local const InnerHandler* inner_ = nullptr;

  Handler handler_;
  Interception* outer_ = current_;
  c10::impl::IncludeDispatchKeyGuard included_{interception_key};
};

}}}  // namespace torchloop::v1::detail
