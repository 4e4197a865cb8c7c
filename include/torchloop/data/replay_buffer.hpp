#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <torchloop/core/access.hpp>
#include <torchloop/core/batch_layout.hpp>
#include <torchloop/core/batch_operations.hpp>
#include <torchloop/core/definitions.hpp>
#include <torchloop/core/number.hpp>
#include <torchloop/core/state.hpp>
#include <torchloop/core/weights.hpp>
#include <utility>

namespace torchloop { inline namespace v1 {

/// Options of a `ReplayBuffer`.
struct ReplayOptions {
  /// The samples that it keeps. The first `push` allocates all of them.
  std::int64_t capacity = 100'000;
  /// Decides what `sample` draws.
  std::uint64_t seed = 0;
};

namespace detail {

/// The newest rows of some tensors. An undefined tensor stays so.
class Ring {
 public:
  explicit Ring(const ReplayOptions& options) : options_(options) {
    require_positive("ReplayBuffer", "capacity", options.capacity);
  }

  std::int64_t size() const { return std::min(pushed_, options_.capacity); }
  std::int64_t pushed() const { return pushed_; }
  void push(const Tensors& rows);
  /// Copies of some rows.
  Tensors gather(const torch::Tensor& indices) const;
  torch::Tensor draw(std::int64_t count);
  State saved() const;
  void load(const State& state);
  /// Puts the tensor from the place `order[i]` in the place i.
  void reorder(const std::vector<std::size_t>& order) {
    if (order.size() != columns_.size()) return;
    const auto before = columns_;
    for (std::size_t i = 0; i < order.size(); ++i) columns_[i] = before[order[i]];
  }

 private:
  /// Returns the number of rows.
  std::int64_t check(const Tensors& rows) const;

  ReplayOptions options_;
  Tensors columns_;
  std::int64_t pushed_ = 0, drawn_ = 0;
};

template <class B>
struct SharedRing {
  explicit SharedRing(const ReplayOptions& options) : ring(options) {}

  B gather(const torch::Tensor& indices) {
    const std::scoped_lock lock(mutex);
    return batch_of(ring.gather(indices));
  }

  B batch_of(const Tensors& slots) const {
    if (const auto& known = pattern ? pattern : loaded_pattern) return with_slots(*known, slots);
    return from_slots<B>(slots);
  }

  /// Format 2 has a hash map's tensors in the map's own order, which a batch of the program shows.
  void sort_old_columns(B& batch) {
    if (!std::exchange(is_of_format_2, false)) return;
    std::map<const torch::Tensor*, std::size_t> places;
    for_each_slot</*Sorts=*/false>(
        batch, [&](const torch::Tensor& slot) { places.emplace(&slot, places.size()); });
    std::vector<std::size_t> order;
    for_each_slot(batch, [&](const torch::Tensor& slot) { order.push_back(places.at(&slot)); });
    ring.reorder(order);
  }

  bool is_of_format_2 = false;
  std::mutex mutex;
  Ring ring;
  /// The first batch without its tensors, for the keys of a map and the like.
  std::optional<B> pattern;
  /// Until there is one: as much of it as a checkpoint had.
  std::optional<B> loaded_pattern;
};

}  // namespace detail

/// The newest samples, in tensors on the device of the first. Any threads may use it at once, and
/// copies share it. It is a source for a `Loader`, and `Runtime::track` takes it.
template <BatchLike B = Batch>
class ReplayBuffer {
 public:
  /// An empty buffer.
  explicit ReplayBuffer(const ReplayOptions& options = {})
      : state_(std::make_shared<detail::SharedRing<B>>(options)) {}

  /// Copies a batch's rows in, over the oldest ones. All must have the shapes and types of the
  /// first.
  void push(B batch) const {
    const auto rows = detail::slots_of(batch);
    const std::scoped_lock lock(state_->mutex);
    state_->sort_old_columns(batch);
    state_->ring.push(rows);
    if (!state_->pattern)
      state_->pattern = detail::with_slots(std::move(batch), detail::Tensors(rows.size()));
  }

  /// The same for one sample, whose tensors have no dimension of rows.
  void push_one(B sample) const {
    push(detail::map_tensors(std::move(sample),
                             [](const torch::Tensor& tensor) { return tensor.unsqueeze(0); }));
  }

  /// A batch of so many samples, drawn evenly and with replacement.
  B sample(std::int64_t count) const {
    const std::scoped_lock lock(state_->mutex);
    return state_->batch_of(state_->ring.gather(state_->ring.draw(count)));
  }

  /// The samples that it holds.
  std::int64_t size() const {
    const std::scoped_lock lock(state_->mutex);
    return state_->ring.size();
  }

  /// The samples that were ever pushed.
  std::int64_t pushed() const {
    const std::scoped_lock lock(state_->mutex);
    return state_->ring.pushed();
  }

  /// A copy of the sample in one place of the ring.
  B get(std::int64_t index, const torch::Generator&) const {
    return detail::map_tensors(state_->gather(detail::tensor_of(&index, 1)),
                               [](const torch::Tensor& tensor) { return tensor[0]; });
  }

  /// Saves a copy of the samples, and the state of `sample`.
  void save(State& state) const {
    const std::scoped_lock lock(state_->mutex);
    state = state_->ring.saved();
    if (auto& known = state_->pattern ? state_->pattern : state_->loaded_pattern)
      state.set("layout", detail::LayoutWalk::write(*known).written);
  }

  /// Loads what `save` saved. A smaller buffer takes the newest samples.
  void load(const State& state) const {
    const std::scoped_lock lock(state_->mutex);
    std::optional<B> pattern;
    if (state.contains("layout"))
      detail::LayoutWalk::read(pattern.emplace(), state.get<std::string>("layout"));
    state_->ring.load(state);
    state_->is_of_format_2 = !pattern;
    state_->loaded_pattern = std::move(pattern);
    if (auto& known = state_->pattern) state_->sort_old_columns(*known);
  }

 private:
  friend detail::Access;

  std::shared_ptr<detail::SharedRing<B>> state_;
};

}}  // namespace torchloop::v1

#if TORCHLOOP_DEFINITIONS
#include <ATen/EmptyTensor.h>

#include <span>
#include <torchloop/core/thread_mode.hpp>
#include <torchloop/device/random.hpp>

namespace torchloop { inline namespace v1 { namespace detail {

/// Such rows are copied as bytes, since setting up one of LibTorch's copies takes longer than a few
/// of them.
inline bool has_short_rows(const torch::Tensor& tensor) {
  return tensor.is_cpu() && tensor.layout() == at::kStrided && tensor.is_contiguous() &&
         tensor.numel() > 0 && !tensor.is_conj() && !tensor.is_neg() && !tensor.is_quantized() &&
         tensor.nbytes() / static_cast<std::size_t>(tensor.size(0)) <= 4096 &&
         ThreadMode::recording() == nullptr;
}

inline void copy_rows(const torch::Tensor& to, std::int64_t place, const torch::Tensor& from,
                      std::int64_t first, std::int64_t count) {
  const auto bytes = static_cast<std::int64_t>(to.nbytes()) / to.size(0);
  std::copy_n(static_cast<const char*>(from.const_data_ptr()) + first * bytes, count * bytes,
              static_cast<char*>(to.data_ptr()) + place * bytes);
}

TORCHLOOP_INLINE std::int64_t Ring::check(const Tensors& rows) const {
  require(columns_.empty() || rows.size() == columns_.size(), "ReplayBuffer: it holds ",
          columns_.size(), " tensors, and was given ", rows.size());
  std::int64_t count = -1;
  for (std::size_t i = 0; i < rows.size(); ++i) {
    const auto& given = rows[i];
    require(columns_.empty() || given.defined() == columns_[i].defined(), "ReplayBuffer: tensor ",
            i, " is defined in some batches only");
    if (!given.defined()) continue;
    require(given.dim() > 0 && (count < 0 || given.size(0) == count),
            "ReplayBuffer: push takes tensors with equally many rows, and tensor ", i,
            " has shape ", given.sizes(), ". For one sample, use push_one");
    count = given.size(0);
    if (columns_.empty()) continue;
    const auto& kept = columns_[i];
    require(given.sizes().slice(1) == kept.sizes().slice(1) && given.dtype() == kept.dtype(),
            "ReplayBuffer: the rows of tensor ", i, " are ", kept.scalar_type(),
            kept.sizes().slice(1), ", and it was given ", given.scalar_type(),
            given.sizes().slice(1));
  }
  require(count >= 0, "ReplayBuffer: no tensor is defined");
  return count;
}

TORCHLOOP_INLINE void Ring::push(const Tensors& rows) {
  const auto count = check(rows), capacity = options_.capacity;
  // An acting thread may be in inference mode, whose tensors no other thread could write to.
  const c10::InferenceMode ordinary(false);
  const torch::NoGradGuard no_gradients;
  if (columns_.empty()) {
    Tensors made;
    for (const auto& given : rows) {
      auto shape = given.defined() ? given.sizes().vec() : std::vector<std::int64_t>{0};
      shape[0] = capacity;
      made.push_back(given.defined() ? at::empty(shape, given.options()) : given);
    }
    columns_ = std::move(made);
  }
  for (auto first = std::max<std::int64_t>(count - capacity, 0); first < count;) {
    const auto place = (pushed_ + first) % capacity,
               length = std::min(count - first, capacity - place);
    for (std::size_t i = 0; i < rows.size(); ++i) {
      if (!rows[i].defined()) continue;
      if (has_short_rows(rows[i]) && has_short_rows(columns_[i]))
        copy_rows(columns_[i], place, rows[i], first, length);
      else columns_[i].narrow(0, place, length).copy_(rows[i].narrow(0, first, length));
    }
    first += length;
  }
  pushed_ += count;
}

TORCHLOOP_INLINE Tensors Ring::gather(const torch::Tensor& indices) const {
  Tensors rows;
  rows.reserve(columns_.size());
  const std::span picked(indices.data_ptr<std::int64_t>(),
                         static_cast<std::size_t>(indices.numel()));
  const bool are_held = std::ranges::all_of(
      picked, [held = size()](auto index) { return index >= 0 && index < held; });
  for (const auto& column : columns_) {
    if (!column.defined() || !are_held || !has_short_rows(column)) {
      rows.push_back(column.defined()
                         ? column.narrow(0, 0, size()).index_select(0, indices.to(column.device()))
                         : column);
      continue;
    }
    c10::DimVector shape(column.sizes());
    shape[0] = std::ssize(picked);
    const auto bytes = static_cast<std::int64_t>(column.nbytes()) / column.size(0);
    const auto* from = static_cast<const char*>(column.const_data_ptr());
    auto* to = static_cast<char*>(
        rows.emplace_back(at::detail::empty_cpu(shape, column.scalar_type())).data_ptr());
    for (const auto index : picked) to = std::copy_n(from + index * bytes, bytes, to);
  }
  return rows;
}

TORCHLOOP_INLINE torch::Tensor Ring::draw(std::int64_t count) {
  require_positive("ReplayBuffer", "the number of samples", count);
  require(size() > 0, "ReplayBuffer: it is empty; wait until size() is above 0");
  std::vector<std::int64_t> indices(static_cast<std::size_t>(count));
  for (auto& index : indices)
    index = static_cast<std::int64_t>(derive_seed(options_.seed, drawn_++) %
                                      static_cast<std::uint64_t>(size()));
  return tensor_of(indices.data(), indices.size());
}

TORCHLOOP_INLINE State Ring::saved() const {
  State state;
  state.set("pushed", pushed_);
  state.set("drawn", drawn_);
  state.set("tensors", columns_.size());
  for (std::size_t i = 0; i < columns_.size(); ++i) {
    if (columns_[i].defined()) state.set(text_of(i), host_copy(columns_[i].narrow(0, 0, size())));
  }
  return state;
}

TORCHLOOP_INLINE void Ring::load(const State& state) {
  Ring loaded(options_);
  const auto pushed = state.get<std::int64_t>("pushed");
  Tensors rows(state.get<std::size_t>("tensors"));
  for (std::size_t i = 0; i < rows.size(); ++i) {
    if (!state.contains(text_of(i))) continue;
    const auto values = state.get(text_of(i));
    const auto held = values.size(0);
    rows[i] = values.roll(held > 0 ? -(pushed % held) : 0, 0);  // oldest first
    if (i < columns_.size() && columns_[i].defined()) rows[i] = rows[i].to(columns_[i].device());
    // A larger ring has no older samples to fill its other places with.
    loaded.pushed_ = held >= options_.capacity ? pushed - held : 0;
  }
  if (!rows.empty()) {
    check(rows);
    loaded.push(rows);
  }
  loaded.drawn_ = state.get<std::int64_t>("drawn");
  *this = std::move(loaded);
}

}}}  // namespace torchloop::v1::detail
#endif
