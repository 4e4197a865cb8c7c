#pragma once

#include <ATen/TensorIterator.h>
#include <c10/util/FunctionRef.h>
#include <torch/types.h>

namespace torchloop { inline namespace v1 { namespace detail {

/// Runs the parts of some work on LibTorch's threads. `at::parallel_for` would use them only in a
/// program that is compiled with OpenMP, while an iterator's loop is compiled into LibTorch.
class ThreadedWork {
 public:
  explicit ThreadedWork(std::int64_t count)
      : numbers_(at::arange(count)),
        iterator_(at::TensorIteratorConfig().add_const_input(numbers_).build()) {}

  void run(c10::function_ref<void(std::int64_t)> work) {
    const auto loop = [&](char** data, const std::int64_t*, std::int64_t count, std::int64_t) {
      for (std::int64_t i = 0; i < count; ++i)
        work(reinterpret_cast<const std::int64_t*>(data[0])[i]);
    };
    iterator_.for_each(loop, /*grain_size=*/1);
  }

 private:
  torch::Tensor numbers_;
  at::TensorIterator iterator_;
};

}}}  // namespace torchloop::v1::detail
