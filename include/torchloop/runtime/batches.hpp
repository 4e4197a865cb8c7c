#pragma once

#include <iterator>
#include <memory>
#include <torchloop/data/loader.hpp>
#include <torchloop/device/upload.hpp>
#include <torchloop/runtime/site.hpp>
#include <type_traits>

namespace torchloop { inline namespace v1 { namespace detail {

template <class T>
concept Iterable = requires(T& range) { std::begin(range) != std::end(range); };

/// A range, or the range behind a pointer, as `make_data_loader` returns.
template <class Data>
auto& range_in(Data& data) {
  if constexpr (Iterable<Data>) return data;
  else return *data;
}

template <class Data>
concept BatchRange = Iterable<std::remove_reference_t<Data>> || requires(Data& data) {
  requires Iterable<std::remove_reference_t<decltype(*data)>>;
};

template <class Data>
using BatchOf = std::remove_cvref_t<decltype(*std::begin(range_in(std::declval<Data&>())))>;

template <class Data>
inline constexpr bool is_loader = is_instance<std::remove_cvref_t<Data>, Loader>;

inline Shard shard_of(const Site& site) {
  return {site.collectives.rank(), site.collectives.size()};
}

/// Goes through a range that outlives the pass. It advances only when asked, so that a range may
/// reuse its memory, or depend on the last update.
template <class Range>
Next<Portion<BatchOf<Range>>> portions_of_range(Range& range, std::int64_t skipped) {
  using Item = Portion<BatchOf<Range>>;
  auto at = std::make_shared<decltype(std::begin(range))>(std::begin(range));
  for (; skipped > 0 && *at != std::end(range); --skipped) ++*at;
  return [&range, at, advance = false]() mutable -> std::optional<Item> {
    if (advance) ++*at;
    advance = *at != std::end(range);
    if (!advance) return std::nullopt;
    Item item{**at, {}};
    item.extent.samples = item.extent.group_samples = sample_count(item.batch);
    return item;
  };
}

template <BatchLike To, class From>
Next<Portion<To>> converted(Next<Portion<From>> next) {
  if constexpr (std::same_as<To, From>) {
    return next;
  } else {
    return [next = std::move(next)]() -> std::optional<Portion<To>> {
      auto item = next();
      if (!item) return std::nullopt;
      Portion<To> result{convert_batch<To>(std::move(item->batch)), item->extent};
      if constexpr (Unstacked<From>) {
        result.extent.samples = result.extent.group_samples = sample_count(result.batch);
      }
      return result;
    };
  }
}

/// Where each process has data of its own: one that has run out repeats its last batch as a
/// filler, until all have.
template <class B>
Next<Portion<B>> in_step(Next<Portion<B>> next, const Collectives& collectives) {
  if (!collectives.several()) return next;
  return [next = std::move(next), collectives, filler = std::optional<Portion<B>>(),
          ended = false]() mutable {
    auto item = ended ? std::nullopt : next();
    ended = !item;
    if (!collectives.any(!ended)) return item;
    if (ended) return filler ? filler : Portion<B>{};
    filler = Portion<B>{item->batch, {}};
    item->extent.last = false;
    return item;
  };
}

template <class Data>
bool is_split_among_ranks(Data& data) {
  if constexpr (is_loader<Data>) return Access::state(data)->options.shard;
  else return false;
}

/// For the shapes of a filler, where this process has had no batch in this pass.
template <class Data>
BatchOf<Data> first_batch_of(Data& data) {
  if constexpr (is_loader<Data>) return *data.epoch(0).begin();
  else fail("batches: this process's range is empty, while others have batches");
}

/// The next pass of a loop of one's own. It tells the optimizers each batch's share.
template <class Data>
auto open_batches(const std::shared_ptr<Site>& site, Data& data) {
  using B = BatchOf<Data>;
  site->align_once();
  const auto upload = [&](Next<Portion<B>> next) {
    next = on_device(std::move(next), site->device);
    return is_split_among_ranks(data) ? next : in_step(std::move(next), site->collectives);
  };
  Next<Portion<B>> next;
  if constexpr (is_loader<Data>) next = Access::state(data)->open_next(shard_of(*site), upload);
  else next = upload(portions_of_range(range_in(data), 0));
  // A pass inside another gives the outer batch its share back.
  const double outer = site->share;
  const std::shared_ptr<double> share(&site->share,
                                      [site, outer](double* value) { *value = outer; });
  return Next<B>(
      [next = std::move(next), share, outer, &data, device = site->device]() -> std::optional<B> {
        auto item = next();
        *share = outer;
        if (!item) return std::nullopt;
        const auto [samples, group_samples, last] = item->extent;
        if (samples > 0) {
          *share = static_cast<double>(samples) / static_cast<double>(group_samples);
          return std::move(item->batch);
        }
        *share = 0;
        if (!has_tensors(item->batch)) item->batch = to_device(first_batch_of(data), device);
        // No rows, so that nothing is counted twice.
        return map_tensors(std::move(item->batch), [](const torch::Tensor& tensor) {
          return tensor.dim() == 0 ? tensor : tensor.narrow(0, 0, 0);
        });
      });
}

}}}  // namespace torchloop::v1::detail
