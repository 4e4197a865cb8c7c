#pragma once

#include <torch/types.h>

#include <cstdint>
#include <functional>

namespace torchloop { inline namespace v1 { namespace detail {

/// A transport between processes, such as MPI or NCCL, with its own collective operations.
///
/// Each call starts an operation, and returns the function that waits for its result. All processes
/// start, and wait for, the same operations in the same order. Tensors are contiguous, and are on
/// the CPU or on the runtime's device. They hold bytes, int64s, floats or doubles.
class Communicator {
 public:
  using Wait = std::function<void()>;
  virtual ~Communicator() = default;

  /// Replaces `tensor` by its sum over all processes.
  virtual Wait all_reduce(const torch::Tensor& tensor) = 0;
  /// The same on the process `root` alone. On the others its values are then undefined.
  virtual Wait reduce(const torch::Tensor& tensor, std::int64_t root) = 0;
  /// Replaces `tensor` by that of the process `root`.
  virtual Wait broadcast(const torch::Tensor& tensor, std::int64_t root) = 0;
  /// Fills `all`, which has a row for each process, with the processes' `own`. That may be this
  /// process's row.
  virtual Wait all_gather(const torch::Tensor& all, const torch::Tensor& own) = 0;
  /// Fills `own` with the sum over all processes of this process's row of `all`.
  virtual Wait reduce_scatter(const torch::Tensor& own, const torch::Tensor& all) = 0;
};

}}}  // namespace torchloop::v1::detail
