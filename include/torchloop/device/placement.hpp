#pragma once

#include <torchloop/core/batch.hpp>
#include <torchloop/core/handles.hpp>
#include <torchloop/core/optimizer_state.hpp>
#include <unordered_map>
#include <vector>

namespace torchloop { inline namespace v1 { namespace detail {

/// A tensor that can be moved. Gradients and optimizer state have their parameter as `owner`.
struct Movable {
  torch::Tensor tensor;
  const void* owner = nullptr;
  /// The variable to assign to. Without one the tensor keeps its identity, so that every member
  /// and optimizer that refers to it sees the move.
  torch::Tensor* variable = nullptr;
};

inline void list_parameter(const torch::Tensor& parameter, std::vector<Movable>& list) {
  const void* owner = parameter.unsafeGetTensorImpl();
  list.push_back({parameter, owner});
  if (parameter.is_leaf() && parameter.grad().defined()) list.push_back({parameter.grad(), owner});
}

template <Placeable T>
void list_movables(T& object, std::vector<Movable>& list) {
  if constexpr (ModuleLike<T>) {
    for (const auto& parameter : pointee(object).parameters()) list_parameter(parameter, list);
    for (const auto& buffer : pointee(object).buffers()) list_parameter(buffer, list);
  } else if constexpr (OptimizerLike<T>) {
    for (const auto& group : pointee(object).param_groups()) {
      for (const auto& parameter : group.params()) list_parameter(parameter, list);
    }
    for (const auto& entry : pointee(object).state()) {
      for_each_state_tensor(*entry.second, [&](const torch::Tensor& tensor) {
        list.push_back({tensor, entry.first});
      });
    }
  } else {
    for_each_tensor(object, [&](torch::Tensor& tensor) {
      if (tensor.is_leaf() && tensor.requires_grad()) list_parameter(tensor, list);
      else list.push_back({tensor, &tensor, &tensor});
    });
  }
}

inline bool is_same_view(const torch::Tensor& a, const torch::Tensor& b) {
  return a.dtype() == b.dtype() && a.storage_offset() == b.storage_offset() &&
         a.sizes() == b.sizes() && a.strides() == b.strides();
}

/// Moves each tensor to `destination(movable)`. All are copied before the first is replaced, so
/// running out of memory half way changes nothing.
template <class Destination>
void move_tensors(const std::vector<Movable>& list, const Destination& destination) {
  std::vector<torch::Tensor> copies(list.size());
  std::unordered_map<const void*, std::size_t> first_with_storage;
  for (std::size_t i = 0; i < list.size(); ++i) {
    const auto& tensor = list[i].tensor;
    const torch::Device device = destination(list[i]);
    if (tensor.device() == device) continue;
    if (list[i].variable) {
      copies[i] = tensor.to(device);
      continue;
    }
    // Tied weights are copied once, and stay tied.
    const void* storage = tensor.has_storage() ? tensor.storage().unsafeGetStorageImpl() : nullptr;
    const auto first = storage ? first_with_storage.try_emplace(storage, i).first->second : i;
    const bool tied = first != i && is_same_view(list[first].tensor, tensor);
    copies[i] = tied ? copies[first] : tensor.detach().to(device);
    require(at::_has_compatible_shallow_copy_type(tensor, copies[i]),
            "device: LibTorch cannot move a parameter in place from ", tensor.device(), " to ",
            device);
  }
  for (std::size_t i = 0; i < list.size(); ++i) {
    if (!copies[i].defined()) continue;
    if (list[i].variable) *list[i].variable = copies[i];
    else list[i].tensor.set_data(copies[i]);
  }
}

/// Runs a moved module's own `to`, with which recurrent layers lay their weights out anew.
template <Placeable T>
void after_move(T& object) {
  if constexpr (ModuleLike<T> && !std::is_const_v<Pointee<T>>) {
    std::vector<Movable> list;
    list_movables(object, list);
    const auto elsewhere = [&](const Movable& movable) {
      return movable.tensor.device() != list.front().tensor.device();
    };
    if (list.empty() || std::ranges::any_of(list, elsewhere)) return;
    static_cast<torch::nn::Module&>(pointee(object)).to(list.front().tensor.device());
  }
}

inline void move_state_to_parameters(torch::optim::Optimizer& optimizer) {
  for (const auto& group : optimizer.param_groups()) {
    for (const auto& parameter : group.params()) {
      const auto state = optimizer.state().find(parameter.unsafeGetTensorImpl());
      if (state == optimizer.state().end()) continue;
      for_each_state_tensor(*state->second,
                            [&](torch::Tensor& tensor) { tensor = tensor.to(parameter.device()); });
    }
  }
}

template <Placeable T>
void move_to(torch::Device device, T& object) {
  std::vector<Movable> list;
  list_movables(object, list);
  move_tensors(list, [&](const Movable&) { return device; });
  after_move(object);
}

}}}  // namespace torchloop::v1::detail
