#pragma once

#include <torch/types.h>

#include <cstdint>
#include <memory>
#include <string>
#include <torchloop/core/definitions.hpp>
#include <vector>

namespace torchloop { inline namespace v1 { namespace detail {

/// Tells one data set from another, well enough to know whether a position in one holds in the
/// other.
struct DataIdentity {
  /// Where either is unknown, they count as the same.
  bool differs_from(const DataIdentity& other) const {
    if (summary.empty() || other.summary.empty()) return false;
    // A source that is shared may grow, and is still the same.
    if (!source.expired() && !other.source.expired()) return source.lock() != other.source.lock();
    return summary != other.summary || has_other_content(other) ||
           (address != nullptr && other.address != nullptr && address != other.address);
  }

  bool has_other_content(const DataIdentity& other) const {
    return !content.empty() && !other.content.empty() && content != other.content;
  }

  /// Whether values that were measured on the two can be compared.
  bool is_known_to_equal(const DataIdentity& other) const {
    return !content.empty() && content == other.content &&
           (!is_live || (!source.expired() && source.lock() == other.source.lock()));
  }

  /// The size, with a checksum of tensors in memory or else the data's type. A checkpoint has only
  /// this.
  std::string summary{};
  /// A `Loader`'s source, unless that is tensors.
  std::weak_ptr<const void> source{};
  /// A range that the caller has a name for, and whose batches cannot be looked at without using
  /// them up.
  const void* address = nullptr;
  /// From `BatchStream::content`.
  std::string content{};
  /// Whether `content` is only the state of `source`, and not its samples.
  bool is_live = false;
};

/// The identity of `size` samples or batches, from a few rows of some of their tensors. It waits
/// for the device that holds them.
DataIdentity identity_of_tensors(std::int64_t size, const std::vector<torch::Tensor>& tensors);

/// Up to 1,024 rows that are spread over a tensor, on the CPU; or none of one that is sparse or
/// empty.
torch::Tensor some_rows_of(const torch::Tensor& tensor);

/// A checksum of the tensors' shapes, and of some rows of each.
std::string content_of(const std::vector<torch::Tensor>& tensors);

}}}  // namespace torchloop::v1::detail

#if TORCHLOOP_DEFINITIONS

#include <torchloop/core/state.hpp>
#include <torchloop/device/random.hpp>

namespace torchloop { inline namespace v1 { namespace detail {

TORCHLOOP_INLINE torch::Tensor some_rows_of(const torch::Tensor& tensor) {
  if (!tensor.defined() || tensor.layout() != torch::kStrided || tensor.numel() == 0) return {};
  const auto all = at::atleast_1d(tensor.detach());
  const auto row_bytes = all.numel() / all.size(0) * all.element_size();
  const auto rows = std::clamp<std::int64_t>((1 << 18) / row_bytes, 8, 1024);
  return all.slice(0, 0, all.size(0), (all.size(0) - 1) / rows + 1)
      .cpu()
      .resolve_conj()
      .resolve_neg()
      .contiguous();
}

TORCHLOOP_INLINE std::string content_of(const std::vector<torch::Tensor>& tensors) {
  std::uint64_t hash = 0;
  const auto add = [&](std::int64_t number) { hash = derive_seed(hash, number); };
  for (const auto& tensor : tensors) {
    const auto some = some_rows_of(tensor);
    if (!some.defined()) continue;
    std::ranges::for_each(tensor.sizes(), add);
    for (auto bytes = bytes_of(some); !bytes.empty();) {
      std::int64_t word = 0;
      bytes.remove_prefix(bytes.copy(reinterpret_cast<char*>(&word), sizeof(word)));
      add(word);
    }
  }
  return std::to_string(hash);
}

TORCHLOOP_INLINE DataIdentity identity_of_tensors(std::int64_t size,
                                                  const std::vector<torch::Tensor>& tensors) {
  constexpr std::int64_t rows = 8;
  std::uint64_t hash = 0xcbf29ce484222325U;  // FNV-1a
  for (const auto& tensor : tensors) {
    if (!tensor.defined() || tensor.dim() == 0 || tensor.layout() != torch::kStrided) continue;
    const auto some =
        tensor.detach().slice(0, 0, tensor.size(0), tensor.size(0) / rows + 1).cpu().contiguous();
    for (const char byte : bytes_of(some)) {
      hash = (hash ^ static_cast<std::uint8_t>(byte)) * 0x100000001b3U;
    }
  }
  return {std::to_string(size) + " with checksum " + std::to_string(hash)};
}

}}}  // namespace torchloop::v1::detail

#endif
