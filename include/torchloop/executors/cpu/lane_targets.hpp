#pragma once

#include <ATen/Version.h>
#include <ATen/native/CPUBlas.h>

#include <cmath>
#include <concepts>
#include <limits>
#include <numbers>
#include <torchloop/executors/cpu/lanes.hpp>
#include <utility>
#include <vector>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

// Compiles the lane kernels for each set of vector instructions, whatever the program's -march.

namespace torchloop { inline namespace v1 { namespace detail {

inline constexpr auto inverse_factorials = [] {
  std::array<double, 19> inverses{1};
  double factorial = 1;
  for (std::size_t n = 1; n < inverses.size(); ++n)
    inverses[n] = 1 / (factorial *= static_cast<double>(n));
  return inverses;
}();

/// pi / 2 in parts, of which the first three have so few bits that their products with a count of
/// quarter turns are exact.
template <class T>
inline constexpr std::array<T, 4> quarter_turn{0x1.92p+0F, 0x1.fb4p-12F, 0x1.444p-24F,
                                               0x1.68c234p-39F};
template <>
inline constexpr std::array<double, 4> quarter_turn<double>{
    0x1.921fb544p+0, 0x1.0b4611a6p-34, 0x1.3198a2ep-69, 0x1.b839a252049c1p-104};

template <class T>
inline constexpr T lane_numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};

/// Scratch memory that a thread keeps from call to call, aligned for any vector.
inline float* floats_of_thread(std::int64_t count) {
  struct alignas(vector_alignment) Line {
    std::array<float, lane_multiple> floats;
  };
  thread_local std::vector<Line> lines;
  lines.resize(std::max(lines.size(), static_cast<std::size_t>(count / lane_multiple + 1)));
  return lines.front().floats.data();
}

inline float square_root(float value) { return __builtin_sqrtf(value); }
inline double square_root(double value) { return __builtin_sqrt(value); }
#if defined(__x86_64__)
inline __m128 square_root(__m128 vector) { return _mm_sqrt_ps(vector); }
inline __m128d square_root(__m128d vector) { return _mm_sqrt_pd(vector); }
#endif

namespace any_processor {
inline constexpr std::int64_t vector_bytes = 16;
using detail::square_root;
template <class V>
V square_root(V vector) {
  for (std::size_t i = 0; i < sizeof(V) / sizeof(vector[0]); ++i)
    vector[i] = detail::square_root(vector[i]);
  return vector;
}
#include <torchloop/executors/cpu/lane_set.hpp>
}  // namespace any_processor

#if defined(__x86_64__)

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx2,fma"))), apply_to = function)
#else
#pragma GCC push_options
#pragma GCC target("avx2,fma")
#endif
namespace avx2 {
inline constexpr std::int64_t vector_bytes = 32;
using detail::square_root;
inline __m256 square_root(__m256 vector) { return _mm256_sqrt_ps(vector); }
inline __m256d square_root(__m256d vector) { return _mm256_sqrt_pd(vector); }
#include <torchloop/executors/cpu/lane_set.hpp>
}  // namespace avx2
#if defined(__clang__)
#pragma clang attribute pop
#else
#pragma GCC pop_options
#endif

#if defined(__clang__)
#pragma clang attribute push( \
    __attribute__((target("avx512f,avx512dq,avx512vl,avx512bw,avx2,fma"))), apply_to = function)
#else
#pragma GCC push_options
#pragma GCC target("avx512f,avx512dq,avx512vl,avx512bw,avx2,fma")
#endif
namespace avx512 {
inline constexpr std::int64_t vector_bytes = 64;
using detail::square_root;
inline __m512 square_root(__m512 vector) { return _mm512_maskz_sqrt_ps(0xffff, vector); }
inline __m512d square_root(__m512d vector) { return _mm512_maskz_sqrt_pd(0xff, vector); }
#include <torchloop/executors/cpu/lane_set.hpp>
}  // namespace avx512
#if defined(__clang__)
#pragma clang attribute pop
#else
#pragma GCC pop_options
#endif

#endif

/// The widest set that LibTorch uses here. By reference, so that tests reach the narrower ones.
inline const std::array<LaneKernels, 2>*& lane_kernels_in_use() {
  static const auto* kernels = [] {
#if defined(__x86_64__)
    if (at::get_cpu_capability() == "AVX512") return &avx512::kernels;
    if (at::get_cpu_capability() == "AVX2") return &avx2::kernels;
#endif
    return &any_processor::kernels;
  }();
  return kernels;
}

/// `dtype` is float or double.
inline const LaneKernels& lane_kernels(c10::ScalarType dtype) {
  return (*lane_kernels_in_use())[dtype == c10::kFloat ? 0 : 1];
}

}}}  // namespace torchloop::v1::detail
