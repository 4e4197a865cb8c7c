#pragma once

#include <c10/util/StringUtil.h>

#include <stdexcept>
#include <torchloop/core/text.hpp>

namespace torchloop { inline namespace v1 {

/// A fault that torchloop detected. What LibTorch or user code throws passes unchanged.
class Failure : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

namespace detail {

template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(const Parts&... parts) {
  throw Failure(text_of(parts...));
}

template <class... Parts>
void require(bool condition, const Parts&... parts) {
  if (!condition) [[unlikely]] {
    fail(parts...);
  }
}

}  // namespace detail

}}  // namespace torchloop::v1
