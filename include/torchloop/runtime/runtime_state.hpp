#pragma once

#include <map>
#include <memory>
#include <string>
#include <torchloop/checkpoint/feeds.hpp>
#include <torchloop/checkpoint/phases.hpp>
#include <torchloop/checkpoint/run_changes.hpp>
#include <torchloop/checkpoint/saveable.hpp>
#include <torchloop/checkpoint/tracked.hpp>
#include <torchloop/checkpoint/writer.hpp>
#include <torchloop/io/safetensors.hpp>
#include <torchloop/metrics/goal.hpp>
#include <torchloop/optim/group_update.hpp>
#include <unordered_set>
#include <vector>

namespace torchloop { inline namespace v1 { namespace detail {

inline void require_new_name(std::string_view operation, const std::string& name, bool taken) {
  require(!name.empty() && name.find('/') == std::string::npos, operation,
          ": a name must not be empty or have a slash, got \"", name, '"');
  require(!taken, operation, ": the name \"", name, "\" is taken");
  json_string(name);  // refuses now what no checkpoint could hold
}

/// What an optimizer must know when a step function calls it directly.
struct RunningStep {
  /// 0 for a filler.
  std::int64_t samples = 0;
  /// What keeps the step from taking an update by itself, or nothing.
  std::string_view bars_updates{};
  /// Whether `micro_batch` has given it only a part of the batch.
  bool has_slice = false;
  /// What the step leaves to be done once it has returned, and so outside any recording of it.
  std::function<void()> afterwards{};
};

/// All that a `Runtime` and its copies share, and so all that goes into a checkpoint.
///
/// Models, optimizers and tracked objects are only ever added, each under a name of its own. A
/// trainer is known by its number: the lowest that no living trainer had when it was made.
struct RuntimeState {
  RuntimeState(std::shared_ptr<Replica> given, std::string why)
      : replica(std::move(given)), why_this_device(std::move(why)) {}
  RuntimeState(const RuntimeState&) = delete;
  RuntimeState& operator=(const RuntimeState&) = delete;

  const Collectives& collectives() const { return replica->collectives; }

  std::shared_ptr<Updater> add_optimizer(const std::string& name,
                                         std::shared_ptr<torch::optim::Optimizer> optimizer) {
    require_new_name("optimizer", name, std::ranges::any_of(optimizers, [&](const auto& other) {
                       return other->name == name;
                     }));
    require(optimizer != nullptr, "optimizer: \"", name, "\" is null");
    auto added = std::make_shared<Updater>(name, replica, std::move(optimizer));
    std::unordered_set<const void*> own;
    for (const auto& group : added->optimizer->param_groups()) {
      for (const auto& parameter : group.params()) own.insert(parameter.unsafeGetTensorImpl());
    }
    for (const auto& other : optimizers) {
      for (const auto& group : other->optimizer->param_groups()) {
        for (const auto& parameter : group.params()) {
          if (!own.contains(parameter.unsafeGetTensorImpl())) continue;
          other->sum.shares_parameters = added->sum.shares_parameters = true;
        }
      }
    }
    replica->optimizers.all.push_back(added->optimizer);
    return optimizers.emplace_back(std::move(added));
  }

  void add_tracked(Tracked object) {
    require_new_name("track", object.name,
                     std::ranges::count(tracked, object.name, &Tracked::name) > 0);
    tracked.push_back(std::move(object));
  }

  /// Returns the trainer's number, and gives it what a loaded checkpoint had under that number.
  std::size_t add_trainer(const std::shared_ptr<Saveable>& trainer) {
    std::size_t number = 0;
    while (number < trainers.size() && !trainers[number].expired()) ++number;
    trainers.resize(std::max(trainers.size(), number + 1));
    trainers[number] = trainer;
    if (const auto saved = unclaimed_trainers.extract(number)) {
      Transaction transaction;
      trainer->load(saved.mapped(), transaction);
      transaction.commit();
    }
    return number;
  }

  using UpdateCounts = c10::SmallVector<std::int64_t, 4>;

  UpdateCounts update_counts() const {
    UpdateCounts counts;
    for (const auto& optimizer : optimizers) counts.push_back(optimizer->descent.updates);
    return counts;
  }

  /// The most updates that any optimizer has taken since then.
  std::int64_t updates_since(const UpdateCounts& before) const {
    std::int64_t most = 0;
    for (std::size_t i = 0; i < optimizers.size(); ++i)
      most = std::max(most, optimizers[i]->descent.updates - (i < before.size() ? before[i] : 0));
    return most;
  }

  bool any_needs_closure() const {
    return std::ranges::any_of(optimizers,
                               [](const auto& updater) { return updater->sum.needs_closure; });
  }

  /// Updates each optimizer that has gradients on any process. `closure` computes them again.
  void update_pending(Closure closure) const {
    if (collectives().several()) {
      const GroupUpdate update(*replica, optimizers, expected_among(optimizers));
      update.note_turns();
      return update.run(closure);
    }
    // Those with a closure go first, while the other weights are as its first run saw them.
    for (const bool with_closure : {true, false}) {
      for (const auto& optimizer : optimizers) {
        if (optimizer->sum.pending() && optimizer->sum.needs_closure == with_closure)
          optimizer->update(closure);
      }
    }
  }

  /// Before an update outside any fit. A loop of one's own is a run from its first update on.
  void note_own_update() {
    callbacks_for_evaluation.clear();
    // A forward pass has already run, so a buffer may no longer be what the program starts from.
    replica->keep_originals(/*with_buffers=*/false);
    if (!changes.watching()) changes.start_watching();
  }

  /// Before a compiled step reuses the memory of the gradients that it has lent.
  void give_back_gradients() const {
    for (const auto& updater : optimizers) updater->sum.give_back_gradients();
  }

  /// Before a result leaves the run, in a checkpoint or at the end of a fit. All processes call it.
  void check_steps() const {
    collectives().on_all([&] { check_own_steps(); });
  }

  /// Fails where a plan has run in place of a step or an update that has changed since.
  void check_own_steps() const { on_compilers(&Compiler::check); }

  void on_compilers(void (Compiler::*action)()) const {
    give_back_gradients();
    for (const auto& entry : compiled_steps) {
      if (const auto compiler = entry.lock()) std::invoke(action, *compiler);
    }
    for (const auto& updater : optimizers) {
      if (updater->descent.compiler) std::invoke(action, *updater->descent.compiler);
    }
  }

  /// Fails where a checkpoint would lack an optimizer's state. Members that are tracked are taken
  /// to be all that there is.
  void require_saveable_optimizers() const {
    for (const auto& updater : optimizers) {
      const auto& optimizer = *updater->optimizer;
      require_saveable(updater->name, optimizer);
      const void* whole_object = dynamic_cast<const void*>(&optimizer);
      const auto* first = static_cast<const char*>(whole_object);
      const auto is_part = [&](const Tracked& object) {
        return !std::less<const void*>()(object.address, first) &&
               std::less<const void*>()(
                   object.address, first + std::max<std::size_t>(updater->bytes_of_optimizer, 1));
      };
      require(!may_have_own_members(optimizer, updater->bytes_of_optimizer) ||
                  std::ranges::any_of(tracked, is_part),
              "checkpoint: optimizer \"", updater->name, "\", a ", kind_of(optimizer),
              ", may keep state in its members, which no checkpoint would hold. ",
              advice_for_own_optimizers);
    }
  }

  /// Fails where a check on the accelerator, or on another process, has. All processes call it.
  void read_checks() {
    if (replica->device.is_cpu() && !collectives().several()) return;
    collectives().on_all([&] {
      throw_any_refusal();
      replica->checks.read();
    });
  }

  void throw_any_refusal() {
    if (!refusal.empty()) fail(std::exchange(refusal, {}));
  }

  /// The batch of an update that `clip_norm` skipped has still been through the norms.
  void require_finite_statistics() const {
    bool has_skipped = false;
    for (const auto& updater : optimizers)
      has_skipped = updater->descent.skipped.take_news() || has_skipped;
    if (!has_skipped) return;
    for (const auto& [name, tensor] : replica->weights()) {
      require(!(name.ends_with("running_mean") || name.ends_with("running_var")) ||
                  tensor.isfinite().all().item<bool>(),
              "clip_norm: it has skipped an update whose gradient was not finite, but that batch "
              "has also spoilt ",
              name, ". Look for NaN in the data; the checkpoints are from before that batch");
    }
  }

  void discard_pending() const {
    for (const auto& optimizer : optimizers) optimizer->sum.discard();
  }

  std::shared_ptr<Replica> replica;
  std::string why_this_device;
  std::optional<std::uint64_t> seed{};
  std::shared_ptr<void> claim_on_generators{};
  std::vector<std::shared_ptr<Updater>> optimizers{};
  std::vector<Tracked> tracked{};
  std::vector<std::weak_ptr<Saveable>> trainers{};
  /// Loaded for trainers that do not exist yet, by their number.
  std::map<std::size_t, SavedPart> unclaimed_trainers{};
  /// From a load of the models alone, until training begins: what each trainer's callbacks had, so
  /// that `evaluate` uses a saved weight average.
  std::map<std::size_t, State> callbacks_for_evaluation{};
  /// What metrics have said of their direction, by their names without "train/" or "valid/".
  std::map<std::string, Goal, std::less<>> goals{};
  Phases phases{};
  RunChanges changes{*replica, optimizers};
  /// While a trainer's step function runs.
  std::optional<RunningStep> running_step{};
  /// A failure that this process has found in a step, and that all are to throw when they next
  /// meet.
  std::string refusal{};
  Feeds feeds{};
  std::vector<std::weak_ptr<Compiler>> compiled_steps{};
  CheckpointWriter writer{replica->collectives};
};

}}}  // namespace torchloop::v1::detail
