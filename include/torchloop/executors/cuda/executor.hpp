#pragma once

#include <torchloop/compile/executor.hpp>
#include <torchloop/device/devices.hpp>
#include <torchloop/executors/cuda/capturer.hpp>
#include <torchloop/executors/cuda/stale_nodes.hpp>

namespace torchloop { inline namespace v1 { namespace detail {

/// Its plans are graphs that the device captures from the function itself, so the user's own
/// kernels are in them. A replay gives LibTorch's bits, so a recording can be a call's real run,
/// and nothing is ever taken back.
class GraphExecutor final : public Executor {
 public:
  explicit GraphExecutor(std::shared_ptr<Capturer> capturer) : capturer_(std::move(capturer)) {}

  std::unique_ptr<Executor> another() const override {
    return std::make_unique<GraphExecutor>(capturer_->another());
  }

  bool captures() const override { return true; }
  bool has_room_for_a_plan() const override {
    return family_->has_ended || family_->plans < most_plans;
  }

  void run_without_plan(const TensorFunction& function, const Tensors& inputs,
                        bool warms_up) override {
    const auto work = [&] {
      on_copies(inputs, std::bind_front(run_unrecorded, std::cref(function)));
    };
    warms_up ? capturer_->warm_up(work) : work();
  }

  Recorded record(const TensorFunction& function, const Tensors& given, Purpose purpose,
                  const Recording* earlier) override {
    Recorded made;
    const auto record_as = [&](ThreadMode::Run run, const Tensors& inputs) {
      made.recording =
          std::make_unique<Recording>(function, inputs, capturer_->stream().device(), run, earlier);
    };
    if (purpose == Purpose::run || purpose == Purpose::check) {
      capturer_->warm_up(
          [&] { on_copies(given, std::bind_front(record_as, ThreadMode::Run::real)); });
      return made;
    }
    const auto inputs = on_own_storages(given, /*copies=*/true);
    auto& graph = capture([&] { record_as(ThreadMode::Run::capture, inputs); },
                          earlier != nullptr ? earlier->leaves : Tensors());
    made.recording->has_run = false;
    auto storages = take_results(*made.recording);
    if (purpose == Purpose::plan)
      made.plan = std::make_unique<GraphPlan>(family_, graph, inputs, made.recording->trace,
                                              std::move(storages));
    else if (family_->graphs.size() > 4 * most_plans) family_->end();
    return made;
  }

 private:
  static constexpr std::size_t most_plans = 8;

  /// Graphs that share one stream and one pool of memory, and so end together. One that was
  /// captured only to be compared is never replayed, but must live as long.
  struct Family {
    void end() {
      graphs.clear();
      has_ended = true;
    }

    std::vector<std::unique_ptr<DeviceGraph>> graphs;
    std::size_t plans = 0;
    bool has_ended = false;
  };

  class GraphPlan final : public Plan {
   public:
    GraphPlan(std::shared_ptr<Family> family, DeviceGraph& graph, const Tensors& inputs,
              const Trace& trace, std::vector<c10::Storage> storages)
        : family_(std::move(family)), graph_(graph), storages_(std::move(storages)) {
      for (std::size_t buffer = 0; const auto& input : inputs)
        inputs_.emplace_back(input, input.defined() && trace.buffers[buffer++].is_written);
      ++family_->plans;
      explanation =
          text_of("  one graph of the device, of ", trace.graph.nodes.size(),
                  " calls of LibTorch. None is fused, and the graph's pool has their memory\n");
    }

    ~GraphPlan() override { family_->end(); }
    GraphPlan(const GraphPlan&) = delete;
    GraphPlan& operator=(const GraphPlan&) = delete;

    void run(const Tensors& inputs) override {
      for (std::size_t i = 0; i < inputs.size(); ++i) {
        if (inputs[i].defined()) overwrite(inputs_[i].first, inputs[i]);
      }
      graph_.replay();
      for (std::size_t i = 0; i < inputs.size(); ++i) {
        if (inputs_[i].second) overwrite(inputs[i], inputs_[i].first);
      }
    }

    const c10::Storage& storage_of(std::size_t buffer) const override { return storages_[buffer]; }
    bool is_intact() const override { return !family_->has_ended; }

   private:
    std::shared_ptr<Family> family_;
    DeviceGraph& graph_;
    /// Where the graph reads each input, and whether it changes it.
    std::vector<std::pair<torch::Tensor, bool>> inputs_;
    std::vector<c10::Storage> storages_;
  };

  /// A graph reads copies of its inputs. So must every other run, since the device picks its
  /// kernels by how a tensor is aligned.
  static void on_copies(const Tensors& given, const TensorFunction& work) {
    const auto copies = on_own_storages(given, /*copies=*/true);
    const auto version_of = [](const torch::Tensor& tensor) {
      return tensor.defined() ? tensor._version() : 0;
    };
    std::vector<std::int64_t> versions;
    std::ranges::transform(copies, std::back_inserter(versions), version_of);
    work(copies);
    for (std::size_t i = 0; i < copies.size(); ++i) {
      if (version_of(copies[i]) != versions[i]) overwrite(given[i], copies[i]);
    }
  }

  DeviceGraph& capture(const std::function<void()>& work, const Tensors& leaves) {
    if (family_->has_ended) family_ = std::make_shared<Family>();
    auto& graphs = family_->graphs;
    const auto add_graph = [&] {
      graphs.push_back(capturer_->capture(work, graphs.empty() ? nullptr : graphs.front().get()));
    };
    // A capture that fails takes the stream's workspace along.
    auto failed = c10::make_scope_exit([&] { family_->end(); });
    try {
      if (has_stale_node(leaves, capturer_->stream()))
        despite_stale_nodes(at::globalContext(), add_graph);
      else add_graph();
    } catch (c10::Error& error) {
      if (!is_out_of_memory(error))
        error.add_context(
            "compiled: the step ran, but the device cannot capture it. Its own kernels "
            "must use the current stream, and must not wait for it");
      throw;
    }
    failed.release();
    return *graphs.back();
  }

  /// Each buffer's memory, as the graph has it. The program's variables get other memory, which no
  /// other graph overwrites.
  static std::vector<c10::Storage> take_results(const Recording& recording) {
    std::vector<c10::Storage> storages;
    storages.reserve(recording.trace.buffers.size());
    for (const auto& buffer : recording.trace.buffers) storages.push_back(buffer.storage);
    for (const auto& [buffer, storage] : recording.assigned) {
      storages[buffer] = storage_of_size(storage.nbytes(), storage.device());
      storages[buffer].set_data_ptr_noswap(
          storage.set_data_ptr(storage.allocator()->allocate(storage.nbytes())));
    }
    return storages;
  }

  std::shared_ptr<Capturer> capturer_;
  std::shared_ptr<Family> family_ = std::make_shared<Family>();
};

}}}  // namespace torchloop::v1::detail
