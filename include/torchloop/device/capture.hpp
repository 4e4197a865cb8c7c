#pragma once

#include <c10/core/Device.h>

#include <functional>
#include <memory>

namespace torchloop { inline namespace v1 { namespace detail {

/// Device work that was recorded once. A replay reads and writes the same addresses.
class Graph {
 public:
  virtual ~Graph() = default;
  virtual void replay() = 0;
};

/// Records the work sent to one device.
class Capturer {
 public:
  virtual ~Capturer() = default;
  /// Runs `work` for real, where it will later be recorded, so that lazy set-up happens now.
  virtual void warm_up(const std::function<void()>& work) = 0;
  /// Records `work` without running it.
  virtual std::unique_ptr<Graph> capture(const std::function<void()>& work) = 0;
};

/// Gives a device's capturer, or null where the device cannot capture.
using FindCapturer = std::function<std::shared_ptr<Capturer>(c10::Device)>;

}}}  // namespace torchloop::v1::detail
