#pragma once

#include <c10/core/impl/LocalDispatchKeySet.h>
#include <torch/types.h>

#include <algorithm>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <torchloop/core/failure.hpp>
#include <vector>

namespace torchloop { inline namespace v1 { namespace detail {

/// The dispatch key through which `Interception` sees a thread's operations.
inline constexpr auto interception_key = c10::DispatchKey::Fake;

/// Something that a recorded function asks of the host, such as adding to a mean. A plan runs none
/// of the function's C++, so this is done after each run.
struct LateAction {
  /// A handle for `run` to capture, which has the values of the latest run.
  torch::Tensor keep(const torch::Tensor& tensor) {
    return tensor.defined() ? outputs.emplace_back(tensor.variable_data()) : tensor;
  }

  std::vector<torch::Tensor> keep(std::vector<torch::Tensor> tensors) {
    for (auto& tensor : tensors) tensor = keep(tensor);
    return tensors;
  }

  bool has_lost_its_owner() const { return owner && owner->expired(); }

  /// The action in words, with each number that `run` captures. Recordings are compared by it.
  std::string text;
  /// The object that it changes, and what expires with that object if the program owns it.
  const void* subject = nullptr;
  std::optional<std::weak_ptr<void>> owner{};
  std::function<void()> run{};
  std::vector<torch::Tensor> outputs{};
  /// How many operations of the trace came before it.
  std::size_t position = SIZE_MAX;
};

/// A test of whether some numbers are still as they are now. `visit(one)` calls `one` on each.
template <class Visit>
std::function<bool()> unchanged(const Visit& visit) {
  std::vector<std::int64_t> numbers;
  visit([&](std::int64_t number) { numbers.push_back(number); });
  return [visit, numbers]() __attribute__((flatten)) {
    const auto *next = numbers.data(), *end = next + numbers.size();
    std::int64_t difference = 0;
    visit([&](std::int64_t number) { difference |= next == end ? 1 : *next++ ^ number; });
    return difference == 0 && next == end;
  };
}

/// All of a recorded function that is no operation on tensors.
struct HostWork {
  bool still_holds() const {
    return std::ranges::all_of(assumptions, [](const auto& holds) { return holds(); });
  }

  /// Runs and removes the late actions on one subject, or all of them.
  void catch_up(const void* subject = nullptr) {
    for (auto& action : std::exchange(after, {})) {
      if (subject != nullptr && action.subject != subject) after.push_back(std::move(action));
      else if (!action.has_lost_its_owner()) action.run();
    }
  }

  std::vector<std::function<void()>> before{};
  std::vector<LateAction> after{};
  /// What the recording takes for granted. Once one is false, the function is recorded anew.
  std::vector<std::function<bool()>> assumptions{};
  /// Why no plan can stand in for the function, or nothing.
  std::string obstacle{};
};

/// While it lives, this thread runs a function that is compiled. Numbers then stay tensors, and
/// what the function asks of the host goes to a `HostWork`.
class [[nodiscard]] ThreadMode {
 public:
  enum class Run : std::uint8_t {
    real,
    /// Its effects will be taken back, whatever it does.
    rehearsal,
    /// The device only takes note of its operations.
    capture
  };

  /// A scope whose work is no part of the recording.
  class [[nodiscard]] Pause {
   public:
    Pause() = default;
    ~Pause() { current_ = paused_; }
    Pause(const Pause&) = delete;
    Pause& operator=(const Pause&) = delete;

   private:
    ThreadMode* paused_ = std::exchange(current_, nullptr);
    c10::impl::ExcludeDispatchKeyGuard unseen_{interception_key};
  };

  ThreadMode(HostWork& host, Run run) : work(host), run_(run) { current_ = this; }
  ~ThreadMode() { current_ = outer_; }
  ThreadMode(const ThreadMode&) = delete;
  ThreadMode& operator=(const ThreadMode&) = delete;

  /// Null in ordinary code.
  static ThreadMode* recording() { return current_; }

  /// For code that reads or sets what late actions change. They run now, and there is no plan.
  static void catch_up(std::string_view reason) {
    auto* const mode = current_;
    if (mode == nullptr) return;
    mode->note_obstacle(reason);
    const Pause pause;
    mode->work.catch_up();
  }

  void before_each_run(const std::function<void()>& action) {
    work.before.push_back(action);
    const Pause pause;
    if (run_ == Run::real) action();
  }

  /// Only a real run can go on past an obstacle, and the first run of a function is real.
  void note_obstacle(std::string_view reason) {
    if (run_ != Run::real) fail_as_changed(text_of("now ", reason));
    if (work.obstacle.empty()) work.obstacle = reason;
  }

  [[noreturn]] static void fail_as_changed(std::string_view difference) {
    fail(
        "compiled: the step, or its update rule, does not do the same each time: ", difference,
        "\nKeep a number that changes in a tensor, and change that in place from a callback. Give "
        "the step what chooses a branch in its batch, as a tied member. Or make the change between "
        "two fits");
  }

  HostWork& work;

 private:
  static inline thread_local ThreadMode* current_ = nullptr;

  Run run_;
  ThreadMode* outer_ = current_;
};

/// A member of an object of the program's that a compiled step may change, such as an
/// `Accumulator`.
class LateChanges {
 public:
  LateChanges() = default;
  // It stands for one address, so it stays behind when the object is copied or assigned.
  LateChanges(const LateChanges&) noexcept {}
  // NOLINTNEXTLINE(cert-oop54-cpp,bugprone-unhandled-self-assignment): it assigns nothing
  LateChanges& operator=(const LateChanges&) noexcept { return *this; }
  ~LateChanges() = default;

  /// Calls `change(values...)` now or, in a compiled step, after each of its runs.
  template <class Change, class... Values>
  void apply(std::string_view what, const Change& change, const Values&... values) {
    auto* const mode = ThreadMode::recording();
    if (mode == nullptr) return change(values...);
    if (!alive_) alive_ = std::make_shared<bool>();
    LateAction action{std::string(what), this, alive_};
    [[maybe_unused]] const auto keep = [&]<class T>(const T& value) {
      if constexpr (std::is_arithmetic_v<T>) return action.text += text_of(", ", value), value;
      else return action.keep(value);
    };
    action.run = [change, ... kept = keep(values)] { change(kept...); };
    mode->work.after.push_back(std::move(action));
  }

 private:
  std::shared_ptr<void> alive_;
};

}}}  // namespace torchloop::v1::detail
