#pragma once

#include <torch/utils.h>

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <torchloop/checkpoint/tracked.hpp>
#include <torchloop/core/definitions.hpp>
#include <torchloop/data/loader.hpp>
#include <torchloop/metrics/accumulator.hpp>
#include <torchloop/metrics/confusion.hpp>
#include <torchloop/optim/adam.hpp>
#include <torchloop/optim/groups.hpp>
#include <torchloop/optim/rule.hpp>
#include <torchloop/optim/sgd.hpp>
#include <torchloop/runtime/evaluation_scope.hpp>
#include <torchloop/runtime/model.hpp>
#include <torchloop/runtime/optimizer.hpp>
#include <torchloop/runtime/options.hpp>

namespace torchloop { inline namespace v1 {

namespace detail {
struct RuntimeState;
}  // namespace detail

/// A device, a precision and a group of processes, with the models and optimizers that train
/// there. Copies share all of it. With several processes, all must call `batches`, `sum`,
/// `broadcast`, `on_rank_zero`, `save`, `wait_for_saves` and `load` together, and not from inside a
/// step.
class Runtime {
 public:
  /// Chooses the device, joins the group, and seeds LibTorch if a seed is given.
  explicit Runtime(const RuntimeOptions& options = {});

  /// The device that models and batches go to.
  torch::Device device() const;
  /// The precision that models run in.
  Precision precision() const;
  /// This process's number in its group, from 0.
  std::int64_t rank() const;
  /// The number of processes in the group.
  std::int64_t size() const;
  /// One line on what was chosen, and why.
  std::string describe() const;
  /// Waits until the device has done all its work.
  void synchronize() const;

  /// Moves a module to the device, and keeps it in every checkpoint under `name`. It takes a
  /// module holder, a `shared_ptr` to a module, or a module.
  template <class Module>
  auto model(const std::string& name, Module module, const ModelOptions& options = {}) const {
    static_assert(detail::Adopt<Module>::possible,
                  "a model must be a torch::nn::Module, a holder such as torch::nn::Sequential, or "
                  "a shared_ptr to a module; for TorchScript, include <torchloop/script.hpp>");
    auto shared = detail::Adopt<Module>::shared(std::move(module));
    auto state = add_model(name, shared, options);
    using Handle = Model<typename decltype(shared)::element_type>;
    return detail::Access::make<Handle>(std::move(shared), std::move(state));
  }

  /// Makes `SGD`, `Adam` or `AdamW` for a model, a list of parameters, or a braced list of those
  /// and of `ParameterGroup`s.
  template <std::derived_from<FusedOptimizer> T>
  Optimizer optimizer(const std::string& name, const ParameterGroups& trained,
                      const typename T::Options& options = {}) const {
    return optimizer(name, detail::make_optimizer<T>(trained, options));
  }

  /// Makes one of LibTorch's optimizers, with its own options.
  template <std::derived_from<torch::optim::Optimizer> T,
            std::derived_from<torch::optim::OptimizerOptions> Options>
  Optimizer optimizer(const std::string& name, const ParameterGroups& trained,
                      const Options& options) const {
    return optimizer(name, detail::make_optimizer<T>(trained, options));
  }

  /// Makes an optimizer of an update rule, such as `Muon`. Each group gets a copy of it.
  template <UpdateRule Rule>
  Optimizer optimizer(const std::string& name, const ParameterGroups& trained,
                      const Rule& rule = {}) const {
    return optimizer(name, detail::make_rule_optimizer(trained, rule));
  }

  /// Takes an existing optimizer, and moves its state to where its parameters are.
  template <std::derived_from<torch::optim::Optimizer> T>
  Optimizer optimizer(const std::string& name, std::shared_ptr<T> existing) const {
    // Behind a pointer to a base class, the size is unknown.
    const auto* given = existing.get();
    const bool is_exact = given != nullptr && typeid(*given) == typeid(T);
    return add_optimizer(name, std::move(existing), is_exact ? sizeof(T) : 0);
  }

  /// The same for anything else that converts to such a pointer.
  Optimizer optimizer(const std::string& name,
                      std::shared_ptr<torch::optim::Optimizer> existing) const {
    return add_optimizer(name, std::move(existing), 0);
  }

  /// The models by name.
  std::map<std::string, std::shared_ptr<torch::nn::Module>> models() const;
  /// The optimizers by name.
  std::map<std::string, Optimizer> optimizers() const;
  /// All models' parameters and buffers themselves, under "MODEL/KEY". A tied one comes once.
  std::map<std::string, torch::Tensor> weights() const;
  /// The same without the buffers.
  std::map<std::string, torch::Tensor> parameters() const;
  /// Copies of `weights()` on the CPU, which later training does not change.
  State snapshot_weights() const;
  /// The parameters of models with `save_frozen` off that no optimizer has trained yet. Each
  /// tensor serves as a copy, though it takes no memory until its parameter begins to train. Do not
  /// write to it.
  std::map<std::string, torch::Tensor> unchanged_weights() const;
  /// Copies a snapshot's weights into the models, in place. Weights that it lacks stay as they
  /// are. One that the models lack, or have in another shape, is a failure with nothing changed.
  void restore_weights(const State& snapshot) const;

  /// The batches of a `Loader`, a LibTorch loader or any range, on the device. A named range must
  /// outlive the result.
  template <BatchRange Data>
  auto batches(Data&& data) const {
    // A tuple keeps a reference to a named range, and takes a temporary over.
    auto held = std::make_shared<std::tuple<Data>>(std::forward<Data>(data));
    using B = detail::BatchOf<Data>;
    return detail::Generated<B>([runtime = *this, held] {
      auto stream = detail::stream_of<B>(std::get<0>(*held));
      return [held, next = runtime.open_pass(std::make_shared<decltype(stream)>(
                        std::move(stream)))]() -> std::optional<B> {
        const auto batch = next();
        return batch ? std::optional(batch->template as<B>()) : std::nullopt;
      };
    });
  }

  /// A scope in which operations outside `net(...)` also run in the runtime's precision.
  [[nodiscard]] AutocastScope autocast() const { return {device().type(), precision()}; }
  /// A scope without gradients, with all models in eval mode. Each submodule gets its mode back.
  [[nodiscard]] EvaluationScope evaluating() const;

  /// The sum of a number over all processes.
  double sum(double value) const;
  /// The sum of a tensor over all processes, as a new tensor of its shape, type and device.
  /// Booleans are counted in int64.
  torch::Tensor sum(const torch::Tensor& tensor) const;

  /// Replaces the sums by those over all processes.
  template <std::size_t N>
  Accumulator<N>& sum(Accumulator<N>& totals) const {
    auto& state = detail::Access::state(totals);
    for (auto& total : state.sums) sum_in_place(total);
    state.of_all_processes = true;
    return totals;
  }

  /// Replaces the counts by those over all processes.
  ConfusionMatrix& sum(ConfusionMatrix& matrix) const;
  /// Overwrites a tensor, in place, with that of the process `root`.
  void broadcast(const torch::Tensor& tensor, std::int64_t root = 0) const;
  /// Runs `work` on rank 0 while the others wait. If it throws, this throws on every process.
  void on_rank_zero(const std::function<void()>& work) const;

  /// Keeps a variable in every checkpoint: a tensor or any batch type, a number, string, vector of
  /// numbers, module, generator or standard random engine, or an object with `save(State&)` and
  /// `load(const State&)`. It must live for as long as checkpoints are saved or loaded.
  template <Trackable T>
  void track(const std::string& name, T& object) const {
    // Does not own it.
    add_tracked(detail::track(name, std::shared_ptr<T>(std::shared_ptr<T>(), &object), device()));
  }

  /// The same for an object that the runtime shares.
  template <SavesItself T>
  void track(const std::string& name, const std::shared_ptr<T>& object) const {
    detail::require(object != nullptr, "track: \"", name, "\" is null");
    add_tracked(detail::track(name, object, device()));
  }

  /// Writes all state to one checkpoint, atomically.
  void save(const std::filesystem::path& path, const SaveOptions& options = {}) const;

  /// Waits until all background saves are whole on disk, and frees their copies. A `fit` does so
  /// when it ends.
  void wait_for_saves() const;

  /// Restores every model, optimizer and tracked object that this runtime has by now, or fails
  /// with nothing changed. Other parts of the checkpoint are left aside. Trainers get their
  /// progress, also those made later, unless the runtime has no optimizer yet.
  void load(const std::filesystem::path& path) const;

 private:
  friend detail::Access;

  detail::ModelState add_model(const std::string& name, std::shared_ptr<torch::nn::Module> module,
                               const ModelOptions& options) const;
  void add_tracked(detail::Tracked tracked) const;
  Optimizer add_optimizer(const std::string& name,
                          std::shared_ptr<torch::optim::Optimizer> existing,
                          std::size_t bytes) const;
  detail::Next<detail::AnyBatch> open_pass(std::shared_ptr<detail::BatchStream> stream) const;
  void sum_in_place(detail::Sum& total) const;

  std::shared_ptr<detail::RuntimeState> state_;
};

namespace detail {
/// `snapshot_weights()`, but with `unchanged_weights()` where those can stand in for copies.
State snapshot_sharing_unchanged(const Runtime& runtime);
}  // namespace detail

}}  // namespace torchloop::v1

#if TORCHLOOP_DEFINITIONS
#include <torchloop/runtime/runtime_definitions.hpp>
#endif
