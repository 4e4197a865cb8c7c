// The kernels of a tile's matrix products, which lane_set.hpp includes.

/// out (+)= left * right, where the lines of `right` and `out` are whole vectors.
template <class T>
struct Product {
  void run(std::int64_t lines, std::int64_t length) const {
    const auto own = *this;  // which no store can change
    own.run_all(lines, length);
  }

  [[gnu::always_inline]] void run_all(std::int64_t lines, std::int64_t length) const {
    // As many sums as the processor's registers hold.
    constexpr int most = vector_bytes == 64 ? 4 : 2;
    std::int64_t at = 0;
    for (; at + (most - 1) * width<T> < length; at += most * width<T>) run_lines<most>(lines, at);
    if constexpr (most > 2) {
      if (at + 2 * width<T> < length) return run_lines<3>(lines, at);
      if (at + width<T> < length) return run_lines<2>(lines, at);
    }
    if (at < length) run_lines<1>(lines, at);
  }

  template <int Vectors>
  [[gnu::always_inline]] void run_lines(std::int64_t lines, std::int64_t at) const {
    std::int64_t line = 0;
    if constexpr (Vectors == 1) {
      for (; line + 8 <= lines; line += 8) run_block<8, 1>(line, at);
    }
    for (; line + 4 <= lines; line += 4) run_block<4, Vectors>(line, at);
    for (; line < lines; ++line) run_block<1, Vectors>(line, at);
  }

  template <int Lines, int Vectors>
  [[gnu::always_inline]] void run_block(std::int64_t line, std::int64_t at) const {
    Vector<T> sums[Lines * Vectors] = {};
    for (std::int64_t k = 0; k < depth; ++k) {
#pragma GCC unroll 16
      for (int i = 0; i < Lines * Vectors; ++i) {
        sums[i] += left[(line + i / Vectors) * left_line + k * left_step] *
                   get<Vector<T>>(right + k * right_line + at + i % Vectors * width<T>);
      }
    }
#pragma GCC unroll 16
    for (int i = 0; i < Lines * Vectors; ++i) {
      auto* place = out + (line + i / Vectors) * out_line + at + i % Vectors * width<T>;
      put(place, adds ? get<Vector<T>>(place) + sums[i] : sums[i]);
    }
  }

  T* out;
  const T *left, *right;
  std::int64_t out_line, left_line, left_step, right_line, depth;
  bool adds;
};

template <class T, bool ByEngine>
[[gnu::always_inline]] inline void multiply(const Product<T>& work, std::int64_t lines,
                                            std::int64_t length) {
  if constexpr (ByEngine && std::same_as<T, float>) {
    at::native::cpublas::brgemm(lines, length, work.depth, work.left_line, work.right_line,
                                work.out_line, work.adds, work.left, work.right, work.out,
                                /*is_vnni=*/false);
  } else {
    work.run(lines, length);
  }
}

/// out = in[0] * in[1], a tile times a matrix of `depth` rows.
template <class T, bool ByEngine>
void product(const Instruction& step, const Tile& tile) {
  const auto &rows = step.in[0], &matrix = step.in[1];
  multiply<T, ByEngine>(
      {start_of<T>(step.out, tile), start_of<T>(matrix, tile), start_of<T>(rows, tile),
       step.out.column, matrix.column, matrix.row, rows.column, step.depth, false},
      step.columns, round_up(tile.rows, width<T>));
}

/// A vector of the sums of each one's elements.
template <class T>
[[gnu::always_inline]] inline Vector<T> sums_of(Vector<T> (&vectors)[width<T>]) {
  constexpr std::make_index_sequence<width<T>> lanes;
#pragma GCC unroll 4
  for (int count = width<T> / 2; count > 0; count /= 2) {
#pragma GCC unroll 8
    for (int i = 0; i < count; ++i)
      vectors[i] = every_second<0>(vectors[2 * i], vectors[2 * i + 1], lanes) +
                   every_second<1>(vectors[2 * i], vectors[2 * i + 1], lanes);
  }
  return vectors[0];
}

/// The same for a tile of one row, whose columns are the lanes.
template <class T>
void row_product(const Instruction& step, const Tile& tile) {
  constexpr auto side = width<T>;
  const T *row = start_of<T>(step.in[0], tile), *matrix = start_of<T>(step.in[1], tile);
  T* out = start_of<T>(step.out, tile);
  const auto columns = step.columns, depth = step.depth, down = step.in[1].row,
             across = step.in[1].column;
  std::int64_t done = 0;
  if (down == 1 && depth >= side) {
    // The last vector of a column overlaps the one before it, and counts only what is new.
    const auto is_new =
        get<Vector<T>>(lane_numbers<T>) >= static_cast<T>(round_up(depth, side) - depth);
    const auto last = get<Vector<T>>(row + depth - side);
    for (; done < columns; done += side) {
      Vector<T> sums[side];
      const T* starts[side];
#pragma GCC unroll 16
      for (int i = 0; i < side; ++i) {
        starts[i] = matrix + std::min(done + i, columns - 1) * across;
        sums[i] = is_new ? last * get<Vector<T>>(starts[i] + depth - side) : Vector<T>{};
      }
      for (std::int64_t k = 0; k + side < depth; k += side) {
        const auto part = get<Vector<T>>(row + k);
#pragma GCC unroll 16
        for (int i = 0; i < side; ++i) sums[i] += part * get<Vector<T>>(starts[i] + k);
      }
      put(out + done, sums_of<T>(sums));
    }
  } else if (across == 1) {
    done = columns / side * side;
    Product<T>{out, row, matrix, 0, 0, 1, down, depth, false}.run(1, done);
  }
  for (; done < columns; ++done) {
    T sum = 0;
    for (std::int64_t k = 0; k < depth; ++k) sum += row[k] * matrix[k * down + done * across];
    out[done] = sum;
  }
}

/// out += in[0]^T * in[1], a sum over the rows. The second tile lies `by_rows`.
template <class T, bool ByEngine>
void outer(const Instruction& step, const Tile& tile) {
  multiply<T, ByEngine>(
      {start_of<T>(step.out, tile), start_of<T>(step.in[0], tile), start_of<T>(step.in[1], tile),
       step.out.row, step.in[0].column, 1, step.in[1].row, tile.rows, !tile.starts},
      step.depth, step.columns);
}

template <class T, bool AreTiles>
[[gnu::always_inline]] inline void dot_of(const Instruction& step, const Tile& tile) {
  Lanes<T, AreTiles> a(step.in[0], tile), b(step.in[1], tile);
  const auto rows = tile.rows, whole = rows / width<T> * width<T>;
  const auto counts = get<Vector<T>>(lane_numbers<T>) < static_cast<T>(rows - whole);
  auto* out = start_of<T>(step.out, tile);
  const bool starts = tile.starts;
  for (std::int64_t i = 0, depth = step.depth, columns = step.columns; i < depth; ++i) {
    a.go_to(i);
    for (std::int64_t j = 0; j < columns; ++j, out += width<T>) {
      b.go_to(j);
      Vector<T> even{}, odd{};
      std::int64_t lane = 0;
      for (; lane + width<T> < whole; lane += 2 * width<T>) {
        even += a[lane] * b[lane];
        odd += a[lane + width<T>] * b[lane + width<T>];
      }
      if (lane < whole) even += a[lane] * b[lane];
      if (whole < rows) odd += counts ? a[whole] * b[whole] : Vector<T>{};
      put(out, starts ? even + odd : get<Vector<T>>(out) + (even + odd));
    }
  }
}

/// As `outer` for narrow tiles, which both lie in lanes. Each of its sums stays a vector.
template <class T>
void dot(const Instruction& step, const Tile& tile) {
  if (step.in[0].row != 0 && step.in[1].row != 0) dot_of<T, true>(step, tile);
  else dot_of<T, false>(step, tile);
}

template <class V, class T>
[[gnu::always_inline]] inline V over_parts(const T* first, const Tile& tile) {
  auto sum = get<V>(first);
  for (std::int64_t part = 1; part < tile.parts; ++part)
    sum += get<V>(first + part * tile.part_bytes / std::int64_t{sizeof(T)});
  return sum;
}

/// Adds up what the threads' `outer` left, into a buffer.
template <class T>
void close_outer(const Instruction& step, const Tile& tile) {
  const auto columns = step.columns;
  for (std::int64_t i = 0; i < step.depth; ++i) {
    const auto* sums = start_of<T>(step.in[0], tile) + i * step.in[0].row;
    auto* out = start_of<T>(step.out, tile) + i * step.out.row;
    std::int64_t j = 0;
    for (; j + width<T> <= columns; j += width<T>)
      put(out + j, over_parts<Vector<T>>(sums + j, tile));
    for (; j < columns; ++j) out[j] = over_parts<T>(sums + j, tile);
  }
}

template <class T>
void close_dot(const Instruction& step, const Tile& tile) {
  const auto* sums = start_of<T>(step.in[0], tile);
  auto* out = start_of<T>(step.out, tile);
  // Copies, which no store can change.
  const auto all = tile;
  const auto depth = step.depth, columns = step.columns, down = step.out.row,
             across = step.out.column;
  const double scale = step.scale;
  for (std::int64_t i = 0; i < depth; ++i, out += down) {
    for (std::int64_t j = 0; j < columns; ++j, sums += width<T>) {
      const T sum =
          sum_of_lanes<T>(over_parts<Vector<T>>(sums, all), std::make_index_sequence<width<T>>());
      out[j * across] = scale == 1 ? sum : static_cast<T>(static_cast<double>(sum) * scale);
    }
  }
}
