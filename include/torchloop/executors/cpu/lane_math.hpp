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
    constexpr int terms = sizeof(T) == 4 ? 7 : 13;
    Vector<T> series = splat(static_cast<T>(inverse_factorials[terms]));
#pragma GCC unroll 16
    for (int n = terms - 1; n >= 2; --n)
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

/// As in LibTorch, the maximum and the minimum of a NaN are NaN.
template <class T, Primitive P>
[[gnu::always_inline]] inline Vector<T> apply(Vector<T> a, Vector<T> b, Vector<T> c) {
  using enum Primitive;
  const Vector<T> zero{};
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
  else if constexpr (P == sign) return a > 0 ? splat<T>(1) : a < 0 ? splat<T>(-1) : zero;
  else if constexpr (P == root) return square_root(a);
  else if constexpr (P == exp) return exponential<T>(a);
  else if constexpr (P == log) return logarithm<T>(a);
  else if constexpr (P == tanh) return hyperbolic_tangent<T>(a);
  else if constexpr (P == sigmoid) return 1 / (1 + exponential<T>(-a));
  else if constexpr (P == above) return a <= b ? zero : c;
  else if constexpr (P == leak) return a > 0 ? b : b * c;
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

/// In pairs, which takes few steps and rounds little.
template <class T, std::size_t... I>
[[gnu::always_inline]] inline T sum_of_lanes(Vector<T> vector, std::index_sequence<I...>) {
  if constexpr (width<T> > 8) vector += __builtin_shufflevector(vector, vector, (I ^ 8U)...);
  if constexpr (width<T> > 4) vector += __builtin_shufflevector(vector, vector, (I ^ 4U)...);
  if constexpr (width<T> > 2) vector += __builtin_shufflevector(vector, vector, (I ^ 2U)...);
  return vector[0] + vector[1];
}
