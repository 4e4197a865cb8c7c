#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <torch/types.h>

#include <functional>
#include <torchloop/hooks/interception.hpp>
#include <vector>

namespace torchloop { inline namespace v1 { namespace detail {

/// The masks that dropout drew on the CPU in one run of a function, at a bit an element. LibTorch
/// draws them on one thread, which can take longer than all the rest of a forward pass.
class DropoutMasks {
 public:
  void keep_from(const std::function<void()>& work) {
    const Interception keeping([this](const c10::OperatorHandle& op, torch::jit::Stack* stack) {
      if (!draws_mask(op, *stack)) return op.callBoxed(stack);
      const auto generator = generator_in(*stack);
      op.callBoxed(stack);
      const at::AutoDispatchBelowADInplaceOrView unseen;
      const auto& mask = stack->back().toTensor();
      masks_.push_back({packed(mask), mask.numel(), generator.get_state()});
    });
    work();
  }

  /// Runs `work` with the same masks, and leaves the generator as if it had drawn them.
  void lend_to(const std::function<void()>& work) const {
    if (masks_.empty()) return work();
    auto next = masks_.begin();
    const Interception lending([&](const c10::OperatorHandle& op, torch::jit::Stack* stack) {
      if (!draws_mask(op, *stack) || next == masks_.end() ||
          next->elements != mask_in(*stack).numel())
        return op.callBoxed(stack);
      const at::AutoDispatchBelowADInplaceOrView unseen;
      unpack(next->bits, mask_in(*stack));
      generator_in(*stack).set_state(next++->generator_after);
      torch::jit::drop(*stack, 2);
    });
    work();
  }

 private:
  /// Below this, the generator's state would be larger than the bits.
  static constexpr std::int64_t least_elements = 32768;

  struct Mask {
    torch::Tensor bits;
    std::int64_t elements;
    torch::Tensor generator_after;
  };

  /// The arguments are the mask, a probability and a generator.
  static bool draws_mask(const c10::OperatorHandle& op, const torch::jit::Stack& stack) {
    return op.schema().name() == "aten::bernoulli_" && mask_in(stack).is_cpu() &&
           mask_in(stack).numel() >= least_elements;
  }
  static const torch::Tensor& mask_in(const torch::jit::Stack& stack) {
    return stack[stack.size() - 3].toTensor();
  }
  static at::Generator generator_in(const torch::jit::Stack& stack) {
    return stack.back().isGenerator() ? stack.back().toGenerator()
                                      : at::detail::getDefaultCPUGenerator();
  }

  /// Each eighth of the mask takes one bit of every byte, so that LibTorch's kernels do the work.
  static torch::Tensor packed(const torch::Tensor& mask) {
    const auto eighths = at::zeros({8, (mask.numel() + 7) / 8}, torch::kByte);
    eighths.view(-1).narrow(0, 0, mask.numel()).view(mask.sizes()).copy_(mask);
    auto bits = eighths[0].clone();
    for (int bit = 1; bit < 8; ++bit) bits.add_(eighths[bit], 1 << bit);
    return bits;
  }

  static void unpack(const torch::Tensor& bits, const torch::Tensor& mask) {
    const auto eighths = at::empty({8, bits.numel()}, torch::kByte);
    for (int bit = 0; bit < 8; ++bit) eighths[bit].copy_(bits).bitwise_and_(1 << bit);
    mask.copy_(eighths.clamp_max_(1).view(-1).narrow(0, 0, mask.numel()).view(mask.sizes()));
  }

  std::vector<Mask> masks_;
};

}}}  // namespace torchloop::v1::detail
