#pragma once

#include <memory>
#include <optional>
#include <torchloop/train/fit.hpp>

namespace torchloop { inline namespace v1 { namespace detail {

/// A fit whose batches the caller hands in, `epoch_steps` to an epoch.
///
/// The caller's loop has code of its own after each step, such as a target network's update, and a
/// resumed run starts at the top of that loop. So a save waits until the loop is there, which is
/// where it asks `finished`.
class DrivenFit final : private BatchStream {
 public:
  DrivenFit(std::shared_ptr<TrainerState> trainer, std::int64_t epoch_steps,
            const FitOptions& options)
      : epoch_steps_(epoch_steps),
        trainer_(*trainer),
        fit_(std::move(trainer), *this, nullptr, options) {}

  void begin() {
    fit_.begin(/*is_driven=*/true);
    if (!fit_.has_started()) return;
    if (!trainer_.stopped()) end_epoch_if_full();
    trainer_.fit.defers_saves = true;
  }

  void step(AnyBatch batch) {
    if (!fit_.trains()) return;
    if (const auto earlier = std::exchange(after_last_step_, std::nullopt))
      save_for_a_loop_that_never_asks(*earlier);
    has_last_save_ = false;
    const auto& position = trainer_.counters.position;
    if (position.batches == 0) trainer_.notify(&Callback::on_epoch_begin);
    batch.info.last = position.batches + 1 == epoch_steps_;
    Loop(trainer_).train_batch(batch);
    // An interruption does not cut this off, since the caller's code must follow it in each run.
    if (fit_.has_started() && trainer_.fit.requests.stop.empty()) end_epoch_if_full();
    if (trainer_.fit.requests.save || fit_.finished()) places_ = places_of_loaders();
    if (!has_asked_ && can_save() && trainer_.fit.requests.save)
      after_last_step_ = {random_state(trainer_.replica().device), host_copy(what_loops_change())};
  }

  bool finished() {
    has_asked_ = true;
    after_last_step_.reset();
    // An interruption waits for the update that is under way.
    if (trainer_.fit.interrupted && fit_.has_started() && trainer_.fit.updates.accumulated > 0)
      return false;
    if (!can_save() || has_last_save_) return fit_.finished();
    if (fit_.finished()) has_last_save_ = trainer_.fit.requests.save = true;
    if (trainer_.fit.requests.save) make_save();
    return fit_.finished();
  }

  History end() { return fit_.end(has_last_save_); }

 private:
  static constexpr std::string_view advice =
      "Call trainer.finished() once a round: after the step and the code that follows it, and "
      "before the next batch is drawn";

  struct Moment {
    State random, values;
  };

  bool can_save() const {
    return fit_.has_started() && fit_.trains() && trainer_.fit.updates.accumulated == 0;
  }

  std::vector<std::int64_t> places_of_loaders() const {
    std::vector<std::int64_t> places;
    for (const auto& tracked : trainer_.runtime_state().tracked)
      places.push_back(tracked.place_in_pass());
    return places;
  }

  void make_save() {
    const auto now = places_of_loaders();
    const auto then = std::exchange(places_, {});
    for (std::size_t i = 0; i < then.size() && trainer_.fit.past.journal != nullptr; ++i) {
      require(now[i] == 0 || now[i] == then[i], "finished: the tracked loader \"",
              trainer_.runtime_state().tracked[i].name,
              "\" has handed out a batch that no step has had, and a resumed run would skip it. ",
              advice);
    }
    trainer_.fit.defers_saves = false;
    act_on_requests(trainer_);
    trainer_.fit.defers_saves = true;
  }

  State what_loops_change() const {
    State state;
    for (const auto& [name, tensor] : trainer_.replica().weights()) state.set(name, tensor);
    for (const auto& tracked : trainer_.runtime_state().tracked)
      state.set(tracked.name, tracked.save());
    return state;
  }

  /// Draws since the last step are taken to have made this one's batch. Any other change may belong
  /// to either step.
  void save_for_a_loop_that_never_asks(const Moment& then) {
    trainer_.collectives().on_all([&] {
      const auto now = what_loops_change();
      for (const auto& [name, tensor] : now.tensors()) {
        require(then.values.contains(name) && same_bits(tensor, then.values.get(name)),
                "step: the loop changes ", name,
                " between two steps, so a checkpoint must be written where a round of it ends. ",
                advice);
      }
    });
    const auto device = trainer_.replica().device;
    const auto random = random_state(device);
    set_random_state(device, then.random);
    make_save();
    set_random_state(device, random);
  }

  void end_epoch_if_full() const {
    if (fit_.trains() && trainer_.counters.position.batches >= epoch_steps_)
      Loop(trainer_).end_epoch();
  }

  bool open(const Position&, Shard, torch::Device) override { return true; }
  std::optional<AnyBatch> next() override { return std::nullopt; }
  void close() noexcept override {}
  DataIdentity identity() const override { return {"steps"}; }
  std::optional<std::int64_t> size() const override { return epoch_steps_; }

  std::int64_t epoch_steps_;
  TrainerState& trainer_;
  bool has_asked_ = false, has_last_save_ = false;
  std::optional<Moment> after_last_step_;
  /// Those of the tracked loaders after the last step, while a save is due.
  std::vector<std::int64_t> places_;
  Fit fit_;
};

}}}  // namespace torchloop::v1::detail
