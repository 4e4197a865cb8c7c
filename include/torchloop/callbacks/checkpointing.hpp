#pragma once

#include <cstdint>
#include <filesystem>
#include <iostream>
#include <memory>
#include <string>
#include <torchloop/callbacks/checkpoint_folder.hpp>
#include <torchloop/callbacks/watch.hpp>
#include <utility>

namespace torchloop { inline namespace v1 {

/// Options of `Checkpointing`.
struct CheckpointingOptions {
  /// The run's folder, which is created. All processes of a group must see it.
  std::filesystem::path directory = "checkpoints";
  /// Saves after every so many updates. With 0 it saves after each epoch.
  std::int64_t every_updates = 0;
  /// The number of newest checkpoints that stay.
  std::int64_t keep = 2;
  /// Goes on from the newest whole checkpoint, if there is one. Without this, a folder that holds
  /// checkpoints is a failure.
  bool resume = false;
  /// The full name of a metric, whose best moment is kept as `best.safetensors`.
  std::string best{};
  /// Which way that metric should go.
  Goal goal = Goal::automatic;
};

/// Saves all state regularly, when another callback asks for it, and when `fit` ends.
class Checkpointing : public detail::Watcher {
 public:
  /// The folder is first touched in `fit`.
  explicit Checkpointing(CheckpointingOptions options = {})
      : Watcher("Checkpointing", options.best, options.goal, 0), options_(std::move(options)) {
    detail::require(!options_.directory.empty(), "Checkpointing: directory must not be empty");
    detail::require_positive("Checkpointing", "keep", options_.keep);
    detail::require(options_.every_updates >= 0,
                    "Checkpointing: every_updates must not be negative, got ",
                    options_.every_updates);
  }

  void on_setup(Run& run) override {
    auto& parts = detail::Access::state(run).parts();
    parts.site->collectives.on_rank_zero([&] {
      folder_ = std::make_shared<detail::CheckpointFolder>(options_.directory);
      detail::require(started_ || options_.resume || folder_->checkpoints().empty(),
                      "Checkpointing: ", options_.directory.string(),
                      " already holds checkpoints; "
                      "set .resume = true to go on from them, or choose another folder");
    });
    if (!started_ && options_.resume && resume(parts)) saved_at_ = moment_of(run);
    started_ = true;
  }

  void on_update_end(Run& run) override {
    if (options_.every_updates > 0 && run.updates() % options_.every_updates == 0) run.save();
  }

  void on_epoch_end(Run& run) override {
    Watcher::on_epoch_end(run);
    if (options_.every_updates == 0) run.save();
  }

  void on_save(Run& run) override {
    const bool best = std::exchange(improved_, false);
    if (!best && saved_at_ == moment_of(run)) return;
    const auto& parts = detail::Access::state(run).parts();
    const auto state = detail::snapshot(parts);
    parts.site->collectives.on_rank_zero([&] {
      // First, so that a run killed between the two comes by here again.
      if (best) {
        detail::write_checkpoint(options_.directory / detail::CheckpointFolder::best_name, state);
      }
      if (saved_at_ == moment_of(run)) return;
      const auto path = options_.directory / detail::CheckpointFolder::name_at(run.updates());
      detail::write_checkpoint(path, state);
      folder_->keep(options_.keep, path);
    });
    saved_at_ = moment_of(run);
  }

  void on_fit_end(Run&) override { folder_.reset(); }
  void on_fit_abort(Run&) noexcept override { folder_.reset(); }

 private:
  using Moment = std::array<std::int64_t, 3>;

  static Moment moment_of(const Run& run) { return {run.epochs(), run.batches(), run.updates()}; }

  void on_value(Run& run, bool improved) override {
    improved_ = improved;
    if (improved) run.save();
  }

  bool resume(detail::Parts& parts) const {
    const auto& collectives = parts.site->collectives;
    detail::CheckpointFolder::Found found;
    collectives.on_rank_zero([&] { found = folder_->newest_whole(); });
    const auto name = collectives.all_gather(found.path.filename().string()).front();
    if (name.empty()) return false;
    collectives.on_all([&] {
      if (collectives.rank() != 0) found.state = detail::read_checkpoint(options_.directory / name);
    });
    detail::Restorer(parts, found.state, /*whole=*/true).run();
    for (const auto& [path, cause] : found.damaged) {
      TORCH_WARN(cause, "; resuming from ", name);
      // Out of the way, or `keep` would count it and remove a whole one.
      std::filesystem::rename(path, path.string() + ".damaged");
    }
    return true;
  }

  CheckpointingOptions options_;
  std::shared_ptr<detail::CheckpointFolder> folder_;  // on rank 0, during fit
  Moment saved_at_{};
  bool started_ = false;
  bool improved_ = false;
};

}}  // namespace torchloop::v1
