#pragma once

#include <cstdint>
#include <torchloop/distributed/gradient_reducer.hpp>

namespace torchloop { inline namespace v1 { namespace detail {

/// All-reduces flat buckets, so that every process gets every parameter's whole gradient.
class BucketReducer final : public GradientReducer {
 public:
  explicit BucketReducer(Collectives collectives) : GradientReducer(std::move(collectives)) {}

  /// They are the parameters' own gradients.
  Tensors hand_back(const Number& factor) override {
    for (const auto& bucket : buckets_) scale({bucket.sums}, factor);
    Tensors gradients;
    for (const auto& slot : slots_) {
      if (slot.used)
        gradients.push_back(slot.parameter.mutable_grad() =
                                view_of(slot).to(slot.parameter.scalar_type()));
    }
    return gradients;
  }

 private:
  void lay_out() override {
    for (auto end = slots_.size(); end > 0;) {
      const auto options = sent_as(slots_[end - 1].parameter);
      auto& bucket = buckets_.emplace_back();
      std::int64_t length = 0;
      for (;
           end > 0 && length * static_cast<std::int64_t>(options.dtype().itemsize()) < bucket_bytes;
           --end) {
        auto& slot = slots_[end - 1];
        if (options.dtype() != sent_as(slot.parameter).dtype() ||
            options.device() != slot.parameter.device())
          break;
        bucket.slots.push_back(end - 1);
        slot.bucket = buckets_.size() - 1;
        slot.offset =
            std::exchange(length, length + (slot.parameter.numel() + 15) / 16 * 16);  // aligned
      }
      bucket.sums = at::zeros({length}, options);
    }
  }

  torch::Tensor view_of(const Slot& slot) const {
    return view_like(slot.parameter, buckets_[slot.bucket].sums, slot.offset);
  }

  void fill(const Slot& slot, const torch::Tensor& gradient, double factor) override {
    write_scaled(view_of(slot), gradient, factor);
  }

  void send(std::size_t number) override {
    auto& bucket = buckets_[number];
    if (bucket.sums.numel() > 0) bucket.wait = collectives_.start_all_reduce(bucket.sums);
  }
};

}}}  // namespace torchloop::v1::detail
