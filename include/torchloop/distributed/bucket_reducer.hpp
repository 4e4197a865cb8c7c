#pragma once

#include <cstdint>
#include <torchloop/core/scaling.hpp>
#include <torchloop/distributed/collectives.hpp>
#include <torchloop/distributed/gradient_reducer.hpp>
#include <vector>

namespace torchloop { inline namespace v1 { namespace detail {

/// All-reduces the gradients in flat buckets, each of which can leave while the backward pass still
/// runs. Every process sends the same buckets in the same order, whichever parameters it used.
class BucketReducer final : public GradientReducer {
 public:
  explicit BucketReducer(Collectives collectives) : collectives_(std::move(collectives)) {}

  bool set_parameters(const Tensors& parameters) override {
    const auto same = [](const torch::Tensor& parameter, const Slot& slot) {
      return parameter.is_same(slot.parameter) && parameter.device() == slot.view.device() &&
             parameter.sizes() == slot.view.sizes() &&
             sent_as(parameter) == slot.view.scalar_type();
    };
    if (std::ranges::equal(parameters, slots_, same)) return false;
    slots_.assign(parameters.size(), {});
    buckets_.clear();
    // Backwards, which is about the order in which gradients arrive.
    for (auto end = parameters.size(); end > 0;) end = add_bucket(parameters, end);
    return true;
  }

  void on_gradient(std::size_t index, const torch::Tensor& gradient, double factor) override {
    auto& slot = slots_[index];
    if (slot.filled) return;
    fill(slot, gradient, factor);
    if (slot.parameter.grad().defined()) slot.view.add_(slot.parameter.grad(), factor);
    while (sent_ < buckets_.size() && buckets_[sent_].filled == buckets_[sent_].slots.size()) {
      send_next();
    }
  }

  void start(double factor) override {
    if (sent_ == buckets_.size() && taken_) return;
    while (sent_ < buckets_.size()) {
      for (const auto index : buckets_[sent_].slots) {
        auto& slot = slots_[index];
        if (slot.filled) continue;
        if (slot.parameter.grad().defined()) fill(slot, slot.parameter.grad(), factor);
        else slot.view.zero_();
      }
      send_next();
    }
    for (const auto& slot : slots_) slot.parameter.mutable_grad().reset();
    taken_ = true;
  }

  bool started() const override { return taken_; }

  std::vector<double> finish(double factor, const std::vector<double>& numbers) override {
    start(factor);
    auto control = numbers;
    bool late = false;  // another backward pass ran after the buckets had left
    for (const auto& slot : slots_) {
      late = late || slot.parameter.grad().defined();
      control.push_back(slot.filled || slot.parameter.grad().defined());
    }
    control.push_back(late ? 1 : 0);
    control = collectives_.all_reduce(std::move(control));
    wait();
    if (control.back() > 0) add_late(factor);
    for (std::size_t i = 0; i < slots_.size(); ++i)
      slots_[i].used = control[numbers.size() + i] > 0;
    control.resize(numbers.size());
    return control;
  }

  void hand_back(const Number& factor) override {
    for (const auto& bucket : buckets_) scale({bucket.flat}, factor);
    for (const auto& slot : slots_) {
      if (slot.used) slot.parameter.mutable_grad() = slot.view.to(slot.parameter.scalar_type());
    }
  }

  void abandon() override {
    for (auto& bucket : buckets_) {
      bucket.wait = nullptr;
      bucket.filled = 0;
    }
    for (auto& slot : slots_) slot.filled = false;
    sent_ = 0;
    taken_ = false;
  }

 private:
  static constexpr std::int64_t bucket_bytes = std::int64_t{8} << 20;

  struct Slot {
    torch::Tensor parameter;
    torch::Tensor view;
    std::size_t bucket = 0;
    bool filled = false;
    /// By any process, in the update that was finished last.
    bool used = false;
  };

  struct Bucket {
    torch::Tensor flat;
    std::vector<std::size_t> slots;
    std::size_t filled = 0;
    Communicator::Wait wait;
  };

  static torch::Dtype sent_as(const torch::Tensor& parameter) {
    return c10::promoteTypes(parameter.scalar_type(), torch::kFloat);
  }

  /// Takes parameters from below `end`, and returns where the next bucket ends.
  std::size_t add_bucket(const Tensors& parameters, std::size_t end) {
    const auto options = parameters[end - 1].options().dtype(sent_as(parameters[end - 1]));
    const auto element = static_cast<std::int64_t>(options.dtype().itemsize());
    Bucket bucket;
    std::vector<std::int64_t> offsets{0};
    for (; end > 0 && offsets.back() * element < bucket_bytes; --end) {
      const auto& parameter = parameters[end - 1];
      if (options.dtype() != sent_as(parameter) || options.device() != parameter.device()) break;
      bucket.slots.push_back(end - 1);
      offsets.push_back(offsets.back() + (parameter.numel() + 15) / 16 * 16);  // aligned
    }
    bucket.flat = at::zeros({offsets.back()}, options);
    for (std::size_t i = 0; i < bucket.slots.size(); ++i) {
      const auto& parameter = parameters[bucket.slots[i]];
      const auto strides = parameter.is_non_overlapping_and_dense()
                               ? parameter.strides().vec()
                               : parameter.contiguous().strides().vec();
      slots_[bucket.slots[i]] = {parameter,
                                 bucket.flat.as_strided(parameter.sizes(), strides, offsets[i]),
                                 buckets_.size()};
    }
    buckets_.push_back(std::move(bucket));
    return end;
  }

  void fill(Slot& slot, const torch::Tensor& gradient, double factor) {
    at::mul_out(slot.view, gradient.to_dense().to(slot.view.scalar_type()),
                at::scalar_tensor(factor, torch::kDouble));
    slot.filled = true;
    ++buckets_[slot.bucket].filled;
  }

  void send_next() {
    auto& bucket = buckets_[sent_++];
    if (bucket.flat.numel() > 0) bucket.wait = collectives_.start_all_reduce(bucket.flat);
  }

  void wait() {
    for (const auto& bucket : buckets_) {
      if (bucket.wait) bucket.wait();
    }
    abandon();
  }

  void add_late(double factor) {
    Tensors early;
    for (const auto& bucket : buckets_) early.push_back(bucket.flat.clone());
    start(factor);
    wait();
    for (std::size_t i = 0; i < early.size(); ++i) buckets_[i].flat.add_(early[i]);
  }

  Collectives collectives_;
  std::vector<Slot> slots_;
  std::vector<Bucket> buckets_;
  std::size_t sent_ = 0;
  bool taken_ = false;
};

}}}  // namespace torchloop::v1::detail
