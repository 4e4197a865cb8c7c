#pragma once

#include <ATen/core/MT19937RNGEngine.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <torchloop/compile/image_op.hpp>
#include <torchloop/compile/row_op.hpp>
#include <torchloop/compile/space.hpp>

// Kernels that work on a tile of rows. In its scratch memory a tile lies column by column, so that
// each row is a lane of the processor's vectors, and a matrix of one column fills them as well as
// one of a hundred. Lanes past the tile's last row hold anything, and no sum counts them.

namespace torchloop { inline namespace v1 { namespace detail {

/// Lanes come in multiples of this, which fill whole vectors on every processor.
inline constexpr std::int64_t lane_multiple = 16;
/// Of the widest vector, in bytes.
inline constexpr std::int64_t vector_alignment = 64;

/// The rows that one thread works on at a time.
struct Tile {
  /// The memory of each buffer.
  void* const* bases;
  char* scratch;
  std::int64_t first = 0, rows = 0;
  /// Whether the thread's sums are still empty.
  bool starts = true;
  /// For adding up the threads' sums: how many there are, and the bytes from one to the next.
  std::int64_t parts = 1, part_bytes = 0;
};

struct Instruction {
  using Kernel = void (*)(const Instruction&, const Tile&);

  Kernel kernel;
  Address out;
  std::array<Address, 3> in{};
  /// The columns of `out`, and the other size of a product.
  std::int64_t columns = 1, depth = 1;
  /// What a sum is multiplied by.
  double scale = 1;
  /// For a map of one line that is not as long as the tile has rows.
  std::int64_t lanes = 0;
};

struct AdamStep {
  double beta1, beta2, eps;
  /// The rate over the first moment's correction, and one over the root of the second one's.
  double size, second_correction;
  /// The factor on the weight, and that of the weight's part in the gradient.
  double decay, penalty;
};

struct SgdStep {
  double lr, momentum, dampening, penalty;
  bool nesterov, is_first;
};

/// One head of attention. Each matrix has a row for each position.
struct AttentionHead {
  struct Matrix {
    float* start = nullptr;
    std::int64_t row = 0, column = 0;
  };

  std::int64_t queries, keys, width;
  float scale;
  /// Whether a query sees only the keys up to its own place.
  bool is_causal;
  /// `log_sums` has one column: the logarithm of each softmax's divisor.
  Matrix query, key, value, output, log_sums;
  /// The gradients, for the backward pass.
  Matrix of_output{}, of_query{}, of_key{}, of_value{};
};

/// One image of a max pool. The backward pass reads `small` and `places`, and writes `large`.
struct PooledImage {
  const ImageOp& op;
  std::int64_t height, width;
  float *large, *small;
  std::uint8_t* places;
};

/// Some pixels of one image under a norm. Each of `numbers` and `sums` has one for each channel.
struct NormedPixels {
  std::int64_t pixels, channels;
  ImageOp::Activation activation;
  const float *image, *gradient;
  float* result;
  /// The norm is (x - mean) * scale + shift. Its input's gradient is scale * the gradient of that,
  /// plus (x - mean) * bend + lift.
  const float *mean, *scale, *shift, *bend, *lift;
  std::array<float*, 2> sums;
};

/// The kernels for one type and one set of vector instructions. lane_set.hpp lists their files.
struct LaneKernels {
  std::array<Instruction::Kernel, primitives> map;
  Instruction::Kernel row_sum, row_maximum, row_product;
  Instruction::Kernel load, store, pack, by_rows, product, outer, dot, close_outer, close_dot;
  /// The same by oneDNN, where it has the type.
  Instruction::Kernel engine_product, engine_outer;
  void (*adam)(const AdamStep&, void* weight, const void* gradient, void* mean, void* square,
               std::int64_t count);
  void (*sgd)(const SgdStep&, void* weight, const void* gradient, void* velocity,
              std::int64_t count);
  void (*add_to)(void* sums, const void* terms, std::int64_t count);
  void (*draw_mask)(at::mt19937_data_pod& engine, void* mask, std::int64_t count,
                    std::uint64_t bound);
  /// In float.
  void (*attend)(const AttentionHead&), (*attend_backward)(const AttentionHead&);
  void (*pool)(const PooledImage&), (*pool_backward)(const PooledImage&);
  /// Forward, and backward.
  std::array<void (*)(const NormedPixels&), 2> norm_sums, norm;
};

}}}  // namespace torchloop::v1::detail
