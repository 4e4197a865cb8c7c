#pragma once

#include <ATen/EmptyTensor.h>
#include <c10/core/CPUAllocator.h>

#include <span>
#include <torchloop/hooks/interception.hpp>

namespace torchloop { inline namespace v1 { namespace detail {

/// Has the kernels of one call on this thread allocate from given pieces of memory, where the sizes
/// are equal. That places the results of an operator which has no form with an `out` argument.
class OfferedMemory final : c10::Allocator {
 public:
  struct Offer {
    void* data;
    std::size_t bytes;
    bool is_taken = false;
  };

  /// The offers must outlive each tensor that takes one.
  static void during(std::span<Offer> offers, c10::function_ref<void()> call) {
    const auto back =
        c10::make_scope_exit([before = std::exchange(offers_, offers)] { offers_ = before; });
    Interception::look_inside([](const auto& op, auto* stack) { return make_empty(op, *stack); },
                              call);
  }

 private:
  static bool make_empty(const c10::OperatorHandle& op, torch::jit::Stack& stack) {
    static const auto plain = c10::Dispatcher::singleton().findSchemaOrThrow("aten::empty",
                                                                             "memory_format"),
                      strided =
                          c10::Dispatcher::singleton().findSchemaOrThrow("aten::empty_strided", "");
    static auto* const allocator =
        new OfferedMemory;  // never freed, as a storage may still name it
    if (op != plain && op != strided) return false;
    const auto arguments = torch::jit::last(stack, 6);
    const auto options = arguments.slice(op == plain ? 1 : 2);  // dtype, layout, device, pinned
    if (options[0].isNone() ||
        options[1].toOptional<at::Layout>().value_or(at::kStrided) != at::kStrided ||
        !options[2].toOptional<at::Device>().value_or(at::kCPU).is_cpu() || options[3] == true)
      return false;
    constexpr c10::DispatchKeySet cpu(c10::DispatchKey::CPU);
    const auto sizes = arguments[0].toIntVector();
    const auto dtype = options[0].toScalarType();
    at::Tensor made = op == plain
                          ? at::detail::empty_generic(sizes, allocator, cpu, dtype,
                                                      arguments[5].toOptional<at::MemoryFormat>())
                          : at::detail::empty_strided_generic(sizes, arguments[1].toIntVector(),
                                                              allocator, cpu, dtype);
    torch::jit::drop(stack, 6);
    stack.emplace_back(std::move(made));
    return true;
  }

  c10::DataPtr allocate(std::size_t bytes) override {
    for (auto& offer : offers_) {
      if (offer.bytes != bytes || std::exchange(offer.is_taken, true)) continue;
      return {offer.data, &offer, [](void* own) { static_cast<Offer*>(own)->is_taken = false; },
              at::kCPU};
    }
    return c10::GetCPUAllocator()->allocate(bytes);
  }

  void copy_data(void* to, const void* from, std::size_t count) const override {
    default_copy_data(to, from, count);
  }

  static inline thread_local std::span<Offer> offers_;
};

}}}  // namespace torchloop::v1::detail
