#pragma once

#include <torch/types.h>

#include <torchloop/core/state.hpp>
#include <utility>
#include <vector>

namespace torchloop { inline namespace v1 {

/// A number for each sample of a source, or nothing.
class SampleWeights {
 public:
  /// None.
  constexpr SampleWeights() = default;
  /// Shares a tensor of one dimension, which is read at the start of each epoch.
  SampleWeights(const torch::Tensor& weights)
      : tensor_(weights.defined() ? new torch::Tensor(weights) : nullptr) {}
  /// Copies the numbers.
  SampleWeights(const std::vector<double>& weights)
      : SampleWeights(detail::tensor_of(weights.data(), weights.size())) {}

  /// Shares the other's tensor.
  constexpr SampleWeights(const SampleWeights& other)
      : tensor_(other.tensor_ != nullptr ? new torch::Tensor(*other.tensor_) : nullptr) {}
  /// The same.
  constexpr SampleWeights& operator=(SampleWeights other) noexcept {
    std::swap(tensor_, other.tensor_);
    return *this;
  }
  constexpr ~SampleWeights() { delete tensor_; }

  /// It is undefined where there are none.
  torch::Tensor tensor() const { return tensor_ != nullptr ? *tensor_ : torch::Tensor(); }

 private:
  /// By pointer, so that `LoaderOptions` can be a constant expression.
  torch::Tensor* tensor_ = nullptr;
};

}}  // namespace torchloop::v1
