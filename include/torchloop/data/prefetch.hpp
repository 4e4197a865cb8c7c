#pragma once

#include <condition_variable>
#include <cstdint>
#include <functional>
#include <future>
#include <map>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

namespace torchloop { inline namespace v1 { namespace detail {

/// Computes `make(0)` to `make(count - 1)` on threads, two a worker ahead at most, and hands the
/// results over in order. An exception arrives in its item's place.
template <class T>
class Prefetcher {
 public:
  Prefetcher(std::function<T(std::int64_t)> make, std::int64_t count, std::int64_t workers)
      : make_(std::move(make)), count_(count), window_(2 * workers) {
    for (std::int64_t i = 0; i < std::min(workers, count); ++i) {
      threads_.emplace_back([this](const std::stop_token& stop) { work(stop); });
    }
  }

  ~Prefetcher() {
    for (auto& thread : threads_) thread.request_stop();  // all before the first join
  }

  Prefetcher(const Prefetcher&) = delete;
  Prefetcher& operator=(const Prefetcher&) = delete;

  std::optional<T> next() {
    std::unique_lock lock(mutex_);
    if (taken_ == count_) return std::nullopt;
    changed_.wait(lock, [&] { return results_.contains(taken_); });
    auto result = std::move(results_.extract(taken_++).mapped());
    lock.unlock();
    changed_.notify_all();
    return result.get();
  }

 private:
  void work(const std::stop_token& stop) {
    std::unique_lock lock(mutex_);
    const auto has_room = [&] { return started_ < taken_ + window_; };
    while (changed_.wait(lock, stop, has_room) && !stop.stop_requested() && started_ < count_) {
      const auto index = started_++;
      lock.unlock();
      std::packaged_task<T()> task([&] { return make_(index); });
      task();
      lock.lock();
      results_.emplace(index, task.get_future());
      changed_.notify_all();
    }
  }

  std::function<T(std::int64_t)> make_;
  std::int64_t count_;
  std::int64_t window_;
  std::int64_t started_ = 0;
  std::int64_t taken_ = 0;
  std::map<std::int64_t, std::future<T>> results_;
  std::mutex mutex_;
  std::condition_variable_any changed_;
  std::vector<std::jthread> threads_;  // last, so that they are joined first
};

}}}  // namespace torchloop::v1::detail
