#pragma once

#include <deque>
#include <map>
#include <torchloop/compile/image_op.hpp>
#include <torchloop/compile/row_builder.hpp>

namespace torchloop { inline namespace v1 { namespace detail {

/// Indices that must be below `size`, as LibTorch would have made sure.
struct IndexCheck {
  View indices;
  std::int64_t size;
  /// For the targets of a loss: the one that is left out, the classes' weights, and where the sum
  /// of the weights of those that count is to go.
  std::optional<std::int64_t> ignored{};
  std::optional<View> weights{}, total{};
};

/// One call of LibTorch, a check, or operations that each tile of rows goes through together.
struct Stage {
  struct Use {
    bool is_written = false;
    /// Whether a tile needs more of the buffer than its own rows.
    bool crosses_rows = false;
  };

  void add_use(std::size_t buffer, Use use) {
    auto& known = uses[buffer];
    known = {known.is_written || use.is_written, known.crosses_rows || use.crosses_rows};
  }

  const Node* call = nullptr;
  /// How many of the trace's calls come before it.
  std::size_t position = 0;
  /// With this, the stage is only that part of its call.
  std::optional<IndexCheck> check{};
  /// From `fuse_image_calls`: what is done in place of the call and its activation.
  std::optional<ImageOp> image{};
  /// Why the call is left to LibTorch.
  std::string_view reason{};
  std::vector<RowOp> ops{};
  /// By buffer.
  std::map<std::size_t, Stage::Use> uses{};
};

/// When a buffer is in use, and where its memory is.
struct Life {
  bool has_values_before(std::size_t stage) const { return first <= stage; }
  bool is_needed_after(std::size_t stage) const { return last > stage; }

  /// The first stage after the one that makes it, and the last one that uses it.
  std::size_t first = SIZE_MAX, last = 0;
  /// Whether a call of LibTorch makes it, which may put it elsewhere than in its place.
  bool is_from_call = false;
  /// Its first byte in the workspace. One that never leaves a tile has none, nor has one that
  /// its call allocates.
  std::optional<std::int64_t> place{};
};

/// What the passes work on. It says what is computed, in which order and where, but not how.
struct Program {
  /// A stage for each call.
  explicit Program(const Trace& given)
      : trace{.graph = given.graph,
              .views = given.views,
              .buffers = given.buffers,
              .with_gradients = given.with_gradients},
        buffers(trace.buffers) {
    for (const auto& node : trace.graph.nodes) stages.push_back(stage_of(node, stages.size()));
  }

  // Its stages point into it.
  Program(const Program&) = delete;
  Program& operator=(const Program&) = delete;

  Stage stage_of(const Node& node, std::size_t position) const {
    Stage stage{.call = &node, .position = position};
    trace.for_each_use(node, [&](const View& view, bool is_written) {
      stage.add_use(view.buffer, {is_written, true});
    });
    return stage;
  }

  /// A copy, in which passes may change layouts and add buffers.
  Trace trace;
  std::vector<Buffer>& buffers;
  /// The calls that passes have added.
  std::deque<Node> added;
  std::vector<Stage> stages;
  /// From `skip_last_copies`: the results that are to be read from another buffer.
  std::map<std::size_t, std::size_t> aliases;
  /// From `plan_memory`: one for each buffer, and the size of the workspace.
  std::vector<Life> lives;
  std::int64_t bytes = 0;
};

}}}  // namespace torchloop::v1::detail
