#pragma once

#include <array>
#include <torchloop/compile/region.hpp>

namespace torchloop { inline namespace v1 { namespace detail {

/// What a kernel does to each element of its inputs `a`, `b` and `c`. They are sorted by how many
/// of those they take.
enum class Primitive : std::uint8_t {
  copy,
  absolute,
  sign,
  // From here to `add`, those that take many instructions. An executor counts them as costly when
  // it shares a stage among threads.
  root,
  exp,
  expm1,
  log,
  log1p,
  sin,
  cos,
  tanh,
  sigmoid,
  erf,
  gelu,
  /// The derivative of `gelu`.
  gelu_slope,

  add,
  subtract,
  multiply,
  divide,
  maximum,
  minimum,
  /// These give 1 or 0.
  less,
  at_most,
  equal,
  unequal,
  /// a * (1 - b * b), and a * b * (1 - b)
  tanh_slope,
  sigmoid_slope,

  /// a * b + c
  multiply_add,
  /// a != 0 ? b : c
  choose,
  /// a <= b ? 0 : c
  above,
  /// a > 0 ? b : b * c
  leak,
  /// The maximum of a + b and c, which is a bias and a ReLU.
  add_maximum,

  end
};

inline constexpr auto primitives = static_cast<std::size_t>(Primitive::end);

constexpr int inputs_of(Primitive primitive) {
  return primitive < Primitive::add ? 1 : primitive < Primitive::multiply_add ? 2 : 3;
}

/// An operation that can be done on any of its rows without the others.
struct RowOp {
  enum class Kind : std::uint8_t {
    /// out = primitive(in...), for each element.
    map,
    /// out = scale * the sum or the maximum, as `primitive` says, of each row of in[0].
    reduce,
    /// out = in[0] * in[1], where all rows use the same matrix in[1].
    product,
    /// out = scale * in[0]^T * in[1], a sum over all rows.
    sum
  };

  /// Calls `visit(region, is_written, has_rows)`, for the inputs first. One that does not have the
  /// operation's rows is needed, or is complete, only as a whole.
  template <class Visit>
  void for_each_region(const Visit& visit) const {
    for (std::size_t i = 0; i < in.size(); ++i) {
      if (!in[i].is_constant()) visit(in[i], false, kind != Kind::product || i == 0);
    }
    visit(out, true, kind != Kind::sum);
  }

  Kind kind;
  /// What it computes in: float or double.
  torch::Dtype dtype;
  std::int64_t rows;
  Region out;
  std::array<Region, 3> in{};
  Primitive primitive = Primitive::copy;
  double scale = 1;
  /// The call that it is part of.
  const Node* source = nullptr;
};

}}}  // namespace torchloop::v1::detail
