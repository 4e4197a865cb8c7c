#pragma once

#include <c10/core/Event.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <cstring>
#include <numeric>
#include <span>
#include <torchloop/predictor.hpp>

#include "c/boundary.hpp"
#include "torchloop.h"

namespace bindings {

using Tensors = std::vector<torch::Tensor>;

[[gnu::noinline]] inline bool has_finite_sum(const torch::Tensor& tensor) {
  return !tensor.is_floating_point() || std::isfinite(tensor.sum().item<double>());
}

/// It is not sure where the sum overflows.
[[gnu::flatten]] inline bool is_surely_finite(const torch::Tensor& tensor) {
  const auto& own = *tensor.unsafeGetTensorImpl();
  if (own.dtype() != at::kFloat || !own.is_cpu() || !own.is_contiguous() || own.numel() > 4096)
    return has_finite_sum(tensor);
  using Four = float __attribute__((vector_size(4 * sizeof(float))));
  Four sums{}, next;
  const auto *value = static_cast<const float*>(own.data()), *end = value + own.numel();
  for (; end - value >= 4; value += 4) {
    std::memcpy(&next, value, sizeof(next));
    sums += next;
  }
  return std::isfinite(std::accumulate(value, end, sums[0] + sums[1] + sums[2] + sums[3]));
}

/// Unlike `==`, it calls no function for so few numbers.
inline bool same_sizes(c10::IntArrayRef a, c10::IntArrayRef b) {
  return std::equal(a.begin(), a.end(), b.begin(), b.end(), std::equal_to());
}

/// A host's array, with its dimensions in PyTorch's order. `role` and `number` name it in messages.
class Array {
 public:
  Array(const tl_array& given, const char* role, std::size_t number)
      : given_(&given), role_(role), number_(number) {
    static constexpr std::array types{at::kFloat, at::kDouble, at::kChar,
                                      at::kShort, at::kInt,    at::kLong};
    check(given.type >= TL_FLOAT32 && given.type <= TL_INT64,
          "must have real numbers of 32 or 64 bits, or integers");
    check(given.rank >= 0 && given.rank <= TL_MAX_RANK, "has the rank ", given.rank);
    dtype = types[static_cast<std::size_t>(given.type - TL_FLOAT32)];
    const auto bytes = static_cast<std::int64_t>(c10::elementSize(dtype));
    const bool has_strides =
        std::any_of(given.strides, given.strides + given.rank, std::identity());
    shape.resize_for_overwrite(static_cast<std::size_t>(given.rank));
    strides_.resize_for_overwrite(shape.size());
    for (auto i = shape.size(); i-- > 0;) {
      const auto own = given.in_fortran_order != 0 ? shape.size() - 1 - i : i;
      shape[i] = given.shape[own];
      const bool follows = !has_strides || shape[i] <= 1 || given.strides[own] == size * bytes;
      check(follows || given.strides[own] % bytes == 0,
            "has a stride that is no multiple of its elements' size");
      strides_[i] = follows ? size : given.strides[own] / bytes;
      is_dense_ = is_dense_ && follows;
      check(shape[i] >= 0 && !c10::mul_overflows(size, shape[i], &size) && size < INT64_MAX / 8,
            "has a size of ", shape[i], ", or none that is known");
    }
    check(given.data != nullptr || size == 0, "has no memory");
  }

  template <class... Parts>
  void check(bool holds, const Parts&... parts) const {
    if (!holds) [[unlikely]]
      fail(role_, ' ', number_ + (given_->in_fortran_order != 0 ? 1 : 0), ' ', parts...);
  }

  /// Requires `rows` rows of a shape, in which -1 is any size. Where `rows` is -1 it returns how
  /// many there are. One row may come without a dimension of rows, and then gets one.
  std::int64_t require_rows(c10::IntArrayRef row, std::int64_t rows) {
    const bool is_bare = shape.size() == row.size();
    const auto found = is_bare || shape.empty() ? 1 : shape[0];
    const auto fits = [](std::int64_t wanted, std::int64_t own) {
      return wanted < 0 || wanted == own;
    };
    if (!fits(rows, found) || (!is_bare && shape.size() != row.size() + 1) ||
        !std::equal(row.rbegin(), row.rend(), shape.rbegin(), fits)) {
      c10::DimVector wanted{rows};
      wanted.append(row.begin(), row.end());
      check(false, "has the shape ", in_own_order(shape), ", and must have ", in_own_order(wanted));
    }
    if (is_bare) {
      shape.insert(shape.begin(), 1);
      strides_.insert(strides_.begin(), size);
    }
    return found;
  }

  c10::IntArrayRef row_shape() const { return c10::IntArrayRef(shape).slice(1); }

  /// Whether a predictor can use it as it is.
  bool is_plain(torch::Dtype wanted) const {
    return is_dense_ && dtype == wanted && given_->on_device == 0;
  }
  tl::PlainMemory memory() const { return {given_->data, static_cast<std::size_t>(size), dtype}; }

  /// Its values as a tensor of a type, on its own memory wherever that can be.
  torch::Tensor read(torch::Dtype wanted, torch::Device device) const {
    const auto values = view(device);
    return (backward().empty() ? values : values.flip(backward())).to(wanted);
  }

  void write(const torch::Tensor& values, torch::Device device) const {
    view(device).copy_(backward().empty() ? values : values.flip(backward()));
    release(device);
  }

  /// Has the host's stream wait until the device has done with this array.
  void release(torch::Device device) const {
    if (given_->on_device != 0)
      wait(stream_on(device), c10::impl::VirtualGuardImpl(device.type()).getStream(device));
  }

  c10::DimVector shape;
  torch::Dtype dtype;
  std::int64_t size = 1;

 private:
  /// The dimensions whose strides are negative, which no tensor can have.
  c10::DimVector backward() const {
    c10::DimVector dimensions;
    for (std::size_t i = 0; i < shape.size(); ++i) {
      if (strides_[i] < 0) dimensions.push_back(static_cast<std::int64_t>(i));
    }
    return dimensions;
  }

  torch::Tensor view(torch::Device device) const {
    check(given_->on_device == 0 || !device.is_cpu(),
          "is on a device, and the model is on the CPU");
    if (given_->on_device == 0) device = at::kCPU;
    else wait(c10::impl::VirtualGuardImpl(device.type()).getStream(device), stream_on(device));
    if (size == 0) return at::empty(shape, at::device(device).dtype(dtype));
    auto strides = strides_;
    auto* first = static_cast<char*>(given_->data);
    for (std::size_t i = 0; i < shape.size(); ++i) {
      if (strides[i] < 0)
        first += (shape[i] - 1) * strides[i] * static_cast<std::int64_t>(c10::elementSize(dtype));
      strides[i] = std::abs(strides[i]);
    }
    return at::for_blob(first, shape)
        .strides(strides)
        .options(at::device(device).dtype(dtype))
        .target_device(device)
        .make_tensor();
  }

  /// LibTorch knows a stream that it has not made by its address.
  c10::Stream stream_on(torch::Device device) const {
    return c10::Stream(c10::Stream::UNSAFE, device,
                       reinterpret_cast<c10::StreamId>(given_->stream));
  }

  static void wait(const c10::Stream& waiting, const c10::Stream& working) {
    if (waiting == working) return;
    c10::Event done(working.device_type());
    done.record(working);
    done.block(waiting);
  }

  std::string in_own_order(c10::IntArrayRef sizes) const {
    std::vector<std::string> words;
    for (const auto one : sizes) words.push_back(one < 0 ? "any" : std::to_string(one));
    if (given_->in_fortran_order == 0) return '[' + c10::Join(", ", words) + ']';
    std::ranges::reverse(words);
    return '(' + c10::Join(", ", words) + ')';
  }

  const tl_array* given_;
  const char* role_;
  std::size_t number_;
  c10::DimVector strides_;
  bool is_dense_ = true;
};

using Arrays = c10::SmallVector<Array, 4>;

inline void append(Arrays& arrays, const tl_array* given, int count, const char* role) {
  require(count == 0 || (count > 0 && given != nullptr), "the list of each ", role,
          " is null, or its count is negative");
  for (std::size_t i = 0; i < static_cast<std::size_t>(count); ++i)
    arrays.emplace_back(given[i], role, i);
}

}  // namespace bindings
