#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <torchloop/runtime/batches.hpp>
#include <torchloop/train/step.hpp>

// Hides the user's batch and data types from the loop, which is therefore no template.

namespace torchloop { inline namespace v1 { namespace detail {

/// How far an epoch has come.
struct Position {
  std::int64_t batches = 0;
  std::int64_t samples = 0;
};

/// A batch on the device, bound to the step function.
struct Work {
  Extent extent{};
  /// Runs the step on some rows; on all where `count` is `extent.samples`. It may be empty.
  std::function<void(Step&, std::int64_t first, std::int64_t count)> run{};
};

struct Feed {
  std::function<Next<Work>(std::int64_t epoch, Position from)> open{};
  /// The batches in an epoch. Only a `Loader` has it, and only a `Loader` seeks.
  std::function<std::int64_t()> size{};
  /// What must be the same on all processes.
  std::string description{};
};

template <class B>
using StepFunction = std::function<void(Step&, B)>;

/// `function` must outlive the result.
template <class B>
Work bind_work(const StepFunction<B>& function, Portion<B> portion) {
  const auto samples = portion.extent.samples;
  // This process has had no batch to repeat.
  if (samples == 0 && !has_tensors(portion.batch)) return {portion.extent};
  return {portion.extent, [&function, batch = std::move(portion.batch), samples](
                              Step& step, std::int64_t first, std::int64_t count) {
            function(step, count == samples ? batch : slice_batch(batch, samples, first, count));
          }};
}

/// `site`, `function` and `data` must outlive the result.
template <BatchLike B, class Data>
Feed feed_of(const Site& site, const StepFunction<B>& function, Data& data) {
  static_assert(BatchLike<BatchOf<Data>>,
                "the data's elements are no batches: give the struct `auto tensors() { return "
                "std::tie(a, b); }`");
  Feed feed{[&](std::int64_t epoch, Position from) {
    Next<Portion<BatchOf<Data>>> raw;
    if constexpr (is_loader<Data>) {
      raw = Access::state(data)->open(epoch, from.samples, shard_of(site));
    } else {
      raw = portions_of_range(range_in(data), from.batches);
    }
    auto next = on_device(converted<B>(std::move(raw)), site.device);
    if (!is_split_among_ranks(data)) next = in_step(std::move(next), site.collectives);
    return Next<Work>([&function, next = std::move(next)]() -> std::optional<Work> {
      auto portion = next();
      if (!portion) return std::nullopt;
      return bind_work(function, std::move(*portion));
    });
  }};
  if constexpr (is_loader<Data>) {
    feed.size = [&data] { return data.size(); };
    if (const auto& options = Access::state(data)->options; options.shard) {
      feed.description = c10::str("a Loader of ", data.samples(), " samples with batch_size ",
                                  options.batch_size, ", shuffle ", options.shuffle, ", drop_last ",
                                  options.drop_last, " and seed ", options.seed);
    }
  }
  return feed;
}

}}}  // namespace torchloop::v1::detail
