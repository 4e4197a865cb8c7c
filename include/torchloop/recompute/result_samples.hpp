#pragma once

#include <ATen/autocast_mode.h>

#include <algorithm>
#include <atomic>
#include <torchloop/core/weights.hpp>

namespace torchloop { inline namespace v1 { namespace detail {

/// A few elements of each of a function's results, which show whether another run did the same.
class ResultSamples {
 public:
  ResultSamples() = default;
  explicit ResultSamples(const Tensors& results) {
    // On an accelerator the host must wait to compare, and a mistake shows in the first steps.
    constexpr std::int64_t most_waits = 256;
    static std::atomic<std::int64_t> waits;
    for (const auto& result : results) {
      const bool counts = result.defined() && result.requires_grad() && result.numel() > 0 &&
                          result.layout() == torch::kStrided && !result.is_nested() &&
                          (result.is_cpu() || ++waits <= most_waits);
      samples_.push_back(counts ? sample_of(result) : torch::Tensor());
      is_coarse_ =
          is_coarse_ || (counts && (result.element_size() < 4 ||
                                    at::autocast::is_autocast_enabled(result.device().type())));
    }
  }

  /// To rounding, since some kernels add in any order. NaN matches all.
  bool match(const Tensors& results) const {
    for (std::size_t i = 0; i < samples_.size(); ++i) {
      const auto& before = samples_[i];
      if (!before.defined()) continue;
      if (i >= results.size() || !results[i].defined()) return false;
      const auto now = sample_of(results[i]);
      const auto allowed = before.abs().max() * (is_coarse_ ? 3e-2 : 1e-3);
      if (now.sizes() != before.sizes() || ((now - before).abs().max() > allowed).item<bool>())
        return false;
    }
    return true;
  }

 private:
  static torch::Tensor sample_of(const torch::Tensor& result) {
    const auto stride = result.numel() / 512 * 2 + 1;  // odd, so as not to stay in one column
    return result.detach().reshape(-1).slice(0, 0, std::nullopt, stride).clone();
  }

  Tensors samples_;
  bool is_coarse_ = false;
};

}}}  // namespace torchloop::v1::detail
