#pragma once

#include <array>
#include <cstdint>
#include <filesystem>
#include <limits>
#include <memory>
#include <optional>
#include <string>
#include <torchloop/callbacks/watch.hpp>
#include <utility>

namespace torchloop { inline namespace v1 {

namespace detail {
class File;
}  // namespace detail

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
  /// The full name of a metric, whose best moment is kept as `best.safetensors`. Loading that
  /// gives the weights that earned the value, also under `WeightAverage`.
  std::string best{};
  /// Which way that metric should go.
  Goal goal = Goal::automatic;
  /// In a program with several fits, the last checkpoint of so many earlier ones stays too; by
  /// default of all. When the program runs again, the fits before those return without their
  /// weights.
  std::int64_t keep_fits = std::numeric_limits<std::int64_t>::max();
  /// Training waits only for a copy to the host, and goes on while that is written. A write that
  /// fails throws at the next save, or at the end of `fit`, which waits for the last one.
  bool background = false;
};

/// Saves all state regularly, when another callback asks for it, and when `fit` ends.
class Checkpointing : public MetricWatcher {
 public:
  /// The folder is first touched in `fit`.
  explicit Checkpointing(CheckpointingOptions options = {})
      : MetricWatcher("Checkpointing", options.best, options.goal, 0),
        options_(std::move(options)) {
    detail::require(!options_.directory.empty(), "Checkpointing: directory must not be empty");
    detail::require_positive("Checkpointing", "keep", options_.keep);
    detail::require(options_.every_updates >= 0,
                    "Checkpointing: every_updates must not be negative, got ",
                    options_.every_updates);
    detail::require(options_.keep_fits >= 0, "Checkpointing: keep_fits must not be negative, got ",
                    options_.keep_fits);
  }

  void on_setup(Run& run) override;

  void on_update_end(Run& run) override {
    saved_at_.reset();  // `Runtime::load` can lead to the same counts a second time
    if (run.every(options_.every_updates)) run.save();
  }

  void on_epoch_end(Run& run) override {
    MetricWatcher::on_epoch_end(run);
    if (options_.every_updates == 0) run.save();
  }

  void on_save(Run& run) override;
  void on_fit_end(Run&) override { lock_.reset(); }
  void on_fit_abort(Run&) noexcept override {
    lock_.reset();
    if (options_.background) saved_at_.reset();  // the last write may have failed
  }

 private:
  using Moment = std::array<std::int64_t, 3>;

  static Moment moment_of(const Run& run) { return {run.epochs(), run.batches(), run.updates()}; }

  /// A best value whose checkpoint is still to be written.
  struct Best {
    /// Those that earned it. `WeightAverage` or the program may change the models before the save.
    State weights;
    bool provisional;
  };

  void on_value(Run& run, bool improved) override {
    if (improved) ask_to_save_best(run, /*provisional=*/false);
  }

  void on_provisional_value(Run& run, bool improved) override {
    if (improved) ask_to_save_best(run, /*provisional=*/true);
  }

  void ask_to_save_best(Run& run, bool provisional) {
    new_best_ = {
        run.runtime().rank() == 0 ? detail::snapshot_sharing_unchanged(run.runtime()) : State(),
        provisional};
    run.save();
  }

  CheckpointingOptions options_;
  std::shared_ptr<detail::File> lock_;  // on rank 0, during fit
  std::optional<Moment> saved_at_ = Moment{};
  bool started_ = false;
  std::optional<Best> new_best_;
};

}}  // namespace torchloop::v1

#if TORCHLOOP_DEFINITIONS

#include <torchloop/checkpoint/folder.hpp>

namespace torchloop { inline namespace v1 {

TORCHLOOP_INLINE void Checkpointing::on_setup(Run& run) {
  run.runtime().on_rank_zero([&] {
    const detail::CheckpointFolder folder(options_.directory);
    lock_ = std::make_shared<detail::File>(folder.lock());
    detail::require(started_ || options_.resume || folder.checkpoints().empty(),
                    "Checkpointing: ", options_.directory.string(),
                    " already holds checkpoints; set .resume = true to go on from them, or choose "
                    "another folder");
  });
  const bool keeps_all = options_.keep_fits == CheckpointingOptions().keep_fits;
  if (run.resume(options_.directory, {.skip_lost_fits = !keeps_all,
                                      .ignore_other_names = started_ || !options_.resume}))
    saved_at_ = moment_of(run);
  started_ = true;
  new_best_.reset();
}

TORCHLOOP_INLINE void Checkpointing::on_save(Run& run) {
  const auto directory = std::filesystem::absolute(options_.directory);
  const detail::CheckpointFolder folder(directory);
  run.runtime().on_rank_zero([&] {
    if (new_best_ || folder.has_provisional_best())
      folder.keep_earlier_best(run.fits(), options_.keep_fits);
  });
  // The best one goes first: a run that is killed between the two files then resumes from before
  // this moment, and writes both again.
  if (const auto best = std::exchange(new_best_, std::nullopt)) {
    run.runtime().save(directory / detail::CheckpointFolder::best_name,
                       {.weights = best->weights,
                        .background = options_.background,
                        .before_write = [folder, provisional = best->provisional] {
                          provisional ? folder.set_best_aside() : folder.take_best_back();
                        }});
  }
  if (saved_at_ == moment_of(run)) return;
  const auto path = folder.path_for(run.updates());
  run.runtime().save(path, {.background = options_.background,
                            .before_write =
                                [folder, path, fits = run.fits()] {
                                  folder.take_best_back();
                                  folder.make_room(path, fits);
                                },
                            .after_write =
                                [folder, path, options = options_] {
                                  folder.prune(path, options.keep, options.keep_fits);
                                }});
  saved_at_ = moment_of(run);
}

}}  // namespace torchloop::v1

#endif
