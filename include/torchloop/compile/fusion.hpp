#pragma once

#include <list>
#include <map>
#include <torchloop/compile/lowering.hpp>
#include <vector>

namespace torchloop { inline namespace v1 { namespace detail {

/// One call of LibTorch, or operations that each tile of rows goes through together.
struct Stage {
  struct Use {
    bool is_written = false;
    /// Whether a tile needs more of the buffer than its own rows.
    bool crosses_rows = false;
  };

  const Node* call = nullptr;
  std::vector<RowOp> ops{};
  /// By buffer.
  std::map<std::size_t, Stage::Use> uses{};
};

/// Puts the calls of a trace into as few stages as their dependencies allow. Calls of LibTorch keep
/// their order, and so draw their random numbers as they did.
class Schedule {
 public:
  /// Without `with_kernels`, all is left to LibTorch.
  static std::vector<Stage> of(Trace& trace, bool with_kernels) {
    Schedule schedule(trace);
    for (auto& piece : schedule.without_unused(schedule.pieces(with_kernels)))
      schedule.place(std::move(piece));
    return std::move(schedule.stages_);
  }

 private:
  /// Moving an operation on so many elements forward keeps no memory to speak of in use.
  static constexpr std::int64_t small = 1 << 16;

  explicit Schedule(Trace& trace) : trace_(trace) {}

  /// A stage for each call and each operation.
  std::vector<Stage> pieces(bool with_kernels) {
    Lowering lowering(trace_);
    std::vector<Stage> all;
    for (const auto& node : trace_.graph.nodes) {
      const auto ops = with_kernels ? lowering.of(node) : std::vector<RowOp>();
      for (const auto& op : ops) all.push_back(piece_of(op));
      if (!ops.empty()) continue;
      auto& uses = all.emplace_back(Stage{&node}).uses;
      trace_.for_each_use(node, [&](const View& view, bool is_written) {
        join(uses[view.buffer], {is_written, true});
      });
    }
    return all;
  }

  Stage piece_of(const RowOp& op) const {
    Stage piece{nullptr, {op}};
    op.for_each_region([&](const Region& region, bool is_written, bool has_rows) {
      const auto width = width_of(trace_.buffers[region.buffer()], op.dtype, op.rows);
      join(piece.uses[region.buffer()],
           {is_written, !has_rows || !follows_rows(region, width, op.rows)});
    });
    return piece;
  }

  static void join(Stage::Use& use, Stage::Use other) {
    use = {use.is_written || other.is_written, use.crosses_rows || other.crosses_rows};
  }

  std::vector<Stage> without_unused(std::vector<Stage> all) const {
    std::vector<bool> needed;
    needed.reserve(trace_.buffers.size());
    for (const auto& buffer : trace_.buffers) needed.push_back(static_cast<bool>(buffer.storage));
    std::vector<Stage> kept;
    for (auto piece = all.rbegin(); piece != all.rend(); ++piece) {
      const auto* op = piece->call != nullptr ? piece->call->op() : nullptr;
      const bool has_effects = op != nullptr && (op->hasTag(at::Tag::nondeterministic_seeded) ||
                                                 piece->call->outputs.empty() ||
                                                 !op->schema().name().starts_with("aten::"));
      if (!has_effects && std::ranges::none_of(piece->uses, [&](const auto& use) {
            return use.second.is_written && needed[use.first];
          }))
        continue;
      for (const auto& use : piece->uses) needed[use.first] = true;
      kept.push_back(std::move(*piece));
    }
    std::ranges::reverse(kept);
    return kept;
  }

  enum class Order : std::uint8_t { any, with_or_after, after };

  static Order order_between(const Stage& earlier, const Stage& piece) {
    auto order = Order::any;
    for (const auto& [buffer, use] : piece.uses) {
      const auto other = earlier.uses.find(buffer);
      if (other == earlier.uses.end() || (!use.is_written && !other->second.is_written)) continue;
      if (use.crosses_rows || other->second.crosses_rows) return Order::after;
      order = Order::with_or_after;
    }
    return order;
  }

  void place(Stage piece) {
    if (piece.call != nullptr) return stages_.push_back(std::move(piece));
    const auto& op = piece.ops.front();
    const bool is_small = op.rows * std::max(op.out.columns, op.in[0].columns) <= small;
    // Going back as far as it may, it joins the earliest stage that has its rows.
    Stage* joined = nullptr;
    auto earliest = stages_.end();
    for (; earliest != stages_.begin(); --earliest) {
      auto& stage = *std::prev(earliest);
      const auto order = order_between(stage, piece);
      if (order == Order::after || (stage.call != nullptr && !is_small)) break;
      if (stage.call == nullptr && stage.ops.front().rows == op.rows &&
          stage.ops.front().dtype == op.dtype)
        joined = &stage;
      if (order == Order::with_or_after) break;
    }
    if (joined == nullptr)
      return static_cast<void>(
          stages_.insert(is_small ? earliest : stages_.end(), std::move(piece)));
    joined->ops.push_back(op);
    for (const auto& [buffer, use] : piece.uses) join(joined->uses[buffer], use);
  }

  Trace& trace_;
  std::vector<Stage> stages_;
};

}}}  // namespace torchloop::v1::detail
