#pragma once

#include <torch/types.h>

#include <map>
#include <string>
#include <string_view>
#include <torchloop/core/failure.hpp>
#include <torchloop/core/thread_mode.hpp>
#include <utility>
#include <vector>

namespace torchloop { inline namespace v1 { namespace detail {

// Checks of tensors' values that make the host wait for no device.

/// A failure with `message`, unless `holds`, a tensor with no dimensions, is above 0.
struct ValueCheck {
  void read() const { require(holds.item<double>() > 0, message); }

  torch::Tensor holds;
  std::string_view message;
};

/// Reads a check on a CPU at once, and leaves one on an accelerator there until `read`.
class LateChecks {
 public:
  void add(const ValueCheck& check) {
    if (check.holds.is_cpu()) return check.read();
    const auto found = least_.find(check.message);
    if (found == least_.end()) least_.emplace(check.message, check.holds.clone());
    else found->second = at::minimum(found->second, check.holds);
  }

  /// For the moments at which the host waits for the device anyway.
  void read() {
    for (const auto& [message, least] : std::exchange(least_, {}))
      ValueCheck{least, message}.read();
  }

 private:
  std::map<std::string, torch::Tensor, std::less<>> least_;
};

/// While it lives, as it does around a step, this thread's checks go to a list.
class DeferredChecks {
 public:
  explicit DeferredChecks(std::vector<ValueCheck>& list) : outer_(std::exchange(list_, &list)) {}
  ~DeferredChecks() { list_ = outer_; }
  DeferredChecks(const DeferredChecks&) = delete;
  DeferredChecks& operator=(const DeferredChecks&) = delete;

  /// Outside any such scope it reads the check at once. The message must be a constant.
  static void add(const ValueCheck& check) {
    if (auto* mode = ThreadMode::recording()) {
      auto& action = mode->work.after.emplace_back(LateAction{"a check of values"});
      action.run = [late = ValueCheck{action.keep(check.holds), check.message}] { add(late); };
    } else if (list_ != nullptr) {
      list_->push_back(check);
    } else {
      check.read();
    }
  }

 private:
  static inline thread_local std::vector<ValueCheck>* list_ = nullptr;
  std::vector<ValueCheck>* outer_;
};

}}}  // namespace torchloop::v1::detail
