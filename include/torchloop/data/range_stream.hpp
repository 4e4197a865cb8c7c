#pragma once

#include <iterator>
#include <ranges>
#include <torchloop/data/batch_stream.hpp>
#include <torchloop/device/random.hpp>
#include <type_traits>

namespace torchloop { inline namespace v1 {

namespace detail {

template <class T>
concept Iterable = requires(T& range) { std::begin(range) != std::end(range); };

/// A range, or the range behind a pointer, as `make_data_loader` returns.
template <class Data>
auto& range_in(Data& data) {
  if constexpr (Iterable<Data>) return data;
  else return *data;
}

template <class Data>
using BatchOf = std::remove_cvref_t<decltype(*std::begin(range_in(std::declval<Data&>())))>;

/// Any range as a stream of `B`. It reaches a position by starting again and skipping batches.
template <BatchLike B, class Range>
class RangeStream final : public BatchStream {
 public:
  /// The range must outlive the stream. One that is not `named` is a temporary, whose address says
  /// nothing.
  RangeStream(Range& range, bool named) : range_(range), named_(named) {}

  bool open(const Position& position, Shard, torch::Device device) override {
    const auto now = random_state(device);
    // A range that shuffles with LibTorch's generator must see it as it was at the epoch's start.
    if (position.batches == 0) epoch_random_ = now;
    else set_random_state(device, epoch_random_);
    at_ = std::make_unique<Iterator>(std::begin(range_));
    // The last advance is left to `next`, as a range that draws for each batch must then see the
    // generators as the run left them.
    advance_ = position.batches > 0;
    auto left = position.batches;
    while (left > 0 && *at_ != std::end(range_)) {
      if (--left > 0) ++*at_;
    }
    if (left > 0) advance_ = false;
    if (position.batches > 0) set_random_state(device, now);
    return left == 0;
  }

  /// Advances only when asked, so that a range may reuse its memory, or depend on the last update.
  std::optional<AnyBatch> next() override {
    if (advance_) ++*at_;
    advance_ = *at_ != std::end(range_);
    if (!advance_) return std::nullopt;
    BatchOf<Range> batch = **at_;
    const auto samples = sample_count(batch);
    return as_batch_of<B>(std::move(batch), {samples, samples});
  }

  void close() noexcept override { at_.reset(); }
  State save() const override { return epoch_random_; }
  void load(const State& state) override { epoch_random_ = state; }

  DataIdentity identity() const override {
    if constexpr (std::ranges::contiguous_range<Range> && std::ranges::sized_range<Range>) {
      if (std::ranges::empty(range_)) return {};
      BatchOf<Range> first = *std::begin(range_);
      return identity_of_tensors(std::ranges::ssize(range_), slots_of(first));
    } else {
      DataIdentity identity{.summary = typeid(Range).name(), .address = named_ ? &range_ : nullptr};
      if constexpr (std::ranges::sized_range<Range>) {
        identity.summary += ' ' + std::to_string(std::ranges::ssize(range_));
      }
      return identity;
    }
  }

  std::string content() const override {
    if constexpr (std::ranges::contiguous_range<Range> && std::ranges::sized_range<Range>) {
      std::vector<torch::Tensor> some;
      const auto size = std::ranges::ssize(range_);
      for (std::ptrdiff_t i = 0; i < size; i += std::max<std::ptrdiff_t>((size - 1) / 2, 1)) {
        BatchOf<Range> batch = std::ranges::data(range_)[i];
        std::ranges::move(slots_of(batch), std::back_inserter(some));
      }
      return text_of(size, ' ', content_of(some));
    } else {
      return {};
    }
  }

  const void* used_up_by_reading() const override {
    return std::ranges::forward_range<Range> ? nullptr : &range_;
  }

 private:
  using Iterator = decltype(std::begin(std::declval<Range&>()));

  Range& range_;
  bool named_;
  std::unique_ptr<Iterator> at_;
  bool advance_ = false;
  State epoch_random_;
};

}  // namespace detail

/// Data to train on: a `Loader`, a LibTorch data loader or its pointer, or any range of batches.
template <class Data>
concept BatchRange = detail::Iterable<std::remove_reference_t<Data>> || requires(Data& data) {
  requires detail::Iterable<std::remove_reference_t<decltype(*data)>>;
};

}}  // namespace torchloop::v1
