#pragma once

#include <ATen/Version.h>
#include <torch/types.h>

#include <torchloop/core/platform.hpp>

namespace torchloop { inline namespace v1 { namespace detail {

/// The tuned kernels sit at the dispatcher's last stop before the device, so autograd, autocast
/// and the user's code stay as they are. What they take goes by shape and processor, never by a
/// trial, so that a resumed run rounds as the first did.
inline constexpr auto tuned_key = c10::DispatchKey::BackendSelect;

/// The keys that lead on to LibTorch's own kernel.
inline c10::DispatchKeySet onward(c10::DispatchKeySet keys) {
  return keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, tuned_key);
}

/// Whether a call is for dense fp32 tensors on the CPU.
template <class... Tensors>
bool tunable(c10::DispatchKeySet keys, const Tensors&... tensors) {
  return onward(keys).highestPriorityTypeId() == c10::DispatchKey::CPU &&
         (... && (tensors.scalar_type() == at::kFloat));
}

/// MKL takes slow paths on AMD's processors; on Intel's, going round it mostly loses. A variable,
/// so that tests reach both sides on any machine.
inline bool blas_has_slow_paths = cpu_is_amd();

/// By reference, for the same reason.
inline bool& cpu_has_avx512() {
  static bool has = at::get_cpu_capability() == "AVX512";
  return has;
}

/// Up to so many multiplications, setting one of LibTorch's kernels up takes longer than the work.
inline constexpr std::int64_t small_work = 2048;

}}}  // namespace torchloop::v1::detail
