// Vectors, and what is done to each of their elements. lane_set.hpp includes this.

template <class T>
struct VectorOf {
  typedef T Type
      __attribute__((vector_size(vector_bytes)));  // NOLINT(modernize-use-using): g++ needs it
};
template <class T>
using Vector = typename VectorOf<T>::Type;
template <class T>
using Whole = std::conditional_t<sizeof(T) == 4, std::int32_t, std::int64_t>;
template <class T>
inline constexpr std::int64_t width = vector_bytes / sizeof(T);

/// Reads a vector or one element, from any address.
template <class V, class T>
[[gnu::always_inline]] inline V get(const T* from) {
  V value;
  __builtin_memcpy(&value, from, sizeof(V));
  return value;
}

template <class V, class T>
[[gnu::always_inline]] inline void put(T* to, V value) {
  __builtin_memcpy(to, &value, sizeof(V));
}

/// Subtracting 0, unlike adding it, keeps the sign of -0.
template <class T>
[[gnu::always_inline]] inline Vector<T> splat(T value) {
  return value - Vector<T>{};
}

/// In pairs, which takes few steps and rounds little.
template <class T, std::size_t... I>
[[gnu::always_inline]] inline T sum_of_lanes(Vector<T> vector, std::index_sequence<I...>) {
  if constexpr (width<T> > 8) vector += __builtin_shufflevector(vector, vector, (I ^ 8U)...);
  if constexpr (width<T> > 4) vector += __builtin_shufflevector(vector, vector, (I ^ 4U)...);
  if constexpr (width<T> > 2) vector += __builtin_shufflevector(vector, vector, (I ^ 2U)...);
  return vector[0] + vector[1];
}

/// ln 2 in two parts, of which the first has so few bits that its product with a power is exact.
template <class T>
inline constexpr T ln2_high = static_cast<T>(0.693359375);
template <class T>
inline constexpr T ln2_low = static_cast<T>(-2.1219444005469058277e-4);

/// e^x as 2^power * (1 + rest).
template <class T>
struct Exponential {
  [[gnu::always_inline]] explicit Exponential(Vector<T> x) {
    const Vector<T> turns = x * static_cast<T>(std::numbers::log2e);
    power = __builtin_convertvector(turns + (turns < 0 ? splat<T>(-0.5) : splat<T>(0.5)),
                                    Vector<Whole<T>>);
    const auto whole = __builtin_convertvector(power, Vector<T>);
    const Vector<T> small = x - whole * ln2_high<T> - whole * ln2_low<T>;
    constexpr std::size_t terms = sizeof(T) == 4 ? 7 : 13;
    Vector<T> series = splat(static_cast<T>(inverse_factorials[terms]));
#pragma GCC unroll 16
    for (auto n = terms - 1; n >= 2; --n)
      series = series * small + static_cast<T>(inverse_factorials[n]);
    rest = series * small * small + small;
  }

  [[gnu::always_inline]] static Vector<T> two_to(Vector<Whole<T>> exponent) {
    using Limits = std::numeric_limits<T>;
    return reinterpret_cast<Vector<T>>((exponent + (Limits::max_exponent - 1))
                                       << (Limits::digits - 1));
  }

  Vector<Whole<T>> power;
  Vector<T> rest;
};

template <class T>
[[gnu::always_inline]] inline Vector<T> exponential(Vector<T> x) {
  const auto limit = splat<T>(sizeof(T) == 4 ? 105 : 750);  // past which all is 0 or infinite
  const Exponential<T> parts(x < limit ? (x > -limit ? x : -limit) : limit);
  // In two steps, as the result may be subnormal.
  const auto half = parts.power >> 1;
  const Vector<T> result =
      (parts.rest + 1) * Exponential<T>::two_to(half) * Exponential<T>::two_to(parts.power - half);
  return x == x ? result : x;  // NOLINT(misc-redundant-expression): NaN
}

/// With x = 2^power * (1 + rest), ln(1 + rest) is 2 atanh(rest / (2 + rest)), a short series.
template <class T>
[[gnu::always_inline]] inline Vector<T> logarithm(Vector<T> x) {
  using Limits = std::numeric_limits<T>;
  using Bits = Vector<Whole<T>>;
  constexpr int fraction_bits = Limits::digits - 1;
  const Vector<T> zero{}, infinity = splat(Limits::infinity());
  // A subnormal number is scaled up, and one that has no logarithm is replaced.
  const Vector<T> normal = x >= Limits::min() ? x : x > 0 ? x / Limits::epsilon() : splat<T>(1);
  // This power leaves 1 + rest between the roots of 1/2 and 2.
  const auto bits = reinterpret_cast<Bits>(normal);
  const Bits power =
      (bits - reinterpret_cast<Bits>(splat(std::numbers::sqrt2_v<T> / 2))) >> fraction_bits;
  const Vector<T> rest = reinterpret_cast<Vector<T>>(bits - (power << fraction_bits)) - 1;
  const Vector<T> whole = __builtin_convertvector(power, Vector<T>) -
                          (x < Limits::min() ? splat<T>(fraction_bits) : zero);
  const Vector<T> ratio = rest / (2 + rest), square = ratio * ratio;
  Vector<T> series = zero;
#pragma GCC unroll 16
  for (int n = sizeof(T) == 4 ? 4 : 10; n >= 1; --n)
    series = (series + 2 / static_cast<T>(2 * n + 1)) * square;
  // The small terms first. 2 * ratio is rest - ratio * rest, of which `rest` is exact.
  const Vector<T> result =
      whole * ln2_low<T> - ratio * (rest - series) + rest + whole * ln2_high<T>;
  const Vector<T> at_edge = x == 0 ? -infinity : splat(Limits::quiet_NaN());
  return x > 0 ? (x < infinity ? result : x) : at_edge;
}

template <class T>
[[gnu::always_inline]] inline Vector<T> hyperbolic_tangent(Vector<T> x) {
  const Vector<T> size = x < 0 ? -x : x, limit = splat<T>(20);
  const Exponential<T> parts(2 * (size < limit ? size : limit));
  const auto scale = Exponential<T>::two_to(parts.power);
  const Vector<T> less_one = scale * parts.rest + (scale - 1), result = less_one / (less_one + 2);
  return x > 0 ? result : x < 0 ? -result : x;
}

template <class T>
[[gnu::always_inline]] inline Vector<T> exponential_less_one(Vector<T> x) {
  const auto limit = splat<T>(40);
  const Exponential<T> parts(x < limit ? (x > -limit ? x : -limit) : limit);
  const auto scale = Exponential<T>::two_to(parts.power);
  return x < limit ? scale * parts.rest + (scale - 1) : exponential<T>(x);
}

/// The quotient makes up for what 1 + x has lost in rounding.
template <class T>
[[gnu::always_inline]] inline Vector<T> logarithm_of_one_plus(Vector<T> x) {
  const Vector<T> sum = 1 + x, plain = logarithm<T>(sum);
  return sum == 1 ? x : x < std::numeric_limits<T>::infinity() ? plain * (x / (sum - 1)) : x;
}

/// The sine, `Quarters` quarter turns further on.
template <class T, int Quarters>
[[gnu::always_inline]] inline Vector<T> sine(Vector<T> x) {
  const Vector<T> zero{};
  const auto is_near = (x < 0 ? -x : x) < 8192;
  Vector<T> angle = is_near ? x : zero;
  const auto count = __builtin_convertvector(
      angle * (2 * std::numbers::inv_pi_v<T>)+(x < 0 ? splat<T>(-0.5) : splat<T>(0.5)),
      Vector<Whole<T>>);
#pragma GCC unroll 4
  for (const T part : quarter_turn<T>) angle -= __builtin_convertvector(count, Vector<T>) * part;
  const Vector<T> square = -angle * angle;
  Vector<T> odd = zero, even = zero;
#pragma GCC unroll 16
  for (std::size_t n = sizeof(T) == 4 ? 10 : 18; n > 2; n -= 2) {
    odd = (odd + static_cast<T>(inverse_factorials[n - 1])) * square;
    even = (even + static_cast<T>(inverse_factorials[n])) * square;
  }
  const auto quarter = count + Quarters;
  const Vector<T> size =
      (quarter & 1) != 0 ? 1 + square * (even + static_cast<T>(0.5)) : angle + angle * odd;
  Vector<T> result = (quarter & 2) != 0 ? -size : size;
  if (sum_of_lanes<T>(is_near ? zero : splat<T>(1), std::make_index_sequence<width<T>>()) == 0)
    return result;
  for (int i = 0; i < width<T>; ++i) {
    if (is_near[i] == 0) result[i] = Quarters == 0 ? std::sin(x[i]) : std::cos(x[i]);
  }
  return result;
}

/// erf(x), and e^(-x * x).
template <class T>
struct ErrorFunction {
  [[gnu::always_inline]] explicit ErrorFunction(Vector<T> x) {
    // Past this the bell is of no account, and would only be slow as a subnormal number.
    const Vector<T> size = x < 0 ? -x : x, limit = splat<T>(sizeof(T) == 4 ? 8 : 24);
    const Exponential<T> parts(size < limit ? -x * x : -limit * limit);
    bell = size < limit ? (parts.rest + 1) * Exponential<T>::two_to(parts.power) : Vector<T>{};
    if constexpr (sizeof(T) == 4) {
      // Abramowitz and Stegun's 7.1.26, which is within 1.5e-7, and is LibTorch's too.
      const Vector<T> t = 1 / (1 + 0.3275911F * size);
      const Vector<T> rest =
          t * (0.254829592F +
               t * (-0.284496736F + t * (1.421413741F + t * (-1.453152027F + t * 1.061405429F))));
      value = x < 0 ? rest * bell - 1 : 1 - rest * bell;
    } else {
      for (int i = 0; i < width<T>; ++i) value[i] = std::erf(x[i]);
    }
  }

  Vector<T> value{}, bell;
};

template <class T, bool Slope>
[[gnu::always_inline]] inline Vector<T> gaussian_unit(Vector<T> x) {
  constexpr T half = 0.5, root_of_half = std::numbers::sqrt2_v<T> / 2;
  const ErrorFunction<T> parts(x * root_of_half);
  const Vector<T> chance = half * parts.value + half;
  return Slope ? chance + x * parts.bell * (root_of_half * std::numbers::inv_sqrtpi_v<T>)
               : x * chance;
}

/// As in LibTorch, the maximum and the minimum of a NaN are NaN.
template <class T, Primitive P>
[[gnu::always_inline]] inline Vector<T> apply(Vector<T> a, Vector<T> b, Vector<T> c) {
  using enum Primitive;
  const Vector<T> zero{}, one = splat<T>(1);
  if constexpr (P == copy) return a;
  else if constexpr (P == add) return a + b;
  else if constexpr (P == subtract) return a - b;
  else if constexpr (P == multiply) return a * b;
  else if constexpr (P == divide) return a / b;
  else if constexpr (P == multiply_add) return a * b + c;
  else if constexpr (P == maximum)
    return a < b ? b : b == b ? a : b;  // NOLINT(misc-redundant-expression)
  else if constexpr (P == minimum)
    return a > b ? b : b == b ? a : b;  // NOLINT(misc-redundant-expression)
  else if constexpr (P == absolute) return a <= 0 ? zero - a : a;
  else if constexpr (P == sign) return a > 0 ? one : a < 0 ? -one : zero;
  else if constexpr (P == root) return square_root(a);
  else if constexpr (P == exp) return exponential<T>(a);
  else if constexpr (P == log) return logarithm<T>(a);
  else if constexpr (P == expm1) return exponential_less_one<T>(a);
  else if constexpr (P == log1p) return logarithm_of_one_plus<T>(a);
  else if constexpr (P == sin || P == cos) return sine<T, P == cos ? 1 : 0>(a);
  else if constexpr (P == erf) return ErrorFunction<T>(a).value;
  else if constexpr (P == gelu || P == gelu_slope) return gaussian_unit<T, P == gelu_slope>(a);
  else if constexpr (P == less) return a < b ? one : zero;
  else if constexpr (P == at_most) return a <= b ? one : zero;
  else if constexpr (P == equal) return a == b ? one : zero;
  else if constexpr (P == unequal) return a != b ? one : zero;
  else if constexpr (P == choose) return a != 0 ? b : c;
  else if constexpr (P == tanh) return hyperbolic_tangent<T>(a);
  else if constexpr (P == sigmoid) return 1 / (1 + exponential<T>(-a));
  else if constexpr (P == above) return a <= b ? zero : c;
  else if constexpr (P == leak) return a > 0 ? b : b * c;
  else if constexpr (P == add_maximum) return apply<T, maximum>(a + b, c, c);
  else if constexpr (P == tanh_slope) return a * (1 - b * b);
  else if constexpr (P == sigmoid_slope) return a * (1 - b) * b;
  else static_assert(P == end, "this primitive has no kernel");
}

/// The even or the odd elements of two vectors.
template <int Start, class V, std::size_t... I>
[[gnu::always_inline]] inline V every_second(V a, V b, std::index_sequence<I...>) {
  return __builtin_shufflevector(a, b, (2 * I + Start)...);
}

/// Turns vectors that hold rows of `Columns` elements into a vector for each column. Each round
/// moves one bit of an element's column into the number of its vector.
template <class T, int Columns>
[[gnu::always_inline]] inline void sort_into_columns(Vector<T> (&vectors)[Columns]) {
  constexpr std::make_index_sequence<width<T>> lanes;
#pragma GCC unroll 4
  for (int done = 1; done < Columns; done *= 2) {
    Vector<T> next[Columns];
#pragma GCC unroll 8
    for (int i = 0; i < Columns / 2; ++i) {
      next[i] = every_second<0>(vectors[2 * i], vectors[2 * i + 1], lanes);
      next[i + Columns / 2] = every_second<1>(vectors[2 * i], vectors[2 * i + 1], lanes);
    }
#pragma GCC unroll 16
    for (int i = 0; i < Columns; ++i) vectors[i] = next[i];
  }
}
