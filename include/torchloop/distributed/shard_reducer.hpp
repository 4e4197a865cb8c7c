#pragma once

#include <deque>
#include <functional>
#include <torchloop/distributed/gradient_reducer.hpp>
#include <torchloop/distributed/sharding.hpp>

namespace torchloop { inline namespace v1 { namespace detail {

/// Gives each process the sums of only those gradients that it applies, and spreads the weights
/// that it has updated.
///
/// A bucket of split parameters has a row for each process, and is reduce-scattered. One of whole
/// parameters is reduced to their owner. Only a few buckets have memory at a time.
class ShardReducer final : public GradientReducer {
 public:
  /// This process's part of a parameter, with its gradient.
  struct Part {
    torch::Tensor parameter, weight;
  };

  ShardReducer(Collectives collectives, std::function<Shardings()> shardings)
      : GradientReducer(std::move(collectives)), make_shardings_(std::move(shardings)) {}

  /// They are those of `parts`, and one zero, which gives every process some to clip.
  Tensors hand_back(const Number& factor) override {
    for (const auto& bucket : buckets_) scale({bucket.sums}, factor);
    Tensors gradients, used;
    for (std::size_t i = 0; i < slots_.size(); ++i) {
      const auto& slot = slots_[i];
      if (!slot.used) continue;
      used.push_back(slot.parameter);
      const auto weight =
          shardings_[i].part_of(slot.parameter.variable_data(), collectives_.rank());
      if (!weight.defined()) continue;
      gradients.push_back(
          weight.mutable_grad() =
              view_like(weight, buckets_[slot.bucket].sums, slot.offset).to(weight.scalar_type()));
      parts_.push_back({slot.parameter, weight});
    }
    if (!used.empty())
      gradients.push_back(at::zeros({1}, used.front().options().dtype(arithmetic_type_of(used))));
    return gradients;
  }

  const std::vector<Part>& parts() const { return parts_; }

  /// After the parts have been updated: gives every process all of each parameter that was used.
  void gather_weights() {
    reset();
    std::deque<Communicator::Wait> under_way;
    for (std::size_t number = 0; number < buckets_.size(); ++number) {
      if (std::ranges::none_of(buckets_[number].slots,
                               [&](std::size_t i) { return slots_[i].used; }))
        continue;
      under_way.push_back(start_gathering(number));
      for (; under_way.size() > most_under_way; under_way.pop_front()) under_way.front()();
    }
    for (const auto& wait : under_way) wait();
    for (const auto& slot : slots_) {
      if (slot.used) slot.parameter.unsafeGetTensorImpl()->bump_version();
    }
  }

  void reset() override {
    GradientReducer::reset();
    parts_.clear();
    for (auto& bucket : buckets_) bucket.sums.reset();
    for (auto& shape : shapes_) shape.values.reset();
  }

 private:
  static constexpr std::size_t most_under_way = 2;
  /// From this size on, a message of its own costs a parameter less than two copies.
  static constexpr std::size_t in_place_bytes = std::size_t{1} << 20U;

  struct Shape {
    /// Its one row's process, or none where each has a row.
    std::optional<std::int64_t> owner;
    torch::TensorOptions options;
    /// Whether it is one parameter, whose own memory has the rows.
    bool in_place;
    std::int64_t width = 0;
    /// The gradients, from the first one's arrival until they have been sent.
    torch::Tensor values{};
  };

  void lay_out() override {
    const auto all = make_shardings_();
    shardings_.clear();
    for (const auto& slot : slots_) shardings_.push_back(all.of(slot.parameter));
    shapes_.clear();
    for (auto index = slots_.size(); index-- > 0;) place(index);
    sort_by_completion();
  }

  /// A bucket that collects small parameters from all over the model must not hold up the others.
  void sort_by_completion() {
    std::vector<Bucket> buckets;
    std::vector<Shape> shapes;
    for (auto index = slots_.size(); index-- > 0;) {
      const auto number = slots_[index].bucket;
      if (buckets_[number].slots.back() != index) continue;
      for (const auto member : buckets_[number].slots) slots_[member].bucket = buckets.size();
      buckets.push_back(buckets_[number]);
      shapes.push_back(shapes_[number]);
    }
    buckets_ = std::move(buckets);
    shapes_ = std::move(shapes);
  }

  void place(std::size_t index) {
    auto& slot = slots_[index];
    const auto& parameter = slot.parameter;
    const auto [share, owner] = shardings_[index];
    const Shape wanted{
        share == 0 ? std::optional(owner) : std::nullopt, parameter.options(),
        share * collectives_.size() == parameter.numel() && parameter.nbytes() >= in_place_bytes};
    const auto fits = std::ranges::find_if(shapes_, [&](const Shape& shape) {
      return !wanted.in_place && !shape.in_place && shape.owner == wanted.owner &&
             shape.options.dtype() == parameter.dtype() &&
             shape.options.device() == parameter.device() &&
             rows_of(shape) * shape.width * parameter.element_size() < bucket_bytes;
    });
    slot.bucket = static_cast<std::size_t>(fits - shapes_.begin());
    if (fits == shapes_.end()) {
      shapes_.push_back(wanted);
      buckets_.emplace_back();
    }
    buckets_[slot.bucket].slots.push_back(index);
    auto& width = shapes_[slot.bucket].width;
    slot.offset =
        std::exchange(width, width + (share == 0 ? (parameter.numel() / 16 + 1) * 16 : share));
  }

  std::int64_t rows_of(const Shape& shape) const { return shape.owner ? 1 : collectives_.size(); }

  /// Calls `visit(place in the bucket, place in the tensor)`. The tensor is laid out as the
  /// parameter.
  template <class Visit>
  void pair_up(const Slot& slot, const torch::Tensor& bucket, const torch::Tensor& tensor,
               const Visit& visit) const {
    const auto share = shardings_[static_cast<std::size_t>(&slot - slots_.data())].share;
    if (share == 0) return visit(view_like(slot.parameter, bucket[0], slot.offset), tensor);
    const auto full = tensor.numel() / share, rest = tensor.numel() % share;
    const auto columns = bucket.narrow(1, slot.offset, share);
    if (full > 0) visit(columns.narrow(0, 0, full), tensor.as_strided({full, share}, {share, 1}));
    if (rest > 0)
      visit(columns[full].narrow(0, 0, rest),
            tensor.as_strided({rest}, {1}, tensor.storage_offset() + full * share));
  }

  void fill(const Slot& slot, const torch::Tensor& given, double factor) override {
    auto& shape = shapes_[slot.bucket];
    const auto options = sent_as(slot.parameter);
    auto gradient = given;
    if (gradient.defined() && !shape.owner &&
        (gradient.strides() != slot.parameter.strides() || gradient.dtype() != options.dtype()))
      gradient = at::empty_like(slot.parameter, options).copy_(gradient);
    if (shape.in_place && gradient.defined()) {
      scale({gradient}, factor);
      shape.values = gradient.as_strided({rows_of(shape), shape.width}, {shape.width, 1});
      return;
    }
    if (!shape.values.defined()) shape.values = at::zeros({rows_of(shape), shape.width}, options);
    if (gradient.defined())
      pair_up(slot, shape.values, gradient,
              [&](const auto& place, const auto& part) { write_scaled(place, part, factor); });
  }

  void send(std::size_t number) override {
    if (number >= most_under_way) wait_for(buckets_[number - most_under_way]);
    auto& bucket = buckets_[number];
    const auto& owner = shapes_[number].owner;
    const auto values = std::exchange(shapes_[number].values, {});
    bucket.sums = owner == collectives_.rank()
                      ? values[0]
                      : at::empty({owner ? 0 : values.size(1)}, values.options());
    bucket.wait = owner ? collectives_.communicator().reduce(as_real(values), *owner)
                        : collectives_.communicator().reduce_scatter(bucket.sums, values);
  }

  Communicator::Wait start_gathering(std::size_t number) const {
    const auto& shape = shapes_[number];
    const auto own_row = shape.owner ? 0 : collectives_.rank();
    const auto values =
        shape.in_place
            ? slots_[buckets_[number].slots.front()].parameter.variable_data().as_strided(
                  {rows_of(shape), shape.width}, {shape.width, 1})
            : at::empty({rows_of(shape), shape.width}, shape.options);
    const auto indices = shape.in_place ? std::vector<std::size_t>() : buckets_[number].slots;
    for (const auto index : indices) {
      const auto weight =
          shardings_[index].part_of(slots_[index].parameter.variable_data(), collectives_.rank());
      if (weight.defined()) view_like(weight, values[own_row], slots_[index].offset).copy_(weight);
    }
    // The transports know no 16-bit floats, and only move these.
    const auto sent = as_real(values).view(torch::kByte);
    return [this, values, indices,
            wait = shape.owner ? collectives_.communicator().broadcast(sent, *shape.owner)
                               : collectives_.communicator().all_gather(sent, sent[own_row])] {
      wait();
      for (const auto index : indices) {
        const auto& slot = slots_[index];
        if (slot.used)
          pair_up(slot, values, slot.parameter.variable_data(),
                  [](const auto& place, const auto& part) { part.copy_(place); });
      }
    };
  }

  std::function<Shardings()> make_shardings_;
  /// For each slot, and for each bucket.
  std::vector<Sharding> shardings_;
  std::vector<Shape> shapes_;
  std::vector<Part> parts_;
};

}}}  // namespace torchloop::v1::detail
