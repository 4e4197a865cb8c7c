#pragma once

#include <ATen/CPUGeneratorImpl.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <torchloop/core/access.hpp>
#include <torchloop/core/generated.hpp>
#include <torchloop/core/number.hpp>
#include <torchloop/data/batch_stream.hpp>
#include <torchloop/data/shuffle_buffer.hpp>
#include <utility>
#include <vector>

namespace torchloop { inline namespace v1 {

/// Options of a `StreamLoader`.
struct StreamOptions {
  /// The samples in a batch of this process.
  std::int64_t batch_size = 1;
  /// The most batches in an epoch. With 0 an epoch lasts until the source ends.
  std::int64_t epoch_batches = 0;
  /// Draws each sample at random from so many that wait. With 0 they keep their order.
  std::int64_t shuffle_buffer = 0;
  /// With the process's rank, decides that order and the generator that the source is given.
  std::uint64_t seed = 0;
  /// Leaves out a batch that the source's end cuts short.
  bool drop_last = false;
};

/// Has `next(generator)`, which returns a `std::optional` of one sample of a batch type: an empty
/// one at the end. It may have `collate(std::vector<Sample>)`, and `save(State&)` with `load(const
/// State&)`.
template <class S>
concept StreamSource = requires(S& source, torch::Generator& generator) {
  requires BatchLike<typename decltype(source.next(generator))::value_type>;
  source.next(generator).has_value();
};

namespace detail {

/// A `StreamLoader`'s source, with all that has been taken from it and not handed out.
template <StreamSource S>
class SourceFeed final : public Feed {
 public:
  using Sample =
      typename decltype(std::declval<S&>().next(std::declval<torch::Generator&>()))::value_type;

  static auto collate(S& source, std::vector<Sample> samples) {
    if constexpr (requires { &S::collate; }) return source.collate(std::move(samples));
    else return stack_samples(std::move(samples));
  }

  using Batch = decltype(collate(std::declval<S&>(), {}));

  SourceFeed(std::shared_ptr<S> source, const StreamOptions& given)
      : options(given), source_(std::move(source)) {}

  /// Starts a pass, after so many `batches` of its epoch.
  void open(std::int64_t batches, std::int64_t rank) {
    batches_ = batches;
    if (batches == 0) ended_ = false;
    if (std::exchange(rank_, rank) != rank)
      generator_.set_current_seed(derive_seed(options.seed, is_held_out ? -1 - rank : 2 * rank));
  }

  bool epoch_is_full() const {
    return options.epoch_batches > 0 && batches_ >= options.epoch_batches;
  }

  std::optional<Batch> next() {
    if (epoch_is_full()) return std::nullopt;
    std::vector<Sample> samples;
    while (std::ssize(samples) < options.batch_size) {
      fill(/*starts_epoch=*/batches_ == 0 && samples.empty());
      if (waiting_.size() == 0) break;
      samples.push_back(waiting_.draw(derive_seed(options.seed, 2 * rank_ + 1)));
    }
    if (samples.empty() || (options.drop_last && std::ssize(samples) < options.batch_size))
      return std::nullopt;
    if (has_loaded_samples_) put_on_one_device(samples);
    ++batches_;
    return last = collate(*source_, std::move(samples));
  }

  State saved() const override {
    State state, own;
    state.set("kind", c10::demangle_type<S>());
    state.set("rank", rank_);
    state.set("ended", ended_);
    state.set("end_was_last", end_was_last_);
    state.set("generator", generator_.get_state());
    state.set("waiting", waiting_.saved());
    if constexpr (saves_itself) source_->save(own);
    state.set("source", own);
    return state;
  }

  void load(const State& state) override {
    auto waiting = ShuffleBuffer<Sample>::loaded(state.get<State>("waiting"));
    if constexpr (saves_itself) source_->load(state.get<State>("source"));
    waiting_ = std::move(waiting);
    has_loaded_samples_ = waiting_.size() > 0;
    rank_ = state.get<std::int64_t>("rank");
    ended_ = state.get<bool>("ended");
    end_was_last_ = state.get<bool>("end_was_last");
    generator_.set_state(state.get("generator"));
  }

  /// A checksum of the source's state, where it shows that.
  std::string content() const {
    if constexpr (!saves_itself && !is_stateless) return {};
    State state;
    if constexpr (saves_itself) source_->save(state);
    std::vector<torch::Tensor> tensors;
    for (const auto& entry : state.tensors()) tensors.push_back(entry.second);
    return content_of(tensors);
  }

  const void* used_up_by_reading() const {
    return is_stateless ? static_cast<const void*>(this) : source_.get();
  }

  StreamOptions options;
  LoaderCursor cursor;
  std::optional<Batch> last;

 private:
  static constexpr bool is_stateless =
      std::is_empty_v<S> ||
      requires(const S& source, torch::Generator& generator) { source.next(generator); };
  static constexpr bool saves_itself = requires(S& source, State& state) {
    source.save(state);
    source.load(std::as_const(state));
  };
  static_assert(
      saves_itself || !requires(S& source, State& state) { source.save(state); },
      "a source with save(State&) also needs load(const State&)");

  void fill(bool starts_epoch) {
    while (!ended_ && waiting_.size() < std::max<std::int64_t>(options.shuffle_buffer, 1)) {
      auto sample = source_->next(generator_);
      // An end that comes first in an epoch is that of the epoch before, unless that had its own.
      ended_ = !sample && (end_was_last_ || !starts_epoch || waiting_.size() > 0);
      end_was_last_ = !sample;
      if (sample) waiting_.add(std::move(*sample));
    }
  }

  /// Loaded samples are on the CPU, wherever the source makes them.
  static void put_on_one_device(std::vector<Sample>& samples) {
    std::vector<torch::Device> devices;
    for (const bool move : {false, true}) {
      for (auto& sample : samples) {
        std::size_t slot = 0;
        for_each_tensor(sample, [&](torch::Tensor& tensor) {
          if (slot == devices.size()) devices.push_back(tensor.device());
          if (move) tensor = tensor.to(devices[slot]);
          else if (!tensor.is_cpu()) devices[slot] = tensor.device();
          ++slot;
        });
      }
    }
  }

  std::shared_ptr<S> source_;
  torch::Generator generator_ = at::detail::createCPUGenerator();
  ShuffleBuffer<Sample> waiting_;
  std::int64_t batches_ = 0;
  /// The one that the generator is seeded for.
  std::int64_t rank_ = -1;
  /// Whether the source has ended in this epoch, and whether its last answer was an end.
  bool ended_ = false, end_was_last_ = false;
  bool has_loaded_samples_ = false;
};

/// A `StreamLoader` as a stream of `B`. It goes on from wherever the source is.
template <BatchLike B, class S>
class FeedStream final : public BatchStream {
 public:
  explicit FeedStream(std::shared_ptr<SourceFeed<S>> feed) : feed_(std::move(feed)) {}

  bool open(const Position& position, Shard shard, torch::Device) override {
    feed_->open(position.batches, shard.rank);
    return true;
  }

  std::optional<AnyBatch> next() override { return converted(feed_->next()); }
  std::optional<AnyBatch> last_batch() const override { return converted(feed_->last); }
  void close() noexcept override {}

  std::optional<std::int64_t> size() const override {
    return feed_->options.epoch_batches > 0 ? std::optional(feed_->options.epoch_batches)
                                            : std::nullopt;
  }

  DataIdentity identity() const override {
    return {.summary = typeid(S).name(), .source = feed_, .is_live = true};
  }
  std::string content() const override { return feed_->content(); }
  const void* used_up_by_reading() const override { return feed_->used_up_by_reading(); }
  LoaderCursor* cursor() override { return &feed_->cursor; }
  std::shared_ptr<Feed> feed() const override { return feed_; }

 private:
  std::optional<AnyBatch> converted(std::optional<typename SourceFeed<S>::Batch> batch) const {
    if (!batch) return std::nullopt;
    const auto samples = sample_count(*batch);
    return as_batch_of<B>(std::move(*batch), {samples, samples, feed_->epoch_is_full()});
  }

  std::shared_ptr<SourceFeed<S>> feed_;
};

}  // namespace detail

/// A range of batches over a source that has no size, such as a running simulation. Each process
/// has a source of its own. Copies share it.
template <class Source>
class StreamLoader {
  static_assert(StreamSource<Source>,
                "a stream's source needs next(torch::Generator&), which returns std::optional of a "
                "batch type");

 public:
  /// The type of a batch.
  using value_type = typename detail::SourceFeed<Source>::Batch;

  /// Takes the source over.
  explicit StreamLoader(Source source, const StreamOptions& options = {})
      : StreamLoader(std::make_shared<Source>(std::move(source)), options) {}

  /// Shares a source that the caller goes on using.
  explicit StreamLoader(std::shared_ptr<Source> source, const StreamOptions& options = {}) {
    detail::require(source != nullptr, "StreamLoader: the source is null");
    detail::require_positive("StreamLoader", "batch_size", options.batch_size);
    detail::require(options.epoch_batches >= 0,
                    "StreamLoader: epoch_batches must not be negative, got ",
                    options.epoch_batches);
    detail::require(options.shuffle_buffer >= 0,
                    "StreamLoader: shuffle_buffer must not be negative, got ",
                    options.shuffle_buffer);
    state_ = std::make_shared<detail::SourceFeed<Source>>(std::move(source), options);
  }

  /// Starts the next epoch, as rank 0. With several processes, use `Runtime::batches`.
  auto begin() const {
    auto position = state_->cursor.begin_pass();
    state_->open(position->batches, 0);
    return detail::PassIterator<value_type>([feed = state_, position]() mutable {
      auto batch = feed->next();
      if (batch) ++position->batches;
      else position.reset();
      return batch;
    });
  }

  /// The end of any epoch.
  std::default_sentinel_t end() const { return {}; }

  /// Saves the source, the waiting samples and the place in the epoch, for `Runtime::track` in a
  /// loop of one's own. A `Trainer` does that by itself.
  void save(State& state) const {
    const auto reading = state_->cursor.reading.lock();
    state.set("batches", (reading ? *reading : state_->cursor.next).batches);
    state.set("stream", state_->saved());
  }

  /// Makes the next pass go on where the saved one was.
  void load(const State& state) const {
    state_->load(state.get<State>("stream"));
    state_->cursor = {{.batches = state.get<std::int64_t>("batches")}};
  }

 private:
  friend detail::Access;

  std::shared_ptr<detail::SourceFeed<Source>> state_;
};

}}  // namespace torchloop::v1
