#pragma once

#include <torch/nn/module.h>
#include <torch/optim/optimizer.h>

#include <concepts>
#include <torchloop/core/batch.hpp>
#include <type_traits>

namespace torchloop { inline namespace v1 {

namespace detail {

template <class T>
concept LvalueReference = std::is_lvalue_reference_v<T>;

/// The object behind a module holder, a pointer or a handle; anything else as it is.
template <class T>
auto& pointee(T& object) {
  if constexpr (std::derived_from<T, torch::nn::Module>) {
    return object;
  } else if constexpr (requires { *object.ptr(); }) {
    return *object.ptr();
  } else if constexpr (requires {
                         { *object } -> LvalueReference;
                       }) {
    return *object;
  } else {
    return object;
  }
}

template <class T>
using Pointee = std::remove_reference_t<decltype(pointee(std::declval<T&>()))>;

template <class T>
concept OptimizerLike = std::derived_from<Pointee<T>, torch::optim::Optimizer>;

}  // namespace detail

/// A `torch::nn::Module`, or a holder of one, a pointer to one or a `Model`.
template <class T>
concept ModuleLike = std::derived_from<detail::Pointee<T>, torch::nn::Module>;

/// What can move to a device: a module, an optimizer, or a batch that is not const.
template <class T>
concept Placeable =
    ModuleLike<T> || detail::OptimizerLike<T> || (BatchLike<T> && !std::is_const_v<T>);

}}  // namespace torchloop::v1
