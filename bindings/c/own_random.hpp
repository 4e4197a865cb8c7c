#pragma once

#include <mutex>

#include "c/boundary.hpp"

namespace bindings {

/// A trainer's own random numbers. LibTorch's generators belong to the process, so trainers take
/// turns, and the generators hold the numbers of the one whose turn was last.
class OwnRandom {
 public:
  using Turn = std::unique_lock<std::recursive_mutex>;

  OwnRandom() = default;
  OwnRandom(const OwnRandom&) = delete;
  OwnRandom& operator=(const OwnRandom&) = delete;
  ~OwnRandom() {
    const auto turn = pause_trainers();
    if (holder_ == this) holder_ = nullptr;
  }

  /// While the result lives, no other thread is in a call of a trainer.
  [[nodiscard]] static Turn pause_trainers() { return Turn(mutex_); }

  [[nodiscard]] Turn take_turn() {
    auto turn = pause_trainers();
    if (holder_ == this) return turn;
    if (holder_ != nullptr) {
      for (auto& [generator, state] : holder_->generators_) state = generator.get_state();
    }
    for (auto& [generator, state] : generators_) generator.set_state(state);
    holder_ = this;
    return turn;
  }

  /// In the first turn.
  void start(torch::Device device, std::uint64_t seed) {
    const auto add = [&](torch::Device owner) {
      auto generator = at::globalContext().defaultGenerator(owner);
      generator.set_current_seed(seed);
      generators_.emplace_back(generator, torch::Tensor());
    };
    add(at::kCPU);
    if (!device.is_cpu()) add(device);
  }

 private:
  /// Each with its state from when another trainer took over.
  std::vector<std::pair<at::Generator, torch::Tensor>> generators_;

  static inline std::recursive_mutex mutex_;
  static inline OwnRandom* holder_ = nullptr;
};

}  // namespace bindings
