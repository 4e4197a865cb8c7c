#pragma once

#include <optional>
#include <set>
#include <torchloop/executors/cpu/call.hpp>
#include <torchloop/executors/cpu/tile_writer.hpp>
#include <variant>
#include <vector>

namespace torchloop { inline namespace v1 { namespace detail {

/// A trace, made ready to run on the CPU again and again: with no autograd, and with a place for
/// each buffer that its own kernels write.
///
/// Those places are in a workspace, which plans share. So are the results that are `brief`, such as
/// gradients: they last until the next plan runs. The other results keep their own memory.
class Plan {
 public:
  /// Without `with_kernels` it repeats the trace's calls as they are.
  Plan(Trace trace, const std::set<std::size_t>& brief, bool with_kernels) {
    const auto stages = Schedule::of(trace, with_kernels);
    std::vector<Life> lives(trace.buffers.size());
    for (std::size_t i = 0; i < stages.size(); ++i) note_uses(trace, stages[i], i, lives);
    for (std::size_t i = 0; i < lives.size(); ++i) {
      const auto& buffer = trace.buffers[i];
      storages_.push_back(buffer.storage ? buffer.storage : storage_of_size(buffer.bytes));
      lives[i].is_own = buffer.kind == Buffer::Kind::made && (!buffer.storage || brief.contains(i));
      if (buffer.storage) lives[i].last = stages.size();
      if (buffer.kind != Buffer::Kind::made) lives[i].first = 0;
      (lives[i].is_own ? own_ : elsewhere_).push_back(i);
    }
    bases_.resize(lives.size());
    for (std::size_t i = 0; i < stages.size(); ++i)
      add_step(trace, stages[i], i, lives, with_kernels);
  }

  /// `inputs` are the batch's defined tensors, in the layouts that were recorded.
  void run(const std::vector<torch::Tensor>& inputs, torch::Tensor& workspace) {
    const at::AutoDispatchBelowADInplaceOrView no_autograd;
    const NoAutocast no_autocast;
    if (!workspace.defined() || workspace.numel() < space_.size()) {
      workspace.reset();
      workspace = at::empty({std::max(space_.size(), vector_alignment)}, at::kByte);
    }
    if (workspace.const_data_ptr() != workspace_) settle_in(workspace);
    auto storage = storages_.begin();
    for (const auto& input : inputs) {
      if (input.defined()) point_at(*storage++, input);
    }
    for (const auto buffer : elsewhere_) bases_[buffer] = storages_[buffer].data_ptr().get();
    for (const auto& step : steps_) {
      if (const auto* call = std::get_if<Call>(&step.work))
        call->run(storages_, bases_.data(), stack_);
      else std::get<TileProgram>(step.work).run(bases_.data(), workspace_ + step.scratch);
      for (const auto buffer : step.freed) point_at_nothing(storages_[buffer]);
    }
  }

  /// Lets go of the workspace and the brief results.
  void rest() {
    for (const auto buffer : own_) point_at_nothing(storages_[buffer]);
    workspace_ = nullptr;
  }

  std::size_t calls() const {
    return static_cast<std::size_t>(
        std::ranges::count_if(steps_, [](const Step& step) { return step.work.index() == 0; }));
  }

 private:
  /// The stages between which a buffer is used. The first is counted from 1, and 0 is before all.
  struct Life {
    std::size_t first = SIZE_MAX, last = 0;
    /// Whether the plan decides where its memory is, and whether a call of LibTorch gives it that.
    bool is_own = false, from_call = false;
    std::optional<std::int64_t> place{};
  };

  struct Step {
    std::variant<Call, TileProgram> work;
    std::int64_t scratch = 0;
    std::vector<std::size_t> freed{};
  };

  static void note_uses(const Trace& trace, const Stage& stage, std::size_t number,
                        std::vector<Life>& lives) {
    for (const auto& use : stage.uses) {
      lives[use.first].first = std::min(lives[use.first].first, number + 1);
      lives[use.first].last = number;
    }
    if (stage.call == nullptr) return;
    for (const auto slot : stage.call->outputs) {
      if (slot != Trace::no_slot) lives[trace.views[slot].buffer].from_call = true;
    }
  }

  void add_step(const Trace& trace, const Stage& stage, std::size_t number,
                std::vector<Life>& lives, bool tuned) {
    const TileWriter::Surroundings around{
        [&](std::size_t buffer) { return lives[buffer].first <= number; },
        [&](std::size_t buffer) { return lives[buffer].last > number; }};
    auto& step = steps_.emplace_back(stage.call != nullptr
                                         ? Step{Call(*stage.call, trace, storages_, tuned)}
                                         : Step{TileWriter::write(stage, trace.buffers, around)});
    for (const auto& [buffer, use] : stage.uses) {
      auto& life = lives[buffer];
      const bool stays_in_tile = !use.crosses_rows && !around.after(buffer);
      if (!life.is_own || life.from_call || around.before(buffer) || stays_in_tile) continue;
      life.place = space_.take(
          round_up(static_cast<std::int64_t>(trace.buffers[buffer].bytes) + 1, vector_alignment));
      places_.emplace_back(buffer, *life.place);
    }
    if (const auto* program = std::get_if<TileProgram>(&step.work)) {
      step.scratch = space_.take(program->parts * program->part_bytes);
      space_.give_back(step.scratch);
    }
    for (const auto& use : stage.uses) {
      const auto& life = lives[use.first];
      if (around.after(use.first)) continue;
      if (life.place) space_.give_back(*life.place);
      if (life.from_call) step.freed.push_back(use.first);
    }
  }

  void settle_in(const torch::Tensor& workspace) {
    workspace_ = static_cast<char*>(workspace.data_ptr());
    for (const auto& [buffer, place] : places_) {
      point_at(storages_[buffer], workspace.storage(), static_cast<std::size_t>(place));
      bases_[buffer] = workspace_ + place;
    }
  }

  std::vector<Step> steps_;
  /// For each buffer, and the same as addresses.
  std::vector<c10::Storage> storages_;
  std::vector<void*> bases_;
  /// The buffers that are the plan's to place, and the others.
  std::vector<std::size_t> own_, elsewhere_;
  Space space_;
  std::vector<std::pair<std::size_t, std::int64_t>> places_;
  char* workspace_ = nullptr;
  torch::jit::Stack stack_;
};

}}}  // namespace torchloop::v1::detail
