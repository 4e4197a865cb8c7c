#pragma once

#include <memory>
#include <span>
#include <torchloop/core/model_function.hpp>
#include <torchloop/device/precision.hpp>
#include <vector>

namespace torchloop { inline namespace v1 {

/// One or more rows of an input or an output, one after the other in the host's memory.
struct PlainMemory {
  /// Of floats, doubles, integers or bools.
  template <class T, std::size_t Extent>
  // NOLINTNEXTLINE(*-explicit-*): so that spans can be listed in braces
  PlainMemory(std::span<T, Extent> values)
      : PlainMemory(const_cast<std::remove_const_t<T>*>(values.data()), values.size(),
                    c10::CppTypeToScalarType<std::remove_const_t<T>>::value, std::is_const_v<T>) {}
  /// For memory whose type is known only at run time.
  PlainMemory(void* first, std::size_t elements, torch::Dtype type, bool read_only = false)
      : data(first), size(elements), dtype(type), is_const(read_only) {}

  void* data;
  std::size_t size;
  torch::Dtype dtype;
  bool is_const;
};

/// The type and the shape of one row of an input or an output.
struct RowType {
  torch::Dtype dtype;
  std::vector<std::int64_t> shape;
  /// The product of `shape`.
  std::int64_t size = 1;
};

namespace detail {

/// What a predictor runs.
struct Predicted {
  ModelFunction function;
  /// Null for a function.
  std::shared_ptr<torch::nn::Module> module{};
  Precision precision = Precision::fp32;
};

}  // namespace detail

}}  // namespace torchloop::v1
