#pragma once

#include <ATen/CPUGeneratorImpl.h>

#include <concepts>
#include <cstdint>
#include <memory>
#include <torchloop/core/batch_operations.hpp>
#include <torchloop/data/order.hpp>
#include <vector>

namespace torchloop { inline namespace v1 {

namespace detail {

template <class S>
using SampleOf = std::remove_cvref_t<decltype(std::declval<S&>().get(
    std::int64_t{}, std::declval<torch::Generator&>()))>;

template <class S>
concept Collates = requires(S& source, std::vector<SampleOf<S>> samples) {
  { source.collate(std::move(samples)) } -> BatchLike;
};

}  // namespace detail

/// Has `size()` and `get(index, generator)`. A sample is a batch type, or anything that the
/// source's `collate(std::vector<Sample>)` makes a batch of.
template <class S>
concept SampleSource = requires(S& source, std::int64_t index, torch::Generator& generator) {
  { source.size() } -> std::integral;
  source.get(index, generator);
} && (BatchLike<detail::SampleOf<S>> || detail::Collates<S>);

namespace detail {

/// Reads batches of a source sample by sample.
template <SampleSource S>
struct SampleRows {
  auto operator()(std::int64_t first, std::int64_t count) const {
    auto generator = at::detail::createCPUGenerator();
    std::vector<SampleOf<S>> samples;
    samples.reserve(static_cast<std::size_t>(count));
    for (auto position = first; position < first + count; ++position) {
      // Seeded by sample, so that the draws depend on neither batch size nor workers.
      const auto index = order[position];
      generator.set_current_seed(derive_seed(order.seed, order.repeats ? position : index));
      samples.push_back(source->get(index, generator));
    }
    if constexpr (Collates<S>) {
      return source->collate(std::move(samples));
    } else {
      static_assert(
          !requires { &S::collate; },
          "collate must take std::vector<Sample> by value or const reference, and "
          "return a batch");
      return stack_samples(std::move(samples));
    }
  }

  std::shared_ptr<S> source;
  EpochOrder order;
};

}  // namespace detail

}}  // namespace torchloop::v1
