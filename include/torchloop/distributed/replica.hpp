#pragma once

#include <memory>
#include <set>
#include <string>
#include <torchloop/core/value_checks.hpp>
#include <torchloop/device/precision.hpp>
#include <torchloop/device/random.hpp>
#include <torchloop/distributed/batch_shares.hpp>
#include <torchloop/distributed/buffer_watch.hpp>
#include <torchloop/distributed/collectives.hpp>
#include <torchloop/distributed/model_lists.hpp>
#include <torchloop/distributed/synced_norms.hpp>
#include <torchloop/io/original_weights.hpp>
#include <vector>

namespace torchloop { inline namespace v1 { namespace detail {

/// For the models with `save_frozen` off: what their weights were when training began. Each is
/// released before it is first changed.
struct FrozenWeights {
  void before_update(const torch::optim::Optimizer& optimizer) {
    if (!originals.shares_any()) return;
    originals.notice_changes();
    for (const auto& parameter : parameters_of(optimizer)) {
      if (parameter.requires_grad() || parameter.grad().defined()) originals.release(parameter);
    }
  }

  /// Those models, and the ones among them that have not begun to train.
  std::set<std::string> omitting{}, awaiting_originals{};
  OriginalWeights originals{};
};

/// How far the processes are known to agree. Once they are `aligned`, all have the same weights
/// after every update, and `buffer_watch` keeps their buffers equal too.
struct Alignment {
  bool aligned = false;
  /// Until it is set, all processes draw the same random numbers.
  bool has_own_random = false;
  BufferWatch buffer_watch{};
};

/// This process's copy of the models, with the device that they are on and the group that keeps
/// them equal. It is the part of a runtime that its optimizers need.
struct Replica {
  NamedTensors weights() const { return models.weights(); }

  /// Fails on all processes, with the first weight or line of `settings` in which they differ.
  void require_same(const std::string& settings = "") const {
    std::string description;
    for (const auto& [name, tensor] : weights()) {
      description += text_of(name, ' ', tensor.scalar_type(), tensor.sizes(),
                             tensor.requires_grad() ? "\n" : " without gradient\n");
    }
    collectives.require_same(description + settings);
  }

  /// Checks that all processes have the same models and `settings`, and gives them rank 0's
  /// weights. Until the first call they all draw the same random numbers, so that data which the
  /// program makes before it trains is the same on all.
  void align(const std::string& settings = "") {
    if (!collectives.several()) return;
    require_same(settings);
    Tensors tensors;
    for (const auto& named : weights()) tensors.push_back(named.second);
    collectives.broadcast(tensors);
    if (synced_norms) synced_norms->find_layers();
    if (!alignment.has_own_random && collectives.rank() > 0)
      fork_random_state(device, collectives.rank());
    alignment.aligned = alignment.has_own_random = true;
  }

  void align_once() {
    if (!alignment.aligned) align();
  }

  /// Takes the originals of the models that `choose` accepts, if they await that.
  template <class Choose>
  void keep_originals(const Choose& choose, bool with_buffers) {
    for (const auto& [name, module] : models) {
      if (!choose(name) || frozen.awaiting_originals.erase(name) == 0) continue;
      const TensorSet parameters(module->parameters());
      if (collectives.several()) require_same();
      for (const auto& [key, tensor] : without_ties(weights_of(*module))) {
        if (!with_buffers && !parameters.contains(tensor)) continue;
        if (!alignment.aligned) collectives.broadcast({tensor});
        frozen.originals.add((name + '/').append(key), tensor, parameters.contains(tensor));
      }
    }
  }

  /// When training begins.
  void keep_originals(bool with_buffers) {
    if (!frozen.awaiting_originals.empty())
      keep_originals([](const std::string&) { return true; }, with_buffers);
  }

  torch::Device device;
  Precision precision;
  Collectives collectives;
  bool shards_optimizers = false;
  ModelList models{};
  OptimizerList optimizers{};
  FrozenWeights frozen{};
  Alignment alignment{};
  /// Null unless a model has `sync_batch_norm`, and there are several processes.
  std::shared_ptr<SyncedNorms> synced_norms{};

  LateChecks checks{};
  BatchShares shares{collectives.size()};
  /// The fits that are between `on_fit_begin` and their end.
  int fits_training = 0;
};

}}}  // namespace torchloop::v1::detail
