#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <torchloop/core/scaling.hpp>
#include <torchloop/distributed/collectives.hpp>
#include <vector>

namespace torchloop { inline namespace v1 { namespace detail {

/// Sums one optimizer's gradients over all processes, once an update.
///
/// They travel in buckets, each of which can leave while the backward pass still runs. Every
/// process sends the same buckets in the same order, whichever parameters it used. A parameter's
/// gradient times `factor` is this process's weighted sum of gradients, sum(w g), and is taken from
/// the parameter as it goes into its bucket.
class GradientReducer {
 public:
  virtual ~GradientReducer() = default;

  /// Says which parameters the next update has. Returns whether they differ from the last one's.
  bool set_parameters(const Tensors& parameters) {
    if (std::ranges::equal(slots_, parameters, &Slot::is_for)) return false;
    slots_.clear();
    for (const auto& parameter : parameters)
      slots_.push_back(
          {parameter, parameter.options(), parameter.sizes().vec(), parameter.strides().vec()});
    buckets_.clear();
    lay_out();
    return true;
  }

  /// From a running backward pass, just before autograd adds to this parameter's gradient. So the
  /// one that came before is complete.
  void on_gradient(std::size_t index, double factor) {
    if (const auto complete = std::exchange(arriving_, index)) take(*complete, factor);
    while (sent_ < buckets_.size() && buckets_[sent_].taken == buckets_[sent_].slots.size())
      send(sent_++);
  }

  /// Starts to send all that has not left yet.
  void start(double factor) {
    for (; !started_ && sent_ < buckets_.size(); send(sent_++)) {
      for (const auto index : buckets_[sent_].slots) take(index, factor);
    }
    started_ = true;
  }

  bool started() const { return started_; }
  /// Whether this process has had a gradient for the parameter in this update.
  bool has_gradient(std::size_t index) const {
    return slots_[index].had_gradient || slots_[index].parameter.grad().defined();
  }

  /// After `start`: what the processes must sum up for `finish`.
  void append_flags(std::vector<double>& numbers) const {
    for (std::size_t i = 0; i < slots_.size(); ++i) numbers.push_back(has_gradient(i) ? 1 : 0);
    // Another backward pass may have run after the buckets had left.
    numbers.push_back(std::ranges::any_of(
                          slots_, [](const Slot& slot) { return slot.parameter.grad().defined(); })
                          ? 1
                          : 0);
  }

  /// Waits for the gradients' sums.
  void finish(double factor, std::span<const double> flags) {
    wait();
    if (flags[slots_.size()] > 0) add_late(factor);
    for (std::size_t i = 0; i < slots_.size(); ++i) slots_[i].used = flags[i] > 0;
  }

  /// After `finish`: sum(w g) times `factor`, as the gradients that this process is to apply. There
  /// are none only if no process had any.
  virtual Tensors hand_back(const Number& factor) = 0;

  /// Ends an update, finished or not.
  virtual void reset() { rewind(); }

 protected:
  static constexpr std::int64_t bucket_bytes = std::int64_t{8} << 20;

  struct Slot {
    bool is_for(const torch::Tensor& tensor) const {
      return tensor.is_same(parameter) && tensor.options().type_equal(options) &&
             tensor.device() == options.device() && tensor.sizes() == sizes &&
             tensor.strides() == strides;
    }

    torch::Tensor parameter;
    /// The parameter's, when the buckets were laid out.
    torch::TensorOptions options;
    std::vector<std::int64_t> sizes, strides;
    std::size_t bucket = 0;
    std::int64_t offset = 0;
    bool taken = false, had_gradient = false;
    /// By any process, in the update that was finished last.
    bool used = false;
  };

  struct Bucket {
    std::vector<std::size_t> slots{};
    /// Where its sums arrive.
    torch::Tensor sums{};
    std::size_t taken = 0;
    Communicator::Wait wait{};
  };

  explicit GradientReducer(Collectives collectives) : collectives_(std::move(collectives)) {}

  static torch::TensorOptions sent_as(const torch::Tensor& parameter) {
    return parameter.options().dtype(c10::promoteTypes(parameter.scalar_type(), torch::kFloat));
  }

  /// The part of `flat` from `offset` on, laid out as the parameter is, unless that has gaps.
  static torch::Tensor view_like(const torch::Tensor& parameter, const torch::Tensor& flat,
                                 std::int64_t offset) {
    if (!parameter.is_non_overlapping_and_dense())
      return flat.narrow(0, offset, parameter.numel()).view(parameter.sizes());
    return flat.as_strided(parameter.sizes(), parameter.strides(), flat.storage_offset() + offset);
  }

  /// An undefined gradient counts as zeros.
  static void write_scaled(torch::Tensor place, const torch::Tensor& gradient, double factor) {
    if (!gradient.defined()) place.zero_();
    else
      at::mul_out(place, gradient.to(place.scalar_type()),
                  at::scalar_tensor(factor, torch::kDouble));
  }

  /// Makes the buckets, in the order in which they leave: from the last parameter to the first, as
  /// gradients arrive.
  virtual void lay_out() = 0;
  /// May work in the gradient's memory.
  virtual void fill(const Slot& slot, const torch::Tensor& gradient, double factor) = 0;
  virtual void send(std::size_t bucket) = 0;

  static void wait_for(Bucket& bucket) {
    if (const auto wait = std::exchange(bucket.wait, nullptr)) wait();
  }

  // NOLINTBEGIN(misc-non-private-member-variables-in-classes)
  Collectives collectives_;
  std::vector<Slot> slots_;
  std::vector<Bucket> buckets_;
  // NOLINTEND(misc-non-private-member-variables-in-classes)

 private:
  void take(std::size_t index, double factor) {
    auto& slot = slots_[index];
    if (std::exchange(slot.taken, true)) return;
    const auto gradient = std::exchange(slot.parameter.mutable_grad(), {});
    slot.had_gradient = gradient.defined();
    fill(slot, gradient.defined() ? plain_gradient(gradient) : gradient, factor);
    ++buckets_[slot.bucket].taken;
  }

  void wait() {
    std::ranges::for_each(buckets_, wait_for);
    rewind();
  }

  void rewind() {
    for (auto& bucket : buckets_) {
      bucket.wait = nullptr;
      bucket.taken = 0;
    }
    for (auto& slot : slots_) slot.taken = slot.had_gradient = false;
    arriving_.reset();
    sent_ = 0;
    started_ = false;
  }

  void add_late(double factor) {
    Tensors early;
    for (const auto& bucket : buckets_) early.push_back(bucket.sums.clone());
    start(factor);
    wait();
    for (std::size_t i = 0; i < early.size(); ++i) buckets_[i].sums.add_(early[i]);
  }

  std::optional<std::size_t> arriving_;
  std::size_t sent_ = 0;
  bool started_ = false;
};

}}}  // namespace torchloop::v1::detail
