#pragma once

#include <cstdint>
#include <map>
#include <set>

namespace torchloop { inline namespace v1 { namespace detail {

inline std::int64_t round_up(std::int64_t number, std::int64_t multiple) {
  return (number + multiple - 1) / multiple * multiple;
}

/// Hands out places in one piece of memory, and uses those that were given back again.
class Space {
 public:
  /// The smallest gap that is large enough, or else a place at the end.
  std::int64_t take(std::int64_t length) {
    auto start = end_;
    if (const auto gap = by_length_.lower_bound({length, 0}); gap != by_length_.end()) {
      start = gap->second;
      if (const auto rest = close_gap(start) - length; rest > 0) open_gap(start + length, rest);
    } else {
      size_ = std::max(size_, end_ += length);
    }
    taken_[start] = length;
    return start;
  }

  void give_back(std::int64_t start) {
    auto end = start + taken_.extract(start).mapped();
    if (gaps_.contains(end)) end += close_gap(end);
    if (auto before = gaps_.lower_bound(start); before != gaps_.begin()) {
      if (--before; before->first + before->second == start) close_gap(start = before->first);
    }
    if (end == end_) end_ = start;
    else open_gap(start, end - start);
  }

  /// The length that the memory must have.
  std::int64_t size() const { return size_; }

 private:
  void open_gap(std::int64_t start, std::int64_t length) {
    by_length_.emplace(gaps_[start] = length, start);
  }

  /// Returns its length.
  std::int64_t close_gap(std::int64_t start) {
    const auto length = gaps_.extract(start).mapped();
    by_length_.erase({length, start});
    return length;
  }

  /// From each start to its length. All from `end_` on is free, and is no gap.
  std::map<std::int64_t, std::int64_t> taken_, gaps_;
  std::set<std::pair<std::int64_t, std::int64_t>> by_length_;
  std::int64_t end_ = 0, size_ = 0;
};

}}}  // namespace torchloop::v1::detail
