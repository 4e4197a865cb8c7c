#pragma once

#include <c10/util/safe_numerics.h>

#include <cmath>
#include <map>
#include <string_view>
#include <torchloop/graph/graph.hpp>

namespace torchloop { inline namespace v1 { namespace detail {

struct Arithmetic {
  std::size_t arguments;
  Function function;
};

namespace arithmetic {

using Number = c10::Scalar;
using Int = std::int64_t;

inline bool are_whole(const Number& a, const Number& b) {
  return a.isIntegral(/*includeBool=*/true) && b.isIntegral(/*includeBool=*/true);
}

inline void require_fit(bool fits) {
  require(fits, "graph: its arithmetic on sizes overflows, or divides by zero");
}

inline Number add(const Number& a, const Number& b) {
  if (!are_whole(a, b)) return a.toDouble() + b.toDouble();
  Int sum = 0;
  require_fit(!__builtin_add_overflow(a.toLong(), b.toLong(), &sum));
  return sum;
}

inline Number multiply(const Number& a, const Number& b) {
  if (!are_whole(a, b)) return a.toDouble() * b.toDouble();
  Int product = 0;
  require_fit(!c10::mul_overflows(a.toLong(), b.toLong(), &product));
  return product;
}

inline Number subtract(const Number& a, const Number& b) { return add(a, multiply(b, -1)); }

inline Number floor_divide(const Number& a, const Number& b) {
  if (!are_whole(a, b)) return std::floor(a.toDouble() / b.toDouble());
  const auto x = a.toLong(), y = b.toLong();
  require_fit(y != 0 && x != INT64_MIN);
  return x / y - (x % y != 0 && (x < 0) != (y < 0) ? 1 : 0);
}

inline Number power(const Number& a, const Number& b) {
  if (!are_whole(a, b) || b.toLong() < 0) return std::pow(a.toDouble(), b.toDouble());
  Number result = 1, square = a;
  for (auto left = b.toLong(); left > 0; left /= 2) {
    if (left % 2 == 1) result = multiply(result, square);
    if (left > 1) square = multiply(square, square);
  }
  return result;
}

inline std::partial_ordering compare(const Number& a, const Number& b) {
  if (are_whole(a, b)) return a.toLong() <=> b.toLong();
  return a.toDouble() <=> b.toDouble();
}

/// A truth value stays one under `&` and `|`.
inline Number like(const Number& a, const Number& b, Int bits) {
  return a.isBoolean() && b.isBoolean() ? Number(bits != 0) : Number(bits);
}

template <Number (*Compute)(const Number&)>
inline constexpr Arithmetic unary{
    1, [](torch::jit::Stack& stack) { stack[0] = Compute(stack[0].toScalar()); }};

template <Number (*Compute)(const Number&, const Number&)>
inline constexpr Arithmetic binary{2, [](torch::jit::Stack& stack) {
                                     stack[0] = Compute(stack[0].toScalar(), stack[1].toScalar());
                                     stack.pop_back();
                                   }};

template <bool (*Holds)(std::partial_ordering)>
Number comparison(const Number& a, const Number& b) {
  return Holds(compare(a, b));
}

inline Number divide(const Number& a, const Number& b) { return a.toDouble() / b.toDouble(); }
inline Number modulo(const Number& a, const Number& b) {
  return subtract(a, multiply(floor_divide(a, b), b));
}
inline Number both(const Number& a, const Number& b) { return like(a, b, a.toLong() & b.toLong()); }
inline Number either(const Number& a, const Number& b) {
  return like(a, b, a.toLong() | b.toLong());
}
inline Number shift_left(const Number& a, const Number& b) { return multiply(a, power(2, b)); }
inline Number shift_right(const Number& a, const Number& b) { return floor_divide(a, power(2, b)); }
inline Number larger(const Number& a, const Number& b) { return std::is_lt(compare(a, b)) ? b : a; }
inline Number smaller(const Number& a, const Number& b) {
  return std::is_gt(compare(a, b)) ? b : a;
}
inline Number negated(const Number& a) { return multiply(a, -1); }
inline Number same(const Number& a) { return a; }
inline Number opposite(const Number& a) { return !a.toBool(); }
inline Number as_int(const Number& a) { return a.toLong(); }
inline Number rounded_down(const Number& a) { return as_int(std::floor(a.toDouble())); }
inline Number rounded_up(const Number& a) { return as_int(std::ceil(a.toDouble())); }
inline Number rounded(const Number& a) { return as_int(std::nearbyint(a.toDouble())); }
inline Number magnitude(const Number& a) { return larger(a, negated(a)); }
inline Number as_float(const Number& a) { return a.toDouble(); }
inline Number root(const Number& a) { return std::sqrt(a.toDouble()); }
inline void choose(torch::jit::Stack& stack) { stack = {stack[stack[0].toBool() ? 1 : 2]}; }

}  // namespace arithmetic

/// Python's operations on sizes and other numbers, by their names there. Null for any other name.
inline const Arithmetic* arithmetic_named(std::string_view name) {
  using namespace arithmetic;
  static const std::map<std::string_view, Arithmetic> all{{"add", binary<add>},
                                                          {"sub", binary<subtract>},
                                                          {"mul", binary<multiply>},
                                                          {"truediv", binary<divide>},
                                                          {"floordiv", binary<floor_divide>},
                                                          {"mod", binary<modulo>},
                                                          {"pow", binary<power>},
                                                          {"and_", binary<both>},
                                                          {"or_", binary<either>},
                                                          {"lshift", binary<shift_left>},
                                                          {"rshift", binary<shift_right>},
                                                          {"eq", binary<comparison<std::is_eq>>},
                                                          {"ne", binary<comparison<std::is_neq>>},
                                                          {"lt", binary<comparison<std::is_lt>>},
                                                          {"le", binary<comparison<std::is_lteq>>},
                                                          {"gt", binary<comparison<std::is_gt>>},
                                                          {"ge", binary<comparison<std::is_gteq>>},
                                                          {"sym_max", binary<larger>},
                                                          {"sym_min", binary<smaller>},
                                                          {"neg", unary<negated>},
                                                          {"pos", unary<same>},
                                                          {"sym_not", unary<opposite>},
                                                          {"trunc", unary<as_int>},
                                                          {"floor", unary<rounded_down>},
                                                          {"ceil", unary<rounded_up>},
                                                          {"round", unary<rounded>},
                                                          {"abs", unary<magnitude>},
                                                          {"sym_int", unary<as_int>},
                                                          {"sym_float", unary<as_float>},
                                                          {"_sym_sqrt", unary<root>},
                                                          {"sym_sqrt", unary<root>},
                                                          {"sym_ite", {3, choose}}};
  const auto found = all.find(name);
  return found == all.end() ? nullptr : &found->second;
}

}}}  // namespace torchloop::v1::detail
