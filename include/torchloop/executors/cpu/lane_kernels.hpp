// The kernels of a tile's instructions, which lane_set.hpp includes.

/// The first element at an address. A constant is put in `spare`.
template <class T>
[[gnu::always_inline]] inline T* start_of(const Address& address, const Tile& tile,
                                          T* spare = nullptr) {
  if (address.base == Address::constant) return &(*spare = static_cast<T>(address.value));
  return static_cast<T*>(address.base == Address::scratch ? tile.scratch
                                                          : tile.bases[address.base]) +
         address.offset;
}

/// Reads lanes from scratch memory, or from a matrix whose rows are all the same.
template <class T>
class Lanes {
 public:
  [[gnu::always_inline]] Lanes(const Address& address, const Tile& tile)
      : start_(start_of<T>(address, tile, &constant_)),
        column_(address.column),
        mask_(address.base == Address::scratch ? -1 : 0) {}

  [[gnu::always_inline]] void go_to(std::int64_t column) {
    at_ = start_ + column * column_;
    if (mask_ != 0) return;
    put(repeated_, splat(*at_));
    at_ = repeated_;
  }
  [[gnu::always_inline]] Vector<T> operator[](std::int64_t lane) const {
    return get<Vector<T>>(at_ + (lane & mask_));
  }

 private:
  T constant_ = 0;
  const T *start_, *at_ = nullptr;
  std::int64_t column_, mask_;
  alignas(vector_bytes) T repeated_[width<T>];
};

/// out = P(in...), for each element.
template <class T, Primitive P>
void map(const Instruction& step, const Tile& tile) {
  Lanes<T> a(step.in[0], tile), b(step.in[1], tile), c(step.in[2], tile);
  const auto rows = tile.rows, columns = step.columns, stride = step.out.column;
  auto* out = start_of<T>(step.out, tile);
  for (std::int64_t column = 0; column < columns; ++column, out += stride) {
    a.go_to(column);
    if constexpr (inputs_of(P) > 1) b.go_to(column);
    if constexpr (inputs_of(P) > 2) c.go_to(column);
    for (std::int64_t lane = 0; lane < rows; lane += width<T>) {
      const auto first = a[lane];
      put(out + lane, apply<T, P>(first, inputs_of(P) > 1 ? b[lane] : first,
                                  inputs_of(P) > 2 ? c[lane] : first));
    }
  }
}

/// Of `width` rows that lie `gap` apart in vectors, it turns `Columns` columns into lines.
template <class T, int Columns>
[[gnu::always_inline]] inline void turn(T* to, std::int64_t line, const T* from, std::int64_t gap) {
  Vector<T> vectors[Columns];
#pragma GCC unroll 16
  for (int i = 0; i < Columns; ++i) vectors[i] = get<Vector<T>>(from + i * gap);
  sort_into_columns<T, Columns>(vectors);
#pragma GCC unroll 16
  for (int i = 0; i < Columns; ++i) put(to + i * line, vectors[i]);
}

/// to[i * line + j] = from[i * across + j * along], for `lines` lines of `length`.
template <class T>
void gather(T* to, std::int64_t line, const T* from, std::int64_t across, std::int64_t along,
            std::int64_t lines, std::int64_t length) {
  constexpr auto side = width<T>;
  if (lines == 1) across = 1;
  if (length == 1 && line == 1) {
    std::swap(lines, length);
    std::swap(across, along);
  }
  const auto whole = length / side * side;
  std::int64_t done = 0;  // the lines that have their first `whole` elements
  if (along == 1) {
    for (; done < lines; ++done) {
      for (std::int64_t j = 0; j < whole; j += side)
        put(to + done * line + j, get<Vector<T>>(from + done * across + j));
    }
  } else if (across == 1 && along == lines && lines < side && (lines == 2 || lines == 4)) {
    for (std::int64_t j = 0; j < whole; j += side) {
      if (lines == 2) turn<T, 2>(to + j, line, from + j * along, side);
      else turn<T, 4>(to + j, line, from + j * along, side);
    }
    done = lines;
  } else if (across == 1) {
    for (; done + side <= lines; done += side) {
      for (std::int64_t j = 0; j < whole; j += side)
        turn<T, side>(to + done * line + j, line, from + done + j * along, along);
    }
  }
  for (auto i = whole == length ? done : 0; i < lines; ++i) {
    for (auto j = i < done ? whole : 0; j < length; ++j)
      to[i * line + j] = from[i * across + j * along];
  }
}

/// Brings the tile's rows of a buffer into scratch memory.
template <class T>
void load(const Instruction& step, const Tile& tile) {
  T constant = 0;
  const auto& from = step.in[0];
  gather(start_of<T>(step.out, tile), step.out.column,
         start_of<T>(from, tile, &constant) + tile.first * from.row, from.column, from.row,
         step.columns, tile.rows);
}

/// Writes the tile's rows to a buffer.
template <class T>
void store(const Instruction& step, const Tile& tile) {
  gather(start_of<T>(step.out, tile) + tile.first * step.out.row, step.out.row,
         start_of<T>(step.in[0], tile), 1, step.in[0].column, tile.rows, step.columns);
}

/// Lays a tile out row by row in scratch memory.
template <class T>
void by_rows(const Instruction& step, const Tile& tile) {
  gather(start_of<T>(step.out, tile), step.out.row, start_of<T>(step.in[0], tile), 1,
         step.in[0].column, tile.rows, step.columns);
}

/// Lays a matrix of `depth` rows out column by column, once for each thread.
template <class T>
void pack(const Instruction& step, const Tile& tile) {
  const auto& from = step.in[0];
  if (tile.starts)
    gather(start_of<T>(step.out, tile), step.out.column, start_of<T>(from, tile), from.column,
           from.row, step.columns, step.depth);
}

/// out (+)= left * right, where the lines of `right` and `out` are whole vectors.
template <class T>
struct Product {
  void run(std::int64_t lines, std::int64_t length) const {
    std::int64_t line = 0;
    for (; line + 4 <= lines; line += 4) run_lines<4>(line, length);
    for (; line < lines; ++line) run_lines<1>(line, length);
  }

  template <int Lines>
  [[gnu::always_inline]] void run_lines(std::int64_t line, std::int64_t length) const {
    std::int64_t at = 0;
    for (; at + width<T> < length; at += 2 * width<T>) run_block<Lines, 2>(line, at);
    if (at < length) run_block<Lines, 1>(line, at);
  }

  template <int Lines, int Vectors>
  [[gnu::always_inline]] void run_block(std::int64_t line, std::int64_t at) const {
    Vector<T> sums[Lines * Vectors] = {};
    for (std::int64_t k = 0; k < depth; ++k) {
#pragma GCC unroll 8
      for (int i = 0; i < Lines * Vectors; ++i) {
        sums[i] += left[(line + i / Vectors) * left_line + k * left_step] *
                   get<Vector<T>>(right + k * right_line + at + i % Vectors * width<T>);
      }
    }
#pragma GCC unroll 8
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
    const auto own = work;  // which no store can change
    own.run(lines, length);
  }
}

/// out = in[0] * in[1], a tile times a matrix of `depth` rows.
template <class T, bool ByEngine>
void product(const Instruction& step, const Tile& tile) {
  T constant = 0;
  const auto &rows = step.in[0], &matrix = step.in[1];
  multiply<T, ByEngine>(
      {start_of<T>(step.out, tile), start_of<T>(matrix, tile, &constant), start_of<T>(rows, tile),
       step.out.column, matrix.column, matrix.row, rows.column, step.depth, false},
      step.columns, round_up(tile.rows, width<T>));
}

/// out += in[0]^T * in[1], a sum over the rows. The second tile lies `by_rows`.
template <class T, bool ByEngine>
void outer(const Instruction& step, const Tile& tile) {
  multiply<T, ByEngine>(
      {start_of<T>(step.out, tile), start_of<T>(step.in[0], tile), start_of<T>(step.in[1], tile),
       step.out.row, step.in[0].column, 1, step.in[1].row, tile.rows, !tile.starts},
      step.depth, step.columns);
}

/// The same for narrow tiles, which both lie in lanes. Each of its sums stays a vector.
template <class T>
void dot(const Instruction& step, const Tile& tile) {
  Lanes<T> a(step.in[0], tile), b(step.in[1], tile);
  const auto rows = tile.rows, whole = rows / width<T> * width<T>;
  const auto counts = get<Vector<T>>(lane_numbers<T>) < static_cast<T>(rows - whole);
  auto* out = start_of<T>(step.out, tile);
  for (std::int64_t i = 0; i < step.depth; ++i) {
    a.go_to(i);
    for (std::int64_t j = 0; j < step.columns; ++j, out += width<T>) {
      b.go_to(j);
      Vector<T> even{}, odd{};
      std::int64_t lane = 0;
      for (; lane + width<T> < whole; lane += 2 * width<T>) {
        even += a[lane] * b[lane];
        odd += a[lane + width<T>] * b[lane + width<T>];
      }
      if (lane < whole) even += a[lane] * b[lane];
      if (whole < rows) odd += counts ? a[whole] * b[whole] : Vector<T>{};
      put(out, tile.starts ? even + odd : get<Vector<T>>(out) + (even + odd));
    }
  }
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
  for (std::int64_t i = 0; i < step.depth; ++i) {
    for (std::int64_t j = 0; j < step.columns; ++j, sums += width<T>) {
      const double sum =
          sum_of_lanes<T>(over_parts<Vector<T>>(sums, tile), std::make_index_sequence<width<T>>());
      out[i * step.out.row + j * step.out.column] = static_cast<T>(sum * step.scale);
    }
  }
}
