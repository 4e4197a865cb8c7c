#pragma once

#include <map>
#include <torchloop/compile/row_builder.hpp>

namespace torchloop { inline namespace v1 { namespace detail {

/// One call of LibTorch, or operations that each tile of rows goes through together.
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
  /// Whether a call of LibTorch allocates it.
  bool is_from_call = false;
  /// Its first byte in the workspace. One that never leaves a tile has none.
  std::optional<std::int64_t> place{};
};

/// What the passes work on. It says what is computed, in which order and where, but not how.
struct Program {
  /// A stage for each call. The trace must outlive the program.
  explicit Program(const Trace& given) : trace(given), buffers(given.buffers) {
    for (const auto& node : trace.graph.nodes) {
      auto& stage = stages.emplace_back(Stage{&node});
      trace.for_each_use(node, [&](const View& view, bool is_written) {
        stage.add_use(view.buffer, {is_written, true});
      });
    }
  }

  const Trace& trace;
  /// The trace's, and then those that passes have added.
  std::vector<Buffer> buffers;
  std::vector<Stage> stages;
  /// From `skip_last_copies`: the results that are to be read from another buffer.
  std::map<std::size_t, std::size_t> aliases;
  /// From `plan_memory`: one for each buffer, and the size of the workspace.
  std::vector<Life> lives;
  std::int64_t bytes = 0;
};

}}}  // namespace torchloop::v1::detail
