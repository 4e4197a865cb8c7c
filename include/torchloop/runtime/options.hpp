#pragma once

#include <cstdint>
#include <functional>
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
  /// Seeds LibTorch's generators. Without it they stay as they are. They are the whole process's,
  /// so a seed is a failure while another thread has a runtime with one.
  std::optional<std::uint64_t> seed{};
  /// The processes that train together: `join()` or `alone()`.
  std::optional<Group> group{};
  /// Has each process keep and update only its share of every optimizer's state. Checkpoints then
  /// have a part for each process.
  bool shard_optimizers = false;
  /// Has LibTorch use only deterministic kernels, in the whole process and from now on. CUDA needs
  /// that to give the same bits in each run. It is slower, and an operation that has none throws.
  bool deterministic = false;
};

/// Options of `Runtime::save`.
struct SaveOptions {
  /// From `Runtime::snapshot_weights`: weights that `Runtime::load` is to put in the models, such
  /// as those that a validation saw. The models' own are saved too, and training goes on from
  /// those.
  State weights{};
  /// Returns once the state is copied to the host, and writes it on another thread. A write that
  /// fails throws from the next `save`, `load` or `wait_for_saves`, or at the end of `fit`.
  bool background = false;
  /// Run on rank 0 just before the file is written, and once it has its name. In the background
  /// they run on that thread, and must not use the runtime.
  std::function<void()> before_write{}, after_write{};
};

}}  // namespace torchloop::v1
