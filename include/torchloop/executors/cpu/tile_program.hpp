#pragma once

#include <memory>
#include <torchloop/core/platform.hpp>
#include <torchloop/executors/cpu/lanes.hpp>
#include <torchloop/executors/cpu/threads.hpp>
#include <vector>

namespace torchloop { inline namespace v1 { namespace detail {

/// What each tile of a stage's rows goes through. Each part of the rows has a thread and scratch
/// memory of its own, and the parts' sums are added in a fixed order.
struct TileProgram {
  void run(void* const* bases, char* scratch) const {
    if (threads)
      threads->run([&](std::int64_t part) {
        run_tiles(tiles * part / parts, tiles * (part + 1) / parts,
                  {bases, scratch + part * part_bytes});
      });
    else run_tiles(0, tiles, {bases, scratch});
    const Tile all{.bases = bases, .scratch = scratch, .parts = parts, .part_bytes = part_bytes};
    for (const auto& step : closing) step.kernel(step, all);
  }

  void run_tiles(std::int64_t first, std::int64_t end, Tile tile) const {
    for (auto number = first; number < end; ++number) {
      tile.first = number * tile_rows;
      tile.rows = std::min(tile_rows, rows - tile.first);
      for (std::int64_t share = 0; const auto& step : steps) {
        if (number + 2 < tiles) fetch_ahead(tile, share++);
        step.kernel(step, tile);
      }
      tile.starts = false;
    }
  }

  /// Asks for a share of the next tile before each step, so that memory works while the kernels do.
  /// Unless it is inlined, g++ drops it as a function with no effect.
  [[gnu::always_inline]] void fetch_ahead(const Tile& tile, std::int64_t share) const {
    for (const auto& [buffer, row_bytes] : far_buffers) {
      const auto* next =
          static_cast<const char*>(tile.bases[buffer]) + (tile.first + tile_rows) * row_bytes;
      const auto lines = tile_rows * row_bytes / vector_alignment;
      for (auto line = lines * share / std::ssize(steps);
           line < lines * (share + 1) / std::ssize(steps); ++line)
        __builtin_prefetch(next + line * vector_alignment);
    }
  }

  std::int64_t rows, tile_rows, tiles = (rows + tile_rows - 1) / tile_rows, parts = 1,
                                part_bytes = 0;
  std::vector<Instruction> steps{}, closing{};
  /// Those that are too large for the nearest caches, each with the bytes of its row.
  std::vector<std::pair<std::size_t, std::int64_t>> far_buffers{};
  /// With several parts.
  std::shared_ptr<ThreadedWork> threads{};
};

}}}  // namespace torchloop::v1::detail
