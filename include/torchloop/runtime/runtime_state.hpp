#pragma once

#include <map>
#include <memory>
#include <string>
#include <torchloop/checkpoint/phases.hpp>
#include <torchloop/checkpoint/run_changes.hpp>
#include <torchloop/checkpoint/saveable.hpp>
#include <torchloop/checkpoint/tracked.hpp>
#include <torchloop/io/safetensors.hpp>
#include <torchloop/metrics/goal.hpp>
#include <torchloop/optim/updater.hpp>
#include <unordered_set>
#include <vector>

namespace torchloop { inline namespace v1 { namespace detail {

inline void require_new_name(std::string_view operation, const std::string& name, bool taken) {
  require(!name.empty() && name.find('/') == std::string::npos, operation,
          ": a name must not be empty or have a slash, got \"", name, '"');
  require(!taken, operation, ": the name \"", name, "\" is taken");
  json_string(name);  // refuses now what no checkpoint could hold
}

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
    require(dynamic_cast<torch::optim::LBFGS*>(optimizer.get()) == nullptr,
            "optimizer: LBFGS is not supported, since it computes the loss several times in one "
            "update; use it in a plain LibTorch loop");
    auto added = std::make_shared<Updater>(name, replica, std::move(optimizer));
    std::unordered_set<const void*> own;
    for (const auto& group : added->optimizer->param_groups()) {
      for (const auto& parameter : group.params()) own.insert(parameter.unsafeGetTensorImpl());
    }
    for (const auto& other : optimizers) {
      for (const auto& group : other->optimizer->param_groups()) {
        for (const auto& parameter : group.params()) {
          if (!own.contains(parameter.unsafeGetTensorImpl())) continue;
          other->shares_parameters = added->shares_parameters = true;
        }
      }
    }
    replica->optimizers.push_back(added->optimizer);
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

  std::int64_t total_updates() const {
    std::int64_t total = 0;
    for (const auto& optimizer : optimizers) total += optimizer->updates;
    return total;
  }

  /// Updates each optimizer that has gradients on any process.
  void update_pending() const {
    if (!collectives().several() || optimizers.size() == 1) {
      for (const auto& optimizer : optimizers) {
        if (optimizer->pending() || collectives().several()) optimizer->update();
      }
      return;
    }
    std::vector<double> pending{0};
    for (const auto& optimizer : optimizers) pending.push_back(optimizer->pending());
    pending = collectives().all_reduce(std::move(pending));
    for (std::size_t i = 0; i < optimizers.size(); ++i) {
      if (pending[i + 1] > 0) optimizers[i]->update();
    }
  }

  /// Before an update outside any fit. A loop of one's own is a run from its first update on.
  void note_own_update() {
    callbacks_for_evaluation.clear();
    if (!changes.watching()) changes.start_watching();
  }

  void discard_pending() const {
    for (const auto& optimizer : optimizers) optimizer->discard();
  }

  std::shared_ptr<Replica> replica;
  std::string why_this_device;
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
  /// Whether a trainer's step function is running.
  bool inside_step = false;
};

}}}  // namespace torchloop::v1::detail
