#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/alloc_cpu.h>

#include <array>
#include <map>
#include <mutex>
#include <set>

#include "tests/support/simulated.hpp"

// The simulated device's memory, streams and generators.

namespace simulated::hardware {

inline constexpr auto type = c10::DeviceType::PrivateUse1;

struct Block {
  std::size_t bytes = 0;
  c10::StreamId stream = 0;
  std::int64_t born = 0;
  bool recorded = false;
};

struct Machine {
  std::recursive_mutex mutex;
  std::map<void*, Block> blocks;
  std::set<const void*> pinned;
  std::int64_t used = 0;
  std::int64_t clock = 0;
  /// Until when the main stream has waited for the side stream.
  std::int64_t waited = 0;
  Counters counters;
  bool capturing = false;
};

inline Machine& machine() {
  static auto* const instance = new Machine;  // tensors may outlive any static
  return *instance;
}

inline thread_local c10::DeviceIndex current_device = 0;
inline thread_local c10::StreamId current_stream = 0;

inline void host_waits() {
  TORCH_CHECK(!machine().capturing, "the host waited for the device during a capture");
  ++machine().counters.waits;
}

struct Memory final : c10::Allocator {
  c10::DataPtr allocate(std::size_t bytes) override {
    auto& state = machine();
    const std::scoped_lock lock(state.mutex);
    const auto needed = state.used + static_cast<std::int64_t>(bytes);
    TORCH_CHECK_WITH(OutOfMemoryError, needed <= state.counters.byte_limit,
                     "simulated: out of memory");
    void* data = c10::alloc_cpu(std::max<std::size_t>(bytes, 1));
    state.blocks[data] = {bytes, current_stream, ++state.clock};
    state.used = needed;
    state.counters.peak_bytes = std::max(state.counters.peak_bytes, needed);
    return {data, data, &release, c10::Device(type, current_device)};
  }

  static void release(void* data) {
    const std::scoped_lock lock(machine().mutex);
    machine().used -= static_cast<std::int64_t>(machine().blocks.extract(data).mapped().bytes);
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
  c10::Stream getStreamFromGlobalPool(c10::Device on, bool) const override { return stream(on, 1); }
  c10::Stream exchangeStream(c10::Stream to) const override {
    return stream(to.device(), std::exchange(current_stream, to.id()));
  }
  void synchronizeDevice(c10::DeviceIndex) const override { host_waits(); }

  // An event is the time at which it was recorded on the side stream.
  void record(void** event, const c10::Stream& on, c10::DeviceIndex,
              c10::EventFlag) const override {
    if (*event == nullptr) *event = new std::int64_t;
    *static_cast<std::int64_t*>(*event) = on.id() == 1 ? machine().clock : 0;
  }
  void block(void* event, const c10::Stream& on) const override {
    if (on.id() == 0) {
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
