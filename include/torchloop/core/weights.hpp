#pragma once

#include <torch/nn/module.h>

#include <optional>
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
  if (!tensor.has_storage()) return text_of(tensor.unsafeGetTensorImpl());
  return text_of(tensor.storage().unsafeGetStorageImpl(), ' ', tensor.storage_offset(),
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

/// The first slice along each dimension in which `like` was expanded.
inline torch::Tensor unexpanded(torch::Tensor tensor, const torch::Tensor& like) {
  for (std::int64_t dimension = 0; dimension < like.dim(); ++dimension) {
    if (like.stride(dimension) == 0 && like.size(dimension) > 1)
      tensor = tensor.narrow(dimension, 0, 1);
  }
  return tensor;
}

/// Writes in place, so that members, optimizers and captured graphs still refer to the tensor. One
/// that cannot hold the values, as it is sparse or was made by `expand`, gets new memory.
inline void overwrite(const torch::Tensor& tensor, const torch::Tensor& values) {
  std::optional<c10::InferenceMode> as_it_was_made;
  if (tensor.is_inference()) as_it_was_made.emplace();
  if (tensor.layout() != torch::kStrided) {
    tensor.set_data(values.detach()
                        .to_dense()
                        .to(tensor.device(), tensor.scalar_type())
                        .to_sparse(tensor.layout()));
    return;
  }
  const auto given = values.detach();
  const auto own = unexpanded(tensor.detach(), tensor);
  if (own.numel() == tensor.numel()) own.copy_(given);
  else if (unexpanded(given, tensor).expand_as(given).equal(given))
    own.copy_(unexpanded(given, tensor));
  else tensor.set_data(at::empty(tensor.sizes(), tensor.options()).copy_(given));
}

}}}  // namespace torchloop::v1::detail
