#pragma once

#include <torchloop/compile/recording.hpp>

namespace torchloop { inline namespace v1 { namespace detail {

/// A recording, made ready to run on a device again and again.
class Plan {
 public:
  virtual ~Plan() = default;

  /// `inputs` have the layouts that were recorded.
  virtual void run(const Tensors& inputs) = 0;

  /// A result's memory. It has its values until the executor runs anything else.
  virtual const c10::Storage& storage_of(std::size_t buffer) const = 0;

  /// False once it may not run again, as happens where plans can only end together.
  virtual bool is_intact() const { return true; }

  /// Where `run` has thrown: how many operations of the trace were done.
  std::size_t done = 0;
  /// What `TORCHLOOP_COMPILE=explain` prints.
  std::string explanation;
};

/// Makes the plans of one function for one kind of device.
class Executor {
 public:
  /// Why a function is recorded.
  enum class Purpose : std::uint8_t {
    /// To run it.
    run,
    /// To compare it with a plan's recording. The plan runs next, unless the recording `has_run`.
    check,
    /// To make a plan, which runs next. There is none after an obstacle.
    plan,
    /// Only to compare it, on an earlier call's inputs and with no effect.
    look
  };

  struct Recorded {
    std::unique_ptr<Recording> recording;
    std::unique_ptr<Plan> plan{};
  };

  virtual ~Executor() = default;

  /// For another function on the same device.
  virtual std::unique_ptr<Executor> another() const = 0;

  virtual Recorded record(const TensorFunction& function, const Tensors& inputs, Purpose purpose,
                          const Recording* earlier) = 0;

  /// With `warms_up`, it runs where the function will later be captured.
  virtual void run_without_plan(const TensorFunction& function, const Tensors& inputs,
                                bool warms_up) = 0;

  /// Whether the device makes the plans, by capturing a function that has run there a few times.
  virtual bool captures() const = 0;
  virtual bool has_room_for_a_plan() const { return true; }
};

}}}  // namespace torchloop::v1::detail
