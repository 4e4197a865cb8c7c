#pragma once

#include <torch/types.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <torchloop/core/access.hpp>
#include <torchloop/distributed/communicator.hpp>
#include <torchloop/distributed/launcher.hpp>

namespace torchloop { inline namespace v1 {

namespace detail {

struct GroupState {
  Place place{};
  /// Called with the runtime's device, which decides the transport. Empty for a group of one.
  std::function<std::shared_ptr<Communicator>(torch::Device)> connect{};
};

}  // namespace detail

/// The processes that train one model together. Made by `join` or `alone`.
class Group {
 public:
  /// This process's number, from 0.
  std::int64_t rank() const { return state_.place.rank; }
  /// The number of processes.
  std::int64_t size() const { return state_.place.size; }

 private:
  friend detail::Access;
  explicit Group(detail::GroupState state) : state_(std::move(state)) {}
  detail::GroupState state_;
};

/// A group of one, for a process that a launcher started among others and that trains by itself.
inline Group alone() { return detail::Access::make<Group>(detail::GroupState{}); }

}}  // namespace torchloop::v1
