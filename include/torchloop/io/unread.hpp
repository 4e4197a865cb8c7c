#pragma once

#include <ATen/EmptyTensor.h>

#include <torchloop/core/state.hpp>
#include <torchloop/io/stored.hpp>

// Stand-ins for tensors in a file, so that a `State` can list a large file and hold none of it.

namespace torchloop { inline namespace v1 { namespace detail {

inline void free_unread(void* stored) { delete static_cast<Stored*>(stored); }

/// Has the stored tensor's shape and type, and no values: it is on LibTorch's meta device.
inline torch::Tensor unread(const Stored& stored) {
  auto tensor = at::empty(stored.shape, at::device(at::kMeta).dtype(stored.dtype));
  tensor.storage().set_data_ptr_noswap({nullptr, new Stored(stored), free_unread, at::kMeta});
  return tensor;
}

/// Reads an unread tensor anew at each call. Any other is returned as it is.
inline torch::Tensor values_of(const torch::Tensor& tensor) {
  const auto* stored =
      tensor.is_meta() ? tensor.storage().data_ptr().cast_context<Stored>(free_unread) : nullptr;
  return stored != nullptr ? stored->read() : tensor;
}

inline State values_of(const State& state) {
  State read;
  for (const auto& [name, tensor] : state.tensors()) read.set(name, values_of(tensor));
  return read;
}

}}}  // namespace torchloop::v1::detail
