#pragma once

#include <torchloop/train/callback.hpp>
#include <torchloop/train/slicer.hpp>

namespace torchloop { inline namespace v1 { namespace detail {

/// All that a trainer keeps between calls, and its part of a checkpoint.
struct Training final : Resumable {
  explicit Training(Runtime runtime) : run(Access::make<Run>(std::move(runtime))) {}

  RunState& state() { return Access::state(run); }

  TrainerState save() override {
    const auto& course = state().course;
    State shared;
    shared.set("epochs", course.epochs);
    shared.set("batches", course.batches);
    shared.set("updates", course.updates);
    shared.set("history", Access::state(state().history).saved());
    shared.set("callbacks", callbacks.saved());
    State own;
    own.set("samples", course.samples);
    own.set("epoch_batches", course.position.batches);
    own.set("epoch_samples", course.position.samples);
    own.set("epoch_random", epoch_random);
    own.set("means", Access::state(course.means).saved());
    own.set("micro_batch", slicer.found);
    return {shared, {own}};
  }

  void load(const TrainerState& saved) override {
    const auto& collectives = state().site().collectives;
    const auto rank = static_cast<std::size_t>(collectives.rank());
    const auto& own = saved.ranks[rank % saved.ranks.size()];
    const auto count = [](const State& from, const char* name) {
      return from.get<std::int64_t>(name);
    };
    Course course{count(saved.shared, "epochs"),
                  count(saved.shared, "batches"),
                  count(saved.shared, "updates"),
                  count(own, "samples"),
                  {count(own, "epoch_batches"), count(own, "epoch_samples")}};
    // Each saved process's partial metrics go to exactly one of today's.
    for (auto from = rank; from < saved.ranks.size();
         from += static_cast<std::size_t>(collectives.size())) {
      Access::state(course.means).add_saved(saved.ranks[from].get<State>("means"));
    }
    Access::state(state().history) = Records::loaded(saved.shared.get<State>("history"));
    state().course = settled = course;
    epoch_random = own.get<State>("epoch_random");
    slicer.found = count(own, "micro_batch");
    callbacks.load(saved.shared.get<State>("callbacks"));
  }

  /// Opens the current epoch where it stands.
  Next<Work> open(const Feed& feed) {
    const auto& course = state().course;
    if (feed.size) {
      state().epoch_size = feed.size();
      return feed.open(course.epochs, course.position);
    }
    const auto device = state().site().device;
    const auto now = random_state(device);
    if (course.position.batches == 0) {
      epoch_random = now;
      return feed.open(course.epochs, {});
    }
    // A range that shuffles with LibTorch's generator must see it as it was at the epoch's start.
    set_random_state(device, epoch_random);
    auto next = feed.open(course.epochs, course.position);
    set_random_state(device, now);
    return next;
  }

  Run run;
  Callbacks callbacks;
  Slicer slicer;
  /// The course at the last update, to which an exception goes back.
  Course settled;
  State epoch_random;
  bool fitting = false;
};

}}}  // namespace torchloop::v1::detail
