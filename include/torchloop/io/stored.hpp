#pragma once

#include <c10/util/safe_numerics.h>
#include <torch/types.h>

#include <array>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <torchloop/core/failure.hpp>
#include <torchloop/io/files.hpp>
#include <vector>

namespace torchloop { inline namespace v1 { namespace detail {

inline constexpr std::uint64_t largest_header = 100'000'000;
inline constexpr std::size_t most_dimensions = 64;

/// A tensor in a file. Its extent has been checked, and none of it has been read.
struct Stored {
  std::string name;
  torch::Dtype dtype;
  std::vector<std::int64_t> shape;
  std::function<torch::Tensor()> read;
  /// Fails where `read` would. It is left until the tensor is known to be wanted.
  std::function<void()> check = [] {};
  /// The key of an object in a pickle that only may be a dict of weights, if this is inside one.
  std::string inside{};
};

/// A key whose value cannot be read. That matters only if it is wanted.
inline Stored unreadable(std::string name, const std::string& problem) {
  return {std::move(name),
          torch::kByte,
          {},
          [problem]() -> torch::Tensor { fail(problem); },
          [problem] { fail(problem); }};
}

struct WeightFile {
  std::vector<Stored> tensors{};
  /// What may be the cause, should they not fit a model.
  std::string advice{};
  bool is_checkpoint = false;
  /// The checksums of the frozen weights that a checkpoint has left out.
  std::map<std::string, std::int64_t> omitted{};
};

/// An element type's name in safetensors, in `torch`, and as a storage class in a pickle.
struct DtypeNames {
  torch::Dtype dtype;
  std::string_view safetensors, python, storage;
};

inline constexpr std::array<DtypeNames, 17> dtype_names{{
    {at::kDouble, "F64", "float64", "DoubleStorage"},
    {at::kFloat, "F32", "float32", "FloatStorage"},
    {at::kHalf, "F16", "float16", "HalfStorage"},
    {at::kBFloat16, "BF16", "bfloat16", "BFloat16Storage"},
    {at::kLong, "I64", "int64", "LongStorage"},
    {at::kInt, "I32", "int32", "IntStorage"},
    {at::kShort, "I16", "int16", "ShortStorage"},
    {at::kChar, "I8", "int8", "CharStorage"},
    {at::kByte, "U8", "uint8", "ByteStorage"},
    {at::kBool, "BOOL", "bool", "BoolStorage"},
    {at::kComplexFloat, "C64", "complex64", "ComplexFloatStorage"},
    {at::kComplexDouble, "", "complex128", "ComplexDoubleStorage"},
    {at::kUInt64, "U64", "uint64", ""},
    {at::kUInt32, "U32", "uint32", ""},
    {at::kUInt16, "U16", "uint16", ""},
    {at::kFloat8_e4m3fn, "F8_E4M3", "float8_e4m3fn", ""},
    {at::kFloat8_e5m2, "F8_E5M2", "float8_e5m2", ""},
}};

inline std::optional<torch::Dtype> dtype_named(std::string_view DtypeNames::* kind,
                                               std::string_view name) {
  for (const auto& names : dtype_names) {
    if (!name.empty() && names.*kind == name) return names.dtype;
  }
  return std::nullopt;
}

inline const DtypeNames& names_of(torch::Dtype dtype) {
  for (const auto& names : dtype_names) {
    if (names.dtype == dtype) return names;
  }
  fail("cannot store a tensor of type ", dtype);
}

/// The bytes of a tensor, or nothing where no tensor can have this shape.
inline std::optional<std::uint64_t> bytes_needed(c10::IntArrayRef shape, torch::Dtype dtype) {
  auto bytes = static_cast<std::int64_t>(c10::elementSize(dtype));
  bool empty = false;
  for (const auto length : shape) {
    empty = empty || length == 0;
    // Strides must not overflow either, even in an empty tensor.
    if (length < 0 || (length > 0 && c10::mul_overflows(bytes, length, &bytes))) {
      return std::nullopt;
    }
  }
  if (shape.size() > most_dimensions) return std::nullopt;
  return empty ? 0 : static_cast<std::uint64_t>(bytes);
}

/// A contiguous tensor whose extent has been checked. In a mapped file it is not read.
inline torch::Tensor tensor_at(const Bytes& file, std::uint64_t offset, c10::IntArrayRef shape,
                               torch::Dtype dtype) {
  if (file.mapped && offset % c10::elementSize(dtype) == 0 && c10::multiply_integers(shape) > 0) {
    return at::from_blob(file.mapped.get() + offset, shape, [kept = file.mapped](void*) {}, dtype);
  }
  auto tensor = at::empty(shape, dtype);
  file.read(offset, tensor.data_ptr(), tensor.nbytes());
  return tensor;
}

/// The values in row-major order on the CPU; the tensor itself where it is already so.
inline torch::Tensor as_stored(const torch::Tensor& tensor) {
  return tensor.detach().to_dense().cpu().resolve_conj().resolve_neg().contiguous();
}

}}}  // namespace torchloop::v1::detail
