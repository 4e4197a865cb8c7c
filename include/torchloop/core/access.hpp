#pragma once

#include <utility>

namespace torchloop { inline namespace v1 { namespace detail {

/// Lets one part of the library reach the state behind another's handle.
struct Access {
  template <class Handle>
  static auto& state(Handle& handle) {
    return handle.state_;
  }

  template <class Handle, class... Arguments>
  static Handle make(Arguments&&... arguments) {
    return Handle(std::forward<Arguments>(arguments)...);
  }
};

}}}  // namespace torchloop::v1::detail
