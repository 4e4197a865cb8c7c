#pragma once

#include <memory>
#include <string>
#include <torchloop/train/loop.hpp>
#include <utility>

namespace torchloop { inline namespace v1 { namespace detail {

inline void check(const FitOptions& options, bool validates) {
  require_positive("fit", "accumulate", options.accumulate);
  for (const auto& [name, value] : {std::pair{"epochs", options.epochs.value_or(0)},
                                    {"updates", options.updates.value_or(0)},
                                    {"validate_every_updates", options.validate_every_updates},
                                    {"validation_batches", options.validation_batches}}) {
    require(value >= 0, "fit: ", name, " must not be negative, got ", value);
  }
  require(validates || options.validate_every_updates == 0,
          "fit: validate_every_updates needs validation data");
}

/// One call of `fit`, or the time from `begin` to `end`: all that comes before and after the loop.
///
/// A trainer has one at a time. If it is destroyed before `end` has returned, the fit is aborted
/// and the trainer goes back to its last update.
class Fit {
 public:
  /// The streams must outlive it.
  Fit(std::shared_ptr<TrainerState> trainer, BatchStream& train, BatchStream* valid,
      const FitOptions& options)
      : trainer_(std::move(trainer)), loop_(*trainer_) {
    require(!trainer_->fitting, "fit: this trainer is already in fit, or between begin and end");
    check(options, valid != nullptr);
    MicroBatcher micro_batcher(options.micro_batch);
    micro_batcher.found_limit = trainer_->micro_batcher.found_limit;
    trainer_->micro_batcher = micro_batcher;
    trainer_->fit = {
        .options = options, .train = &train, .valid = valid, .epoch_size = train.size()};
    if (!options.epochs && !options.updates)
      trainer_->fit.options.epochs = trainer_->counters.position.epoch + 1;
    std::erase_if(trainer_->records(), [](const Record& record) { return record.provisional; });
    trainer_->commit();
    trainer_->fitting = true;
  }

  ~Fit() {
    trainer_->timer.stop();
    if (!std::exchange(trainer_->fitting, false)) return;
    trainer_->roll_back();
    trainer_->callbacks.undo(&Callback::on_fit_abort, *trainer_->run);
  }

  Fit(const Fit&) = delete;
  Fit& operator=(const Fit&) = delete;

  History run() {
    begin();
    while (!finished()) loop_.train_epoch();
    return end();
  }

  void begin() {
    trainer_->notify(&Callback::on_setup);
    const auto& options = trainer_->fit.options;
    const auto& counters = trainer_->counters;
    past_limit_ = counters.epochs_begun() > options.epochs.value_or(counters.epochs_begun()) ||
                  counters.updates > options.updates.value_or(counters.updates);
    if (past_limit_) return;
    trainer_->callbacks.forget_loaded();
    if (trainer_->collectives().several()) trainer_->replica().align(settings());
    const bool same_data = compare_data();
    trainer_->notify(&Callback::on_fit_begin);
    loop_.act_on_requests();
    if (same_data && counters.epoch_is_complete && !loop_.stopped()) loop_.end_epoch();
  }

  /// Between `begin` and `end`, for a caller that has the batches.
  void step(AnyBatch batch) {
    const auto& position = trainer_->counters.position;
    if (position.batches == 0) trainer_->notify(&Callback::on_epoch_begin);
    batch.info.last = position.batches + 1 == trainer_->fit.epoch_size;
    loop_.train_batch(batch);
    end_epoch_if_full();
  }

  void end_epoch_if_full() {
    if (!past_limit_ && !loop_.stopped() &&
        trainer_->counters.position.batches >= trainer_->fit.epoch_size)
      loop_.end_epoch();
  }

  bool finished() const { return loop_.finished(); }

  History end() {
    loop_.flush();
    if (past_limit_) return trainer_->history;
    // The save comes first, since a run that goes on must not see what follows.
    trainer_->fit.requests.save = true;
    loop_.act_on_requests();
    const auto updates = trainer_->counters.updates;
    const bool validated = std::ranges::any_of(trainer_->records(), [&](const Record& record) {
      return record.updates == updates && record.name.starts_with("valid/");
    });
    loop_.record_epoch(/*provisional=*/true);
    if (!validated && !loop_.stopped() && updates > 0) {
      const auto device = trainer_->replica().device;
      const auto random = random_state(device);
      loop_.validate(/*provisional=*/true);
      set_random_state(device, random);
      trainer_->fit.requests.stop.clear();  // the limit came first
      loop_.act_on_requests();
    }
    loop_.record_late_means(/*provisional=*/true);
    trainer_->notify(&Callback::on_fit_end);
    loop_.record_late_means(/*provisional=*/true);
    trainer_->fit.recorded_means.reset();
    trainer_->fitting = false;
    return trainer_->history;
  }

 private:
  /// A position inside an epoch of other data means nothing in this fit's, which then starts with a
  /// whole epoch. Returns whether the position is one in this fit's data.
  bool compare_data() {
    auto& fit = trainer_->fit;
    const auto& group = trainer_->collectives();
    if (fit.valid != nullptr) {
      const auto earlier = std::exchange(trainer_->validation_data, fit.valid->identity());
      fit.validation_changed =
          group.any(trainer_->validation_data.differs_from(earlier)) && !fit.restored;
    }
    if (trainer_->counters.position.batches > 0 &&
        group.any(fit.train->identity().differs_from(trainer_->training_data))) {
      if (loop_.finished()) return false;
      loop_.start_epoch_afresh();
    }
    trainer_->training_data = {};
    return true;
  }

  /// What must be the same on all processes.
  std::string settings() const {
    const auto& fit = trainer_->fit;
    const auto& options = fit.options;
    auto text = c10::str("epochs ", options.epochs.value_or(-1), ", updates ",
                         options.updates.value_or(-1), " and accumulate ", options.accumulate,
                         "\nvalidate_every_updates ", options.validate_every_updates,
                         " and validation_batches ", options.validation_batches, "\nfor training ",
                         fit.train->description(), "\nfor validation ",
                         fit.valid != nullptr ? fit.valid->description() : "nothing", '\n');
    for (const auto& optimizer : trainer_->runtime_state().optimizers)
      text += optimizer->description();
    return text;
  }

  std::shared_ptr<TrainerState> trainer_;
  Loop loop_;
  /// Training is already past this fit's limit, so it must leave all as it is.
  bool past_limit_ = false;
};

/// A fit whose batches the caller hands in, `epoch_steps` to an epoch.
class DrivenFit final : private BatchStream {
 public:
  DrivenFit(std::shared_ptr<TrainerState> trainer, std::int64_t epoch_steps,
            const FitOptions& options)
      : epoch_steps_(epoch_steps), fit_(std::move(trainer), *this, nullptr, options) {}

  Fit& fit() { return fit_; }

 private:
  bool open(const Position&, Shard, torch::Device) override { return true; }
  std::optional<AnyBatch> next() override { return std::nullopt; }
  void close() noexcept override {}
  DataIdentity identity() const override { return {"steps"}; }
  std::optional<std::int64_t> size() const override { return epoch_steps_; }

  std::int64_t epoch_steps_;
  Fit fit_;
};

}}}  // namespace torchloop::v1::detail
