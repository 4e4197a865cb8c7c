#pragma once

#include <ATen/EmptyTensor.h>
#include <c10/core/Storage.h>
#include <c10/util/strides.h>

#include <cstring>
#include <string>
#include <torchloop/graph/graph.hpp>
#include <torchloop/hooks/schemas.hpp>
#include <vector>

namespace torchloop { inline namespace v1 { namespace detail {

/// A piece of memory that a recorded function used.
struct Buffer {
  enum class Kind : std::uint8_t {
    /// The memory of one of the function's arguments.
    input,
    /// It was there before the function and is there after it, as a weight is.
    external,
    /// The function filled it without LibTorch, as `torch::tensor` does.
    constant,
    /// The function made it.
    made
  };

  bool outlives_run() const { return kind != Kind::made || is_result; }

  Kind kind;
  std::size_t bytes;
  /// Of a made one, only if it is a result.
  c10::Storage storage{};
  bool is_written = false;
  /// Whether something still refers to a made one when the function has returned.
  bool is_result = false;
};

/// A tensor, as a place in a buffer. So a trace needs no operations for views.
struct View {
  std::int64_t numel() const { return c10::multiply_integers(sizes); }
  bool operator==(const View&) const = default;

  bool is_contiguous() const { return has_strides(c10::contiguous_strides(sizes)); }
  /// Only with four dimensions.
  bool has_channels_last() const {
    return has_strides(c10::get_channels_last_strides_2d(c10::IntArrayRef(sizes)));
  }

  /// Those of a dimension with one element do not count.
  bool has_strides(c10::IntArrayRef wanted) const {
    for (std::size_t i = 0; i < sizes.size(); ++i) {
      if (sizes[i] > 1 && strides[i] != wanted[i]) return false;
    }
    return true;
  }

  std::size_t buffer;
  torch::Dtype dtype;
  std::int64_t offset;
  c10::DimVector sizes, strides;
  bool conjugated = false, negated = false;
};

/// What a function did below autograd. Each slot of its graph is one use of a tensor, and unlike an
/// exported graph's values, those that share a buffer see each other's changes.
struct Trace {
  /// Calls `visit(view, is_written)` for each tensor that a node takes or makes.
  template <class Visit>
  void for_each_use(const Node& node, const Visit& visit) const {
    const auto& arguments = node.op()->schema().arguments();
    for (std::size_t i = 0; i < arguments.size(); ++i) {
      node.inputs[i].for_each_slot(
          [&](Slot slot) { visit(views[slot], writes_to(node.op()->schema(), i)); });
    }
    for (const auto slot : node.outputs) {
      if (slot != no_slot) visit(views[slot], true);
    }
  }

  /// Among a node's outputs, a result that is no new tensor.
  static constexpr Slot no_slot = SIZE_MAX;

  Graph graph;
  std::vector<View> views{};
  /// The inputs come first.
  std::vector<Buffer> buffers{};
  /// For each node, whether gradients were on. A few kernels keep more for the backward pass then.
  std::vector<bool> with_gradients{};
  /// Each node in words, and then each late action. Two recordings do the same if these are the
  /// same.
  std::vector<std::string> lines{};
};

/// A tensor on a storage, which may get its memory later.
inline torch::Tensor tensor_at(const View& view, c10::Storage storage) {
  const auto key = c10::computeDispatchKey(view.dtype, at::kStrided, storage.device());
  auto tensor = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(key), c10::scalarTypeToTypeMeta(view.dtype));
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(view.sizes, view.strides, view.offset);
  tensor._set_conj(view.conjugated);
  tensor._set_neg(view.negated);
  return tensor;
}

inline torch::Tensor bytes_in(const c10::Storage& storage) {
  return tensor_at({0, at::kByte, 0, {static_cast<std::int64_t>(storage.nbytes())}, {1}}, storage);
}

inline void copy_bytes(const c10::Storage& to, const c10::Storage& from) {
  if (!to.device().is_cpu()) bytes_in(to).copy_(bytes_in(from));
  else if (to.nbytes() > 0) std::memcpy(to.mutable_data(), from.data(), to.nbytes());
}

/// A stretch of addresses. Tensors of different storages may share one, as after `from_blob`.
struct Extent {
  static Extent of(const c10::Storage& storage) {
    const auto start = reinterpret_cast<std::uintptr_t>(storage.data());
    return {start, start + storage.nbytes()};
  }

  static Extent of(const torch::Tensor& tensor) {
    if (!tensor.defined()) return {0, 0};
    const auto start = reinterpret_cast<std::uintptr_t>(tensor.const_data_ptr());
    if (tensor.is_contiguous()) return {start, start + tensor.nbytes()};
    return {start, start + at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(),
                                                            tensor.itemsize())};
  }

  bool overlaps(const Extent& other) const {
    return std::max(start, other.start) < std::min(end, other.end);
  }

  std::uintptr_t start, end;
};

/// One that has no memory yet.
inline c10::Storage storage_of_size(std::size_t bytes, torch::Device device = torch::kCPU) {
  return {c10::Storage::use_byte_size_t(), bytes, c10::DataPtr(nullptr, device)};
}

/// Has `storage` use, and keep alive, the memory of `owner` from a byte on.
inline void point_at(const c10::Storage& storage, const c10::Storage& owner, std::size_t start) {
  auto* kept = owner.unsafeGetStorageImpl();
  auto* first = static_cast<char*>(owner.data_ptr().get()) + start;
  if (storage.data_ptr().get_context() == kept && storage.data_ptr().get() == first) return;
  c10::raw::intrusive_ptr::incref(kept);
  const auto let_go = [](void* context) {
    c10::raw::intrusive_ptr::decref(static_cast<c10::StorageImpl*>(context));
  };
  storage.set_data_ptr_noswap({first, kept, let_go, owner.device()});
}

inline void point_at_nothing(const c10::Storage& storage) {
  storage.set_data_ptr_noswap({nullptr, storage.device()});
}

/// Has `storage` use the memory of a tensor, from its first element on.
[[gnu::flatten]] inline void point_at(const c10::Storage& storage, const torch::Tensor& tensor) {
  point_at(storage, tensor.storage(),
           static_cast<std::size_t>(tensor.storage_offset() * tensor.element_size()));
}

/// The same tensor on a storage that starts and ends where it does. With `copies`, and on an
/// accelerator, that has memory of its own.
inline torch::Tensor on_own_storage(const torch::Tensor& tensor, bool copies) {
  if (!tensor.defined()) return tensor;
  // An accelerator's addresses may be opaque handles, which allow no pointer arithmetic.
  if (!tensor.is_cpu()) return tensor.detach().clone().requires_grad_(tensor.requires_grad());
  const auto [start, end] = Extent::of(tensor);
  auto storage = storage_of_size(end - start);
  point_at(storage, tensor);
  if (copies) storage = bytes_in(storage).clone().storage();
  return tensor_at({0, tensor.scalar_type(), 0, c10::DimVector(tensor.sizes()),
                    c10::DimVector(tensor.strides()), tensor.is_conj(), tensor.is_neg()},
                   storage)
      .requires_grad_(tensor.requires_grad());
}

inline std::vector<torch::Tensor> on_own_storages(std::vector<torch::Tensor> tensors, bool copies) {
  for (auto& tensor : tensors) tensor = on_own_storage(tensor, copies);
  return tensors;
}

}}}  // namespace torchloop::v1::detail
