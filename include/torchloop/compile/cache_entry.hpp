#pragma once

#include <torchloop/compile/comparing.hpp>
#include <torchloop/compile/executor.hpp>

namespace torchloop { inline namespace v1 { namespace detail {

/// What a `Compiler` keeps for one key: the latest recording, and a plan that does the same.
class CacheEntry {
 public:
  bool has_plan() const { return plan_ != nullptr; }
  const Recording* latest() const { return latest_.get(); }
  bool assumptions_hold() const { return host_.still_holds(); }
  bool runs_as_usual() const { return !host_.obstacle.empty(); }

  /// Whether the function leaves results in the program's variables, which the plan fills again.
  bool assigns() const { return latest_ && !latest_->assigned.empty(); }

  /// Whether the program has let go of such a result, and whether it still has one.
  bool has_lost_a_variable() const {
    return any_assigned([](auto owners) { return owners == 0; });
  }
  bool has_a_variable() const {
    return any_assigned([](auto owners) { return owners > 0; });
  }

  /// Whether the function could tell these inputs from copies of them.
  bool needs_copies_of(const Tensors& inputs) const {
    return writes_to_input_ || shares_memory(inputs);
  }

  void require_apart(const Tensors& inputs) const {
    require(
        !shares_memory(inputs),
        "compiled: a tensor of the batch shares its memory with another that the step uses, and "
        "the step changes one of the two. Give it a clone()");
  }

  void run_plan(const Tensors& inputs) const {
    require_apart(inputs);
    for (const auto& action : host_.before) action();
    plan_->run(inputs);
    for (const auto& [buffer, storage] : latest_->assigned)
      copy_bytes(storage, plan_->storage_of(buffer));
    for (const auto& action : host_.after) action.run();
  }

  /// The first thing that a recording does otherwise than the latest, in words, or nothing.
  std::string difference_of(const Recording& now) const {
    if (!latest_) return {};
    return now.host.obstacle.empty() ? difference(latest_->trace, now.trace)
                                     : "now " + now.host.obstacle;
  }

  /// Of a recording that has run, the late actions must be done. An existing plan stays.
  void take(Executor::Recorded made) {
    auto& recording = *made.recording;
    if (made.plan) {
      for (const auto& [buffer, output] : recording.outputs)
        output.unsafeGetTensorImpl()->set_storage_keep_dtype(made.plan->storage_of(buffer));
    }
    if (!plan_) host_ = std::move(recording.host);
    if (!plan_) plan_ = std::move(made.plan);
    is_unchecked = false;
    if (runs_as_usual()) return latest_.reset();
    const auto& buffers = recording.trace.buffers;
    writes_to_input_ = std::ranges::any_of(buffers, [](const Buffer& buffer) {
      return buffer.kind == Buffer::Kind::input && buffer.is_written;
    });
    apart_from_inputs_.clear();
    for (const auto& buffer : buffers) {
      if (buffer.kind == Buffer::Kind::external && (buffer.is_written || writes_to_input_))
        apart_from_inputs_.push_back(buffer.storage);
    }
    // By this `guard` tells that a batch holds one, and lets go of it.
    for (const auto& result : recording.assigned)
      result.second.unsafeGetStorageImpl()->set_resizable(false);
    recording.let_go();
    latest_ = std::move(made.recording);
  }

  /// Keeps a call, with which `check` can record the function at any time.
  void keep_call(const TensorFunction& function, const Tensors& inputs) {
    if (function_) return;
    function_ = function;
    inputs_ = on_own_storages(inputs, /*copies=*/true);
  }

  /// Fails if the plan has run in place of a function that does something else by now.
  void check(Executor& executor) {
    if (!is_unchecked || !assumptions_hold()) return;
    is_unchecked = false;
    auto look = executor.record(function_, inputs_, Executor::Purpose::look, latest());
    if (const auto other = difference_of(*look.recording); !other.empty()) fail_as_changed(other);
    // The look has left its own tensors in the program's variables.
    for (const auto& [buffer, storage] : look.recording->assigned)
      copy_bytes(storage, latest_->assigned.at(buffer));
    if (assigns()) next_check = 0;
    look.recording->host.after.clear();
    take(std::move(look));
  }

  /// The entry starts over, so that the program can go on.
  [[noreturn]] void fail_as_changed(const std::string& other) {
    *this = {};
    ThreadMode::fail_as_changed(other);
  }

  void drop_plan() {
    host_.before.clear();
    host_.after.clear();
    plan_.reset();
    warm_ups = 0;
  }

  void drop_plan_unless_intact() {
    if (plan_ && !plan_->is_intact()) drop_plan();
  }

  /// Its calls so far, the one that is recorded next, and those since it last had a plan.
  std::int64_t runs = 0, next_check = 0, warm_ups = 0;
  /// Whether the plan has run since the latest recording's call.
  bool is_unchecked = false;

 private:
  bool any_assigned(const auto& test) const {
    return latest_ && std::ranges::any_of(latest_->assigned, [&](const auto& result) {
             return test(result.second.use_count() - 1);
           });
  }

  bool shares_memory(const Tensors& inputs) const {
    if (apart_from_inputs_.empty() && !writes_to_input_) return false;
    for (auto input = inputs.begin(); input != inputs.end(); ++input) {
      const auto overlaps = [extent = Extent::of(*input)](const auto& other) {
        return extent.overlaps(Extent::of(other));
      };
      if (std::ranges::any_of(apart_from_inputs_, overlaps) ||
          (writes_to_input_ && std::any_of(inputs.begin(), input, overlaps)))
        return true;
    }
    return false;
  }

  std::unique_ptr<Recording> latest_;
  std::unique_ptr<Plan> plan_;
  /// That of the plan's recording, or else of the latest.
  HostWork host_;
  bool writes_to_input_ = false;
  std::vector<c10::Storage> apart_from_inputs_;
  TensorFunction function_;
  Tensors inputs_;
};

}}}  // namespace torchloop::v1::detail
