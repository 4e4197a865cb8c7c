#pragma once

#include <iostream>
#include <list>
#include <torchloop/compile/cache_entry.hpp>
#include <torchloop/compile/switch.hpp>
#include <torchloop/core/batch_operations.hpp>
#include <torchloop/core/warnings.hpp>

namespace torchloop { inline namespace v1 { namespace detail {

/// The cache of a function's plans. It decides when the function is recorded, and checks that it
/// still does what its plans do.
///
/// Which bits a call gives depends on its key alone, and never on when a run recorded. So a resumed
/// run has the unbroken one's bits.
class Compiler {
 public:
  /// All that may change what the function does. The inputs' layouts are added to it.
  using Key = c10::SmallVector<std::int64_t, 48>;

  struct Call {
    const Tensors& inputs;
    /// Whether they may be the user's data. They are then copied if the function writes to their
    /// memory.
    bool are_lent;
    /// Called only where the function must run. The result may be kept, and run by `check`.
    c10::function_ref<TensorFunction()> make_function;

    Tensors writable_inputs() const {
      auto own = inputs;
      if (are_lent) for_each_tensor(own, make_private);
      return own;
    }
  };

  /// `name` is the function's, for messages. One that `is_trusted` is the library's own, and is
  /// recorded only once for each key.
  Compiler(std::unique_ptr<Executor> executor, std::string name, CompileSwitch mode,
           bool is_trusted)
      : executor_(std::move(executor)),
        name_(std::move(name)),
        mode_(mode),
        is_trusted_(is_trusted) {}

  std::unique_ptr<Compiler> another(std::string name, bool is_trusted) const {
    return std::make_unique<Compiler>(executor_->another(), std::move(name), mode_, is_trusted);
  }

  /// Does what the function does. Returns whether a plan did it.
  bool run(Key& key, const Call& call) {
    add_layouts(key, call.inputs);
    if (!is_trusted_) key.push_back(at::get_num_threads());  // by which a plan splits its sums
    auto failed = c10::make_scope_exit([this] { drop_plans(); });
    const bool by_plan = run(entry_for(key), call);
    failed.release();
    return by_plan;
  }

  /// For a run of the function that no plan is to stand in for, such as one in eval mode.
  void run_apart(c10::function_ref<void()> work) {
    auto failed = c10::make_scope_exit([this] { drop_plans(); });
    leave_latest();
    work();
    failed.release();
  }

  /// Fails if a plan has run in place of a function that does something else by now.
  void check() {
    for (auto& each : entries_) each.second.check(*executor_);
  }

  /// For the start of a fit. What the function does from here on may differ from what it did.
  void allow_a_change() {
    if (is_trusted_) return;
    check();
    for (auto& [key, entry] : entries_) {
      entry.may_change = true;
      entry.next_check = 0;
    }
    entries_.remove_if([](const auto& each) { return each.second.runs_as_usual(); });
  }

  /// Drops the entries whose keys begin with this number.
  void forget(std::int64_t key_start) {
    check();
    entries_.remove_if([&](const auto& each) { return each.first.front() == key_start; });
  }

 private:
  using Purpose = Executor::Purpose;

  static constexpr std::int64_t warm_ups = 3, checks_in_a_row = 8, longest_gap = 2000;
  static constexpr std::size_t most_keys = 32;

  [[gnu::flatten]] static void add_layouts(Key& key, const Tensors& inputs) {
    for (const auto& tensor : inputs) {
      key.push_back(tensor.defined() ? tensor.dim() : -1);
      if (!tensor.defined()) continue;
      key.push_back(8 * static_cast<std::int64_t>(tensor.scalar_type()) +
                    4 * tensor.requires_grad() + 2 * tensor.is_neg() + tensor.is_conj());
      for (const auto size : tensor.sizes()) key.push_back(size);
      for (const auto stride : tensor.strides()) key.push_back(stride);
    }
  }

  /// The list is in the order of last use, and the entry that was used longest ago makes way.
  CacheEntry& entry_for(const Key& key) {
    const auto found = std::ranges::find(entries_, key, &decltype(entries_)::value_type::first);
    const bool serves = found != entries_.end() && found->second.assumptions_hold();
    if (serves && found == entries_.begin()) return found->second;
    leave_latest();
    if (serves) return entries_.splice(entries_.begin(), entries_, found), found->second;
    if (found != entries_.end()) {
      found->second.check(*executor_);
      entries_.erase(found);
    }
    if (entries_.size() < most_keys) {
      check();
    } else {
      entries_.back().second.check(*executor_);
      entries_.pop_back();
    }
    ++keys_;
    auto& entry = entries_.emplace_front(key, CacheEntry()).second;
    // A first run on an accelerator may set its libraries up, which later ones do not repeat.
    entry.next_check = executor_->captures() ? 1 : 0;
    return entry;
  }

  /// Another run is about to assign other tensors to the variables that the latest plan fills.
  void leave_latest() {
    if (entries_.empty() || !entries_.front().second.assigns()) return;
    entries_.front().second.check(*executor_);
    entries_.front().second.next_check = 0;
  }

  bool run(CacheEntry& entry, const Call& call) {
    ++runs_;
    entry.drop_plan_unless_intact();
    const bool is_warm = !executor_->captures() || entry.runs_since_drop++ >= warm_ups;
    const bool plans = !entry.has_plan() && !entry.runs_as_usual() && is_warm &&
                       mode_ != CompileSwitch::check && executor_->has_room_for_a_plan();
    if (entry.runs++ < entry.next_check && !plans && !entry.has_lost_a_variable())
      entry.is_unchecked = entry.has_plan() && !is_trusted_;
    else if (record(entry, call,
                    plans              ? Purpose::plan
                    : entry.has_plan() ? Purpose::check
                                       : Purpose::run))
      return false;
    if (!entry.has_plan()) {
      executor_->run_without_plan(call.make_function(), call.writable_inputs(),
                                  /*warms_up=*/!is_warm);
      return false;
    }
    if (entry.needs_copies_of(call.inputs)) {
      const auto own = call.writable_inputs();
      entry.require_apart(own);
      entry.run_plan(own);
    } else {
      entry.run_plan(call.inputs);
    }
    return true;
  }

  /// Returns whether the recording has also been the call's one real run.
  bool record(CacheEntry& entry, const Call& call, Purpose purpose) {
    const auto function = call.make_function();
    const auto inputs = call.writable_inputs();
    auto made = executor_->record(function, inputs, purpose, entry.latest());
    auto& host = made.recording->host;
    const bool has_run = made.recording->has_run;
    unsettled_ = host.still_holds() ? 0 : unsettled_ + 1;
    if (has_run) host.catch_up();
    const auto other = entry.difference_of(*made.recording);
    if (std::exchange(entry.may_change, false) && !other.empty()) {
      entry = {};
      if (!has_run)
        return made = {}, record(entry, call, executor_->captures() ? Purpose::run : Purpose::plan);
    } else if (!other.empty()) {
      if (!made.plan || !executor_->captures() || entry.is_unchecked) entry.fail_as_changed(other);
      host = {.obstacle = "it does something else while the device captures it: " + other};
      made.plan.reset();
    } else if (unsettled_ >= checks_in_a_row && host.obstacle.empty()) {
      host = {.obstacle =
                  "a rule replaces its state. Keep all of that in tensors, counts too, and change "
                  "them in place"};
    }
    if (!host.obstacle.empty())
      warnings_.give(text_of("compiled: the ", name_, " runs as usual, because ", host.obstacle));
    if (made.plan && mode_ == CompileSwitch::explain)
      std::cerr << text_of("torchloop: a plan of the ", name_, '\n', made.plan->explanation);
    schedule_next_check(entry);
    // A step that only sometimes has its obstacle could resume on a plan, and so to other bits.
    if (!host.obstacle.empty() && (!made.recording->met_obstacle || executor_->captures()))
      entry.next_check = INT64_MAX;
    entry.take(std::move(made));
    if (has_run) entry.require_apart(inputs);
    if (entry.next_check > entry.runs && !is_trusted_ && !entry.runs_as_usual())
      entry.keep_call(function, inputs);
    return has_run;
  }

  /// After a recording, and before the entry takes it.
  void schedule_next_check(CacheEntry& entry) {
    // The function has just assigned new tensors, so the program has kept any old one that it has.
    const bool keeps_results = entry.has_a_variable();
    require(!keeps_results || !std::exchange(entry.is_unchecked, false),
            "compiled: the program has kept a tensor that the step assigned to a variable, and "
            "later steps have filled it again. Keep a clone() of it");
    // The gaps have no common period, so that they do not all miss what happens now and then.
    const auto gap = std::min(4 * entry.runs, longest_gap - 1 - entry.runs % 7);
    const bool each_time =
        entry.runs < checks_in_a_row || keeps_results || mode_ == CompileSwitch::check;
    entry.next_check = is_trusted_ ? INT64_MAX : each_time ? 0 : entry.runs + gap;
    const bool is_extra = entry.runs > checks_in_a_row || keys_ > most_keys;
    if (is_extra && !is_trusted_ && mode_ != CompileSwitch::check &&
        ++extra_recordings_ > 16 + runs_ / 8)
      warnings_.give(
          text_of("compiled: the ", name_,
                  " is recorded again and again, which is slower than not compiling. Its batches "
                  "have over 32 shapes, the program keeps results that it assigns, or the models' "
                  "modes or the optimizers' limits keep changing"));
  }

  /// After an exception on an accelerator: a capture that failed has spoilt the others, and a step
  /// that ran out of memory can use theirs.
  void drop_plans() {
    if (!executor_->captures()) return;
    for (auto& each : entries_) each.second.drop_plan();
  }

  std::unique_ptr<Executor> executor_;
  std::string name_;
  CompileSwitch mode_;
  bool is_trusted_;
  std::list<std::pair<Key, CacheEntry>> entries_;
  Warnings warnings_;
  /// All keys and all calls so far.
  std::size_t keys_ = 0;
  std::int64_t runs_ = 0;
  /// The recordings after each key's first ones, and all those of too many keys.
  std::int64_t extra_recordings_ = 0;
  /// The latest recordings in a row that changed what they took for granted.
  std::int64_t unsettled_ = 0;
};

}}}  // namespace torchloop::v1::detail
