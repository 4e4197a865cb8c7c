#pragma once

#include <torch/types.h>

#include <cstdint>
#include <limits>
#include <memory>
#include <torchloop/executors/cuda/capturer.hpp>

// An accelerator with two indices and host memory behind it, on LibTorch's PrivateUse1 device.
// It throws where an operation mixes devices, or uses another stream's tensor unsafely.

namespace simulated {

struct Counters {
  std::int64_t uploads = 0;
  /// Those of the uploads that came from pinned memory on a side stream.
  std::int64_t side_uploads = 0;
  /// A bit for each stream that those ran on.
  std::uint64_t upload_streams = 0;
  /// Each time that the host waits: a read, a copy to the host, or a synchronization.
  std::int64_t waits = 0;
  std::int64_t operations = 0;
  std::int64_t captures = 0;
  std::int64_t replays = 0;
  std::int64_t peak_bytes = 0;
  std::int64_t byte_limit = std::numeric_limits<std::int64_t>::max();
};

/// Registers the device. LibTorch allows one kind of accelerator, so not beside a real one.
bool install();

torch::Device device(int index = 0);
Counters& counters();
std::int64_t used_bytes();

/// Zeroes the counters, and lifts the memory limit when it ends.
struct Counting {
  Counting() { counters() = {}; }
  ~Counting() { counters().byte_limit = Counters().byte_limit; }
  Counting(const Counting&) = delete;
  Counting& operator=(const Counting&) = delete;
  Counters* operator->() const { return &counters(); }
};

/// Where accelerators differ. The defaults are CUDA's.
struct Traits {
  /// Some XPUs have none.
  bool doubles = true;
  /// MPS throws a plain `c10::Error`.
  bool typed_out_of_memory = true;
};

struct WithTraits {
  explicit WithTraits(const Traits& traits);
  ~WithTraits();
  WithTraits(const WithTraits&) = delete;
  WithTraits& operator=(const WithTraits&) = delete;
};

/// By default the device has fused optimizer kernels, as CUDA has.
void set_fused_kernels(bool present);

/// Records as CUDA does: nothing takes effect until a replay, which uses the same addresses and
/// numbers, and the host cannot wait for the device or upload meanwhile. A replay throws if memory
/// that it uses has been freed.
std::shared_ptr<torchloop::detail::Capturer> find_capturer(c10::Device device);
bool is_capturing();

}  // namespace simulated
