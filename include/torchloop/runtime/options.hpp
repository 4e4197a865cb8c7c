#pragma once

#include <cstdint>
#include <optional>
#include <torchloop/core/state.hpp>
#include <torchloop/device/devices.hpp>
#include <torchloop/device/precision.hpp>
#include <torchloop/distributed/group.hpp>

namespace torchloop { inline namespace v1 {

/// Options of a `Runtime`.
struct RuntimeOptions {
  /// "auto", "cpu", "cuda", "cuda:1", "mps", "xpu", a `torch::Device` or `torch::kCUDA`. One that
  /// is absent is a failure. Without an index, each process of a group takes its own.
  DeviceRequest device = "auto";
  /// One that the device lacks is a failure.
  Precision precision = Precision::fp32;
  /// Seeds LibTorch's generators. Without it they stay as they are.
  std::optional<std::uint64_t> seed{};
  /// The processes that train together: `join()` or `alone()`.
  std::optional<Group> group{};
};

/// Options of `Runtime::save`.
struct SaveOptions {
  /// From `Runtime::snapshot_weights`: weights that `Runtime::load` is to put in the models, such
  /// as those that a validation saw. The models' own are saved too, and training goes on from
  /// those.
  State weights{};
};

}}  // namespace torchloop::v1
