#pragma once

#include <torch/types.h>

#include <map>
#include <set>
#include <string>
#include <string_view>

namespace torchloop { inline namespace v1 { namespace detail {

/// Warnings that are given once each, some of them on a condition that an accelerator computes.
class LateWarnings {
 public:
  bool given(std::string_view message) const { return given_.contains(message); }

  void give(std::string_view message) {
    if (!given_.emplace(message).second) return;
    TORCH_WARN(message);
  }

  /// Warns if `condition`, a tensor with no dimensions, is not 0. One on an accelerator is left
  /// there until `read_conditions`, so that the host does not wait.
  void give_if(const torch::Tensor& condition, std::string_view message) {
    if (given(message)) return;
    if (condition.is_cpu()) {
      if (condition.item<double>() != 0) give(message);
      return;
    }
    const auto [sum, first] = unread_.try_emplace(std::string(message));
    sum->second = first ? condition.clone() : sum->second + condition;
  }

  /// For the moments at which the host waits for the device anyway.
  void read_conditions() {
    for (const auto& [message, condition] : std::exchange(unread_, {}))
      give_if(condition.cpu(), message);
  }

 private:
  std::set<std::string, std::less<>> given_;
  std::map<std::string, torch::Tensor> unread_;
};

}}}  // namespace torchloop::v1::detail
