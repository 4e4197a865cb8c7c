#pragma once

#include <torchloop/compile/comparing.hpp>
#include <torchloop/compile/executor.hpp>

namespace torchloop { inline namespace v1 { namespace detail {

/// What a `Compiler` keeps for one key: the latest recording, and a plan that does the same.
class CacheEntry {
 public:
  bool has_plan() const { return plan_ != nullptr; }
  const Recording* latest() const { return latest_.get(); }
  bool assumptions_hold() const { return host_.still_holds() && !has_lost_an_object(); }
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

  /// For inputs that have passed `require_apart`.
  void run_plan(const Tensors& inputs) const {
    for (const auto& action : host_.before) action();
    try {
      plan_->run(inputs);
    } catch (...) {
      // As the function would have, such as counting the updates that it has taken.
      for (const auto& action : host_.after) {
        if (action.position <= plan_->done) action.run();
      }
      throw;
    }
    for (const auto& [buffer, storage] : latest_->assigned)
      copy_bytes(storage, plan_->storage_of(buffer));
    for (const auto& action : host_.after) action.run();
  }

  /// The first thing that a recording does otherwise than the latest, in words, or nothing.
  std::string difference_of(const Recording& now) const {
    if (runs_as_usual() && now.host.obstacle.empty()) return "only sometimes " + host_.obstacle;
    if (!latest_) return {};
    if (!now.host.obstacle.empty()) return "now " + now.host.obstacle;
    const auto is_same = [](const auto& a, const auto& b) { return a.lock() == b.lock(); };
    const bool has_same_objects =
        has_lost_an_object() || std::ranges::equal(latest_->objects, now.objects, is_same);
    const auto other = difference(latest_->trace, now.trace);
    return other.empty() && !has_same_objects
               ? "it now adds to another Accumulator or ConfusionMatrix"
               : other;
  }

  /// Makes a recording the latest. Its plan is taken only if there is none yet.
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
    // This marks them, so that a batch which holds one gets a copy in its place: see `guard` in
    // runtime/device_batches.hpp. Otherwise the program would seem to have kept the tensor.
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
    if (!is_unchecked || !host_.still_holds()) return;
    const bool is_stale = has_lost_an_object();
    is_unchecked = false;
    auto look = executor.record(function_, inputs_, Executor::Purpose::look, latest());
    if (const auto other = difference_of(*look.recording); !other.empty()) fail_as_changed(other);
    // That run has left its own tensors in the program's variables.
    for (const auto& [buffer, storage] : look.recording->assigned)
      copy_bytes(storage, latest_->assigned.at(buffer));
    if (assigns()) next_check = 0;
    look.recording->host.after.clear();
    take(std::move(look));
    if (is_stale) drop_plan();  // whose late actions are for the object that is gone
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
    runs_since_drop = 0;
  }

  void drop_plan_unless_intact() {
    if (plan_ && !plan_->is_intact()) drop_plan();
  }

  /// Its calls so far, and the number of the next one that is recorded.
  std::int64_t runs = 0, next_check = 0;
  /// The calls since it was made, or since its plan was last dropped.
  std::int64_t runs_since_drop = 0;
  /// Whether the plan has run since the latest recording's call.
  bool is_unchecked = false;
  /// Whether its next recording may differ, and then replaces all that it has.
  bool may_change = false;

 private:
  bool has_lost_an_object() const {
    return latest_ && std::ranges::any_of(latest_->objects, &std::weak_ptr<void>::expired);
  }

  bool any_assigned(const auto& test) const {
    return latest_ && std::ranges::any_of(latest_->assigned, [&](const auto& result) {
             return test(result.second.use_count() - 1);
           });
  }

  [[gnu::flatten]] bool shares_memory(const Tensors& inputs) const {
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
  /// The host's work in the recording that the plan was made from, or with no plan in the latest.
  HostWork host_;
  bool writes_to_input_ = false;
  std::vector<c10::Storage> apart_from_inputs_;
  TensorFunction function_;
  Tensors inputs_;
};

}}}  // namespace torchloop::v1::detail
