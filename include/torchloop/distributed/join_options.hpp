#pragma once

#include <chrono>

namespace torchloop { inline namespace v1 {

/// Options of `join`.
struct JoinOptions {
  /// The longest that a process waits for the others, after which it fails; under NCCL it is ended.
  /// It must cover the slowest thing that one process does alone, such as writing a checkpoint, or
  /// going on after the others have ended.
  std::chrono::duration<double> timeout = std::chrono::minutes(10);
};

}}  // namespace torchloop::v1
