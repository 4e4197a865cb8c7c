#pragma once

#include <ATen/Parallel.h>

#include <functional>
#include <map>
#include <torchloop/compile/program.hpp>
#include <torchloop/compile/space.hpp>
#include <torchloop/executors/cpu/lane_targets.hpp>
#include <torchloop/executors/cpu/tile_program.hpp>

namespace torchloop { inline namespace v1 { namespace detail {

/// Turns a stage's operations into instructions. A buffer that only this stage uses never leaves
/// the tile's scratch memory.
class TileWriter {
 public:
  static TileProgram write(const Program& whole, std::size_t stage) {
    const auto rows = whole.stages[stage].ops.front().rows;
    // A first try shows how much memory and time a row takes.
    const TileWriter trial(whole, stage, lane_multiple);
    const auto row_bytes =
        std::max<std::int64_t>(trial.passing_.size() / lane_multiple, 1) * trial.element_bytes_;
    const auto parts = std::clamp<std::int64_t>(rows * trial.row_cost_ / least_part_cost, 1,
                                                at::get_num_threads());
    const auto fitting = std::clamp<std::int64_t>(cache_bytes / row_bytes / least_tile * least_tile,
                                                  least_tile, 1024);
    const auto tile_rows = std::min(fitting, round_up((rows + parts - 1) / parts, lane_multiple));

    auto program = TileWriter(whole, stage, tile_rows).program_;
    program.parts = std::min(parts, (rows + tile_rows - 1) / tile_rows);
    if (program.parts > 1) program.threads = std::make_shared<ThreadedWork>(program.parts);
    return program;
  }

 private:
  /// A tile aims to stay in the first cache, but products need some rows to be fast.
  static constexpr std::int64_t cache_bytes = 24 << 10, least_tile = 64;
  /// The operations on elements that are worth a thread, whose cache must first get the weights.
  static constexpr std::int64_t least_part_cost = 4'000'000;
  /// In those, an element's way from or to memory.
  static constexpr std::int64_t memory_cost = 16;

  TileWriter(const Program& whole, std::size_t number, std::int64_t tile_rows)
      : number_(number),
        stage_(whole.stages[number]),
        buffers_(whole.buffers),
        lives_(whole.lives),
        dtype_(stage_.ops.front().dtype),
        kernels_(lane_kernels(dtype_)),
        element_bytes_(static_cast<std::int64_t>(c10::elementSize(dtype_))),
        program_{stage_.ops.front().rows, tile_rows} {
    std::map<std::size_t, const RowOp*> last_use;
    for (const auto& op : stage_.ops)
      op.for_each_region(
          [&](const Region& region, bool, bool) { last_use[region.buffer()] = &op; });
    for (const auto& op : stage_.ops) {
      if (op.kind == RowOp::Kind::map) map(op);
      else op.kind == RowOp::Kind::product ? product(op) : sum(op);
      for (const auto start : std::exchange(brief_, {})) passing_.give_back(start);
      op.for_each_region([&](const Region& region, bool, bool) {
        if (last_use[region.buffer()] == &op) put_away(region.buffer());
      });
    }
    place_lasting();
  }

  void map(const RowOp& op) {
    Instruction step{.kernel = kernels_.map[static_cast<std::size_t>(op.primitive)],
                     .out = {},
                     .columns = op.out.columns};
    for (std::size_t i = 0; i < op.in.size(); ++i)
      step.in[i] = is_uniform(op.in[i]) ? op.in[i].at : in_lanes(op.in[i]);
    step.out = in_lanes(op.out, /*overwrites=*/true);
    program_.steps.push_back(step);
    row_cost_ += op.out.columns *
                 (op.primitive >= Primitive::root && op.primitive < Primitive::add ? 20 : 3);
  }

  void product(const RowOp& op) {
    const auto depth = op.in[0].columns, columns = op.out.columns;
    const auto rows = in_lanes(op.in[0]), out = in_lanes(op.out, /*overwrites=*/true);
    const bool by_engine =
        suits_engine(depth, columns) && rows.column != 0 && !op.in[1].is_constant();
    auto matrix = op.in[1].at;
    if (by_engine && (matrix.row != 1 || matrix.column < depth))
      matrix = packed(matrix, depth, columns);
    program_.steps.push_back({by_engine ? kernels_.engine_product : kernels_.product,
                              out,
                              {rows, matrix},
                              columns,
                              depth});
    row_cost_ += depth * columns;
  }

  void sum(const RowOp& op) {
    const auto &left = op.in[0], &right = op.in[1];
    const auto depth = left.columns, columns = right.columns;
    row_cost_ += depth * columns;
    if (std::min(depth, columns) < 4 || std::max(depth, columns) < lane_multiple) {
      const auto sums = lasting(depth * columns * lane_multiple);
      program_.steps.push_back({kernels_.dot,
                                sums,
                                {is_uniform(left) ? left.at : in_lanes(left),
                                 is_uniform(right) ? right.at : in_lanes(right)},
                                columns,
                                depth});
      program_.closing.push_back({kernels_.close_dot, op.out.at, {sums}, columns, depth, op.scale});
      return;
    }
    const auto lanes = in_lanes(left), other = in_lanes(right);
    auto sums = lasting(depth * round_up(columns, lane_multiple));
    sums.row = round_up(columns, lane_multiple);
    const Address by_rows{Address::scratch,
                          brief_.emplace_back(passing_.take(program_.tile_rows * sums.row)),
                          sums.row, 1};
    program_.steps.push_back({kernels_.by_rows, by_rows, {other}, columns});
    const bool by_engine = suits_engine(depth, columns) && lanes.column != 0;
    program_.steps.push_back({by_engine ? kernels_.engine_outer : kernels_.outer,
                              sums,
                              {lanes, by_rows},
                              columns,
                              depth});
    program_.closing.push_back({kernels_.close_outer, op.out.at, {sums}, columns, depth});
  }

  /// Below this, calling the engine takes longer than the product.
  bool suits_engine(std::int64_t depth, std::int64_t columns) const {
    return kernels_.engine_product != nullptr && std::min(depth, columns) >= 4 &&
           depth * columns >= 256;
  }

  /// Whether all its rows are the same, and are there before the stage.
  bool is_uniform(const Region& region) const {
    return region.is_constant() ||
           (region.at.row == 0 && !stage_.uses.at(region.buffer()).is_written);
  }

  Address tile_of(std::int64_t columns) {
    return {Address::scratch, passing_.take(columns * program_.tile_rows), 1, program_.tile_rows};
  }

  std::int64_t width(std::size_t buffer) const {
    return width_of(buffers_[buffer], dtype_, program_.rows);
  }

  Address in_memory(std::size_t buffer) const {
    return {static_cast<std::int64_t>(buffer), 0, width(buffer), 1};
  }

  /// The region in scratch memory, where it is brought if it is not there yet.
  Address in_lanes(const Region& region, bool overwrites = false) {
    const auto buffer = region.buffer();
    if (region.is_constant() || !follows_rows(region, width(buffer), program_.rows)) {
      const auto tile = tile_of(region.columns);
      brief_.push_back(tile.offset);
      program_.steps.push_back({kernels_.load, tile, {region.at}, region.columns});
      return tile;
    }
    if (!tiles_.contains(buffer)) {
      const auto tile = tiles_[buffer] = tile_of(width(buffer));
      if (lives_[buffer].has_values_before(number_) &&
          !(overwrites && region.columns == width(buffer))) {
        program_.steps.push_back({kernels_.load, tile, {in_memory(buffer)}, width(buffer)});
        note_traffic(buffer);
      }
    }
    return {Address::scratch, tiles_[buffer].offset + region.at.offset * program_.tile_rows, 1,
            region.at.column * program_.tile_rows};
  }

  void put_away(std::size_t buffer) {
    const auto tile = tiles_.extract(buffer);
    if (!tile) return;
    if (stage_.uses.at(buffer).is_written && lives_[buffer].is_needed_after(number_)) {
      program_.steps.push_back({kernels_.store, in_memory(buffer), {tile.mapped()}, width(buffer)});
      note_traffic(buffer);
    }
    passing_.give_back(tile.mapped().offset);
  }

  void note_traffic(std::size_t buffer) {
    row_cost_ += memory_cost * width(buffer);
    if (buffers_[buffer].bytes > 1U << 20U)
      program_.far_buffers.emplace_back(buffer, width(buffer) * element_bytes_);
  }

  Address packed(const Address& matrix, std::int64_t depth, std::int64_t columns) {
    const auto [entry, is_new] = packed_.try_emplace(
        {matrix.base, matrix.offset, matrix.row, matrix.column, depth, columns});
    if (!is_new) return entry->second;
    auto& place = entry->second = lasting(depth * columns);
    place.row = 1;
    place.column = depth;
    program_.steps.push_back({kernels_.pack, place, {matrix}, columns, depth});
    return place;
  }

  /// Scratch memory that stays from tile to tile. Its offsets are negative until `place_lasting`.
  Address lasting(std::int64_t elements) {
    return {Address::scratch, lasting_ -= round_up(elements, lane_multiple)};
  }

  void place_lasting() {
    const auto size = passing_.size() - lasting_;
    const auto place = [&](Address& address) {
      address.offset += address.base == Address::scratch && address.offset < 0 ? size : 0;
    };
    for (auto* list : {&program_.steps, &program_.closing}) {
      for (auto& step : *list) {
        place(step.out);
        std::ranges::for_each(step.in, place);
      }
    }
    program_.part_bytes = size * element_bytes_;
  }

  std::size_t number_;
  const Stage& stage_;
  const std::vector<Buffer>& buffers_;
  const std::vector<Life>& lives_;
  torch::Dtype dtype_;
  const LaneKernels& kernels_;
  std::int64_t element_bytes_;
  TileProgram program_;
  /// What a tile's values take, and the part of that which only the current operation needs.
  Space passing_;
  std::vector<std::int64_t> brief_;
  std::map<std::size_t, Address> tiles_;
  std::map<std::array<std::int64_t, 6>, Address> packed_;
  std::int64_t lasting_ = 0, row_cost_ = 0;
};

}}}  // namespace torchloop::v1::detail
