#pragma once

#include <cstdint>
#include <memory>
#include <torchloop/core/access.hpp>
#include <torchloop/core/generated.hpp>
#include <torchloop/core/number.hpp>
#include <torchloop/data/epoch_plan.hpp>
#include <torchloop/data/prefetch.hpp>
#include <torchloop/data/range_stream.hpp>
#include <torchloop/data/replay_buffer.hpp>
#include <torchloop/data/source.hpp>
#include <torchloop/data/stream_loader.hpp>
#include <torchloop/data/tensors.hpp>
#include <torchloop/device/devices.hpp>
#include <utility>

namespace torchloop { inline namespace v1 {

namespace detail {

inline constexpr std::int64_t most_workers = 1024;

/// A function that reads a stretch of `order` as one batch.
template <SampleSource S>
auto rows_of(const std::shared_ptr<S>& source, const EpochOrder& order) {
  if constexpr (is_instance<S, TensorSource>) {
    return TensorRows(*source, order);
  } else if constexpr (is_instance<S, ReplayBuffer>) {
    return [ring = Access::state(*source), order](std::int64_t first, std::int64_t count) {
      return ring->gather(order.indices(first, count));
    };
  } else {
    return SampleRows<S>{source, order};
  }
}

template <SampleSource S>
struct LoaderState {
  using Batch = decltype(rows_of(std::shared_ptr<S>(), EpochOrder{})(0, 0));
  using Item = std::pair<Batch, BatchInfo>;

  std::int64_t samples() const { return static_cast<std::int64_t>(source->size()); }

  /// The batches from a position to the end of its epoch.
  Next<Item> read(const Position& from, Shard shard, std::int64_t epoch_samples,
                  const SampleWeights& weights) const {
    auto of_epoch = options;
    of_epoch.weights = weights;
    const auto plan = plan_epoch(epoch_samples, of_epoch, from, shard);
    auto make = [plan, rows = rows_of(source, plan.order)](std::int64_t batch) {
      const auto [first, count, info] = plan.rows(batch);
      return Item(rows(first, count), info);
    };
    // A gather from tensors is one operation, which LibTorch already spreads over threads.
    if constexpr (!is_instance<S, TensorSource>) {
      if (options.workers > 0) {
        // The current device belongs to a thread, and a new one starts on the first.
        auto in_worker = [make = std::move(make), device = current_device()](std::int64_t batch) {
          const CurrentDevice current(device);
          return make(batch);
        };
        auto pool =
            std::make_shared<Prefetcher<Item>>(std::move(in_worker), plan.batches, options.workers);
        return [pool] { return pool->next(); };
      }
    }
    return [make = std::move(make), count = plan.batches, batch = std::int64_t{0}]() mutable {
      return batch < count ? std::optional(make(batch++)) : std::nullopt;
    };
  }

  /// The same for a range-based `for`. It advances `position`, and lets go of it at the end.
  Next<Batch> read_whole_batches(std::shared_ptr<Position> position) const {
    return [next = read(*position, {}, samples(), options.weights),
            position]() mutable -> std::optional<Batch> {
      auto item = next();
      if (!item) return position.reset(), std::nullopt;
      position->samples += item->second.group_samples;
      for_each_tensor(item->first, make_private);
      return std::move(item->first);
    };
  }

  /// Tensors that show what the source holds, from samples that are spread over it.
  std::vector<torch::Tensor> some_samples(std::int64_t most = 8) const {
    if constexpr (is_instance<S, TensorSource>) {
      return tensors_of(*source);
    } else if constexpr (is_instance<S, ReplayBuffer>) {
      return {};
    } else {
      std::vector<torch::Tensor> some;
      try {
        const SampleRows<S> read_rows{source, {}};
        for (std::int64_t i = 0, count = samples(); i < count; i += count / most + 1) {
          auto batch = read_rows(i, 1);
          std::ranges::move(slots_of(batch), std::back_inserter(some));
        }
      } catch (const std::exception&) {
        some.clear();  // it reaches the caller in its batch's place
      }
      return some;
    }
  }

  std::shared_ptr<S> source;
  LoaderOptions options;
  LoaderCursor cursor;
  /// Whether all processes were found to have this data.
  bool is_found_alike = false;
};

/// A `Loader` as a stream of `B`. It goes straight to any position.
template <BatchLike B, class S>
class LoaderStream final : public BatchStream {
 public:
  explicit LoaderStream(std::shared_ptr<LoaderState<S>> loader) : loader_(std::move(loader)) {}

  bool open(const Position& position, Shard shard, torch::Device) override {
    auto samples = loader_->samples();
    // A source may grow, but an epoch that goes on keeps the samples, and so the order, of its
    // start.
    if (position.samples > 0 && at_start_.contains("samples") && !is_instance<S, TensorSource>) {
      samples = std::min(samples, at_start_.get<std::int64_t>("samples"));
    }
    if constexpr (!is_instance<S, TensorSource>) at_start_.set("samples", samples);
    // So it does with the weights, which may be priorities that change with each update.
    auto weights = loader_->options.weights.tensor();
    if (weights.defined()) {
      const bool goes_on = position.samples > 0 && at_start_.contains("weights") &&
                           at_start_.get("weights").numel() == samples;
      at_start_.set("weights", weights = goes_on ? at_start_.get("weights") : host_copy(weights));
    }
    next_ = loader_->read(position, shard, samples, weights);
    return position.samples <= samples;
  }

  State save() const override { return at_start_; }
  void load(const State& state) override {
    at_start_ = state.contains("samples") || state.contains("weights") ? state : State();
  }

  std::optional<AnyBatch> next() override {
    auto item = next_();
    if (!item) return std::nullopt;
    return as_batch_of<B>(std::move(item->first), item->second);
  }

  void close() noexcept override { next_ = nullptr; }
  std::optional<std::int64_t> size() const override {
    return batches_in(loader_->samples(), loader_->options);
  }

  DataIdentity identity() const override {
    if constexpr (is_instance<S, TensorSource>) {
      return identity_of_tensors(loader_->samples(), tensors_of(*loader_->source));
    } else {
      return {typeid(S).name() + (' ' + std::to_string(loader_->samples())), loader_->source};
    }
  }

  std::string content() const override {
    if constexpr (is_instance<S, TensorSource>) return content_of(loader_->some_samples());
    const UndoneDraws draws;
    const auto some = loader_->some_samples();
    // A source that draws random numbers gives another sample each time.
    const auto again = loader_->some_samples(/*most=*/1);
    if (again.empty() || draws.any() || some.size() < again.size() ||
        content_of(again) != content_of({some.begin(), some.begin() + std::ssize(again)}))
      return {};
    return text_of(loader_->samples(), ' ', content_of(some));
  }

  std::vector<torch::Tensor> some_samples() const override { return loader_->some_samples(); }
  bool is_found_alike() const override { return loader_->is_found_alike; }
  void note_alike() override { loader_->is_found_alike = true; }

  bool sharded() const override { return loader_->options.shard; }
  std::string description() const override {
    return describe_loader(loader_->samples(), loader_->options);
  }
  LoaderCursor* cursor() override { return &loader_->cursor; }

 private:
  std::shared_ptr<LoaderState<S>> loader_;
  Next<typename LoaderState<S>::Item> next_;
  State at_start_;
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
  using value_type = typename detail::LoaderState<Source>::Batch;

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
  std::int64_t size() const { return detail::batches_in(samples(), state_->options); }
  /// The number of samples in the source.
  std::int64_t samples() const { return state_->samples(); }

  /// Starts the next epoch: 0 on the first call.
  auto begin() const {
    return detail::PassIterator(state_->read_whole_batches(state_->cursor.begin_pass()));
  }
  /// The end of any epoch.
  std::default_sentinel_t end() const { return {}; }

  /// The batches of one given epoch, which is what a `Trainer` reads in that epoch.
  auto epoch(std::int64_t index) const {
    return detail::Generated<value_type>([state = state_, index] {
      return state->read_whole_batches(std::make_shared<detail::Position>(detail::Position{index}));
    });
  }

  /// Saves the position of a loop of one's own, for `Runtime::track`.
  void save(State& state) const {
    const auto reading = state_->cursor.reading.lock();
    const auto& position = reading ? *reading : state_->cursor.next;
    state.set("epoch", position.epoch);
    state.set("position", position.samples);
  }

  /// Makes the next pass go on where the saved one was.
  void load(const State& state) const {
    state_->cursor = {{.epoch = state.get<std::int64_t>("epoch"),
                       .samples = state.get<std::int64_t>("position")}};
  }

 private:
  friend detail::Access;
  std::shared_ptr<detail::LoaderState<Source>> state_;
};

namespace detail {

template <class Data>
inline constexpr bool is_loader = is_instance<std::remove_cvref_t<Data>, Loader>;

/// Any data as a stream of `B`. The data must outlive it.
template <BatchLike B, class Data>
auto stream_of(Data& data, bool named = false) {
  static_assert(BatchLike<BatchOf<Data>>,
                "the data's elements are no batches: give the struct `auto tensors() { return "
                "std::tie(a, b); }`");
  if constexpr (is_loader<Data>) {
    return LoaderStream<B, typename decltype(Access::state(data)->source)::element_type>(
        Access::state(data));
  } else if constexpr (is_instance<std::remove_cvref_t<Data>, StreamLoader>) {
    return []<class S>(const StreamLoader<S>& loader) {
      return FeedStream<B, S>(Access::state(loader));
    }(data);
  } else {
    return RangeStream<B, std::remove_reference_t<decltype(range_in(data))>>(range_in(data), named);
  }
}

/// A stream that keeps a temporary's data alive, and refers to named data.
template <BatchLike B, class Data>
std::shared_ptr<BatchStream> shared_stream_of(Data&& data) {
  struct Held {
    explicit Held(Data&& given) : kept(std::forward<Data>(given)) {}
    Data kept;
    decltype(stream_of<B>(kept)) stream = stream_of<B>(kept, std::is_lvalue_reference_v<Data>);
  };
  const auto held = std::make_shared<Held>(std::forward<Data>(data));
  return {held, &held->stream};
}

}  // namespace detail

}}  // namespace torchloop::v1
