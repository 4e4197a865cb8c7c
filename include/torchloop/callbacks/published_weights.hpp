#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <torchloop/core/definitions.hpp>
#include <torchloop/core/handles.hpp>
#include <torchloop/core/weights.hpp>
#include <torchloop/train/callback.hpp>
#include <utility>

namespace torchloop { inline namespace v1 {

/// Options of `PublishedWeights`.
struct PublishOptions {
  /// Copies the weights after every so many updates, and at the start and the end of a fit.
  std::int64_t every_updates = 1;
};

/// Hands a model's newest weights to other threads, whole and with no wait for an update. Copies
/// share them: add one to the trainer, and give one to each thread that acts.
class PublishedWeights : public Callback {
 public:
  /// Publishes the weights that the model has now.
  template <class Module>
  explicit PublishedWeights(const Model<Module>& trained, const PublishOptions& options = {})
      : shared_(std::make_shared<Shared>()), model_(trained.ptr()), options_(options) {
    detail::require_positive("PublishedWeights", "every_updates", options.every_updates);
    publish();
  }

  /// From the training thread, for a loop of one's own.
  void publish() const;

  /// From any thread: the number of times that weights were published.
  std::int64_t version() const { return shared_->version; }

  /// From any thread: puts the newest weights in a model of that thread's, on any device. Returns
  /// their version.
  template <ModuleLike Module>
  std::int64_t copy_to(const Module& model) const {
    return copy_to_module(detail::pointee(model));
  }

  void on_fit_begin(Run&) override {
    if (!std::exchange(is_loaded_, false)) publish();
  }
  void on_update_end(Run& run) override {
    if (run.every(options_.every_updates)) publish();
  }
  void on_fit_end(Run&) override { publish(); }

  /// Those that are older than the model's, so that a resumed run acts with the same ones.
  void save(State& state) const override {
    if (options_.every_updates == 1) return;
    const auto snapshot = newest();
    for (const auto& [name, tensor] : snapshot->weights) state.set(name, tensor);
  }

  void load(const State& state) override {
    auto weights = detail::weights_of(*model_);
    for (auto& [name, tensor] : weights) {
      if (!state.contains(name) || state.get(name).sizes() != tensor.sizes()) return;
      tensor = state.get(name).to(tensor.device(), tensor.scalar_type(), /*non_blocking=*/false,
                                  /*copy=*/true);
    }
    hand_out(std::move(weights));
    is_loaded_ = true;
  }

 private:
  /// Never changed once it is published, so a reader needs the lock only to take hold of it.
  struct Snapshot {
    detail::NamedTensors weights;
    std::int64_t version;
  };

  struct Shared {
    std::mutex mutex;
    std::shared_ptr<const Snapshot> newest;
    /// The newest one's, to be read with no lock.
    std::atomic<std::int64_t> version;
  };

  std::shared_ptr<const Snapshot> newest() const {
    const std::scoped_lock lock(shared_->mutex);
    return shared_->newest;
  }

  void hand_out(detail::NamedTensors weights) const;
  std::int64_t copy_to_module(const torch::nn::Module& module) const;

  std::shared_ptr<Shared> shared_;
  std::shared_ptr<const torch::nn::Module> model_;
  PublishOptions options_;
  bool is_loaded_ = false;
};

}}  // namespace torchloop::v1

#if TORCHLOOP_DEFINITIONS
#include <torchloop/io/matching.hpp>

namespace torchloop { inline namespace v1 {

TORCHLOOP_INLINE void PublishedWeights::publish() const {
  auto weights = detail::weights_of(*model_);
  for (auto& named : weights) named.second = named.second.detach().clone();
  hand_out(std::move(weights));
}

TORCHLOOP_INLINE void PublishedWeights::hand_out(detail::NamedTensors weights) const {
  const auto earlier = newest();  // freed outside the lock
  auto snapshot = std::make_shared<const Snapshot>(
      Snapshot{std::move(weights), earlier ? earlier->version + 1 : 1});
  const std::scoped_lock lock(shared_->mutex);
  shared_->newest = std::move(snapshot);
  shared_->version = shared_->newest->version;
}

TORCHLOOP_INLINE std::int64_t PublishedWeights::copy_to_module(
    const torch::nn::Module& module) const {
  const auto snapshot = newest();
  detail::match_weights(detail::weights_of(module), detail::as_if_stored(snapshot->weights),
                        "PublishedWeights: the models differ")
      .run();
  return snapshot->version;
}

}}  // namespace torchloop::v1
#endif
