#pragma once

#include <torchloop/compile/executor.hpp>
#include <torchloop/compile/passes.hpp>
#include <torchloop/core/freed_memory.hpp>
#include <torchloop/executors/cpu/attention_call.hpp>
#include <torchloop/executors/cpu/call.hpp>
#include <torchloop/executors/cpu/dropout_call.hpp>
#include <torchloop/executors/cpu/image_calls.hpp>
#include <torchloop/executors/cpu/index_calls.hpp>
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
    /// The most that a plan has needed, so that taking turns allocates nothing.
    std::int64_t bytes = vector_alignment;
  };

  /// What a plan may use besides the trace's own calls.
  enum class Kernels : std::uint8_t {
    none,
    /// Only those that never allocate.
    own,
    all
  };

  CpuPlan(const Trace& trace, std::shared_ptr<Workspace> workspace, Kernels kernels)
      : workspace_(std::move(workspace)), kernels_(kernels) {
    Program program(trace);
    kernels == Kernels::none ? remove_unused(program) : optimize(program);
    plan_memory(program, [&](const Stage& stage) {
      return kernels != Kernels::none &&
             (direct_call(program, stage) ||
              Call::placing_of({program.trace, *stage.call}) != Call::Placing::none);
    });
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
    for (std::size_t i = 0; i < program.stages.size(); ++i) add_step(program, i);
    explanation += text_of("  memory: ", bytes_, " bytes\n");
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
    find_buffers_elsewhere();
    for (auto& step : steps_) {
      done = step.position;
      if (const auto* tiles = std::get_if<TileProgram>(&step.work))
        tiles->run(bases_.data(), start_ + scratch_);
      else if (const auto* direct = std::get_if<DirectCall>(&step.work)) (*direct)(bases_.data());
      else
        std::get<Call>(step.work).run(storages_, bases_.data(), workspace_->memory.storage(),
                                      stack_);
      for (const auto buffer : step.freed) point_at_nothing(storages_[buffer]);
    }
  }

  const c10::Storage& storage_of(std::size_t buffer) const override { return storages_[buffer]; }

 private:
  struct Step {
    std::variant<TileProgram, DirectCall, Call> work;
    std::vector<std::size_t> freed{};
    /// Of a call or a check, which alone can throw: its number in the trace.
    std::size_t position = 0;
  };

  /// Empty where the call is left to LibTorch.
  DirectCall direct_call(const Program& program, const Stage& stage) const {
    if (kernels_ == Kernels::none) return {};
    if (stage.check) return check_call(*stage.check);
    if (stage.image) return image_call(*stage.image);
    for (const auto kernel_for : {attention_call, embedding_call, dropout_call}) {
      if (auto call = kernel_for({program.trace, *stage.call})) return call;
    }
    return UpdateCall::of(*stage.call, program.trace);
  }

  void add_step(const Program& program, std::size_t number) {
    const auto& stage = program.stages[number];
    if (stage.call == nullptr) {
      auto tiles = TileWriter::write(program, number, /*with_engine=*/kernels_ == Kernels::all);
      bytes_ = std::max(bytes_, scratch_ + tiles.parts * tiles.part_bytes);
      explanation += text_of("  fused, on ", tiles.rows, tiles.rows == 1 ? " row:" : " rows:");
      for (const Node* source = nullptr; const auto& op : stage.ops) {
        if (std::exchange(source, op.source) != op.source)
          explanation += ' ' + source->op()->schema().name();
      }
      steps_.push_back({std::move(tiles)});
    } else if (auto direct = direct_call(program, stage)) {
      const bool has_activation =
          stage.image && stage.image->activation != ImageOp::Activation::none;
      explanation +=
          text_of(stage.check ? "  check of indices: " : "  own kernel: ",
                  stage.call->op()->schema().name(), has_activation ? ", with its activation" : "");
      steps_.push_back({std::move(direct), {}, stage.position});
    } else {
      explanation +=
          text_of("  LibTorch: ", stage.call->op()->schema().name(), ", because ", stage.reason);
      steps_.push_back({Call(program, stage, storages_, /*is_tuned=*/kernels_ != Kernels::none),
                        {},
                        stage.position});
      for (const auto slot : stage.call->outputs) {
        if (slot != Trace::no_slot) from_libtorch_.insert(program.trace.views[slot].buffer);
      }
    }
    explanation += '\n';
    for (const auto& use : stage.uses) {
      if (from_libtorch_.contains(use.first) && !program.lives[use.first].is_needed_after(number))
        steps_.back().freed.push_back(use.first);
    }
  }

  [[gnu::flatten]] void find_buffers_elsewhere() {
    for (const auto buffer : elsewhere_) bases_[buffer] = storages_[buffer].data_ptr().get();
  }

  void settle_in() {
    auto& [memory, user, most] = *workspace_;
    if (user != nullptr) user->rest();
    if (kernels_ != Kernels::none) most = std::max(most, bytes_);
    const auto bytes = kernels_ != Kernels::none ? most : std::max(bytes_, vector_alignment);
    if (!memory.defined() || memory.numel() < bytes) {
      memory.reset();
      // What a recording has freed is in small pieces, which cannot hold this.
      if (bytes > 4 << 20) give_back_free_pages();
      memory = at::empty({bytes}, at::kByte);
      // What the lanes past a tile's end hold could be subnormal numbers, which are slow.
      std::fill(memory.data_ptr<std::uint8_t>() + scratch_,
                memory.data_ptr<std::uint8_t>() + bytes_, 0);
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
  Kernels kernels_;
  /// The buffers that LibTorch may have allocated.
  std::set<std::size_t> from_libtorch_;
  char* start_ = nullptr;
  /// Where the tiles' scratch memory begins in the workspace, and where it ends.
  std::int64_t scratch_ = 0, bytes_ = 0;
  torch::jit::Stack stack_;
};

}}}  // namespace torchloop::v1::detail
