#pragma once

#include <c10/util/FunctionRef.h>

#include <cstdint>
#include <memory>
#include <torchloop/core/batch.hpp>

namespace torchloop { inline namespace v1 { namespace detail {

/// What one process knows of a batch besides its tensors.
struct BatchInfo {
  /// This process's samples. With 0 the batch is a filler: it only keeps a process that has no
  /// samples in step with the others, and its rows do not count.
  std::int64_t samples = 0;
  /// The samples of the whole batch, where it was split among the processes.
  std::int64_t group_samples = 0;
  /// Whether it is known to end the epoch. A plain range cannot tell.
  bool last = false;
  /// Whether any process has exactly one sample of it.
  bool has_share_of_one = false;
  /// Whether any process lacks even a filler, and so does not run the step.
  bool some_have_none = false;
  /// Where each process brings its own batch: this one's samples over the mean of all.
  double relative_size = 1;
  /// For such batches: 0 where they have one size, and otherwise a number that stands for the
  /// proportions of their sizes. It is the same on all processes.
  std::int64_t proportions = 0;
  /// Whether its tensors may be the user's data, which the step must not write to.
  bool is_lent = false;
};

/// A batch of any type, so that uploading and the loop need not be templates. Copies share it.
class AnyBatch {
 public:
  using Visitor = c10::function_ref<void(torch::Tensor&)>;

  /// No batch: the filler of a process that has never had one to repeat.
  AnyBatch() = default;

  template <BatchLike B>
  AnyBatch(B batch, const BatchInfo& given)
      : info(given),
        value_(std::make_shared<B>(std::move(batch))),
        visit_([](void* value, Visitor visitor) {
          for_each_tensor(*static_cast<B*>(value), visitor);
        }),
        copy_([](const void* value) -> std::shared_ptr<void> {
          if constexpr (std::copy_constructible<B>)
            return std::make_shared<B>(*static_cast<const B*>(value));
          else return nullptr;
        }) {}

  bool empty() const { return value_ == nullptr; }

  /// `B` must be the type that it was made of.
  template <class B>
  B& as() const {
    return *static_cast<B*>(value_.get());
  }

  /// Calls `visitor` on each defined tensor, which it may replace.
  void visit(Visitor visitor) const { visit_(value_.get(), visitor); }

  /// The same tensors in a batch of its own.
  AnyBatch copy() const {
    auto other = *this;
    other.value_ = empty() ? nullptr : copy_(value_.get());
    return other;
  }

  /// The same values in memory of their own.
  AnyBatch clone() const {
    auto other = copy();
    if (!other.empty()) other.visit([](torch::Tensor& tensor) { tensor = tensor.clone(); });
    return other;
  }

  BatchInfo info{};

 private:
  std::shared_ptr<void> value_;
  void (*visit_)(void*, Visitor) = nullptr;
  std::shared_ptr<void> (*copy_)(const void*) = nullptr;
};

}}}  // namespace torchloop::v1::detail
