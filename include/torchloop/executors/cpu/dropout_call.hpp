#pragma once

#include <ATen/CPUGeneratorImpl.h>

#include <cmath>
#include <mutex>
#include <torchloop/compile/traced_call.hpp>
#include <torchloop/executors/cpu/direct_call.hpp>
#include <torchloop/executors/cpu/lane_targets.hpp>

namespace torchloop { inline namespace v1 { namespace detail {

/// Fills a mask as `bernoulli_` does, with 1 at the rate `chance`.
inline void draw_mask(at::Generator generator, torch::Dtype dtype, void* mask, std::int64_t count,
                      double chance) {
  const std::scoped_lock lock(generator.mutex());
  auto& own = *generator.get<at::CPUGeneratorImpl>();
  auto engine = own.engine();
  auto state = engine.data();
  lane_kernels(dtype).draw_mask(state, mask, count,
                                static_cast<std::uint64_t>(std::ceil(std::ldexp(chance, 53))));
  engine.set_data(state);
  own.set_engine(engine);
}

/// Some builds of LibTorch leave `bernoulli_` to MKL, which is fast already, and draws other
/// numbers.
inline bool draws_masks_as_libtorch() {
  static const bool does = [] {
    constexpr std::int64_t count = 1000;
    const auto ours = at::detail::createCPUGenerator(1), theirs = at::detail::createCPUGenerator(1);
    const auto mask = at::empty({count}, at::kFloat);
    draw_mask(ours, at::kFloat, mask.data_ptr(), count, 0.7);
    return mask.equal(at::empty_like(mask).bernoulli_(0.7, theirs)) &&
           ours.get_state().equal(theirs.get_state());
  }();
  return does;
}

/// Empty for any other call than that for dropout's mask.
inline DirectCall dropout_call(const TracedCall& call) {
  const auto chance =
      call.name() == "bernoulli" && call.is_in_place() && call.constant(1).isDouble()
          ? call.number(1)
          : std::nullopt;
  if (!chance || !call.is_absent(2)) return {};
  const auto& mask = *call.view(0);
  if ((mask.dtype != at::kFloat && mask.dtype != at::kDouble) || !mask.is_contiguous() ||
      !draws_masks_as_libtorch())
    return {};
  return [mask, rate = *chance](void* const* bases) {
    void* first = mask.dtype == at::kFloat ? static_cast<void*>(first_of(mask, bases))
                                           : first_of<double>(mask, bases);
    draw_mask(at::detail::getDefaultCPUGenerator(), mask.dtype, first, mask.numel(), rate);
  };
}

}}}  // namespace torchloop::v1::detail
