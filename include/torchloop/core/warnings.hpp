#pragma once

#include <c10/util/Exception.h>

#include <set>
#include <string>
#include <string_view>

namespace torchloop { inline namespace v1 { namespace detail {

/// Gives each warning once. A warning is about speed or the surroundings, and never about a result;
/// docs/limits.md lists them all.
class Warnings {
 public:
  void give(std::string_view message) {
    if (!given_.emplace(message).second) return;
    TORCH_WARN(message);
  }

 private:
  std::set<std::string, std::less<>> given_;
};

}}}  // namespace torchloop::v1::detail
