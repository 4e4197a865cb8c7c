// The kernels that map, reduce and move a tile, which lane_set.hpp includes.

/// The first element at an address. A constant is put in `spare`.
template <class T>
[[gnu::always_inline]] inline T* start_of(const Address& address, const Tile& tile,
                                          T* spare = nullptr) {
  if (address.base == Address::constant) return &(*spare = static_cast<T>(address.value));
  return static_cast<T*>(address.base == Address::scratch ? tile.scratch
                                                          : tile.bases[address.base]) +
         address.offset;
}

/// Reads lanes from a tile, or from a matrix whose rows are all the same. Nothing points into it,
/// so that it can live in registers. With `IsTile`, it is known to be a tile.
template <class T, bool IsTile = false>
class Lanes {
 public:
  [[gnu::always_inline]] Lanes(const Address& address, const Tile& tile)
      : repeated_(splat(static_cast<T>(address.value))),
        start_(address.base == Address::constant ? nullptr : start_of<T>(address, tile)),
        column_(address.column),
        has_rows_(IsTile || address.row != 0) {}

  [[gnu::always_inline]] void go_to(std::int64_t column) {
    if (has_rows_) at_ = start_ + column * column_;
    else if (start_ != nullptr) repeated_ = splat(start_[column * column_]);
  }
  [[gnu::always_inline]] Vector<T> operator[](std::int64_t lane) const {
    return has_rows_ ? get<Vector<T>>(at_ + lane) : repeated_;
  }

 private:
  Vector<T> repeated_;
  const T *start_, *at_ = nullptr;
  std::int64_t column_;
  bool has_rows_;
};

/// out = P(in...), for each element.
template <class T, Primitive P>
void map(const Instruction& step, const Tile& tile) {
  Lanes<T> a(step.in[0], tile), b(step.in[1], tile), c(step.in[2], tile);
  const auto stride = step.out.column;
  auto rows = step.lanes > 0 ? step.lanes : tile.rows, columns = step.columns;
  // Where all lines are full and follow each other, they are one.
  const auto is_flat = [&](const Address& in) { return in.column == (in.row != 0 ? stride : 0); };
  if (columns > 1 && rows + width<T> > stride && is_flat(step.in[0]) && is_flat(step.in[1]) &&
      is_flat(step.in[2]))
    rows += stride * (std::exchange(columns, 1) - 1);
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

/// out = scale * the sum or the maximum of each row.
template <class T, Primitive P>
void reduce(const Instruction& step, const Tile& tile) {
  const auto* in = start_of<T>(step.in[0], tile);
  auto* out = start_of<T>(step.out, tile);
  const auto columns = step.columns, stride = step.in[0].column;
  const Vector<T> none = splat<T>(P == Primitive::add ? 0 : -std::numeric_limits<T>::infinity());
  for (std::int64_t lane = 0; lane < tile.rows; lane += width<T>) {
    Vector<T> parts[4] = {none, none, none, none};
    std::int64_t column = 0;
    for (; column + 4 <= columns; column += 4) {
#pragma GCC unroll 4
      for (int i = 0; i < 4; ++i)
        parts[i] = apply<T, P>(parts[i], get<Vector<T>>(in + (column + i) * stride + lane), none);
    }
    for (; column < columns; ++column)
      parts[0] = apply<T, P>(parts[0], get<Vector<T>>(in + column * stride + lane), none);
    put(out + lane, apply<T, P>(apply<T, P>(parts[0], parts[1], none),
                                apply<T, P>(parts[2], parts[3], none), none) *
                        static_cast<T>(step.scale));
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
  // The last vector or square may overlap the one before it.
  const auto last = length - side;
  if (last >= 0 && along == 1) {
    for (std::int64_t i = 0; i < lines; ++i, to += line, from += across) {
      for (std::int64_t j = 0; j < last; j += side) put(to + j, get<Vector<T>>(from + j));
      put(to + last, get<Vector<T>>(from + last));
    }
  } else if (last >= 0 && across == 1 && along == lines && lines < side &&
             (lines == 2 || lines == 4)) {
    for (std::int64_t j = 0; j < length; j += side) {
      const auto at = std::min(j, last);
      if (lines == 2) turn<T, 2>(to + at, line, from + at * along, side);
      else turn<T, 4>(to + at, line, from + at * along, side);
    }
  } else if (last >= 0 && across == 1 && lines >= side) {
    for (std::int64_t i = 0; i < lines; i += side) {
      for (std::int64_t j = 0, first = std::min(i, lines - side); j < length; j += side)
        turn<T, side>(to + first * line + std::min(j, last), line,
                      from + first + std::min(j, last) * along, along);
    }
  } else {
    for (std::int64_t i = 0; i < lines; ++i) {
      for (std::int64_t j = 0; j < length; ++j) to[i * line + j] = from[i * across + j * along];
    }
  }
}

/// Copies the tile's rows of a buffer whose elements are `Other`s, and no `T`s, in or out.
template <class T, class Other, bool Loads>
void convert(const Address& lanes, const Address& memory, std::int64_t columns, const Tile& tile) {
  T* line = start_of<T>(lanes, tile);
  Other* first = start_of<Other>(memory, tile) + tile.first * memory.row;
  for (std::int64_t column = 0; column < columns;
       ++column, line += lanes.column, first += memory.column) {
    for (std::int64_t row = 0, rows = tile.rows, stride = memory.row; row < rows; ++row) {
      if constexpr (Loads) line[row] = static_cast<T>(first[row * stride]);
      else first[row * stride] = static_cast<Other>(line[row]);
    }
  }
}

/// False where the buffer has `T`s.
template <class T, bool Loads>
[[gnu::always_inline]] inline bool converts(const Address& lanes, const Address& memory,
                                            std::int64_t columns, const Tile& tile) {
  if (memory.base < 0 || memory.dtype == c10::CppTypeToScalarType<T>::value) return false;
  if (memory.dtype == at::kBool) convert<T, bool, Loads>(lanes, memory, columns, tile);
  else if (memory.dtype == at::kLong) convert<T, std::int64_t, Loads>(lanes, memory, columns, tile);
  else
    convert<T, std::conditional_t<sizeof(T) == 4, double, float>, Loads>(lanes, memory, columns,
                                                                         tile);
  return true;
}

/// Brings the tile's rows of a buffer into scratch memory.
template <class T>
void load(const Instruction& step, const Tile& tile) {
  T constant = 0;
  const auto& from = step.in[0];
  if (converts<T, true>(step.out, from, step.columns, tile)) return;
  gather(start_of<T>(step.out, tile), step.out.column,
         start_of<T>(from, tile, &constant) + tile.first * from.row, from.column, from.row,
         step.columns, tile.rows);
}

/// Writes the tile's rows to a buffer.
template <class T>
void store(const Instruction& step, const Tile& tile) {
  if (converts<T, false>(step.in[0], step.out, step.columns, tile)) return;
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
