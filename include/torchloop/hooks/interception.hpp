#pragma once

#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include <functional>
#include <optional>
#include <utility>

namespace torchloop { inline namespace v1 { namespace detail {

/// While it lives, each operation that this thread sends to a device, below autograd and autocast,
/// goes through a handler. The handler's own calls go on to the enclosing one, or to the device.
class [[nodiscard]] Interception {
 public:
  using Handler = std::function<void(const c10::OperatorHandle&, torch::jit::Stack*)>;

  explicit Interception(Handler handler) : handler_(std::move(handler)) {
    static const auto registered = [] {
      torch::Library library(torch::Library::IMPL, "_", key, __FILE__, __LINE__);
      library.fallback(torch::CppFunction::makeFromBoxedFunction<&intercept>());
      return library;
    }();
    current_ = this;
  }
  ~Interception() { current_ = outer_; }
  Interception(const Interception&) = delete;
  Interception& operator=(const Interception&) = delete;

 private:
  /// Only Python's tracing has another use for it.
  static constexpr auto key = c10::DispatchKey::Fake;

  static void intercept(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
    auto* const innermost = current_;  // null on a thread of autograd's, which inherits the key
    current_ = innermost != nullptr ? innermost->outer_ : nullptr;
    const auto back = c10::make_scope_exit([&] { current_ = innermost; });
    std::optional<c10::impl::ExcludeDispatchKeyGuard> last;
    if (current_ == nullptr) last.emplace(key);
    innermost != nullptr ? innermost->handler_(op, stack) : op.callBoxed(stack);
  }

  static inline thread_local Interception* current_ = nullptr;

  Handler handler_;
  Interception* outer_ = current_;
  c10::impl::IncludeDispatchKeyGuard included_{key};
};

}}}  // namespace torchloop::v1::detail
