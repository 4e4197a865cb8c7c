#pragma once

#include <torch/nn/modules/batchnorm.h>

#include <list>
#include <memory>
#include <torchloop/distributed/group_statistics.hpp>
#include <vector>

namespace torchloop { inline namespace v1 { namespace detail {

/// Fails for a layer that has no tensor by which its calls could be known.
inline void require_syncable_norms(const std::string& name, const torch::nn::Module& model) {
  model.apply([&](const std::string& path, const torch::nn::Module& layer) {
    const bool is_norm = layer.as<torch::nn::BatchNorm1d>() != nullptr ||
                         layer.as<torch::nn::BatchNorm2d>() != nullptr ||
                         layer.as<torch::nn::BatchNorm3d>() != nullptr;
    require(!is_norm || !weights_of(layer).empty(), "sync_batch_norm: in model \"", name,
            "\", the BatchNorm ", path,
            " has neither affine nor track_running_stats, and needs one of them");
  });
}

/// The BatchNorm layers of the models that have `sync_batch_norm`. While such a layer is in
/// training mode, all processes must run it together, forward and backward.
class SyncedNorms : public std::enable_shared_from_this<SyncedNorms> {
 public:
  explicit SyncedNorms(const Collectives& collectives)
      : group_(c10::make_intrusive<NormGroup>(collectives)) {}

  NormGroup& group() const { return *group_; }

  void add(std::shared_ptr<torch::nn::Module> model) {
    models_.push_back(std::move(model));
    find_layers();
  }

  /// Again whenever training starts, since the program may have replaced some.
  void find_layers() {
    layers_.clear();
    statistics_ = TensorSet();
    for (const auto& model : models_) {
      add_layer(model);
      for (const auto& module : model->modules(/*include_self=*/false)) add_layer(module);
    }
  }

  bool is_statistic(const torch::Tensor& buffer) const { return statistics_.contains(buffer); }

  /// LibTorch's layers refuse to train on one sample before they reach the operator. So for as long
  /// as the result lives, they are told that they evaluate, and train all the same.
  [[nodiscard]] std::shared_ptr<void> allow_one_sample() {
    auto undo = std::make_shared<Undo>();
    undo->steps.emplace_back(
        [outer = std::exchange(Recomputation::scope_in_force, allowing_one_sample())] {
          Recomputation::scope_in_force = outer;
        });
    for (auto& layer : layers_) {
      disguise<torch::nn::BatchNorm1dImpl>(layer, *undo);
      disguise<torch::nn::BatchNorm2dImpl>(layer, *undo);
      disguise<torch::nn::BatchNorm3dImpl>(layer, *undo);
    }
    return undo;
  }

  /// `allow_one_sample`, for one who may outlive this.
  Recomputation::Scope allowing_one_sample() {
    return [weak = weak_from_this()] {
      const auto norms = weak.lock();
      return norms ? norms->allow_one_sample() : nullptr;
    };
  }

  /// While the result lives, no layer meets the other processes, not even one in disguise.
  [[nodiscard]] std::shared_ptr<void> keep_apart() {
    auto undo = std::make_shared<Undo>();
    undo->steps.emplace_back([this, outer = std::exchange(is_apart_, true)] { is_apart_ = outer; });
    return undo;
  }

 private:
  struct Layer {
    std::shared_ptr<torch::nn::Module> module;
    std::list<BatchNormOverride> overrides{};
    /// Set in disguise: counts a batch as the layer would have, and returns its momentum.
    std::function<double()> count_batch{};
  };

  struct Undo {
    ~Undo() {
      for (const auto& step : steps) step();
    }
    std::vector<std::function<void()>> steps;
  };

  /// An exported module has no class, so any vector of it may be a norm's weight or mean.
  void add_layer(const std::shared_ptr<torch::nn::Module>& module) {
    auto& layer = layers_.emplace_back(Layer{module});
    const auto buffers = module->named_buffers(/*recurse=*/false);
    auto tensors = module->parameters(/*recurse=*/false);
    for (const auto& buffer : buffers) {
      tensors.push_back(buffer.value());
      if (buffers.contains("running_mean")) statistics_.add(buffer.value());
    }
    for (const auto& tensor : tensors) {
      if (tensor.dim() == 1)
        layer.overrides.emplace_back(
            tensor, [this, &layer](const BatchNormCall& call) { return run(layer, call); });
    }
  }

  torch::Tensor run(const Layer& layer, BatchNormCall call) const {
    if (is_apart_) return {};
    if (layer.count_batch && !call.training) call.momentum = layer.count_batch();
    // A layer with no running statistics uses the batch's in evaluation too, where processes do not
    // meet.
    else if (!call.training || !layer.module->is_training()) return {};
    return batch_norm_over(group_, call);
  }

  template <class Norm>
  static void disguise(Layer& layer, Undo& undo) {
    auto* norm = dynamic_cast<Norm*>(layer.module.get());
    if (norm == nullptr || !norm->is_training()) return;
    layer.count_batch = [norm] {
      if (!norm->num_batches_tracked.defined()) return 0.;
      const auto batches =
          Recomputation::once([&] { return norm->num_batches_tracked.add_(1).clone(); });
      const auto momentum = norm->options.momentum();
      return momentum ? *momentum : 1 / batches.template item<double>();
    };
    undo.steps.emplace_back(
        [&layer, norm, tracks = std::exchange(norm->options.track_running_stats(), true)] {
          norm->options.track_running_stats(tracks);
          norm->train();
          layer.count_batch = nullptr;
        });
    norm->eval();
  }

  c10::intrusive_ptr<NormGroup> group_;
  std::vector<std::shared_ptr<torch::nn::Module>> models_;
  std::list<Layer> layers_;
  TensorSet statistics_;
  bool is_apart_ = false;
};

}}}  // namespace torchloop::v1::detail
