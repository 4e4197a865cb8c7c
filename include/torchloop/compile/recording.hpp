#pragma once

#include <c10/core/AutogradState.h>

#include <torchloop/compile/tracer.hpp>
#include <torchloop/hooks/draws.hpp>

namespace torchloop { inline namespace v1 { namespace detail {

/// What is compiled. Its results are its late actions, and the tensors that it changes or assigns.
using TensorFunction = std::function<void(const Tensors&)>;

/// Runs a function in the mode of a recording, and so to the same bits, but with no trace.
inline void run_unrecorded(const TensorFunction& function, const Tensors& inputs) {
  HostWork host;
  try {
    const ThreadMode mode(host, ThreadMode::Run::real);
    function(inputs);
  } catch (...) {
    host.catch_up();  // the updates that it has taken are to be counted
    throw;
  }
  host.catch_up();
}

/// One run of a function: what it did, and what it asked of the host.
class Recording {
 public:
  /// Each of the `inputs` has a storage of its own. Only on a CPU can the run be taken back.
  Recording(const TensorFunction& function, const Tensors& inputs, torch::Device device,
            ThreadMode::Run run, const Recording* earlier) {
    try {
      ThreadMode mode(host, run);
      Tracer tracer(trace, mode, inputs, device);
      // Otherwise an accelerator's backward pass would run on another thread.
      auto& autograd = c10::AutogradState::get_tls_state();
      const auto ended =
          c10::make_scope_exit([&, threaded = autograd.get_multithreading_enabled()] {
            autograd.set_multithreading_enabled(threaded);
          });
      autograd.set_multithreading_enabled(false);
      const auto traced = [&] { tracer.watch([&] { function(inputs); }); };
      const auto watched = [&] { device.is_cpu() ? changes.watch(traced) : traced(); };
      if (!Interception::is_available()) {
        mode.note_obstacle("another library has the dispatch key that records it");
        function(inputs);
      } else if (run == ThreadMode::Run::capture) {
        traced();
      } else {
        draws.watch(device, watched, earlier != nullptr ? &earlier->draws : nullptr);
      }
      if (draws.were_steered()) mode.note_obstacle("it seeds a generator, or sets its state");
      if (host.obstacle.empty()) add_results(tracer);
      met_obstacle = !host.obstacle.empty();
    } catch (...) {
      run == ThreadMode::Run::real ? host.catch_up() : take_back();
      throw;
    }
  }

  /// False too where the run has changed what it took for granted, as a first update does.
  bool can_be_repeated() const { return host.obstacle.empty() && host.still_holds(); }

  void take_back() {
    changes.take_back();
    draws.take_back();
    has_run = false;
  }

  /// Keeps only what a later recording is compared with, and the `assigned` tensors.
  void let_go() {
    host = {};
    changes = {};
    outputs.clear();
    for (auto& buffer : trace.buffers) {
      if (buffer.is_result || buffer.kind == Buffer::Kind::input) buffer.storage = {};
    }
  }

  Trace trace;
  HostWork host;
  Draws draws;
  TensorChanges changes;
  /// The tensors that the late actions have captured, with their buffers.
  std::vector<std::pair<std::size_t, torch::Tensor>> outputs;
  /// The results that the function has left in the program's variables.
  std::map<std::size_t, c10::Storage> assigned;
  /// The objects of the program's that the late actions change.
  std::vector<std::weak_ptr<void>> objects;
  /// See `Tracer::leaves`.
  Tensors leaves;
  /// Whether the run has taken effect, so that only its late actions are still to come.
  bool has_run = true;
  /// Whether the run itself has shown its obstacle, as any other recording of it will.
  bool met_obstacle = false;

 private:
  void add_results(Tracer& tracer) {
    std::erase_if(host.after, std::mem_fn(&LateAction::has_lost_its_owner));  // local variables
    std::map<std::size_t, std::size_t> handles;
    for (const auto& action : host.after) {
      auto& line = trace.lines.emplace_back(action.text);
      for (const auto& output : action.outputs) {
        ++handles[outputs.emplace_back(tracer.add_output(output), output).first];
        line += text_of(", %", outputs.back().first);
      }
      if (const auto& owner = action.owner) objects.push_back(*owner);
    }
    leaves = std::move(tracer.leaves);
    tracer.settle(changes);
    for (std::size_t i = 0; i < trace.buffers.size(); ++i) {
      const auto& buffer = trace.buffers[i];
      if (!buffer.is_result || buffer.storage.use_count() == 1 + handles[i]) continue;
      assigned[i] = buffer.storage;
      trace.lines.push_back(text_of("an assignment of %", i, " to a variable"));
    }
  }
};

}}}  // namespace torchloop::v1::detail
