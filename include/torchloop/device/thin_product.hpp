#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/Parallel.h>
#include <torch/types.h>

#include <algorithm>
#include <numeric>
#include <cstdint>
#include <vector>

namespace torchloop::inline v1::detail {

/// An fp32 product in which one length is all that matters, as in a layer with a few inputs and
/// outputs. BLAS spends such a product waking threads and packing blocks.
class ThinProduct {
 public:
  static bool pays(std::int64_t rows, std::int64_t inner, std::int64_t columns) {
    return std::min(rows, inner) * columns <= 10 && std::min({rows, inner, columns}) > 0;
  }

  /// `bias` has a value for each column, or is undefined.
  static at::Tensor of(const at::Tensor& left, const at::Tensor& right, const at::Tensor& bias) {
    at::Tensor result = at::detail::empty_cpu({left.size(0), right.size(1)}, at::kFloat);
    const ThinProduct product{left, right, bias, result};
    left.size(0) >= left.size(1) ? product.along_rows() : product.along_inner();
    return result;
  }

 private:
  /// Small enough for the first-level cache.
  static constexpr std::int64_t block = 512;
  static constexpr std::int64_t blocks_worth_a_thread = 32;

  struct Matrix {
    explicit Matrix(const at::Tensor& tensor)
        : data(tensor.const_data_ptr<float>()), down(tensor.stride(0)), across(tensor.stride(1)) {}
    float operator()(std::int64_t row, std::int64_t column) const { return data[row * down + column * across]; }

    const float* data;
    std::int64_t down, across;
  };

  ThinProduct(const at::Tensor& left, const at::Tensor& right, const at::Tensor& bias, const at::Tensor& result)
      : left_(left), right_(right), bias_(bias.defined() ? bias.const_data_ptr<float>() : nullptr),
        result_(result.data_ptr<float>()), rows_(left.size(0)), inner_(left.size(1)), columns_(right.size(1)) {}

  template <class Work>
  static void for_each_block(std::int64_t length, const Work& work) {
    at::parallel_for(0, (length + block - 1) / block, blocks_worth_a_thread, [&](std::int64_t first, std::int64_t last) {
      for (auto i = first; i < last; ++i) work(i * block, std::min(length, (i + 1) * block));
    });
  }

  float start_of(std::int64_t column) const { return bias_ != nullptr ? bias_[column] : 0; }

  void along_rows() const {
    for_each_block(rows_, [*this](std::int64_t first, std::int64_t last) {
      for (std::int64_t column = 0; column < columns_; ++column) {
        float* out = result_ + column;
        const float start = start_of(column), leading = right_(0, column);
        for (auto row = first; row < last; ++row) out[row * columns_] = start + left_(row, 0) * leading;
        for (std::int64_t k = 1; k < inner_; ++k) {
          const float factor = right_(k, column);
          for (auto row = first; row < last; ++row) out[row * columns_] += left_(row, k) * factor;
        }
      }
    });
  }

  float dot(std::int64_t row, std::int64_t column, std::int64_t first, std::int64_t last) const {
    const auto term = [&](std::int64_t k) { return left_(row, k) * right_(k, column); };
    float even = 0, odd = 0;  // two chains of additions, which overlap
    for (; first + 4 <= last; first += 4) {
      even += term(first) + term(first + 2);
      odd += term(first + 1) + term(first + 3);
    }
    for (; first < last; ++first) even += term(first);
    return even + odd;
  }

  void along_inner() const {
    // A sum for each block, so that the result does not depend on the threads.
    const auto cells = rows_ * columns_;
    const auto blocks = (inner_ + block - 1) / block;
    std::vector<float> storage(static_cast<std::size_t>(blocks * cells));
    float* sums = storage.data();
    for_each_block(inner_, [&](std::int64_t first, std::int64_t last) {
      for (std::int64_t cell = 0; cell < cells; ++cell) {
        sums[cell * blocks + first / block] = dot(cell / columns_, cell % columns_, first, last);
      }
    });
    for (std::int64_t cell = 0; cell < cells; ++cell) {
      const double start = start_of(cell % columns_);
      result_[cell] = static_cast<float>(std::accumulate(sums + cell * blocks, sums + (cell + 1) * blocks, start));
    }
  }

  Matrix left_, right_;
  const float* bias_;
  float* result_;
  std::int64_t rows_, inner_, columns_;
};

}  // namespace torchloop::inline v1::detail
