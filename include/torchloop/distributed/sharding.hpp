#pragma once

#include <algorithm>
#include <cstdint>
#include <torchloop/core/weights.hpp>
#include <unordered_map>
#include <vector>

namespace torchloop { inline namespace v1 { namespace detail {

/// Which process updates which elements of one parameter, and so keeps their optimizer state.
struct Sharding {
  /// Whether one process has all of it, in its own shape.
  bool is_whole(std::int64_t elements) const { return share == 0 || share >= elements; }
  /// Where a process's elements begin, in the order in which they lie in memory.
  std::int64_t first(std::int64_t rank, std::int64_t elements) const {
    return std::min(rank * share, elements);
  }
  std::int64_t count(std::int64_t rank, std::int64_t elements) const {
    if (is_whole(elements)) return rank == owner ? elements : 0;
    return first(rank + 1, elements) - first(rank, elements);
  }

  /// A process's part of a tensor that has the parameter's shape and layout: the tensor itself, a
  /// flat view, or none.
  torch::Tensor part_of(const torch::Tensor& tensor, std::int64_t rank) const {
    const auto elements = tensor.numel(), length = count(rank, elements);
    if (length == 0) return {};
    if (is_whole(elements)) return tensor;
    return tensor.as_strided({length}, {1}, tensor.storage_offset() + first(rank, elements));
  }

  bool operator==(const Sharding&) const = default;

  /// The elements of each process in turn, until they run out. With 0, `owner` has them all.
  std::int64_t share = 0;
  std::int64_t owner = 0;
};

/// A copy of a process's part of values that have the parameter's shape.
inline torch::Tensor copy_of_part(const torch::Tensor& values, const torch::Tensor& parameter,
                                  const Sharding& sharding, std::int64_t rank) {
  if (values.strides() == parameter.strides()) return sharding.part_of(values, rank).clone();
  return sharding.part_of(at::empty_like(parameter.detach(), values.options()).copy_(values), rank)
      .clone();
}

/// How an optimizer's parameters are spread over processes. It depends on no parameter that comes
/// later and not on which are frozen, so state never has to move while a run trains.
class Shardings {
 public:
  Shardings(const Tensors& parameters, bool elementwise, std::int64_t processes) {
    std::vector<std::int64_t> loads(static_cast<std::size_t>(processes));
    for (const auto& parameter : parameters) {
      auto& sharding = by_parameter_[parameter.unsafeGetTensorImpl()];
      if (elementwise && parameter.is_non_overlapping_and_dense() && !parameter.is_complex()) {
        sharding.share =
            (parameter.numel() + aligned * processes - 1) / (aligned * processes) * aligned;
        continue;
      }
      const auto least = std::ranges::min_element(loads);
      sharding.owner = least - loads.begin();
      *least += parameter.numel();
    }
  }

  const Sharding& of(const torch::Tensor& parameter) const {
    return by_parameter_.at(parameter.unsafeGetTensorImpl());
  }

 private:
  static constexpr std::int64_t aligned = 16;

  std::unordered_map<const void*, Sharding> by_parameter_;
};

}}}  // namespace torchloop::v1::detail
