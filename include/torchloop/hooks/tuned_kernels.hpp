#pragma once

#include <torchloop/core/definitions.hpp>

namespace torchloop { inline namespace v1 {

/// From now on, and for the whole process, takes faster ways through some fp32 operations on the
/// CPU: very small matrix products and sums and, on AMD's processors, large products and attention
/// with narrow heads. Results change by rounding only. Call it before other threads use LibTorch.
void tune_cpu_kernels();

}}  // namespace torchloop::v1

#if TORCHLOOP_DEFINITIONS

#include <torch/library.h>

#include <torchloop/hooks/tuned_attention.hpp>
#include <torchloop/hooks/tuned_products.hpp>
#include <torchloop/hooks/tuned_sums.hpp>

namespace torchloop { inline namespace v1 {

TORCHLOOP_INLINE void tune_cpu_kernels() {
  static const auto library = [] {
    torch::Library made(torch::Library::IMPL, "aten", detail::tuned_key, __FILE__, __LINE__);
    made.impl("mm", TORCH_FN(detail::CpuProducts::mm));
    made.impl("addmm", TORCH_FN(detail::CpuProducts::addmm));
    made.impl("mse_loss", TORCH_FN(detail::CpuSums::mse_loss));
    made.impl("sum.dim_IntList", TORCH_FN(detail::CpuSums::sum));
    made.impl("_scaled_dot_product_flash_attention_for_cpu",
              TORCH_FN(detail::CpuAttention::forward));
    made.impl("_scaled_dot_product_flash_attention_for_cpu_backward",
              TORCH_FN(detail::CpuAttention::backward));
    return made;
  }();
}

}}  // namespace torchloop::v1

#endif
