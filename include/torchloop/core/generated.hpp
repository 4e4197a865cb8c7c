#pragma once

#include <cstddef>
#include <functional>
#include <iterator>
#include <memory>
#include <optional>
#include <torchloop/core/failure.hpp>
#include <utility>

namespace torchloop { inline namespace v1 { namespace detail {

/// One pass over some data: each call gives the next item, and nothing after the last.
template <class T>
using Next = std::function<std::optional<T>()>;

/// The iterator owns its pass, so leaving a loop early ends the work behind it.
template <class T>
class PassIterator {
 public:
  using value_type = T;
  using difference_type = std::ptrdiff_t;

  explicit PassIterator(Next<T> next) : pass_(std::make_shared<Pass>(Pass{std::move(next), {}})) {
    ++*this;
  }

  T& operator*() const {
    auto& current = pass_->current;
    if (!current) fail("there is no batch after the last");
    return *current;
  }
  T* operator->() const { return &**this; }
  PassIterator& operator++() {
    pass_->current.reset();  // so that two batches need not fit at once
    pass_->current = pass_->next();
    return *this;
  }
  void operator++(int) { ++*this; }
  bool operator==(std::default_sentinel_t) const { return !pass_->current; }

 private:
  struct Pass {
    Next<T> next;
    std::optional<T> current;
  };
  std::shared_ptr<Pass> pass_;
};

/// A range whose every `begin()` starts a pass.
template <class T>
class Generated {
 public:
  explicit Generated(std::function<Next<T>()> start) : start_(std::move(start)) {}
  PassIterator<T> begin() const { return PassIterator<T>(start_()); }
  std::default_sentinel_t end() const { return {}; }

 private:
  std::function<Next<T>()> start_;
};

}}}  // namespace torchloop::v1::detail
