#pragma once

#include <torch/types.h>

namespace torchloop { inline namespace v1 { namespace detail {

/// A mask of dropout at a bit an element. LibTorch draws one on a single thread, which can take
/// longer than all the rest of a forward pass.
class PackedMask {
 public:
  /// Each eighth of the mask takes one bit of every byte, so that LibTorch's kernels do the work.
  explicit PackedMask(const torch::Tensor& mask) : elements_(mask.numel()) {
    const auto eighths = at::zeros({8, (elements_ + 7) / 8}, torch::kByte);
    eighths.view(-1).narrow(0, 0, elements_).view(mask.sizes()).copy_(mask);
    bits_ = eighths[0].clone();
    for (int bit = 1; bit < 8; ++bit) bits_.add_(eighths[bit], 1 << bit);
  }

  /// False, with nothing done, for a mask of another size.
  bool unpack(const torch::Tensor& mask) const {
    if (mask.numel() != elements_) return false;
    const auto eighths = at::empty({8, bits_.numel()}, torch::kByte);
    for (int bit = 0; bit < 8; ++bit) eighths[bit].copy_(bits_).bitwise_and_(1 << bit);
    mask.copy_(eighths.clamp_max_(1).view(-1).narrow(0, 0, elements_).view(mask.sizes()));
    return true;
  }

 private:
  std::int64_t elements_;
  torch::Tensor bits_;
};

}}}  // namespace torchloop::v1::detail
