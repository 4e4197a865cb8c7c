#pragma once

#include <string>
#include <torchloop/checkpoint/saved_optimizer.hpp>
#include <torchloop/checkpoint/tracked.hpp>

// How a model, an optimizer, the generators and a tracked object go into a checkpoint.

namespace torchloop { inline namespace v1 { namespace detail {

struct SavedModel final : Saveable {
  SavedModel(std::string given_name, const torch::nn::Module& module)
      : name(std::move(given_name)), weights(weights_of(module)) {}

  void save(State& shared, State&) const override {
    for (const auto& [key, tensor] : without_ties(weights)) shared.set(key, tensor);
  }
  void load(const SavedPart& saved, Transaction& transaction) override {
    const auto copies = match_weights(weights, as_if_stored(saved.shared.tensors()),
                                      text_of("checkpoint: model \"", name, "\" does not match"));
    transaction.on_commit([copies] { copies.run(); });
  }

  std::string name;
  NamedTensors weights;
};

struct SavedOptimizer final : Saveable {
  explicit SavedOptimizer(Updater& given) : updater(given) {}

  void save(State& shared, State&) const override { save_optimizer(updater, shared); }
  void save_shard(State& shard) const override {
    if (updater.is_sharded()) save_states(updater, shard);
  }
  void load(const SavedPart& saved, Transaction& transaction) override {
    load_optimizer(updater, saved, transaction);
  }

  Updater& updater;
};

struct SavedGenerators final : Saveable {
  explicit SavedGenerators(Replica& given) : replica(given) {}

  void save(State&, State& own) const override { own = random_state(replica.device); }
  void load(const SavedPart& saved, Transaction& transaction) override {
    transaction.on_roll_back([this, before = random_state(replica.device)] {
      set_random_state(replica.device, before);
    });
    set_random_state(replica.device, saved.own);
    if (saved.new_rank) fork_random_state(replica.device, replica.collectives.rank());
    transaction.on_commit([this] { replica.alignment.has_own_random = true; });
  }

  Replica& replica;
};

struct SavedTracked final : Saveable {
  explicit SavedTracked(Tracked given) : tracked(std::move(given)) {}

  void save(State&, State& own) const override { own = tracked.save(); }
  void load(const SavedPart& saved, Transaction& transaction) override {
    transaction.on_roll_back([this, before = host_copy(tracked.save())] { tracked.load(before); });
    tracked.load(saved.own);
  }

  Tracked tracked;
};

}}}  // namespace torchloop::v1::detail
