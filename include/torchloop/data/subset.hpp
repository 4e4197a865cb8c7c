#pragma once

#include <cmath>
#include <cstdint>
#include <memory>
#include <torchloop/core/access.hpp>
#include <torchloop/data/order.hpp>
#include <torchloop/data/source.hpp>
#include <torchloop/data/tensors.hpp>
#include <utility>
#include <vector>

namespace torchloop { inline namespace v1 {

/// Some samples of another source. Made by `subset` and `split`.
template <class Source>
class Subset {
 public:
  /// The number of samples.
  std::int64_t size() const { return rows_.numel(); }

  /// The sample at this place among them.
  auto get(std::int64_t index, torch::Generator& generator) const {
    return source_->get(rows_[index].item<std::int64_t>(), generator);
  }

  /// The source's own `collate`, or else the samples stacked.
  template <class Sample>
  auto collate(std::vector<Sample> samples) const {
    if constexpr (detail::Collates<Source>) return source_->collate(std::move(samples));
    else return detail::stack_samples(std::move(samples));
  }

 private:
  friend detail::Access;

  Subset(std::shared_ptr<Source> source, torch::Tensor rows)
      : source_(std::move(source)), rows_(std::move(rows)) {}

  std::shared_ptr<Source> source_;
  torch::Tensor rows_;
};

/// Options of `split`.
struct SplitOptions {
  /// The first part's share of the samples.
  double fraction = 0.9;
  /// Decides which samples those are.
  std::uint64_t seed = 0;
  /// Without it the first part has the first samples, as a time series needs.
  bool shuffle = true;
};

namespace detail {

/// Indices or a mask, as indices of their own on the CPU.
inline torch::Tensor checked_rows(const torch::Tensor& given, std::int64_t size) {
  require(given.defined() && given.dim() == 1 &&
              c10::isIntegralType(given.scalar_type(), /*includeBool=*/true),
          "subset: the indices must be integers, or a mask, in one dimension");
  // As in PyTorch's indexing. Other bytes can only be indices.
  const bool is_byte_mask = given.scalar_type() == torch::kByte && given.numel() == size &&
                            (given <= 1).all().item<bool>();
  if (given.scalar_type() == torch::kBool || is_byte_mask) {
    require(given.numel() == size, "subset: the mask has ", given.numel(),
            " elements, and the source ", size, " samples");
    return given.cpu().nonzero().flatten();
  }
  auto rows = host_copy(given).to(torch::kLong).contiguous();
  const auto outside = rows.masked_select((rows < 0) | (rows >= size));
  if (outside.numel() > 0)
    fail("subset: the index ", outside[0].item<std::int64_t>(), " is not among the source's ", size,
         " samples");
  return rows;
}

template <class Source>
auto shared_source(Source source) {
  if constexpr (is_instance<Source, std::shared_ptr>) {
    require(source != nullptr, "subset: the source is null");
    return source;
  } else {
    return std::make_shared<Source>(std::move(source));
  }
}

}  // namespace detail

/// The samples at some indices, or where a mask is true. It takes a source over or shares one, and
/// copies no samples. A subset of `tensors` is such a source again.
template <class Source>
auto subset(Source source, const torch::Tensor& indices) {
  const auto shared = detail::shared_source(std::move(source));
  using Whole = typename decltype(shared)::element_type;
  auto rows = detail::checked_rows(indices, static_cast<std::int64_t>(shared->size()));
  if constexpr (detail::is_instance<Whole, TensorSource>) {
    auto part = *shared;
    auto& state = detail::Access::state(part);
    state.size = rows.numel();
    state.rows = state.rows.defined() ? state.rows.index_select(0, rows) : rows;
    return part;
  } else {
    return detail::Access::make<Subset<Whole>>(shared, std::move(rows));
  }
}

/// The same for a list of indices.
template <class Source>
auto subset(Source source, const std::vector<std::int64_t>& indices) {
  return subset(std::move(source), detail::tensor_of(indices.data(), indices.size()));
}

/// A pair of subsets that have each sample once. Both keep the source's order.
template <class Source>
auto split(Source source, const SplitOptions& options = {}) {
  const auto shared = detail::shared_source(std::move(source));
  const auto size = static_cast<std::int64_t>(shared->size());
  detail::require(options.fraction > 0 && options.fraction < 1,
                  "split: fraction must be between 0 and 1, got ", options.fraction);
  const std::int64_t count = std::llround(options.fraction * static_cast<double>(size));
  detail::require(count > 0 && count < size, "split: a fraction of ", options.fraction, " of ",
                  size, " samples leaves one part empty");
  const auto is_first =
      (options.shuffle ? detail::shuffled_order(size, options.seed) : at::arange(size)) < count;
  return std::pair(subset(shared, is_first), subset(shared, ~is_first));
}

}}  // namespace torchloop::v1
