#pragma once

// The functions of `Runtime`. Only runtime.hpp includes this, after the class.

#include <torchloop/checkpoint/finding.hpp>
#include <torchloop/device/placement.hpp>
#include <torchloop/runtime/own_loop_pass.hpp>
#include <torchloop/runtime/saving.hpp>
#include <torchloop/runtime/start.hpp>

namespace torchloop { inline namespace v1 {

namespace detail {

/// Processes run a step different numbers of times, so they cannot meet inside one.
inline const Collectives& outside_step(const RuntimeState& runtime, const char* operation) {
  require(!runtime.collectives().several() || !runtime.running_step, operation,
          ": with several processes, call it from a callback and not from a step");
  runtime.collectives().require_together(operation);
  return runtime.collectives();
}

}  // namespace detail

TORCHLOOP_INLINE Runtime::Runtime(const RuntimeOptions& options)
    : state_(detail::start_runtime(options)) {}

TORCHLOOP_INLINE torch::Device Runtime::device() const { return state_->replica->device; }
TORCHLOOP_INLINE Precision Runtime::precision() const { return state_->replica->precision; }
TORCHLOOP_INLINE std::int64_t Runtime::rank() const { return state_->collectives().rank(); }
TORCHLOOP_INLINE std::int64_t Runtime::size() const { return state_->collectives().size(); }
TORCHLOOP_INLINE std::string Runtime::describe() const { return detail::describe(*state_); }
TORCHLOOP_INLINE void Runtime::synchronize() const {
  detail::synchronize(device());
  state_->replica->checks.read();
}

TORCHLOOP_INLINE detail::ModelState Runtime::add_model(const std::string& name,
                                                       std::shared_ptr<torch::nn::Module> module,
                                                       const ModelOptions& options) const {
  detail::require_new_name("model", name, models().contains(name));
  detail::require(module != nullptr, "model: \"", name, "\" is null");
  if (options.sync_batch_norm) detail::require_syncable_norms(name, *module);
  detail::move_to(device(), *module);
  detail::for_each_loaded(*module, [](const auto&, auto& part) { part.in_runtime = true; });
  if (options.channels_last) {
    for (const auto& parameter : module->parameters()) {
      parameter.set_data(detail::channels_last(parameter.detach()));
    }
  }
  auto& replica = *state_->replica;
  replica.models.emplace_back(name, module);
  replica.alignment.aligned = false;
  if (!options.save_frozen) {
    replica.frozen.omitting.insert(name);
    replica.frozen.awaiting_originals.insert(name);
  }
  detail::ModelState state{device(), precision(), options};
  if (options.sync_batch_norm && size() > 1) {
    if (!replica.synced_norms)
      replica.synced_norms = std::make_shared<detail::SyncedNorms>(replica.collectives);
    replica.synced_norms->add(std::move(module));
    state.allow_one_sample = replica.synced_norms->allowing_one_sample();
  }
  return state;
}

TORCHLOOP_INLINE Optimizer Runtime::add_optimizer(const std::string& name,
                                                  std::shared_ptr<torch::optim::Optimizer> existing,
                                                  std::size_t bytes) const {
  auto updater = state_->add_optimizer(name, std::move(existing));
  updater->bytes_of_optimizer = bytes;
  detail::move_state_to_parameters(*updater->optimizer);
  return detail::Access::make<Optimizer>(std::move(updater), state_);
}

TORCHLOOP_INLINE void Runtime::add_tracked(detail::Tracked tracked) const {
  state_->add_tracked(std::move(tracked));
}

TORCHLOOP_INLINE std::map<std::string, std::shared_ptr<torch::nn::Module>> Runtime::models() const {
  return {state_->replica->models.begin(), state_->replica->models.end()};
}

TORCHLOOP_INLINE std::map<std::string, Optimizer> Runtime::optimizers() const {
  std::map<std::string, Optimizer> named;
  for (const auto& updater : state_->optimizers) {
    named.emplace(updater->name, detail::Access::make<Optimizer>(updater, state_));
  }
  return named;
}

TORCHLOOP_INLINE std::map<std::string, torch::Tensor> Runtime::weights() const {
  const auto all = state_->replica->weights();
  return {all.begin(), all.end()};
}

TORCHLOOP_INLINE std::map<std::string, torch::Tensor> Runtime::parameters() const {
  const auto all = state_->replica->models.parameters();
  return {all.begin(), all.end()};
}

TORCHLOOP_INLINE State Runtime::snapshot_weights() const {
  State snapshot;
  for (const auto& [name, tensor] : state_->replica->weights()) {
    snapshot.set(name, detail::host_copy(tensor));
  }
  return snapshot;
}

TORCHLOOP_INLINE std::map<std::string, torch::Tensor> Runtime::unchanged_weights() const {
  return state_->replica->frozen.originals.shared();
}

TORCHLOOP_INLINE State detail::snapshot_sharing_unchanged(const Runtime& runtime) {
  const auto unchanged = runtime.unchanged_weights();
  State snapshot;
  for (const auto& [name, tensor] : runtime.weights()) {
    const auto found = unchanged.find(name);
    const bool shares =
        found != unchanged.end() && identity_of(found->second) == identity_of(tensor);
    snapshot.set(name, shares ? found->second : host_copy(tensor));
  }
  return snapshot;
}

TORCHLOOP_INLINE void Runtime::restore_weights(const State& snapshot) const {
  auto given = state_->replica->weights();
  std::erase_if(given, [&](const auto& named) { return !snapshot.contains(named.first); });
  detail::match_weights(given, detail::as_if_stored(snapshot.tensors()),
                        "restore_weights: the snapshot does not fit the models")
      .run();
}

TORCHLOOP_INLINE detail::Next<detail::AnyBatch> Runtime::open_pass(
    std::shared_ptr<detail::BatchStream> stream) const {
  state_->replica->align_once();
  return [pass = std::make_shared<detail::OwnLoopPass>(std::move(stream), state_->replica)] {
    return pass->next();
  };
}

TORCHLOOP_INLINE EvaluationScope Runtime::evaluating() const {
  return detail::Access::make<EvaluationScope>(state_->replica->models);
}

TORCHLOOP_INLINE double Runtime::sum(double value) const {
  return detail::outside_step(*state_, "sum").all_reduce({value}).front();
}

TORCHLOOP_INLINE torch::Tensor Runtime::sum(const torch::Tensor& tensor) const {
  const auto& collectives = detail::outside_step(*state_, "sum");
  collectives.require_same_shape("sum", tensor);
  // The transports add up 64-bit integers, floats and doubles.
  const auto type = tensor.scalar_type() == torch::kBool ? torch::kLong : tensor.scalar_type();
  const auto wide = c10::isIntegralType(type, /*includeBool=*/false)
                        ? torch::kLong
                        : c10::promoteTypes(type, torch::kFloat);
  const auto total =
      tensor.detach().to(wide, /*non_blocking=*/false, /*copy=*/true, at::MemoryFormat::Contiguous);
  if (collectives.several() && total.numel() > 0) collectives.start_all_reduce(total)();
  return total.to(type);
}

TORCHLOOP_INLINE void Runtime::sum_in_place(detail::Sum& total) const {
  const auto& collectives = detail::outside_step(*state_, "sum");
  if (!collectives.several()) return;
  const auto parts = collectives.all_gather(total.saved());
  total = {};
  for (const auto& part : parts) total.add_saved(part);
}

TORCHLOOP_INLINE ConfusionMatrix& Runtime::sum(ConfusionMatrix& matrix) const {
  auto& state = detail::Access::state(matrix);
  state = {size() > 1 ? sum(detail::host_copy(state.counts)) : state.counts,
           /*of_all_processes=*/true};
  return matrix;
}

TORCHLOOP_INLINE void Runtime::broadcast(const torch::Tensor& tensor, std::int64_t root) const {
  const auto& collectives = detail::outside_step(*state_, "broadcast");
  collectives.require_same_shape(detail::text_of("broadcast from rank ", root), tensor);
  detail::require(root >= 0 && root < size(), "broadcast: root must be from 0 to ", size() - 1,
                  ", got ", root);
  collectives.broadcast({tensor}, root);
}

TORCHLOOP_INLINE void Runtime::on_rank_zero(const std::function<void()>& work) const {
  detail::outside_step(*state_, "on_rank_zero").on_rank_zero(work);
}

TORCHLOOP_INLINE void Runtime::save(const std::filesystem::path& path,
                                    const SaveOptions& options) const {
  detail::outside_step(*state_, "save");
  detail::save_runtime(*state_, path, options);
}

TORCHLOOP_INLINE void Runtime::wait_for_saves() const {
  detail::outside_step(*state_, "wait_for_saves");
  state_->writer.wait();
  state_->writer.free_memory();
}

TORCHLOOP_INLINE void Runtime::load(const std::filesystem::path& path) const {
  const auto& collectives = detail::outside_step(*state_, "load");
  state_->writer.wait();
  std::filesystem::path meant;
  collectives.on_all([&] { meant = detail::as_it_was_then(path, state_->phases); });
  auto snapshot =
      detail::read_checkpoint(meant, collectives, /*with_parts=*/!state_->optimizers.empty());
  if (detail::lacks_history(snapshot) && !state_->optimizers.empty()) {
    const detail::CheckpointFolder folder(std::filesystem::absolute(meant).parent_path());
    collectives.on_all(
        [&] { snapshot = detail::with_history(snapshot, folder.fits_in_newest_end()); });
  }
  detail::restore_runtime(*state_, snapshot, detail::Take::what_it_has);
  const auto trained = state_->optimizers.empty() ? State() : snapshot.get<State>("trained");
  state_->phases.set_aside = {*state_->replica, trained};
}

}}  // namespace torchloop::v1
