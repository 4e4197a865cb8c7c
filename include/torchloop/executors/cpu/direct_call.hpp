#pragma once

#include <functional>
#include <optional>
#include <torchloop/compile/trace.hpp>

namespace torchloop { inline namespace v1 { namespace detail {

/// Work on a plan's buffers, given the address of each.
using DirectCall = std::function<void(void* const* bases)>;

template <class T = float>
T* first_of(const View& view, void* const* bases) {
  return static_cast<T*>(bases[view.buffer]) + view.offset;
}

/// Null for no view.
template <class T = float>
T* first_of(const std::optional<View>& view, void* const* bases) {
  return view ? first_of<T>(*view, bases) : nullptr;
}

}}}  // namespace torchloop::v1::detail
