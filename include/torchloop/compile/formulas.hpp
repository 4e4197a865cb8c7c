#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string_view>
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
  log,
  tanh,
  sigmoid,

  add,
  subtract,
  multiply,
  divide,
  maximum,
  minimum,
  /// a * (1 - b * b), and a * b * (1 - b)
  tanh_slope,
  sigmoid_slope,

  /// a * b + c
  multiply_add,
  /// a <= b ? 0 : c
  above,
  /// a > 0 ? b : b * c
  leak,

  end
};

inline constexpr auto primitives = static_cast<std::size_t>(Primitive::end);

constexpr int inputs_of(Primitive primitive) {
  return primitive < Primitive::add ? 1 : primitive < Primitive::multiply_add ? 2 : 3;
}

/// One elementwise call, while it is written in primitives.
class Formula {
 public:
  /// Adds an operation, whose result goes to the given region or else to a new one.
  using Emit =
      std::function<Region(Primitive, std::array<Region, 3>, const std::optional<Region>&)>;

  /// The call's arguments are in the order of its schema, and its result comes last.
  Formula(Emit emit, std::vector<Region> regions)
      : emit_(std::move(emit)), regions_(std::move(regions)) {}

  const Region& operator[](std::size_t argument) const { return regions_[argument]; }
  bool is(std::size_t argument, double value) const {
    return regions_[argument].is_constant() && regions_[argument].at.value == value;
  }

  /// A step on the way.
  Region operator()(Primitive primitive, const Region& a, const Region& b = {},
                    const Region& c = {}) const {
    return emit_(primitive, {a, b, c}, std::nullopt);
  }
  /// The last step.
  bool give(Primitive primitive, const Region& a, const Region& b = {},
            const Region& c = {}) const {
    emit_(primitive, {a, b, c}, regions_.back());
    return true;
  }

 private:
  Emit emit_;
  std::vector<Region> regions_;
};

struct FormulaEntry {
  /// How many of the call's first arguments it takes. Any others must be absent.
  std::size_t arguments;
  /// False where it cannot do these arguments.
  std::function<bool(const Formula&)> write;
};

/// By an operator's name, without "aten::" and the underscore of an in-place one.
inline const FormulaEntry* formula_named(std::string_view name) {
  using enum Primitive;
  using F = const Formula&;
  static constexpr auto number = [](double value) { return Region::of(value); };
  const auto plain = [](Primitive primitive) {
    return FormulaEntry{
        static_cast<std::size_t>(inputs_of(primitive)),
        [=](F f) { return f.give(primitive, f[0], inputs_of(primitive) > 1 ? f[1] : Region()); }};
  };
  // f[first] - f[second] * f[2]
  const auto difference = [](std::size_t first, std::size_t second) {
    return FormulaEntry{3, [=](F f) {
                          return f.is(2, 1) ? f.give(subtract, f[first], f[second])
                                            : f.give(multiply_add, f[second],
                                                     number(-f[2].at.value), f[first]);
                        }};
  };
  const FormulaEntry clamp{3, [](F f) { return f.give(minimum, f(maximum, f[0], f[1]), f[2]); }};
  static const std::map<std::string_view, FormulaEntry> formulas{
      {"add",
       {3,
        [](F f) {
          return f.is(2, 1) ? f.give(add, f[0], f[1]) : f.give(multiply_add, f[1], f[2], f[0]);
        }}},
      {"sub", difference(0, 1)},
      {"rsub", difference(1, 0)},
      {"mul", plain(multiply)},
      {"div", plain(divide)},
      {"neg", {1, [](F f) { return f.give(multiply, f[0], number(-1)); }}},
      {"abs", plain(absolute)},
      {"sgn", plain(sign)},
      {"sign", plain(sign)},
      {"sqrt", plain(root)},
      {"rsqrt", {1, [](F f) { return f.give(divide, number(1), f(root, f[0])); }}},
      {"reciprocal", {1, [](F f) { return f.give(divide, number(1), f[0]); }}},
      {"pow",
       {2,
        [](F f) {
          if (f.is(1, 0) || f.is(1, 1)) return f.give(copy, f.is(1, 0) ? number(1) : f[0]);
          return (f.is(1, 2) || f.is(1, 3)) &&
                 f.give(multiply, f[0], f.is(1, 2) ? f[0] : f(multiply, f[0], f[0]));
        }}},
      {"maximum", plain(maximum)},
      {"minimum", plain(minimum)},
      {"clamp_min", plain(maximum)},
      {"clamp_max", plain(minimum)},
      {"clamp", clamp},
      {"hardtanh", clamp},
      {"exp", plain(exp)},
      {"log", plain(log)},
      {"tanh", plain(tanh)},
      {"tanh_backward", plain(tanh_slope)},
      {"sigmoid", plain(sigmoid)},
      {"sigmoid_backward", plain(sigmoid_slope)},
      {"relu", {1, [](F f) { return f.give(maximum, f[0], number(0)); }}},
      {"threshold_backward", {3, [](F f) { return f.give(above, f[1], f[2], f[0]); }}},
      {"leaky_relu", {2, [](F f) { return f.give(leak, f[0], f[0], f[1]); }}},
      {"leaky_relu_backward", {4, [](F f) { return f.give(leak, f[1], f[0], f[2]); }}},
      {"silu", {1, [](F f) { return f.give(multiply, f[0], f(sigmoid, f[0])); }}},
      {"silu_backward", {2, [](F f) {
                           const auto gate = f(sigmoid, f[1]);
                           return f.give(multiply, f[0],
                                         f(add, gate, f(sigmoid_slope, f[1], gate)));
                         }}}};
  const auto found = formulas.find(name);
  return found == formulas.end() ? nullptr : &found->second;
}

}}}  // namespace torchloop::v1::detail
