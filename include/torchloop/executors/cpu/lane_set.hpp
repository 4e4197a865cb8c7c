// All kernels for one set of vector instructions. lane_targets.hpp includes this once for each,
// inside a namespace that has `vector_bytes` and `square_root`. So it has no `#pragma once`.

// clang-format off
#include <torchloop/executors/cpu/lane_math.hpp>
#include <torchloop/executors/cpu/lane_kernels.hpp>
#include <torchloop/executors/cpu/lane_products.hpp>
#include <torchloop/executors/cpu/lane_updates.hpp>
#include <torchloop/executors/cpu/lane_attention.hpp>
#include <torchloop/executors/cpu/lane_images.hpp>
#include <torchloop/executors/cpu/lane_draws.hpp>
// clang-format on

template <class T, std::size_t... P>
constexpr LaneKernels kernels_of(std::index_sequence<P...>) {
  constexpr bool engine = std::same_as<T, float> && vector_bytes > 16;
  return {{map<T, static_cast<Primitive>(P)>...},
          reduce<T, Primitive::add>,
          reduce<T, Primitive::maximum>,
          row_product<T>,
          load<T>,
          store<T>,
          pack<T>,
          by_rows<T>,
          product<T, false>,
          outer<T, false>,
          dot<T>,
          close_outer<T>,
          close_dot<T>,
          engine ? product<T, engine> : nullptr,
          engine ? outer<T, engine> : nullptr,
          adam<T>,
          sgd<T>,
          add_to<T>,
          draw_mask<T>,
          attend,
          attend_backward,
          pool,
          pool_backward,
          {norm_moments, norm_gradient_sums},
          {norm_forward, norm_backward}};
}

/// For float, and for double.
inline constexpr std::array<LaneKernels, 2> kernels{
    kernels_of<float>(std::make_index_sequence<primitives>()),
    kernels_of<double>(std::make_index_sequence<primitives>())};
