#pragma once



namespace torchloop::inline v1::detail {

/// Lets one part of the library reach the state behind another's handle.
struct Access {
  template <class Handle>
  static auto& state(Handle& handle) {
    return *handle.state_;
  }
};

}  // namespace torchloop::inline v1::detail
