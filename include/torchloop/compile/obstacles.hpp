#pragma once

#include <string>
#include <torchloop/graph/graph.hpp>
#include <torchloop/hooks/schemas.hpp>

namespace torchloop { inline namespace v1 { namespace detail {

inline bool is_mask(const c10::IValue& index) {
  return index.isTensor() && index.toTensor().defined() &&
         (index.toTensor().scalar_type() == at::kBool ||
          index.toTensor().scalar_type() == at::kByte);
}

/// Why a call cannot be part of a recording that is to serve other batches, or nothing.
inline std::string obstacle_in(const c10::OperatorHandle& op,
                               c10::ArrayRef<c10::IValue> arguments) {
  const auto& schema = op.schema();
  // LibTorch's attention asks this only to see whether it was given one tensor twice.
  if (schema.name() == "aten::equal") {
    const auto &a = arguments[0].toTensor(), &b = arguments[1].toTensor();
    if (a.is_same(b) || a.sizes() != b.sizes()) return {};
  }
  if (op.hasTag(at::Tag::data_dependent_output)) {
    const bool is_item = schema.name() == "aten::_local_scalar_dense";
    return (is_item ? "item (" + schema.name() + ')' : schema.name()) +
           " reads a tensor on the host";
  }
  // Indexing is tagged for what it does with a mask.
  const bool varies = schema.name() == "aten::index"
                          ? std::ranges::any_of(arguments[1].toListRef(), is_mask)
                          : op.hasTag(at::Tag::dynamic_output_shape);
  if (varies || schema.name() == "aten::_pack_padded_sequence")
    return schema.name() + " gives a shape that depends on the data";
  return {};
}

/// Autograd makes such tensors to stand for zeros, and to work out shapes.
inline bool has_no_values(const torch::Tensor& tensor) {
  return !tensor.defined() || tensor._is_zerotensor() || tensor.is_meta();
}

}}}  // namespace torchloop::v1::detail
