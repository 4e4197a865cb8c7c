#pragma once

#include <torchloop/compile/executor.hpp>
#include <torchloop/compile/passes.hpp>
#include <torchloop/executors/cpu/call.hpp>
#include <torchloop/executors/cpu/tile_writer.hpp>
#include <torchloop/executors/cpu/update_calls.hpp>
#include <variant>

namespace torchloop { inline namespace v1 { namespace detail {

/// A program on the CPU: tiles for its fused stages, and calls of LibTorch with no autograd.
class CpuPlan final : public Plan {
 public:
  /// The memory of all plans of one function. Only the plan that ran last has anything in it.
  struct Workspace {
    void release() {
      if (user != nullptr) user->rest();
      memory.reset();
    }

    torch::Tensor memory;
    CpuPlan* user = nullptr;
  };

  /// Without `with_kernels` it repeats the trace's calls as they are.
  CpuPlan(const Trace& trace, std::shared_ptr<Workspace> workspace, bool with_kernels)
      : workspace_(std::move(workspace)) {
    const auto program = program_of(trace, with_kernels);
    for (std::size_t i = 0; const auto& buffer : program.buffers) {
      const bool is_kept =
          buffer.kind == Buffer::Kind::external || buffer.kind == Buffer::Kind::constant;
      storages_.push_back(is_kept ? buffer.storage : storage_of_size(buffer.bytes));
      if (const auto place = program.lives[i].place) places_.emplace_back(i, *place);
      (buffer.kind == Buffer::Kind::made ? own_ : elsewhere_).push_back(i++);
    }
    for (const auto& [copy, source] : program.aliases) storages_[copy] = storages_[source];
    bases_.resize(storages_.size());
    bytes_ = scratch_ = program.bytes;
    for (std::size_t i = 0; i < program.stages.size(); ++i) add_step(program, i, with_kernels);
    explanation += text_of("  memory: ", bytes_, " bytes, and the results of LibTorch's calls\n");
  }

  ~CpuPlan() override {
    if (workspace_->user == this) rest();
  }

  CpuPlan(const CpuPlan&) = delete;
  CpuPlan& operator=(const CpuPlan&) = delete;

  void run(const Tensors& inputs) override {
    // Lanes past a tile's last row hold anything.
    const MaskedTraps masked;
    if (workspace_->user != this) settle_in();
    auto storage = storages_.begin();
    for (const auto& input : inputs) {
      if (input.defined()) point_at(*storage++, input);
    }
    for (const auto buffer : elsewhere_) bases_[buffer] = storages_[buffer].data_ptr().get();
    for (const auto& step : steps_) {
      done = step.position;
      if (const auto* tiles = std::get_if<TileProgram>(&step.work))
        tiles->run(bases_.data(), start_ + scratch_);
      else if (const auto* direct = std::get_if<DirectCall>(&step.work)) (*direct)(bases_.data());
      else std::get<Call>(step.work).run(storages_, bases_.data(), stack_);
      for (const auto buffer : step.freed) point_at_nothing(storages_[buffer]);
    }
  }

  const c10::Storage& storage_of(std::size_t buffer) const override { return storages_[buffer]; }

 private:
  struct Step {
    std::variant<TileProgram, DirectCall, Call> work;
    std::vector<std::size_t> freed{};
    /// Of a call, which alone can throw: its number in the trace.
    std::size_t position = 0;
  };

  void add_step(const Program& program, std::size_t number, bool tuned) {
    const auto& stage = program.stages[number];
    if (stage.call == nullptr) {
      auto tiles = TileWriter::write(program, number);
      bytes_ = std::max(bytes_, scratch_ + tiles.parts * tiles.part_bytes);
      explanation += text_of("  fused, on ", tiles.rows, tiles.rows == 1 ? " row:" : " rows:");
      for (const Node* source = nullptr; const auto& op : stage.ops) {
        if (std::exchange(source, op.source) != op.source)
          explanation += ' ' + source->op()->schema().name();
      }
      steps_.push_back({std::move(tiles)});
    } else if (auto direct = tuned ? UpdateCall::of(*stage.call, program.trace) : nullptr) {
      explanation += "  own kernel: " + stage.call->op()->schema().name();
      steps_.push_back({std::move(direct)});
    } else {
      Call call(*stage.call, program.trace, storages_, tuned);
      explanation += text_of("  LibTorch: ", stage.call->op()->schema().name(),
                             call.is_tuned() ? ", tuned" : "", ", because ", stage.reason);
      steps_.push_back({std::move(call),
                        {},
                        static_cast<std::size_t>(stage.call - program.trace.graph.nodes.data())});
    }
    explanation += '\n';
    for (const auto& use : stage.uses) {
      const auto& life = program.lives[use.first];
      if (life.is_from_call && !life.is_needed_after(number))
        steps_.back().freed.push_back(use.first);
    }
  }

  void settle_in() {
    auto& [memory, user] = *workspace_;
    if (user != nullptr) user->rest();
    if (!memory.defined() || memory.numel() < bytes_) {
      memory.reset();
      memory = at::empty({std::max(bytes_, vector_alignment)}, at::kByte);
    }
    start_ = static_cast<char*>(memory.data_ptr());
    for (const auto& [buffer, place] : places_) {
      point_at(storages_[buffer], memory.storage(), static_cast<std::size_t>(place));
      bases_[buffer] = start_ + place;
    }
    user = this;
  }

  /// Lets go of the workspace and the results.
  void rest() {
    for (const auto buffer : own_) point_at_nothing(storages_[buffer]);
    workspace_->user = nullptr;
  }

  std::vector<Step> steps_;
  /// For each buffer, and the same as addresses.
  std::vector<c10::Storage> storages_;
  std::vector<void*> bases_;
  /// The buffers that are the plan's to place, and the others.
  std::vector<std::size_t> own_, elsewhere_;
  std::vector<std::pair<std::size_t, std::int64_t>> places_;
  std::shared_ptr<Workspace> workspace_;
  char* start_ = nullptr;
  /// Where the tiles' scratch memory begins in the workspace, and where it ends.
  std::int64_t scratch_ = 0, bytes_ = 0;
  torch::jit::Stack stack_;
};

}}}  // namespace torchloop::v1::detail
