#pragma once

#include <algorithm>
#include <cstdint>
#include <map>

namespace torchloop { inline namespace v1 { namespace detail {

/// Hands out places in one piece of memory, and uses those that were given back again.
class Space {
 public:
  std::int64_t take(std::int64_t length) {
    std::int64_t start = 0;
    for (const auto& [used, end] : taken_) {
      if (used - start >= length) break;
      start = end;
    }
    taken_[start] = start + length;
    size_ = std::max(size_, start + length);
    return start;
  }

  void give_back(std::int64_t start) { taken_.erase(start); }

  /// The length that the memory must have.
  std::int64_t size() const { return size_; }

 private:
  /// From each start to its end.
  std::map<std::int64_t, std::int64_t> taken_;
  std::int64_t size_ = 0;
};

}}}  // namespace torchloop::v1::detail
