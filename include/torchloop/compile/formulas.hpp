#pragma once

#include <map>
#include <numbers>
#include <optional>
#include <string_view>
#include <torchloop/compile/row_value.hpp>
#include <vector>

namespace torchloop { inline namespace v1 { namespace detail {

/// An elementwise operator in primitives.
struct Formula {
  /// A call's arguments, in the order of its schema. A bool is 1 or 0, and a string whether it is
  /// other than "none".
  using Arguments = const std::vector<RowValue>&;

  enum class Kind : std::uint8_t {
    arithmetic,
    /// It gives 1 or 0, so its result may be a bool tensor.
    truth,
    /// Its elements are then averaged or added up, as its "reduction" says.
    loss
  };

  /// How many of the call's first arguments it takes. Any others must be absent.
  std::size_t arguments;
  /// Nothing where it cannot do these arguments.
  std::optional<RowValue> (*write)(Arguments);
  Kind kind = Kind::arithmetic;
};

namespace formulas {

using Result = std::optional<RowValue>;
using A = Formula::Arguments;
using Table = std::map<std::string_view, Formula>;

template <Primitive P>
inline constexpr Formula plain{
    inputs_of(P), [](A a) -> Result { return RowValue::of(P, a[0], inputs_of(P) > 1 ? a[1] : 0); }};

/// first - second * factor, where the factor is a number.
inline RowValue difference(const RowValue& first, const RowValue& second, const RowValue& factor) {
  return factor.is(1) ? first - second : multiply_add(second, -factor.region.at.value, first);
}

inline Result power(A a) {
  const auto& x = a[0];
  if (a[1].is(0)) return 1;
  if (a[1].is(1)) return x;
  if (a[1].is(2)) return x.square();
  if (a[1].is(3)) return x * x.square();
  if (a[1].is(4)) return x.square().square();
  if (a[1].is(0.5)) return x.sqrt();
  if (a[1].is(-0.5)) return 1 / x.sqrt();
  if (a[1].is(-1)) return 1 / x;
  return a[1].is(-2) ? Result(1 / x.square()) : std::nullopt;
}

/// From the nearer end, as LibTorch does it.
inline Result interpolate(A a) {
  const auto gap = a[1] - a[0];
  const double weight = a[2].region.at.value;
  if (a[2].region.is_constant())
    return std::abs(weight) < 0.5 ? multiply_add(gap, weight, a[0])
                                  : multiply_add(gap, weight - 1, a[1]);
  return where(a[2].abs() < 0.5, multiply_add(gap, a[2], a[0]), multiply_add(gap, a[2] - 1, a[1]));
}

inline Table arithmetic() {
  using enum Primitive;
  constexpr Formula clamp{3, [](A a) -> Result {
                            return RowValue::of(minimum, RowValue::of(maximum, a[0], a[1]), a[2]);
                          }};
  return {{"add",
           {3,
            [](A a) -> Result {
              return a[2].is(1) ? a[0] + a[1] : RowValue::of(multiply_add, a[1], a[2], a[0]);
            }}},
          {"sub", {3, [](A a) -> Result { return difference(a[0], a[1], a[2]); }}},
          {"rsub", {3, [](A a) -> Result { return difference(a[1], a[0], a[2]); }}},
          {"mul", plain<multiply>},
          {"div", plain<divide>},
          {"addcmul",
           {4, [](A a) -> Result { return RowValue::of(multiply_add, a[1] * a[3], a[2], a[0]); }}},
          {"addcdiv", {4, [](A a) -> Result { return a[0] + a[1] * a[3] / a[2]; }}},
          {"lerp", {3, interpolate}},
          {"neg", {1, [](A a) -> Result { return -a[0]; }}},
          {"abs", plain<absolute>},
          {"sgn", plain<sign>},
          {"sign", plain<sign>},
          {"sqrt", plain<root>},
          {"rsqrt", {1, [](A a) -> Result { return 1 / a[0].sqrt(); }}},
          {"reciprocal", {1, [](A a) -> Result { return 1 / a[0]; }}},
          {"pow", {2, power}},
          {"maximum", plain<maximum>},
          {"minimum", plain<minimum>},
          {"clamp_min", plain<maximum>},
          {"clamp_max", plain<minimum>},
          {"clamp", clamp},
          {"hardtanh", clamp},
          {"where", {3, [](A a) -> Result { return where(a[0], a[1], a[2]); }}},
          {"masked_fill", {3, [](A a) -> Result { return where(a[1], a[2], a[0]); }}},
          {"exp", plain<exp>},
          {"expm1", plain<expm1>},
          {"log", plain<log>},
          {"log1p", plain<log1p>},
          {"sin", plain<sin>},
          {"cos", plain<cos>},
          {"erf", plain<erf>},
          {"xlogy", {2, [](A a) -> Result {
                       return where(RowValue::of(equal, a[0], 0) * RowValue::of(equal, a[1], a[1]),
                                    0, a[0] * a[1].log());
                     }}}};
}

inline Table truths() {
  constexpr auto truth = Formula::Kind::truth;
  constexpr Formula both{2, [](A a) -> Result { return unequal(a[0], 0) * unequal(a[1], 0); },
                         truth},
      either{2, [](A a) -> Result { return maximum(unequal(a[0], 0), unequal(a[1], 0)); }, truth},
      opposite{1, [](A a) -> Result { return equal(a[0], 0); }, truth};
  return {{"eq", {2, [](A a) -> Result { return equal(a[0], a[1]); }, truth}},
          {"ne", {2, [](A a) -> Result { return unequal(a[0], a[1]); }, truth}},
          {"lt", {2, [](A a) -> Result { return a[0] < a[1]; }, truth}},
          {"le", {2, [](A a) -> Result { return a[0] <= a[1]; }, truth}},
          {"gt", {2, [](A a) -> Result { return a[0] > a[1]; }, truth}},
          {"ge", {2, [](A a) -> Result { return a[0] >= a[1]; }, truth}},
          {"isnan", {1, [](A a) -> Result { return unequal(a[0], a[0]); }, truth}},
          {"logical_and", both},
          {"bitwise_and", both},
          {"logical_or", either},
          {"bitwise_or", either},
          {"logical_not", opposite},
          {"bitwise_not", opposite}};
}

/// The argument of the tanh in GELU's approximation is x * (a + b * x * x).
inline constexpr double gelu_a = std::numbers::sqrt2 * std::numbers::inv_sqrtpi,
                        gelu_b = 0.044715 * gelu_a;

inline Result gelu(A a) {
  const auto& x = a[0];
  if (a[1].is(0)) return RowValue::of(Primitive::gelu, x);
  return multiply_add((x * multiply_add(x.square(), gelu_b, gelu_a)).tanh(), 0.5, 0.5) * x;
}

inline Result gelu_backward(A a) {
  const auto& x = a[1];
  if (a[2].is(0)) return a[0] * RowValue::of(Primitive::gelu_slope, x);
  const auto square = x.square(), bent = (x * multiply_add(square, gelu_b, gelu_a)).tanh();
  const auto inner =
      RowValue::of(Primitive::tanh_slope, x * multiply_add(square, 3 * gelu_b, gelu_a), bent);
  return a[0] * multiply_add(bent + inner, 0.5, 0.5);
}

/// (x, alpha, scale, input_scale)
inline Result elu(A a) {
  return where(a[0] > 0, a[0], RowValue::of(Primitive::expm1, a[0] * a[3]) * a[1]) * a[2];
}

/// (gradient, alpha, scale, input_scale, whether the last is the result, x or the result)
inline Result elu_backward(A a) {
  const double factor = a[1].region.at.value * a[2].region.at.value;
  const auto below = a[4].is(1) ? a[5] + factor : (a[5] * a[3]).exp() * factor;
  return a[0] * where(a[5] <= 0, below * a[3], a[2]);
}

inline Table activations() {
  using P = Primitive;
  using V = RowValue;
  return {
      {"tanh", plain<P::tanh>},
      {"tanh_backward", plain<P::tanh_slope>},
      {"sigmoid", plain<P::sigmoid>},
      {"sigmoid_backward", plain<P::sigmoid_slope>},
      {"relu", {1, [](A a) -> Result { return maximum(a[0], 0); }}},
      {"threshold_backward", {3, [](A a) -> Result { return V::of(P::above, a[1], a[2], a[0]); }}},
      {"hardtanh_backward",
       {4,
        [](A a) -> Result { return where(a[1] >= a[3], 0, V::of(P::above, a[1], a[2], a[0])); }}},
      {"leaky_relu", {2, [](A a) -> Result { return V::of(P::leak, a[0], a[0], a[1]); }}},
      {"leaky_relu_backward", {4, [](A a) -> Result { return V::of(P::leak, a[1], a[0], a[2]); }}},
      {"silu", {1, [](A a) -> Result { return a[0] * a[0].sigmoid(); }}},
      {"silu_backward",
       {2,
        [](A a) -> Result {
          const auto gate = a[1].sigmoid();
          return a[0] * (gate + V::of(P::sigmoid_slope, a[1], gate));
        }}},
      {"gelu", {2, gelu}},
      {"gelu_backward", {3, gelu_backward}},
      {"elu", {4, elu}},
      {"elu_backward", {6, elu_backward}},
      {"softplus",
       {3,
        [](A a) -> Result {
          const auto scaled = a[0] * a[1];
          return where(scaled > a[2], a[0], scaled.exp().log1p() * (1 / a[1].region.at.value));
        }}},
      {"softplus_backward", {4, [](A a) -> Result {
                               const auto scaled = a[1] * a[2];
                               return where(scaled > a[3], a[0], a[0] * scaled.sigmoid());
                             }}}};
}

/// Half the square within `bound`, and linear outside it.
inline RowValue huber(const RowValue& error, double bound) {
  const auto size = error.abs();
  return where(size < bound, size.square() * 0.5, multiply_add(size, bound, -bound * bound / 2));
}

inline RowValue clipped(const RowValue& error, double bound) {
  return minimum(maximum(error, -bound), bound);
}

/// (x, target, weight, weight of the positives, reduction)
inline Result cross_entropy_of_logits(A a) {
  const auto log_sigmoid = minimum(a[0], 0) - (-a[0].abs()).exp().log1p();
  return ((1 - a[1]) * a[0] -
          (a[3].is(1) ? log_sigmoid : log_sigmoid * multiply_add(a[3] - 1, a[1], 1))) *
         a[2];
}

/// An argument named "reduction" is the factor of the mean, or 1. Absent weights are 1.
inline Table losses() {
  constexpr auto loss = Formula::Kind::loss;
  return {
      {"mse_loss", {3, [](A a) -> Result { return (a[0] - a[1]).square(); }, loss}},
      {"mse_loss_backward",
       {4, [](A a) -> Result { return (a[1] - a[2]) * (2 * a[3].region.at.value) * a[0]; }}},
      {"huber_loss",
       {4, [](A a) -> Result { return huber(a[0] - a[1], a[3].region.at.value); }, loss}},
      {"huber_loss_backward",
       {5, [](A a) -> Result { return clipped(a[1] - a[2], a[4].region.at.value) * a[3] * a[0]; }}},
      {"smooth_l1_loss",
       {4,
        [](A a) -> Result {
          return a[3].is(0) ? std::nullopt
                            : Result(huber(a[0] - a[1], a[3].region.at.value) *
                                     (1 / a[3].region.at.value));
        },
        loss}},
      {"smooth_l1_loss_backward",
       {5,
        [](A a) -> Result {
          const double bound = a[4].region.at.value;
          return bound == 0
                     ? std::nullopt
                     : Result(clipped(a[1] - a[2], bound) * (a[3].region.at.value / bound) * a[0]);
        }}},
      {"binary_cross_entropy_with_logits", {5, cross_entropy_of_logits, loss}},
      {"binary_cross_entropy_backward", {5, [](A a) -> Result {
                                           return a[0] * (a[1] - a[2]) /
                                                  maximum((1 - a[1]) * a[1], 1e-12F) * a[3] * a[4];
                                         }}}};
}

}  // namespace formulas

/// By an operator's name, without "aten::" and the underscore of an in-place one.
inline const Formula* formula_named(std::string_view name) {
  static const auto all = [] {
    auto table = formulas::arithmetic();
    for (auto part : {formulas::truths(), formulas::activations(), formulas::losses()})
      table.merge(part);
    return table;
  }();
  const auto found = all.find(name);
  return found == all.end() ? nullptr : &found->second;
}

}}}  // namespace torchloop::v1::detail
