#pragma once

#include <c10/core/Stream.h>

#include <functional>
#include <memory>

namespace torchloop { inline namespace v1 { namespace detail {

/// Device work that was recorded once. A replay reads and writes the same addresses.
class DeviceGraph {
 public:
  virtual ~DeviceGraph() = default;
  virtual void replay() = 0;
};

/// Records the work sent to one device, on a stream that nothing else uses.
///
/// Its graphs share that stream's workspace for matrix products, which LibTorch frees with any one
/// of them, and with a capture that fails. So once one is gone, none of the others may be replayed.
class Capturer {
 public:
  virtual ~Capturer() = default;
  virtual c10::Stream stream() const = 0;
  /// For graphs that live and end apart from this one's.
  virtual std::shared_ptr<Capturer> another() const = 0;
  /// Runs `work` for real, where it will later be recorded, so that lazy set-up happens now.
  virtual void warm_up(const std::function<void()>& work) = 0;
  /// Records `work` without running it. The graph shares its memory with `sibling`, if that is not
  /// null. The results of either then last only until the other is replayed.
  virtual std::unique_ptr<DeviceGraph> capture(const std::function<void()>& work,
                                               DeviceGraph* sibling) = 0;
};

/// Gives a device's capturer, or null where the device cannot capture.
using FindCapturer = std::function<std::shared_ptr<Capturer>(c10::Device)>;

}}}  // namespace torchloop::v1::detail
