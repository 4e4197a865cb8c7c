#pragma once

#include <memory>
#include <set>
#include <string>
#include <torchloop/checkpoint/finding.hpp>
#include <torchloop/checkpoint/omitted.hpp>
#include <torchloop/checkpoint/saved_parts.hpp>
#include <torchloop/checkpoint/snapshot.hpp>
#include <torchloop/runtime/options.hpp>
#include <torchloop/runtime/runtime_state.hpp>
#include <vector>

// Turns a runtime into a snapshot, and back.

namespace torchloop { inline namespace v1 { namespace detail {

/// All of a runtime's parts but its trainers and their streams.
inline Saveables saveables_of(const RuntimeState& runtime) {
  Saveables parts;
  for (const auto& [name, module] : runtime.replica->models) {
    parts.emplace_back("model/" + name, std::make_shared<SavedModel>(name, *module));
  }
  for (const auto& updater : runtime.optimizers) {
    parts.emplace_back("optimizer/" + updater->name, std::make_shared<SavedOptimizer>(*updater));
  }
  parts.emplace_back("random", std::make_shared<SavedGenerators>(*runtime.replica));
  for (const auto& tracked : runtime.tracked) {
    parts.emplace_back("tracked/" + tracked.name, std::make_shared<SavedTracked>(tracked));
  }
  return parts;
}

inline Saveables::value_type streams_of(RuntimeState& runtime) {
  return {"streams", {std::shared_ptr<void>(), &runtime.feeds}};
}

inline State snapshot_of(RuntimeState& runtime) {
  runtime.collectives().on_all([&] { runtime.require_saveable_optimizers(); });
  runtime.replica->align_once();
  auto parts = saveables_of(runtime);
  parts.push_back(streams_of(runtime));
  for (std::size_t number = 0; number < runtime.trainers.size(); ++number) {
    if (auto trainer = runtime.trainers[number].lock()) {
      parts.emplace_back(text_of("trainer/", number), trainer);
    }
  }
  auto snapshot = take_snapshot(parts, runtime.collectives());
  if (runtime.seed) snapshot.set("seed", *runtime.seed);
  snapshot.set("changed",
               runtime.changes.saved(/*with_modes=*/runtime.phases.fits_to_save.has_value()));
  if (runtime.phases.fits_to_save) snapshot.set("fits", *runtime.phases.fits_to_save);
  return snapshot;
}

/// See `Runtime::save`.
inline void save_runtime(RuntimeState& runtime, const std::filesystem::path& path,
                         const SaveOptions& options) {
  const auto& collectives = runtime.collectives();
  // The saves of one `on_save` are of one moment, and queue up.
  if (!runtime.phases.fits_to_save) runtime.writer.wait();
  runtime.read_checks();
  runtime.require_finite_statistics();
  runtime.check_steps();
  const auto snapshot = snapshot_of(runtime);
  // The working folder may change before a thread comes to write.
  CheckpointWrite job{
      .path = options.background && !path.empty() ? std::filesystem::absolute(path) : path,
      .rank = collectives.rank(),
      .ranks = collectives.size(),
      .before = options.before_write,
      .after = options.after_write};
  for (const auto& [key, tensor] : snapshot.tensors()) {
    if (key.starts_with("shard/")) job.shard.set(key, tensor);
    else if (job.rank == 0) job.whole.set(key, tensor);
  }
  if (std::ranges::any_of(runtime.optimizers, &Updater::is_sharded)) {
    // Beside rank 0's file, even where a process's own path has its id or the time in it.
    const auto beside = chosen_path(collectives, [&] { return PartsFolder::real_path(path); });
    job.parts.emplace(beside, collectives.all_gather(PartsFolder::new_token()).front());
    job.parts->name_in(job.whole);
  }
  collectives.on_rank_zero([&] {
    require(path.has_filename(), "cannot write \"", path.string(), "\": it names no file");
    show_other_weights(job.whole, *runtime.replica, options.weights);
    job.whole = without_what_is_known(job.whole, *runtime.replica);
  });
  if (options.background) runtime.writer.start(std::move(job));
  else runtime.writer.write(job);
}

/// How much of a snapshot a runtime takes.
enum class Take : std::uint8_t { what_it_has, everything };

/// Fails unless the snapshot has each model, optimizer and tracked object of the runtime.
inline void require_parts(const RuntimeState& runtime, const State& snapshot, Take take) {
  const auto compare = [&](const char* kind, const std::string& prefix,
                           const std::vector<std::string>& wanted) {
    auto saved = names_below(snapshot, prefix);
    for (const auto& name : wanted) {
      require(saved.contains(name), "checkpoint: it has no ", kind, " \"", name, '"',
              saved.empty() ? "" : "; it has: " + c10::Join(", ", saved));
    }
    for (const auto& name : wanted) saved.erase(name);
    require(take == Take::what_it_has || saved.empty(), "checkpoint: this program lacks its ", kind,
            ": ", c10::Join(", ", saved));
  };
  std::vector<std::string> models, optimizers, tracked;
  for (const auto& [name, module] : runtime.replica->models) {
    if (!weights_of(*module).empty()) models.push_back(name);
  }
  std::ranges::transform(runtime.optimizers, std::back_inserter(optimizers), &Updater::name);
  std::ranges::transform(runtime.tracked, std::back_inserter(tracked), &Tracked::name);
  const auto ranks = std::max<std::int64_t>(snapshot.get<std::int64_t>("ranks"), 1);
  compare("model", "model", models);
  compare("optimizer", "optimizer", optimizers);
  compare("tracked object", text_of("rank/", runtime.collectives().rank() % ranks, "/tracked"),
          tracked);
}

inline void restore_runtime(RuntimeState& runtime, const State& saved, Take take) {
  const auto snapshot = made_whole(saved, *runtime.replica);
  const auto& collectives = runtime.collectives();
  collectives.on_all([&] { require_parts(runtime, snapshot, take); });
  auto parts = saveables_of(runtime);
  std::map<std::size_t, SavedPart> unclaimed;
  // Progress belongs with the optimizers that made it. Without them, a trainer starts from nothing.
  const bool models_alone = runtime.optimizers.empty() && snapshot.contains("optimizer");
  std::map<std::size_t, State> callbacks_for_evaluation;
  for (const auto& name : names_below(snapshot, "trainer")) {
    const std::size_t number = std::stoul(name);
    const auto key = "trainer/" + name;
    const auto trainer =
        number < runtime.trainers.size() ? runtime.trainers[number].lock() : nullptr;
    if (models_alone) callbacks_for_evaluation[number] = snapshot.get<State>(key + "/callbacks");
    else if (trainer) parts.emplace_back(key, trainer);
    else unclaimed[number] = saved_part(snapshot, key, collectives);
  }
  if (!models_alone) parts.push_back(streams_of(runtime));
  restore(snapshot, parts, collectives);
  runtime.unclaimed_trainers = std::move(unclaimed);
  runtime.callbacks_for_evaluation = std::move(callbacks_for_evaluation);
  if (!models_alone) runtime.changes.load(snapshot.get<State>("changed"));
}

}}}  // namespace torchloop::v1::detail
