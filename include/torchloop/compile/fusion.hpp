#pragma once

#include <algorithm>
#include <torchloop/compile/program.hpp>

namespace torchloop { inline namespace v1 { namespace detail {

/// Puts operations on rows into as few stages as their dependencies allow. Calls of LibTorch keep
/// their order, and so draw their random numbers as they did.
class Fusion {
 public:
  /// `piece` is a call or one operation, and follows those that were added before.
  void add(Stage piece) {
    if (piece.call != nullptr) return add_call(std::move(piece));
    const auto& op = piece.ops.front();
    const auto sums = op.kind == RowOp::Kind::sum ? op.in[0].columns * op.in[1].columns : 0;
    bool moves = op.rows * std::max(op.out.columns, op.in[0].columns) <= small;
    // Going back as far as it may, it joins the earliest stage that has its rows.
    std::optional<std::size_t> joined;
    auto earliest = stages.size();
    for (; earliest > 0 && stages.size() - earliest < farthest; --earliest) {
      const auto& stage = stages[earliest - 1];
      const auto order = order_between(stage, piece);
      if (order == Order::after || (stage.call != nullptr && !moves && !stage.check)) break;
      if (sums_[earliest - 1] + sums > most_sums) {
        moves = false;
        break;
      }
      if (stage.call == nullptr && stage.ops.front().rows == op.rows &&
          stage.ops.front().dtype == op.dtype)
        joined = earliest - 1;
      if (order == Order::with_or_after) break;
    }
    // A number, such as the 1 that a backward pass starts from, would hold up all that needs it.
    if (moves && op.rows == 1 && joined > earliest) joined.reset();
    if (!joined) return insert(moves ? earliest : stages.size(), std::move(piece), sums);
    stages[*joined].ops.push_back(op);
    sums_[*joined] += sums;
    for (const auto& [buffer, use] : piece.uses) stages[*joined].add_use(buffer, use);
  }

  std::vector<Stage> stages;

 private:
  /// Moving an operation on so many elements forward keeps no memory to speak of in use.
  static constexpr std::int64_t small = 1 << 16;
  /// A stage's sums are all in memory at once, and an unrolled loop has one for each round.
  static constexpr std::int64_t most_sums = 1 << 20;
  /// How many stages an operation may pass, so that the time grows only with the program's length.
  static constexpr std::size_t farthest = 64;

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

  /// One that draws or checks goes before the fused stages that it does not need, so that they can
  /// grow past it.
  void add_call(Stage piece) {
    auto place = stages.size();
    const bool moves = piece.check || piece.call->op()->hasTag(at::Tag::nondeterministic_seeded);
    while (moves && place > 0 && stages.size() - place < farthest &&
           stages[place - 1].call == nullptr &&
           order_between(stages[place - 1], piece) == Order::any)
      --place;
    insert(place, std::move(piece), 0);
  }

  void insert(std::size_t place, Stage piece, std::int64_t sums) {
    stages.insert(stages.begin() + static_cast<std::ptrdiff_t>(place), std::move(piece));
    sums_.insert(sums_.begin() + static_cast<std::ptrdiff_t>(place), sums);
  }

  /// For each stage, the elements of its sums over rows.
  std::vector<std::int64_t> sums_;
};

inline void fuse_stages(Program& program) {
  Fusion fusion;
  for (auto& piece : program.stages) fusion.add(std::move(piece));
  program.stages = std::move(fusion.stages);
}

}}}  // namespace torchloop::v1::detail
