#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/alloc_cpu.h>
#include <torch/version.h>

#include <array>
#include <functional>
#include <map>
#include <mutex>
#include <set>

#include "tests/support/simulated.hpp"

// The simulated device's memory, streams and generators.

namespace simulated::hardware {

inline constexpr auto type = c10::DeviceType::PrivateUse1;

/// As on CUDA: stream 0 is the default one, and the next 32 are handed out in rotation. Those above
/// belong to recorders.
inline constexpr c10::StreamId pooled_streams = 32;
inline bool is_pooled(c10::StreamId stream) { return stream >= 1 && stream <= pooled_streams; }

/// The memory of graphs. What a recording frees stays here, since each replay writes to it, and
/// a later recording into the same pool may get it.
struct GraphPool {
  ~GraphPool();

  /// An idle block, whose size it leaves in `bytes`, or null. Blocks are not split, so one that is
  /// much too large is left.
  void* reuse(std::size_t& bytes) {
    const auto block = idle.lower_bound(bytes);
    if (block == idle.end() || block->first > 2 * bytes) return nullptr;
    bytes = block->first;
    return idle.extract(block).mapped();
  }

  std::multimap<std::size_t, void*> idle;
};

struct Block {
  std::size_t bytes = 0;
  c10::StreamId stream = 0;
  std::int64_t born = 0;
  std::shared_ptr<GraphPool> pool{};
  bool recorded = false;
};

struct Recording {
  c10::StreamId stream = 0;
  std::shared_ptr<GraphPool> pool{};
  std::vector<std::function<void()>> operations{};
  /// What a replay needs and does not own: blocks by their birth, and its stream's workspace.
  std::map<void*, std::int64_t> borrowed{};
  std::int64_t workspace = 0;
};

struct Machine {
  std::recursive_mutex mutex;
  std::map<void*, Block> blocks;
  std::set<const void*> pinned;
  std::int64_t used = 0;
  std::int64_t clock = 0;
  /// Until when other streams have waited for the pooled ones.
  std::int64_t waited = 0;
  c10::StreamId streams_given = 0;
  /// When each stream's matrix products got their workspace.
  std::map<c10::StreamId, std::int64_t> workspaces;
  /// The convolutions for which a kernel has been searched.
  std::set<std::string> searched;
  Counters counters;
  Traits traits;
  Recording* capturing = nullptr;
};

inline Machine& machine() {
  static auto* const instance = new Machine;  // tensors may outlive any static
  return *instance;
}

inline GraphPool::~GraphPool() {
  for (const auto& [bytes, data] : idle) {
    machine().used -= static_cast<std::int64_t>(bytes);
    c10::free_cpu(data);
  }
}

inline thread_local c10::DeviceIndex current_device = 0;
inline thread_local c10::StreamId current_stream = 0;

inline void host_waits() {
  TORCH_CHECK(machine().capturing == nullptr, "the host waited for the device during a capture");
  ++machine().counters.waits;
}

struct Memory final : c10::Allocator {
  c10::DataPtr allocate(std::size_t bytes) override {
    auto& state = machine();
    const std::scoped_lock lock(state.mutex);
    const auto pool = state.capturing != nullptr ? state.capturing->pool : nullptr;
    void* data = pool ? pool->reuse(bytes) : nullptr;
    if (data == nullptr) data = take(bytes);
    state.blocks[data] = {bytes, current_stream, ++state.clock, pool};
    return {data, data, &release, c10::Device(type, current_device)};
  }

  static void* take(std::size_t bytes) {
    auto& state = machine();
    const auto needed = state.used + static_cast<std::int64_t>(bytes);
    const bool fits = needed <= state.counters.byte_limit;
    TORCH_CHECK(fits || state.traits.typed_out_of_memory, "simulated backend out of memory");
    TORCH_CHECK_WITH(OutOfMemoryError, fits, "simulated: no room");
    state.used = needed;
    state.counters.peak_bytes = std::max(state.counters.peak_bytes, needed);
    return c10::alloc_cpu(std::max<std::size_t>(bytes, 1));
  }

  static void release(void* data) {
    const std::scoped_lock lock(machine().mutex);
    const auto block = machine().blocks.extract(data).mapped();
    if (block.pool) {
      block.pool->idle.emplace(block.bytes, data);
      return;
    }
    machine().used -= static_cast<std::int64_t>(block.bytes);
    c10::free_cpu(data);
  }

  void copy_data(void* to, const void* from, std::size_t count) const override {
    default_copy_data(to, from, count);
  }
};

struct PinnedMemory final : c10::Allocator {
  c10::DataPtr allocate(std::size_t bytes) override {
    const std::scoped_lock lock(machine().mutex);
    void* data = c10::alloc_cpu(std::max<std::size_t>(bytes, 1));
    machine().pinned.insert(data);
    return {data, data, &release, c10::kCPU};
  }

  static void release(void* data) {
    const std::scoped_lock lock(machine().mutex);
    machine().pinned.erase(data);
    c10::free_cpu(data);
  }

  void copy_data(void* to, const void* from, std::size_t count) const override {
    default_copy_data(to, from, count);
  }
};

struct Guard final : c10::impl::DeviceGuardImplInterface {
  static c10::Stream stream(c10::Device on, c10::StreamId id) {
    return c10::Stream(c10::Stream::UNSAFE, on, id);
  }

  c10::DeviceType type() const override { return hardware::type; }
  c10::DeviceIndex deviceCount() const noexcept override { return 2; }
  c10::Device getDevice() const override { return {hardware::type, current_device}; }
  void setDevice(c10::Device to) const override { uncheckedSetDevice(to); }
  void uncheckedSetDevice(c10::Device to) const noexcept override {
    if (to.has_index()) current_device = to.index();
  }
  c10::Device exchangeDevice(c10::Device to) const override {
    const auto before = getDevice();
    setDevice(to);
    return before;
  }

  c10::Stream getStream(c10::Device on) const override { return stream(on, current_stream); }
  c10::Stream getDefaultStream(c10::Device on) const override { return stream(on, 0); }
  c10::Stream getStreamFromGlobalPool(c10::Device on, bool) const override {
    return stream(on, machine().streams_given++ % pooled_streams + 1);
  }
  c10::Stream exchangeStream(c10::Stream to) const override {
    return stream(to.device(), std::exchange(current_stream, to.id()));
  }
  void synchronizeDevice(c10::DeviceIndex) const override { host_waits(); }

#if TORCH_VERSION_MINOR >= 14
  bool isStreamCapturing(const c10::Stream& on) const override {
    return machine().capturing != nullptr && machine().capturing->stream == on.id();
  }
#endif

  c10::DeviceCapability getDeviceCapability(c10::Device) const override {
    c10::DeviceCapability all;
    if (!machine().traits.doubles)
      all.capability_data.capability_bits &= ~(1ULL << c10::kIndex_Double);
    return all;
  }

  // An event is the time at which it was recorded on a pooled stream.
  void record(void** event, const c10::Stream& on, c10::DeviceIndex,
              c10::EventFlag) const override {
    if (*event == nullptr) *event = new std::int64_t;
    *static_cast<std::int64_t*>(*event) = is_pooled(on.id()) ? machine().clock : 0;
  }
  void block(void* event, const c10::Stream& on) const override {
    TORCH_CHECK(machine().capturing == nullptr || machine().capturing->stream == on.id(),
                "another stream waited for one that is being captured");
    if (!is_pooled(on.id())) {
      machine().waited = std::max(machine().waited, *static_cast<std::int64_t*>(event));
    }
  }
  bool queryEvent(void*) const override { return true; }
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override {
    delete static_cast<std::int64_t*>(event);
  }
};

inline const at::Generator& generator(c10::DeviceIndex index) {
  static const std::array generators{at::detail::createCPUGenerator(),
                                     at::detail::createCPUGenerator()};
  return generators.at(static_cast<std::size_t>(index < 0 ? current_device : index));
}

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  c10::DeviceIndex deviceCount() const override { return 2; }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex index) const override {
    return generator(index);
  }
  bool isPinnedPtr(const void* data) const override { return machine().pinned.contains(data); }
  c10::Allocator* getPinnedMemoryAllocator() const override {
    static PinnedMemory memory;
    return &memory;
  }
};

}  // namespace simulated::hardware
