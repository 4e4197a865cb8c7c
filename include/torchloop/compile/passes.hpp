#pragma once

#include <torchloop/compile/fusion.hpp>
#include <torchloop/compile/image_fusion.hpp>
#include <torchloop/compile/layouts.hpp>
#include <torchloop/compile/lowering.hpp>
#include <torchloop/compile/space.hpp>

namespace torchloop { inline namespace v1 { namespace detail {

/// Has a number that is only a copy, as those of late actions are, be read from its source, where
/// nothing changes either one later.
inline void skip_last_copies(Program& program) {
  auto& buffers = program.buffers;
  std::map<std::size_t, bool> later;  // the buffers that later calls use, and whether they write
  for (auto stage = program.stages.rbegin(); stage != program.stages.rend(); ++stage) {
    if (const auto& node = *stage->call;
        node.op()->schema().name() == "aten::clone" && node.inputs[0].has_slot()) {
      const auto &from = program.trace.views[node.inputs[0].slot],
                 &to = program.trace.views[node.outputs[0]];
      if (to.sizes.empty() && from.offset == 0 && !from.negated && !from.conjugated &&
          buffers[to.buffer].is_result && buffers[from.buffer].kind == Buffer::Kind::made &&
          buffers[from.buffer].bytes == buffers[to.buffer].bytes && !later[from.buffer] &&
          !later.contains(to.buffer)) {
        program.aliases[to.buffer] = from.buffer;
        buffers[to.buffer].is_result = false;
        buffers[from.buffer].is_result = true;
      }
    }
    for (const auto& [buffer, use] : stage->uses) later[buffer] = later[buffer] || use.is_written;
  }
}

/// A draw such as `randn_like` needs only its argument's shape, so it need not wait for the values.
inline void free_draws(Program& program) {
  for (auto& stage : program.stages) {
    if (stage.call == nullptr || !stage.call->op()->hasTag(at::Tag::nondeterministic_seeded) ||
        !stage.call->op()->schema().name().ends_with("_like") || stage.uses.size() != 2 ||
        !stage.call->op()->schema().overload_name().empty())
      continue;
    std::erase_if(stage.uses, [](const auto& use) { return !use.second.is_written; });
  }
}

/// A number that is the same in each run, such as the 1 that a backward pass starts from, is
/// written only once, now.
inline void fold_numbers(Program& program) {
  std::vector<int> writes(program.buffers.size());
  for (const auto& stage : program.stages) {
    for (const auto& [buffer, use] : stage.uses) writes[buffer] += use.is_written ? 1 : 0;
  }
  std::erase_if(program.stages, [&](const Stage& stage) {
    if (stage.call != nullptr) return false;
    const auto& op = stage.ops.front();
    auto& buffer = program.buffers[op.out.buffer()];
    if (op.kind != RowOp::Kind::map || op.primitive != Primitive::copy || !op.in[0].is_constant() ||
        op.out.at.dtype != op.dtype || buffer.bytes != c10::elementSize(op.dtype) ||
        buffer.outlives_run() || writes[op.out.buffer()] != 1)
      return false;
    buffer = {Buffer::Kind::constant, buffer.bytes,
              at::scalar_tensor(op.in[0].at.value, at::kDouble).to(op.dtype).storage()};
    return true;
  });
}

/// Drops each stage whose results nothing uses, unless it draws numbers or may have other effects.
inline void remove_unused(Program& program) {
  std::vector<bool> needed;
  needed.reserve(program.buffers.size());
  for (const auto& buffer : program.buffers) needed.push_back(buffer.outlives_run());
  std::vector<Stage> kept;
  for (auto stage = program.stages.rbegin(); stage != program.stages.rend(); ++stage) {
    const auto* op = stage->call != nullptr ? stage->call->op() : nullptr;
    const bool has_effects =
        op != nullptr &&
        (stage->check || op->hasTag(at::Tag::nondeterministic_seeded) ||
         stage->call->outputs.empty() || !op->schema().name().starts_with("aten::"));
    const auto makes_needed = [&](const auto& use) {
      return use.second.is_written && needed[use.first];
    };
    if (!has_effects && std::ranges::none_of(stage->uses, makes_needed)) continue;
    for (const auto& use : stage->uses) needed[use.first] = true;
    kept.push_back(std::move(*stage));
  }
  std::ranges::reverse(kept);
  program.stages = std::move(kept);
}

inline std::vector<Life> lives_in(const Program& program) {
  std::vector<Life> lives(program.buffers.size());
  for (std::size_t i = 0; const auto& stage : program.stages) {
    for (const auto& use : stage.uses) {
      lives[use.first].first = std::min(lives[use.first].first, i + 1);
      lives[use.first].last = i;
    }
    for (const auto slot : stage.call != nullptr && !stage.check && !stage.image
                               ? stage.call->outputs
                               : std::vector<Slot>()) {
      if (slot != Trace::no_slot) lives[program.trace.views[slot].buffer].is_from_call = true;
    }
    ++i;
  }
  for (std::size_t i = 0; i < lives.size(); ++i) {
    if (program.buffers[i].kind != Buffer::Kind::made) lives[i].first = 0;
    if (program.buffers[i].outlives_run()) lives[i].last = program.stages.size();
  }
  return lives;
}

/// Whether an executor can have a call put its results where it is told to.
using TakesPlaces = std::function<bool(const Stage&)>;

/// Gives a place in one workspace to each buffer that goes from stage to stage. Those that are not
/// in use together may get the same.
inline void plan_memory(Program& program, const TakesPlaces& takes_places = {}) {
  constexpr std::int64_t cache_line = 64;
  auto& lives = program.lives = lives_in(program);
  Space space;
  for (std::size_t i = 0; const auto& stage : program.stages) {
    for (const auto& [buffer, use] : stage.uses) {
      auto& life = lives[buffer];
      const bool stays_in_tile = !use.crosses_rows && !life.is_needed_after(i);
      if (life.has_values_before(i) || stays_in_tile) continue;
      if (life.is_from_call && !(takes_places && takes_places(stage))) continue;
      life.place = space.take(
          round_up(static_cast<std::int64_t>(program.buffers[buffer].bytes) + 1, cache_line));
    }
    for (const auto& use : stage.uses) {
      if (const auto& life = lives[use.first]; life.place && !life.is_needed_after(i))
        space.give_back(*life.place);
    }
    ++i;
  }
  program.bytes = space.size();
}

/// All passes but `plan_memory`, in their order.
inline void optimize(Program& program) {
  skip_last_copies(program);
  put_channels_last(program);
  fuse_image_calls(program);
  lower_to_rows(program);
  free_draws(program);
  fold_numbers(program);
  remove_unused(program);
  fuse_stages(program);
}

}}}  // namespace torchloop::v1::detail
