#pragma once

#include <torch/nn/module.h>

#include <string>
#include <torchloop/core/failure.hpp>
#include <unordered_set>
#include <utility>
#include <vector>

namespace torchloop { inline namespace v1 { namespace detail {

using Tensors = std::vector<torch::Tensor>;
using NamedTensors = std::vector<std::pair<std::string, torch::Tensor>>;

/// Tensors by identity. It does not keep them alive.
class TensorSet {
 public:
  explicit TensorSet(const Tensors& tensors = {}) {
    for (const auto& tensor : tensors) add(tensor);
  }
  void add(const torch::Tensor& tensor) { members_.insert(tensor.unsafeGetTensorImpl()); }
  bool contains(const torch::Tensor& tensor) const {
    return members_.contains(tensor.unsafeGetTensorImpl());
  }

 private:
  std::unordered_set<const void*> members_;
};

/// Parameters and buffers under the keys of PyTorch's `state_dict`.
inline NamedTensors weights_of(const torch::nn::Module& module) {
  NamedTensors weights;
  for (const auto& item : module.named_parameters()) weights.push_back(item.pair());
  for (const auto& item : module.named_buffers()) weights.push_back(item.pair());
  return weights;
}

/// Equal for tied weights, whether they are one tensor or two views of the same memory.
inline std::string identity_of(const torch::Tensor& tensor) {
  if (!tensor.has_storage()) return c10::str(tensor.unsafeGetTensorImpl());
  return c10::str(tensor.storage().unsafeGetStorageImpl(), ' ', tensor.storage_offset(),
                  tensor.sizes(), tensor.strides(), tensor.scalar_type());
}

/// Each tied weight under its first name alone.
inline NamedTensors without_ties(NamedTensors weights) {
  std::unordered_set<std::string> seen;
  NamedTensors unique;
  for (auto& weight : weights) {
    if (seen.insert(identity_of(weight.second)).second) unique.push_back(std::move(weight));
  }
  return unique;
}

inline torch::Tensor as_real(const torch::Tensor& tensor) {
  if (!tensor.is_complex()) return tensor;
  require(!tensor.is_conj(),
          "a complex weight is a lazily conjugated view; make it with .conj().resolve_conj()");
  return at::view_as_real(tensor);
}

inline Tensors as_real(Tensors tensors) {
  for (auto& tensor : tensors) {
    if (tensor.is_complex()) tensor = as_real(tensor);
  }
  return tensors;
}

/// Autograd may leave a gradient sparse, or as a lazily conjugated or negated view.
inline torch::Tensor plain_gradient(const torch::Tensor& gradient) {
  if (gradient.is_sparse()) return gradient.to_dense();
  return gradient.is_conj() || gradient.is_neg() ? gradient.resolve_conj().resolve_neg() : gradient;
}

/// Writes in place, so that members, optimizers and captured graphs still refer to the tensor.
inline void overwrite(const torch::Tensor& tensor, const torch::Tensor& values) {
  tensor.detach().copy_(values.detach());
}

}}}  // namespace torchloop::v1::detail
