#pragma once

#include <torch/utils.h>

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <torchloop/device/placement.hpp>
#include <torchloop/metrics/accumulator.hpp>
#include <torchloop/metrics/confusion.hpp>
#include <torchloop/optim/adam.hpp>
#include <torchloop/optim/groups.hpp>
#include <torchloop/optim/sgd.hpp>
#include <torchloop/runtime/batches.hpp>
#include <torchloop/runtime/model.hpp>
#include <torchloop/runtime/optimizer.hpp>
#include <torchloop/runtime/set_up.hpp>
#include <torchloop/runtime/snapshot.hpp>

namespace torchloop { inline namespace v1 {

/// A device, a precision and a group of processes, with the models and optimizers that train
/// there. Copies share all of it.
class Runtime {
 public:
  /// Chooses the device, joins the group, and seeds LibTorch if a seed is given.
  explicit Runtime(const RuntimeOptions& options = {}) : state_(detail::set_up(options)) {}

  /// The device that models and batches go to.
  torch::Device device() const { return site().device; }
  /// The precision that models run in.
  Precision precision() const { return site().precision; }
  /// This process's number in its group, from 0.
  std::int64_t rank() const { return site().collectives.rank(); }
  /// The number of processes in the group.
  std::int64_t size() const { return site().collectives.size(); }
  /// One line on what was chosen, and why.
  std::string describe() const { return detail::describe(*state_); }
  /// Waits until the device has done all its work.
  void synchronize() const { detail::synchronize(device()); }

  /// Moves a module to the device, and keeps it in every checkpoint under `name`. It takes a
  /// module holder, a `shared_ptr` to a module, or a module.
  template <class Module>
  auto model(const std::string& name, Module module, const ModelOptions& options = {}) const {
    static_assert(detail::Adopt<Module>::possible,
                  "a model must be a torch::nn::Module, a holder such as torch::nn::Sequential, or "
                  "a shared_ptr to a module; for TorchScript, include <torchloop/script.hpp>");
    auto shared = detail::Adopt<Module>::shared(std::move(module));
    add_model(name, shared, options);
    using Handle = Model<typename decltype(shared)::element_type>;
    return detail::Access::make<Handle>(std::move(shared), state_->site, options);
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

  /// Takes an existing optimizer, and moves its state to where its parameters are.
  Optimizer optimizer(const std::string& name,
                      std::shared_ptr<torch::optim::Optimizer> existing) const {
    auto updater = state_->add_optimizer(name, std::move(existing));
    detail::move_state_to_parameters(*updater->optimizer);
    return detail::Access::make<Optimizer>(std::move(updater));
  }

  /// The batches of a `Loader`, a LibTorch loader or any range, on the device. A named range must
  /// outlive the result.
  template <detail::BatchRange Data>
  auto batches(Data&& data) const {
    // A tuple keeps a reference to a named range, and takes a temporary over.
    auto held = std::make_shared<std::tuple<Data>>(std::forward<Data>(data));
    using B = detail::BatchOf<Data>;
    return detail::Generated<B>([site = state_->site, held] {
      return detail::Next<B>(
          [held, next = detail::open_batches(site, std::get<0>(*held))] { return next(); });
    });
  }

  /// A scope in which operations outside `net(...)` also run in the runtime's precision.
  [[nodiscard]] AutocastScope autocast() const { return {device().type(), precision()}; }

  /// A scope without gradients, with all models in eval mode. Each submodule gets its mode back.
  [[nodiscard]] detail::Evaluating evaluating() const { return detail::Evaluating(site()); }

  /// Replaces the sums by those over all processes.
  template <std::size_t N>
  Accumulator<N>& sum(Accumulator<N>& totals) const {
    if (!with_others("sum")) return totals;
    for (auto& total : detail::Access::state(totals)) {
      const auto all = site().collectives.all_gather(total.saved());
      total = {};
      for (const auto& part : all) total.add_saved(part);
    }
    return totals;
  }

  /// Replaces the counts by those over all processes.
  ConfusionMatrix& sum(ConfusionMatrix& matrix) const {
    if (!with_others("sum")) return matrix;
    const auto counts = matrix.counts().to(torch::kDouble);
    site().collectives.start_all_reduce(counts)();
    detail::Access::state(matrix) = counts.to(torch::kLong);
    return matrix;
  }

  /// Keeps a variable in every checkpoint: a tensor, number, string, vector of numbers, module,
  /// generator or standard random engine, or an object with `save(State&)` and
  /// `load(const State&)`. It must live for as long as checkpoints are saved or loaded.
  template <detail::Trackable T>
  void track(const std::string& name, T& object) const {
    // Does not own it.
    state_->add_tracked(detail::track(name, std::shared_ptr<T>(std::shared_ptr<T>(), &object)));
  }

  /// The same for an object that the runtime shares.
  template <detail::SavesItself T>
  void track(const std::string& name, const std::shared_ptr<T>& object) const {
    detail::require(object != nullptr, "track: \"", name, "\" is null");
    state_->add_tracked(detail::track(name, object));
  }

  /// Writes all state to one checkpoint, atomically. Every process of a group calls it.
  void save(const std::filesystem::path& path) const {
    with_others("save");
    detail::save_checkpoint(*state_, path);
  }

  /// Restores every model, optimizer and tracked object that this runtime has by now, or fails
  /// with nothing changed. Other parts of the checkpoint are left aside.
  void load(const std::filesystem::path& path) const { detail::load_checkpoint(*state_, path); }

 private:
  friend detail::Access;

  detail::Site& site() const { return *state_->site; }

  /// Processes run a step different numbers of times, so they cannot meet inside one.
  bool with_others(const char* operation) const {
    detail::require(size() == 1 || !site().in_step, operation,
                    ": with several processes, call it from a callback and not from a step");
    return size() > 1;
  }

  void add_model(const std::string& name, std::shared_ptr<torch::nn::Module> module,
                 const ModelOptions& options) const {
    detail::require_new_name(
        "model", name,
        std::ranges::any_of(site().models, [&](const auto& other) { return other.first == name; }));
    detail::require(module != nullptr, "model: \"", name, "\" is null");
    detail::move_to(device(), *module);
    if (options.channels_last) {
      for (const auto& parameter : module->parameters()) {
        parameter.set_data(detail::channels_last(parameter.detach()));
      }
    }
    state_->add_model(name, std::move(module));
  }

  std::shared_ptr<detail::Parts> state_;
};

}}  // namespace torchloop::v1
