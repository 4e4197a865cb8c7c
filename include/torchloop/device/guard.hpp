#pragma once

#include <c10/core/DeviceGuard.h>

#include <optional>
#include <torchloop/core/batch_operations.hpp>
#include <torchloop/device/devices.hpp>
#include <torchloop/device/placement.hpp>
#include <tuple>

namespace torchloop { inline namespace v1 {

/// For one scope, makes a device current and moves modules, optimizers and batches to it, with
/// their gradients and state. The objects must outlive the guard.
template <Placeable... Ts>
class [[nodiscard]] DeviceGuard {
 public:
  /// Moves the objects. If that throws, none has moved.
  explicit DeviceGuard(const DeviceRequest& device, Ts&... objects)
      : device_(detail::choose_device(device)), objects_(objects...), current_(device_) {
    const auto list = movables();
    // A parameter is listed before what it owns.
    for (const auto& movable : list) homes_.try_emplace(movable.owner, movable.tensor.device());
    if (!list.empty()) first_home_ = list.front().tensor.device();
    detail::move_tensors(list, [&](const detail::Movable&) { return device_; });
    after_move();
  }

  ~DeviceGuard() {
    try {
      restore();
    } catch (...) {
      release();  // the objects stay whole, on the guard's device
    }
  }

  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;

  /// The device that it chose.
  torch::Device device() const { return device_; }

  /// A copy of `batch` on the device.
  template <BatchLike B>
  B operator()(B batch) const {
    return detail::map_tensors(std::move(batch),
                               [&](const torch::Tensor& tensor) { return tensor.to(device_); });
  }

  /// Puts all back now. If that throws, nothing has moved and it can be called again.
  void restore() {
    if (moved_) {
      detail::move_tensors(movables(), [&](const detail::Movable& movable) {
        const auto home = homes_.find(movable.owner);
        return home == homes_.end() ? first_home_ : home->second;
      });
      moved_ = false;
      after_move();
    }
    current_.reset();
  }

  /// Leaves the objects on the device. The current device still goes back when the scope ends.
  void release() noexcept { moved_ = false; }

 private:
  std::vector<detail::Movable> movables() const {
    std::vector<detail::Movable> list;
    std::apply([&](auto&... objects) { (detail::list_movables(objects, list), ...); }, objects_);
    return list;
  }

  void after_move() const {
    std::apply([](auto&... objects) { (detail::after_move(objects), ...); }, objects_);
  }

  torch::Device device_;
  std::tuple<Ts&...> objects_;
  std::optional<c10::DeviceGuard> current_;
  std::unordered_map<const void*, torch::Device> homes_;
  torch::Device first_home_ = torch::kCPU;
  bool moved_ = true;
};

}}  // namespace torchloop::v1
