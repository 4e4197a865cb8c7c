#pragma once

#include <array>
#include <optional>
#include <torchloop/compile/trace.hpp>

namespace torchloop { inline namespace v1 { namespace detail {

/// Max pooling or a norm, with its activation, on dense float images whose channels are last.
struct ImageOp {
  enum class Kind : std::uint8_t { pool, pool_backward, norm, norm_backward };
  /// It comes before a pool, and after a norm.
  enum class Activation : std::uint8_t { none, relu, silu };

  /// Calls `visit(view, is_written)`.
  template <class Visit>
  void for_each_use(const Visit& visit) const {
    const bool is_forward = kind == Kind::pool || kind == Kind::norm;
    const auto each = [&](std::initializer_list<const std::optional<View>*> views,
                          bool is_written) {
      for (const auto* view : views) {
        if (*view) visit(**view, is_written);
      }
    };
    if (kind != Kind::pool_backward) visit(image, false);
    each({&gradient, &weight, &bias}, false);
    each({&places, &mean, &inverse_deviation}, is_forward);
    each({&result, &running_mean, &running_variance, &of_weight, &of_bias}, true);
  }

  Kind kind;
  /// The forward pass's input.
  View image;
  /// Of a backward pass: the gradient of the forward pass's result, and then that of its input.
  std::optional<View> gradient{}, result{};
  Activation activation = Activation::none;

  /// Of a pool: a byte for each element of its result, which says where in its window that was.
  std::optional<View> places{};
  std::array<std::int64_t, 2> window{}, stride{}, padding{};

  /// Of a norm. With no groups, each channel has its statistics over the whole batch.
  std::int64_t groups = 0;
  double epsilon = 0, momentum = 0;
  std::optional<View> weight{}, bias{}, mean{}, inverse_deviation{}, running_mean{},
      running_variance{}, of_weight{}, of_bias{};
};

}}}  // namespace torchloop::v1::detail
