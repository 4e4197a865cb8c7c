#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <torchloop/core/access.hpp>
#include <torchloop/core/generated.hpp>
#include <torchloop/core/number.hpp>
#include <torchloop/data/prefetch.hpp>
#include <torchloop/data/source.hpp>
#include <torchloop/data/tensors.hpp>

namespace torchloop::inline v1 {

struct LoaderOptions {
  std::int64_t batch_size = 1;
  bool shuffle = false;
  /// Leaves out a last batch that is short.
  bool drop_last = false;
  /// Threads that call the source's `get` and `collate`. With 0 the caller's thread does.
  std::int64_t workers = 0;
  /// With the epoch, decides the order and the generator that each sample is given.
  std::uint64_t seed = 0;
};

namespace detail {

inline constexpr std::int64_t most_workers = 1024;

template <SampleSource S>
auto rows_of(const std::shared_ptr<S>& source, const EpochOrder& order) {
  if constexpr (is_instance<S, TensorSource>) return TensorRows(*source, order);
  else return SampleRows<S>{source, order};
}

template <SampleSource S>
struct LoaderState {
  using Rows = decltype(rows_of(std::shared_ptr<S>(), EpochOrder{}));
  using value_type = std::invoke_result_t<Rows, std::int64_t, std::int64_t>;

  std::int64_t samples() const { return static_cast<std::int64_t>(source->size()); }

  /// The batches of an epoch that are left after `first` samples.
  std::int64_t batches_from(std::int64_t first) const {
    const auto left = std::max<std::int64_t>(samples() - first, 0);
    return left / options.batch_size + (!options.drop_last && left % options.batch_size > 0);
  }

  Next<value_type> open(std::int64_t epoch, std::int64_t first = 0) const {
    const auto size = samples();
    require(size > 0, "Loader: the epoch is empty, because the source has no samples");
    require(batches_from(0) > 0, "Loader: the epoch is empty, because drop_last leaves out all ",
            size, " samples, which are fewer than batch_size ", options.batch_size);
    EpochOrder order{.seed = derive_seed(options.seed, epoch)};
    if (options.shuffle) order.shuffled = shuffled_order(size, order.seed);
    auto make = [rows = rows_of(source, order), first, size,
                 batch_size = options.batch_size](std::int64_t batch) {
      const auto start = first + batch * batch_size;
      return rows(start, std::min(batch_size, size - start));
    };
    const auto count = batches_from(first);
    // A gather is one operation, which LibTorch already spreads over threads.
    if (options.workers > 0 && !is_instance<S, TensorSource>) {
      return [pool = std::make_shared<Prefetcher<value_type>>(std::move(make), count,
                                                              options.workers)] {
        return pool->next();
      };
    }
    return [make = std::move(make), count, batch = std::int64_t{0}]() mutable {
      return batch < count ? std::optional(make(batch++)) : std::nullopt;
    };
  }

  std::shared_ptr<S> source;
  LoaderOptions options;
  std::int64_t next_epoch = 0;
};

}  // namespace detail

/// A range of batches over a source. Copies share the source and the epoch count.
template <SampleSource Source>
class Loader {
 public:
  using value_type = typename detail::LoaderState<Source>::value_type;

  explicit Loader(Source source, const LoaderOptions& options = {})
      : Loader(std::make_shared<Source>(std::move(source)), options) {}

  /// Shares a source that the caller goes on using, such as a growing buffer. Its size is read
  /// at the start of each epoch.
  explicit Loader(std::shared_ptr<Source> source, const LoaderOptions& options = {})
      : state_(std::make_shared<State>(State{std::move(source), options})) {
    detail::require(state_->source != nullptr, "Loader: the source is null");
    detail::require_positive("Loader", "batch_size", options.batch_size);
    detail::require(options.workers >= 0 && options.workers <= detail::most_workers,
                    "Loader: workers must be from 0 to ", detail::most_workers, ", got ",
                    options.workers);
  }

  /// The number of batches in an epoch.
  std::int64_t size() const { return state_->batches_from(0); }
  std::int64_t samples() const { return state_->samples(); }

  /// Starts the next epoch: 0 on the first call.
  auto begin() const { return detail::PassIterator<value_type>(state_->open(state_->next_epoch++)); }
  std::default_sentinel_t end() const { return {}; }

  /// The batches of one given epoch, which is what a `Trainer` reads in that epoch.
  auto epoch(std::int64_t index) const {
    return detail::Generated<value_type>([state = state_, index] { return state->open(index); });
  }

 private:
  friend detail::Access;
  using State = detail::LoaderState<Source>;
  std::shared_ptr<State> state_;
};

}  // namespace torchloop::inline v1
