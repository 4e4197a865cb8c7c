#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <torchloop/core/access.hpp>
#include <torchloop/core/generated.hpp>
#include <torchloop/core/number.hpp>
#include <torchloop/core/state.hpp>
#include <torchloop/data/portion.hpp>
#include <torchloop/data/prefetch.hpp>
#include <torchloop/data/source.hpp>
#include <torchloop/data/tensors.hpp>
#include <utility>

namespace torchloop { inline namespace v1 {

/// Options of a `Loader`.
struct LoaderOptions {
  /// The samples in a batch, over all processes together.
  std::int64_t batch_size = 1;
  /// Gives each epoch another order.
  bool shuffle = false;
  /// Leaves out a last batch that is short.
  bool drop_last = false;
  /// Threads that call the source's `get` and `collate`. With 0 the caller's thread does.
  std::int64_t workers = 0;
  /// With the epoch, decides the order and the generator that each sample is given.
  std::uint64_t seed = 0;
  /// Splits each batch among the processes. Turn it off where each has data of its own.
  bool shard = true;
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
  using Item = Portion<value_type>;

  std::int64_t samples() const { return static_cast<std::int64_t>(source->size()); }

  /// The batches of an epoch that are left after `first` samples.
  std::int64_t batches_from(std::int64_t first) const {
    const auto left = std::max<std::int64_t>(samples() - first, 0);
    return left / options.batch_size + (!options.drop_last && left % options.batch_size > 0);
  }

  Next<Item> open(std::int64_t epoch, std::int64_t first, Shard shard) const {
    const auto size = samples();
    require(size > 0, "Loader: the epoch is empty, because the source has no samples");
    require(batches_from(0) > 0, "Loader: the epoch is empty, because drop_last leaves out all ",
            size, " samples, which are fewer than batch_size ", options.batch_size);
    EpochOrder order{.seed = derive_seed(options.seed, epoch)};
    if (options.shuffle) order.shuffled = shuffled_order(size, order.seed);
    const auto count = batches_from(first);
    auto make = [rows = rows_of(source, order), first, size, count, most = options.batch_size,
                 shard = options.shard ? shard : Shard{}](std::int64_t batch) {
      const auto start = first + batch * most;
      const auto whole = std::min(most, size - start);
      const auto [offset, own] = shard.of(whole);
      // A filler has two rows where it can, since BatchNorm refuses one.
      return Item{own > 0 ? rows(start + offset, own)
                          : rows(std::min(start, std::max<std::int64_t>(size - 2, 0)),
                                 std::min<std::int64_t>(size, 2)),
                  {own, whole, batch + 1 == count}};
    };
    // A gather is one operation, which LibTorch already spreads over threads.
    if (options.workers > 0 && !is_instance<S, TensorSource>) {
      auto pool = std::make_shared<Prefetcher<Item>>(std::move(make), count, options.workers);
      return [pool] { return pool->next(); };
    }
    return [make = std::move(make), count, batch = std::int64_t{0}]() mutable {
      return batch < count ? std::optional(make(batch++)) : std::nullopt;
    };
  }

  /// Opens the next pass of a loop of one's own, and follows its position. `prepare` may put a
  /// stage in between that reads ahead.
  template <class Prepare>
  Next<Item> open_next(Shard shard, const Prepare& prepare) {
    auto position = std::make_shared<std::int64_t>(std::exchange(resume_at, 0));
    reading = position;
    return [next = prepare(open(next_epoch++, *position, shard)), position]() mutable {
      auto item = next();
      if (item) *position += item->extent.group_samples;
      else position.reset();
      return item;
    };
  }

  std::shared_ptr<S> source;
  LoaderOptions options;
  std::int64_t next_epoch = 0;
  std::int64_t resume_at = 0;
  std::weak_ptr<std::int64_t> reading;
};

}  // namespace detail

/// A range of batches over a source. Copies share the source and the epoch count.
template <class Source>
class Loader {
  static_assert(SampleSource<Source>,
                "a source needs size() and get(index, generator), which returns a batch type or "
                "what the source's collate takes");

 public:
  /// The type of a batch.
  using value_type = typename detail::LoaderState<Source>::value_type;

  /// Takes the source over.
  explicit Loader(Source source, const LoaderOptions& options = {})
      : Loader(std::make_shared<Source>(std::move(source)), options) {}

  /// Shares a source that the caller goes on using, such as a growing buffer. Its size is read
  /// at the start of each epoch.
  explicit Loader(std::shared_ptr<Source> source, const LoaderOptions& options = {})
      : state_(std::make_shared<detail::LoaderState<Source>>()) {
    detail::require(source != nullptr, "Loader: the source is null");
    detail::require_positive("Loader", "batch_size", options.batch_size);
    detail::require(options.workers >= 0 && options.workers <= detail::most_workers,
                    "Loader: workers must be from 0 to ", detail::most_workers, ", got ",
                    options.workers);
    state_->source = std::move(source);
    state_->options = options;
  }

  /// The number of batches in an epoch.
  std::int64_t size() const { return state_->batches_from(0); }
  /// The number of samples in the source.
  std::int64_t samples() const { return state_->samples(); }

  /// Starts the next epoch: 0 on the first call.
  auto begin() const {
    return detail::PassIterator(detail::batches_of(state_->open_next({}, std::identity())));
  }
  /// The end of any epoch.
  std::default_sentinel_t end() const { return {}; }

  /// The batches of one given epoch, which is what a `Trainer` reads in that epoch.
  auto epoch(std::int64_t index) const {
    return detail::Generated<value_type>(
        [state = state_, index] { return detail::batches_of(state->open(index, 0, {})); });
  }

  /// Saves the position of a loop of one's own, for `Runtime::track`.
  void save(State& state) const {
    const auto position = state_->reading.lock();
    state.set("epoch", state_->next_epoch - (position ? 1 : 0));
    state.set("position", position ? *position : state_->resume_at);
  }

  /// Makes the next pass go on where the saved one was.
  void load(const State& state) const {
    state_->next_epoch = state.get<std::int64_t>("epoch");
    state_->resume_at = state.get<std::int64_t>("position");
    state_->reading.reset();
  }

 private:
  friend detail::Access;
  std::shared_ptr<detail::LoaderState<Source>> state_;
};

}}  // namespace torchloop::v1
