#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <torchloop/backends/tape_player.hpp>
#include <torchloop/core/batch_operations.hpp>
#include <torchloop/device/after_replay.hpp>
#include <torchloop/executors/cuda/capturer.hpp>
#include <torchloop/executors/cuda/stale_nodes.hpp>
#include <torchloop/train/model_setting.hpp>
#include <utility>
#include <vector>

namespace torchloop { inline namespace v1 { namespace detail {

/// Decides when a step is run, recorded or replayed. It knows nothing of any one kind of device.
///
/// Its recordings share one stream and one pool of memory. So each replay's results are used up
/// before the next replay, and the recordings are only ever dropped all at once.
class Replayer {
 public:
  using Body = StepBody;
  /// Decides whether a new graph is kept. `try_out` captures it and replays it once, and the
  /// effects of that are the judge's to take back.
  using Judge = std::function<bool(c10::function_ref<const Tape&()> try_out)>;

  static constexpr int warm_ups = 3;
  static constexpr std::size_t most_graphs = 8;

  explicit Replayer(FindCapturer find) : find_(std::move(find)) {}

  /// Runs `body` on a batch's tensors, or does the same by a replay. It does nothing with a batch
  /// whose new graph `judge` rejects.
  void run(Step& step, const Tensors& batch, const Body& body, const Judge& judge = {}) {
    const auto& state = Access::state(step);
    if (find_) capturer_ = std::exchange(find_, nullptr)(state.runtime->replica->device);
    for (const auto& updater : state.runtime->optimizers) {
      if (capturer_ && !updater->capturer) updater->capturer = capturer_->another();
    }
    try {
      if (capturer_ && !meets_other_processes(state) && state.training && state.samples > 0)
        train(step, batch, body, judge);
      else body(step, batch);
    } catch (...) {
      // A capture that failed has taken the workspace along, and a step that ran out of memory can
      // use the pool's.
      start_over();
      throw;
    }
  }

  /// With new warm-ups, since a changed step has other kernels for its libraries to set up.
  void start_over() {
    recordings_.clear();
    sightings_.clear();
  }

 private:
  using Key = std::vector<std::int64_t>;

  static constexpr std::string_view what = "a captured step";

  struct Recording {
    Tensors inputs;
    Tape tape;
    std::vector<AfterReplay> changes;
    std::unique_ptr<DeviceGraph> graph;
  };

  void train(Step& step, const Tensors& batch, const Body& body, const Judge& judge) {
    const auto& state = Access::state(step);
    if (is_outdated(*state.runtime)) {
      start_over();
      fingerprint_.take(*state.runtime);
    }
    auto shapes = shapes_of(batch);
    if (depends_on_rows_) shapes.insert(shapes.end(), {-1, state.first_row, state.batch.samples});
    const bool has_room = recordings_.size() < most_graphs;
    if (const auto found = recordings_.find(shapes); found != recordings_.end()) {
      replay(step, found->second, batch);
    } else if (has_room && sightings_of(shapes)++ >= warm_ups) {
      const auto try_out = [&]() -> const Tape& {
        const auto& recording = record(state, shapes, batch, body);
        recording.graph->replay();
        return recording.tape;
      };
      if (!judge) replay(step, record(state, shapes, batch, body), batch);
      else if (judge(try_out)) replay(step, recordings_.at(shapes), batch);
      else start_over();
    } else {
      // A real step, so warming up changes no result. Through a tape, its gradients land where a
      // replay's do, and the update's graph serves both.
      Tape tape;
      const auto work = [&] { write_tape(state, tape, batch, body, what); };
      has_room ? capturer_->warm_up(work) : work();
      depends_on_rows_ = depends_on_rows_ || tape.depends_on_rows;
      play_tape(state, tape, /*lends=*/false);
    }
  }

  bool is_outdated(const RuntimeState& runtime) const {
    return !fingerprint_.matches(runtime) ||
           std::ranges::any_of(recordings_, [](const auto& entry) {
             return std::ranges::any_of(entry.second.changes, lost_its_owner);
           });
  }

  static bool lost_its_owner(const AfterReplay& after) { return after.owner.expired(); }

  static Key shapes_of(const Tensors& batch) {
    Key key;
    for (const auto& tensor : batch) {
      key.push_back(tensor.defined() ? -2 - static_cast<std::int64_t>(tensor.scalar_type()) : -1);
      if (tensor.defined()) key.insert(key.end(), tensor.sizes().begin(), tensor.sizes().end());
    }
    return key;
  }

  int& sightings_of(const Key& shapes) {
    if (sightings_.size() >= 1024) sightings_.clear();
    return sightings_[shapes];
  }

  Recording& record(const StepState& state, const Key& shapes, const Tensors& batch,
                    const Body& body) {
    Recording recording;
    for (const auto& tensor : batch) {
      recording.inputs.push_back(tensor.defined() ? tensor.detach().clone() : tensor);
    }
    const auto capture = [&] {
      ChangesInReplays::recording = &recording.changes;
      const auto ended = c10::make_scope_exit([] { ChangesInReplays::recording = nullptr; });
      recording.graph = capturer_->capture(
          [&] { write_tape(state, recording.tape, recording.inputs, body, what); },
          recordings_.empty() ? nullptr : recordings_.begin()->second.graph.get());
    };
    try {
      if (has_stale_node(fingerprint_.weights(), capturer_->stream()))
        despite_stale_nodes(at::globalContext(), capture);
      else capture();
    } catch (c10::Error& error) {
      if (!is_out_of_memory(error))
        error.add_context(
            "captured: the step ran, but cannot be recorded. It must not read a tensor on the "
            "host, or copy one to the device");
      throw;
    }
    std::erase_if(recording.changes, lost_its_owner);  // the step's own local variables
    fingerprint_.take(*state.runtime);
    return recordings_[shapes] = std::move(recording);
  }

  void replay(Step& step, const Recording& recording, const Tensors& batch) const {
    for (std::size_t i = 0; i < batch.size(); ++i) {
      if (batch[i].defined()) overwrite(recording.inputs[i], batch[i]);
    }
    recording.graph->replay();
    for (const auto& after : recording.changes) after.change();
    play_tape(Access::state(step), recording.tape, /*lends=*/false);
  }

  FindCapturer find_;
  std::shared_ptr<Capturer> capturer_;
  std::map<Key, int> sightings_;
  std::map<Key, Recording> recordings_;
  StepFingerprint fingerprint_;
  bool depends_on_rows_ = false;
};

}}}  // namespace torchloop::v1::detail
