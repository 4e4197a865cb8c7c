#pragma once

#include <c10/core/CPUAllocator.h>
#include <c10/util/Exception.h>

#include <bit>
#include <cstdint>
#include <list>
#include <map>
#include <mutex>
#include <torchloop/core/failure.hpp>
#include <unordered_map>

namespace torchloop { inline namespace v1 { namespace detail {

/// Keeps large freed blocks. `free` would hand them to the system, and the next step would fault
/// every page in again.
class CpuCache final : public c10::Allocator {
 public:
  /// Never destroyed, since static tensors may be freed after it.
  static CpuCache& instance() {
    static auto* const cache = new CpuCache;
    return *cache;
  }

  c10::DataPtr allocate(std::size_t bytes) override {
    if (bytes < smallest_block || bytes > largest_block) return previous_->allocate(bytes);
    void* block = take(size_class(bytes));
    // oneDNN asserts that data and context are equal, so the size is in a side table.
    return {block, block, &release, c10::Device(c10::DeviceType::CPU)};
  }

  c10::DeleterFnPtr raw_deleter() const override { return &release; }

  void copy_data(void* to, const void* from, std::size_t count) const override {
    default_copy_data(to, from, count);
  }

  void set_limit(std::size_t limit) {
    const std::scoped_lock lock(mutex_);
    limit_ = limit;
    trim();
  }

  std::size_t idle_bytes() {
    const std::scoped_lock lock(mutex_);
    return idle_bytes_;
  }

 private:
  static constexpr std::size_t smallest_block = std::size_t{64} << 10U;
  static constexpr std::size_t largest_block = std::size_t{1} << 40U;

  struct Block {
    void* data;
    std::size_t size;
  };

  CpuCache() : previous_(c10::GetCPUAllocator()) {
    require(previous_->raw_deleter() != nullptr,
            "cache_cpu_memory: the installed CPU allocator cannot free raw pointers");
    c10::SetCPUAllocator(this, /*priority=*/1);
    require(c10::GetCPUAllocator() == this,
            "cache_cpu_memory: a CPU allocator of higher priority is installed");
  }

  /// Eight classes a doubling: near shapes share blocks, and at most an eighth is wasted.
  static std::size_t size_class(std::size_t bytes) {
    const auto step = std::bit_floor(bytes) / 8;
    return (bytes + step - 1) / step * step;
  }

  void* take(std::size_t size) {
    const std::scoped_lock lock(mutex_);
    const auto [first, last] = idle_by_size_.equal_range(size);
    // The newest is the likeliest to be in the processor's cache still.
    void* data = first == last ? previous_->raw_allocate(size) : forget(std::prev(last));
    in_use_.emplace(data, size);
    return data;
  }

  static void release(void* data) {
    auto& cache = instance();
    const std::scoped_lock lock(cache.mutex_);
    const auto block = cache.in_use_.extract(data);
    // oneDNN frees through the current allocator, whichever made the block.
    if (block.empty() || block.mapped() > cache.limit_) {
      cache.previous_->raw_deallocate(data);
      return;
    }
    cache.idle_.push_back({data, block.mapped()});
    cache.idle_by_size_.emplace(block.mapped(), std::prev(cache.idle_.end()));
    cache.idle_bytes_ += block.mapped();
    cache.trim();
  }

  using IdleBySize = std::multimap<std::size_t, std::list<Block>::iterator>;

  void* forget(IdleBySize::iterator entry) {
    const Block block = *entry->second;
    idle_.erase(entry->second);
    idle_by_size_.erase(entry);
    idle_bytes_ -= block.size;
    return block.data;
  }

  void trim() {
    // Equal keys keep their order, so the oldest block is the first of its size.
    while (idle_bytes_ > limit_) {
      previous_->raw_deallocate(forget(idle_by_size_.lower_bound(idle_.front().size)));
    }
  }

  c10::Allocator* previous_;
  std::mutex mutex_;
  std::size_t limit_ = 0;
  std::size_t idle_bytes_ = 0;
  std::unordered_map<void*, std::size_t> in_use_;
  std::list<Block> idle_;  // oldest first
  IdleBySize idle_by_size_;
};

}}}  // namespace torchloop::v1::detail
