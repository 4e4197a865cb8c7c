#pragma once

#include <torchloop/checkpoint/set_aside.hpp>

namespace torchloop { inline namespace v1 { namespace detail {

/// What a forward pass may change, as it is now: buffers, and the generators.
class Bookmark {
 public:
  Bookmark(const Tensors& buffers, torch::Device device)
      : device_(device), random_(random_state(device)) {
    for (const auto& buffer : buffers) buffers_.emplace_back(buffer, buffer.detach().clone());
  }

  void restore() const {
    for (const auto& [buffer, values] : buffers_) {
      if (!same_bits(buffer, values)) overwrite(buffer, values);
    }
    if (!same_bits(random_state(device_), random_)) set_random_state(device_, random_);
  }

 private:
  torch::Device device_;
  State random_;
  std::vector<std::pair<torch::Tensor, torch::Tensor>> buffers_;
};

}}}  // namespace torchloop::v1::detail
