#pragma once

#include <cstdint>
#include <torchloop/core/definitions.hpp>
#include <torchloop/data/batch_stream.hpp>
#include <torchloop/data/identity.hpp>
#include <torchloop/data/order.hpp>
#include <torchloop/data/sample_weights.hpp>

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
  /// In place of `shuffle`: each epoch draws as many samples as the source has, with replacement
  /// and in proportion to these.
  SampleWeights weights{};
};

namespace detail {

/// The batches of a `Loader` over so many samples.
inline std::int64_t batches_in(std::int64_t samples, const LoaderOptions& options) {
  return samples / options.batch_size + (!options.drop_last && samples % options.batch_size > 0);
}

/// Which samples one process reads for each batch in the rest of a `Loader`'s epoch.
struct EpochPlan {
  /// A stretch of `order`.
  struct Rows {
    std::int64_t first, count;
    BatchInfo info;
  };

  /// Those of the plan's n-th batch.
  Rows rows(std::int64_t batch) const {
    const auto start = first + batch * batch_size;
    const auto whole = std::min(batch_size, samples - start);
    const auto [offset, own] = shard.of(whole);
    const BatchInfo info{own, whole, batch + 1 == batches, whole < 2 * shard.size};
    if (own > 0) return {start + offset, own, info};
    // A filler has two rows where it can, since BatchNorm refuses one.
    const auto count = std::min<std::int64_t>(samples, 2);
    return {std::min(start, samples - count), count, info};
  }

  EpochOrder order;
  std::int64_t samples, first, batch_size, batches;
  Shard shard;
};

EpochPlan plan_epoch(std::int64_t samples, const LoaderOptions& options, const Position& from,
                     Shard shard);

/// What all processes must agree on to split a `Loader`'s batches.
std::string describe_loader(std::int64_t samples, const LoaderOptions& options);

}  // namespace detail

}}  // namespace torchloop::v1

#if TORCHLOOP_DEFINITIONS

namespace torchloop { inline namespace v1 { namespace detail {

TORCHLOOP_INLINE EpochPlan plan_epoch(std::int64_t samples, const LoaderOptions& options,
                                      const Position& from, Shard shard) {
  require(samples > 0, "Loader: the epoch is empty, because the source has no samples");
  require(batches_in(samples, options) > 0,
          "Loader: the epoch is empty, because drop_last leaves out all ", samples,
          " samples, which are fewer than batch_size ", options.batch_size);
  EpochOrder order{.seed = derive_seed(options.seed, from.epoch)};
  if (const auto weights = options.weights.tensor(); weights.defined())
    order.draw(weights, samples);
  else if (options.shuffle) order.shuffle(samples);
  return {.order = order,
          .samples = samples,
          .first = from.samples,
          .batch_size = options.batch_size,
          .batches = batches_in(std::max<std::int64_t>(samples - from.samples, 0), options),
          .shard = options.shard ? shard : Shard{}};
}

TORCHLOOP_INLINE std::string describe_loader(std::int64_t samples, const LoaderOptions& options) {
  if (!options.shard) return {};
  const auto weights = options.weights.tensor();
  return text_of(
      "a Loader of ", samples, " samples with batch_size ", options.batch_size, ", shuffle ",
      options.shuffle, ", drop_last ", options.drop_last, " and seed ", options.seed,
      weights.defined() ? ", by weights of " + identity_of_tensors(samples, {weights}).summary
                        : "");
}

}}}  // namespace torchloop::v1::detail

#endif
