#pragma once

#include <cstdint>
#include <string>
#include <torchloop/core/number.hpp>
#include <torchloop/core/value_checks.hpp>

namespace torchloop { inline namespace v1 { namespace detail {

/// Counts the updates that `clip_norm` has left out, because a gradient was infinite or NaN. A long
/// row of them is a failure, since the run no longer trains.
class SkippedUpdates {
 public:
  explicit SkippedUpdates(const std::string& optimizer)
      : message_(text_of("clip_norm: optimizer \"", optimizer,
                         "\" had a gradient that is infinite or NaN in many updates in a row, so "
                         "it does not train. Look for NaN in the data, or for a masked "
                         "term of the loss whose gradient is NaN")) {}

  Number total() const {
    return total_on_device_.defined() ? Number(total_on_device_ + total_) : total_;
  }

  /// Where the optimizer has never taken an update, a shorter row is enough.
  void note(bool skipped, bool has_trained) {
    total_ += skipped ? 1 : 0;
    row_ = skipped ? row_ + 1 : 0;
    require(row_ < (has_trained ? longest_row : longest_first_row), message_);
  }

  /// Whether there were any since the last call. It waits for the device.
  bool take_news() {
    const double now = total().value();
    return std::exchange(reported_, now) != now;
  }

  /// Where only the accelerator knows: `skipped` is 0 or 1.
  void note(const torch::Tensor& skipped, LateChecks& checks) {
    if (!total_on_device_.defined()) total_on_device_ = row_on_device_ = at::zeros_like(skipped);
    total_on_device_ = total_on_device_ + skipped;
    row_on_device_ = at::addcmul(skipped, row_on_device_, skipped);
    checks.add({row_on_device_ < longest_row, message_});
  }

 private:
  static constexpr std::int64_t longest_row = 50, longest_first_row = 10;

  std::string message_;
  std::int64_t total_ = 0, row_ = 0;
  double reported_ = 0;
  torch::Tensor total_on_device_, row_on_device_;
};

}}}  // namespace torchloop::v1::detail
