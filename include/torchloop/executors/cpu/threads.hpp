#pragma once

#include <ATen/TensorIterator.h>
#include <c10/util/FunctionRef.h>
#include <torch/types.h>

#include <atomic>
#include <torchloop/core/platform.hpp>

namespace torchloop { inline namespace v1 { namespace detail {

/// Runs the parts of some work on LibTorch's threads. `at::parallel_for` would use them only in a
/// program that is compiled with OpenMP, while an iterator's loop is compiled into LibTorch.
class ThreadedWork {
 public:
  /// With `is_small`, the calling thread does it all.
  explicit ThreadedWork(std::int64_t count, bool is_small = false)
      : is_small_(is_small),
        numbers_(at::arange(count)),
        iterator_(at::TensorIteratorConfig().add_const_input(numbers_).build()) {}

  void run(c10::function_ref<void(std::int64_t)> work) {
    const auto loop = [&](char** data, const std::int64_t*, std::int64_t count, std::int64_t) {
      const MaskedTraps masked;
      for (std::int64_t i = 0; i < count; ++i)
        work(reinterpret_cast<const std::int64_t*>(data[0])[i]);
    };
    iterator_.for_each(loop, /*grain_size=*/is_small_ ? INT64_MAX : 1);
  }

  /// The same for large parts of which any thread may take the next, so that none waits for a slow
  /// one.
  void share_out(c10::function_ref<void(std::int64_t)> work) {
    std::atomic<std::int64_t> next = 0;
    run([&, count = numbers_.numel()](std::int64_t) {
      for (auto part = next++; part < count; part = next++) work(part);
    });
  }

 private:
  bool is_small_;
  torch::Tensor numbers_;
  at::TensorIterator iterator_;
};

}}}  // namespace torchloop::v1::detail
