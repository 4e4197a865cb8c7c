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
  /// oneDNN allocates in each call, so only `with_engine` does it get the products.
  static TileProgram write(const Program& whole, std::size_t stage, bool with_engine) {
    const auto& ops = whole.stages[stage].ops;
    const auto rows = ops.front().rows;
    if (rows <= few_rows && std::ranges::count(ops, RowOp::Kind::sum, &RowOp::kind) == 0)
      return TileWriter(whole, stage, 1, with_engine).program_;
    // A first try shows how much memory and time a row takes.
    const TileWriter trial(whole, stage, lane_multiple, with_engine);
    const auto row_bytes =
        std::max<std::int64_t>(trial.passing_.size() / lane_multiple, 1) * trial.element_bytes_;
    const bool has_product = std::ranges::count(ops, RowOp::Kind::product, &RowOp::kind) > 0;
    const auto parts =
        std::clamp<std::int64_t>(rows * trial.row_cost_ / (least_part_cost / (has_product ? 1 : 4)),
                                 1, at::get_num_threads());
    const auto fitting = std::clamp<std::int64_t>(cache_bytes / row_bytes / least_tile * least_tile,
                                                  least_tile, 1024);
    const auto tile_rows = std::min(fitting, round_up((rows + parts - 1) / parts, lane_multiple));

    auto program = TileWriter(whole, stage, tile_rows, with_engine).program_;
    program.parts = std::min(parts, program.tiles);
    if (program.parts > 1) program.threads = std::make_shared<ThreadedWork>(program.parts);
    return program;
  }

 private:
  /// Up to so many rows go one by one, with their columns as the lanes.
  static constexpr std::int64_t few_rows = 4;
  /// A tile aims to stay in the first cache, but products need some rows to be fast.
  static constexpr std::int64_t cache_bytes = 24 << 10, least_tile = 64;
  /// The operations on elements that are worth a thread, whose cache must first get the weights.
  /// With no weights, a quarter of them is.
  static constexpr std::int64_t least_part_cost = 4'000'000;
  /// In those, an element's way from or to memory.
  static constexpr std::int64_t memory_cost = 16;

  TileWriter(const Program& whole, std::size_t number, std::int64_t tile_rows, bool with_engine)
      : number_(number),
        stage_(whole.stages[number]),
        buffers_(whole.buffers),
        lives_(whole.lives),
        dtype_(stage_.ops.front().dtype),
        kernels_(lane_kernels(dtype_)),
        with_engine_(with_engine && kernels_.engine_product != nullptr),
        element_bytes_(static_cast<std::int64_t>(c10::elementSize(dtype_))),
        program_{stage_.ops.front().rows, tile_rows} {
    for (const auto& op : stage_.ops)
      op.for_each_region(
          [&](const Region& region, bool, bool) { last_use_[region.buffer()] = &op; });
    for (const auto& op : stage_.ops) {
      if (op.kind == RowOp::Kind::map) map(op);
      else if (op.kind == RowOp::Kind::reduce) reduce(op);
      else op.kind == RowOp::Kind::product ? product(op) : sum(op);
      for (const auto start : std::exchange(brief_, {})) passing_.give_back(start);
      op.for_each_region([&](const Region& region, bool, bool) {
        if (last_use_[region.buffer()] == &op) put_away(region);
      });
    }
    place_lasting();
  }

  bool is_one_row() const { return program_.tile_rows == 1; }

  /// Adds an instruction whose result goes to `out`.
  void add(Instruction step, const Region& out) {
    // The vectors of one row reach past its end, so they must not write into a part of a buffer.
    const bool is_part = is_one_row() && out.columns != width(out);
    step.out = is_part ? brief_tile(out.columns) : in_lanes(out, /*overwrites=*/true);
    program_.steps.push_back(step);
    if (is_part) copy_row(in_lanes(out), step.out, out.columns);
  }

  void copy_row(const Address& to, Address from, std::int64_t columns) {
    from.row = 0;
    program_.steps.push_back({kernels_.load, to, {from}, columns});
  }

  /// In a tile of one row: the region with its columns side by side.
  Address side_by_side(const Region& region) {
    const auto found = in_lanes(region);
    if (found.column == 1 || region.columns == 1) return found;
    const auto tile = brief_tile(region.columns);
    copy_row(tile, found, region.columns);
    return tile;
  }

  Address input_of_map(const Region& region) {
    const bool is_there = is_uniform(region);
    if (!is_one_row()) return is_there ? region.at : in_lanes(region);
    const bool is_number = region.columns == 1 || region.at.column == 0;
    const bool is_whole = is_there && region.at.column == 1 && region.columns % lane_multiple == 0;
    auto address = is_whole || (is_there && is_number) ? region.at
                   : is_number                         ? in_lanes(region)
                                                       : side_by_side(region);
    address.row = is_number ? 0 : 1;
    return address;
  }

  void reduce(const RowOp& op) {
    add({op.primitive == Primitive::add ? kernels_.row_sum : kernels_.row_maximum,
         {},
         {in_lanes(op.in[0])},
         op.in[0].columns,
         1,
         op.scale},
        op.out);
    row_cost_ += op.in[0].columns;
  }

  void map(const RowOp& op) {
    Instruction step{.kernel = map_of(op.primitive), .out = {}, .columns = op.out.columns};
    if (is_one_row()) step.lanes = std::exchange(step.columns, 1);
    for (std::size_t i = 0; i < op.in.size(); ++i) step.in[i] = input_of_map(op.in[i]);
    hand_down_a_tile(op);
    add(step, op.out);
    join_add_and_maximum();
    row_cost_ += op.out.columns *
                 (op.primitive >= Primitive::root && op.primitive < Primitive::add ? 20 : 3);
  }

  Instruction::Kernel map_of(Primitive primitive) const {
    return kernels_.map[static_cast<std::size_t>(primitive)];
  }

  /// Makes one of the last two instructions, where the second bounds the first one's sum in place.
  void join_add_and_maximum() {
    auto& steps = program_.steps;
    if (steps.size() < 2) return;
    auto &first = steps[steps.size() - 2], &second = steps.back();
    if (first.kernel != map_of(Primitive::add) || second.kernel != map_of(Primitive::maximum) ||
        second.in[0] != first.out || second.out != first.out ||
        second.in[1].base != Address::constant || second.columns != first.columns ||
        second.lanes != first.lanes)
      return;
    first.kernel = map_of(Primitive::add_maximum);
    first.in[2] = second.in[1];
    steps.pop_back();
  }

  /// Has a map's result take the place of an input that ends here, which is in the cache already.
  void hand_down_a_tile(const RowOp& op) {
    const auto is_whole = [&](const Region& region) {
      return region.columns == op.out.columns && region.columns == width(region) &&
             region.at.offset == 0 && (region.at.column == 1 || region.columns == 1) &&
             follows_rows(region, region.columns, program_.rows);
    };
    if (tiles_.contains(op.out.buffer()) || !is_whole(op.out)) return;
    for (const auto& in : op.in) {
      const auto is_apart_or_whole = [&](const Region& other) {
        return other.at.base != in.at.base || is_whole(other);
      };
      if (in.is_constant() || !tiles_.contains(in.buffer()) || last_use_[in.buffer()] != &op ||
          is_stored(in.buffer()) || !std::ranges::all_of(op.in, is_apart_or_whole))
        continue;
      tiles_[op.out.buffer()] = tiles_.extract(in.buffer()).mapped();
      return;
    }
  }

  void product(const RowOp& op) {
    const auto depth = op.in[0].columns, columns = op.out.columns;
    if (is_one_row())
      return add({kernels_.row_product, {}, {side_by_side(op.in[0]), op.in[1].at}, columns, depth},
                 op.out);
    const auto rows = in_lanes(op.in[0]), out = in_lanes(op.out, /*overwrites=*/true);
    const bool by_engine = suits_engine(depth, columns) && rows.column != 0;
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
    return with_engine_ && std::min(depth, columns) >= 4 && depth * columns >= 256;
  }

  /// Whether all its rows are the same, and are there before the stage.
  bool is_uniform(const Region& region) const {
    return region.is_constant() || (region.at.row == 0 && region.at.dtype == dtype_ &&
                                    !stage_.uses.at(region.buffer()).is_written);
  }

  Address tile_of(std::int64_t columns) {
    return {Address::scratch, passing_.take(round_up(columns * program_.tile_rows, lane_multiple)),
            1, program_.tile_rows};
  }

  /// One that only the current operation needs.
  Address brief_tile(std::int64_t columns) {
    const auto tile = tile_of(columns);
    brief_.push_back(tile.offset);
    return tile;
  }

  /// Of the region's buffer.
  std::int64_t width(const Region& region) const {
    return width_of(region, buffers_, program_.rows);
  }

  Address in_memory(const Region& region) const {
    return {region.at.base, 0, width(region), 1, 0, region.at.dtype};
  }

  /// The region in scratch memory, where it is brought if it is not there yet.
  Address in_lanes(const Region& region, bool overwrites = false) {
    const auto buffer = region.buffer();
    if (region.is_constant() || !follows_rows(region, width(region), program_.rows)) {
      const auto tile = brief_tile(region.columns);
      program_.steps.push_back({kernels_.load, tile, {region.at}, region.columns});
      return tile;
    }
    if (!tiles_.contains(buffer)) {
      const auto tile = tiles_[buffer] = tile_of(width(region));
      if (lives_[buffer].has_values_before(number_) &&
          !(overwrites && region.columns == width(region))) {
        program_.steps.push_back({kernels_.load, tile, {in_memory(region)}, width(region)});
        note_traffic(region);
      }
    }
    return {Address::scratch, tiles_[buffer].offset + region.at.offset * program_.tile_rows, 1,
            region.at.column * program_.tile_rows};
  }

  bool is_stored(std::size_t buffer) const {
    return stage_.uses.at(buffer).is_written && lives_[buffer].is_needed_after(number_);
  }

  void put_away(const Region& region) {
    const auto buffer = region.buffer();
    const auto tile = tiles_.extract(buffer);
    if (!tile) return;
    if (is_stored(buffer)) {
      program_.steps.push_back({kernels_.store, in_memory(region), {tile.mapped()}, width(region)});
      note_traffic(region);
    }
    passing_.give_back(tile.mapped().offset);
  }

  void note_traffic(const Region& region) {
    row_cost_ += memory_cost * width(region);
    if (const auto bytes = buffers_[region.buffer()].bytes; bytes > 1U << 20U)
      program_.far_buffers.emplace_back(region.buffer(),
                                        static_cast<std::int64_t>(bytes) / program_.rows);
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
    // The vectors of one row may read past the last tile.
    const auto size = passing_.size() + lane_multiple - lasting_;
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
  bool with_engine_;
  std::int64_t element_bytes_;
  TileProgram program_;
  /// What a tile's values take, and the part of that which only the current operation needs.
  Space passing_;
  std::vector<std::int64_t> brief_;
  std::map<std::size_t, Address> tiles_;
  std::map<std::size_t, const RowOp*> last_use_;
  std::map<std::array<std::int64_t, 6>, Address> packed_;
  std::int64_t lasting_ = 0, row_cost_ = 0;
};

}}}  // namespace torchloop::v1::detail
