// Attention with narrow heads, whose products are too thin for BLAS. lane_set.hpp includes this.

/// For an `x` that is not above 0 by more than rounding. What is below e^-87 becomes that.
[[gnu::always_inline]] inline Vector<float> softmax_term(Vector<float> x) {
  const Exponential<float> parts(x < -87 ? splat(-87.F) : x);
  return (parts.rest + 1) * Exponential<float>::two_to(parts.power);
}

/// Brings `count` rows from `first` on into lanes, multiplied by `factor`.
inline void to_lanes(float* lanes, std::int64_t line, const AttentionHead::Matrix& from,
                     std::int64_t first, std::int64_t count, std::int64_t columns, float factor) {
  for (std::int64_t column = 0; column < columns; ++column) {
    for (std::int64_t row = 0; row < line; ++row) {
      lanes[column * line + row] =
          row < count ? factor * from.start[(first + row) * from.row + column * from.column] : 0;
    }
  }
}

inline void from_lanes(const AttentionHead::Matrix& to, std::int64_t first, std::int64_t count,
                       std::int64_t columns, const float* lanes, std::int64_t line) {
  for (std::int64_t row = 0; row < count; ++row) {
    for (std::int64_t column = 0; column < columns; ++column)
      to.start[(first + row) * to.row + column * to.column] = lanes[column * line + row];
  }
}

/// The queries are the lanes, so that each softmax is within one.
inline void attend(const AttentionHead& head) {
  using V = Vector<float>;
  constexpr std::int64_t tile = 2 * width<float>;
  const auto &key = head.key, &value = head.value;
  const auto keys = head.keys;
  const auto memory = at::empty({(2 * head.width + keys + 2) * tile}, at::kFloat);
  float *queries = memory.data_ptr<float>(), *mixed = queries + head.width * tile,
        *scores = mixed + head.width * tile;
  float *peaks = scores + keys * tile, *sums = peaks + tile;
  for (std::int64_t first = 0; first < head.queries; first += tile) {
    const auto count = std::min(tile, head.queries - first);
    to_lanes(queries, tile, head.query, first, count, head.width, head.scale);
    Product<float>{scores, key.start, queries, tile, key.row, key.column, tile, head.width, false}
        .run(keys, tile);
    for (std::int64_t lane = 0; lane < tile; lane += width<float>) {
      V peak = get<V>(scores + lane), sum{};
      for (auto at = lane; at < keys * tile; at += tile)
        peak = peak > get<V>(scores + at) ? peak : get<V>(scores + at);
      for (auto at = lane; at < keys * tile; at += tile) {
        const auto term = softmax_term(get<V>(scores + at) - peak);
        put(scores + at, term);
        sum += term;
      }
      put(peaks + lane, peak);
      put(sums + lane, sum);
    }
    Product<float>{mixed, value.start, scores, tile, value.column, value.row, tile, keys, false}
        .run(head.width, tile);
    for (std::int64_t at = 0; at < head.width * tile; at += width<float>)
      put(mixed + at, get<V>(mixed + at) / get<V>(sums + at % tile));
    for (std::int64_t lane = 0; lane < count; ++lane) peaks[lane] += std::log(sums[lane]);
    from_lanes(head.output, first, count, head.width, mixed, tile);
    from_lanes(head.log_sums, first, count, 1, peaks, tile);
  }
}

/// The keys are the lanes, as two of the three gradients are theirs. The softmax is computed again.
inline void attend_backward(const AttentionHead& head) {
  using V = Vector<float>;
  constexpr std::int64_t tile = 64, block = 32;
  const auto columns = head.width, padded = round_up(columns, width<float>), lanes = columns * tile;
  const auto memory = at::zeros(
      {4 * lanes + 2 * block * tile + (tile + head.queries) * padded + head.queries}, at::kFloat);
  float *keys = memory.data_ptr<float>(), *values = keys + lanes, *of_keys = values + lanes,
        *of_values = of_keys + lanes;
  float *chances = of_values + lanes, *slopes = chances + block * tile,
        *key_rows = slopes + block * tile;
  float *of_queries = key_rows + tile * padded, *means = of_queries + head.queries * padded;
  const auto &query = head.query, &given = head.of_output;
  for (std::int64_t row = 0; row < head.queries; ++row) {
    for (std::int64_t column = 0; column < columns; ++column) {
      means[row] += given.start[row * given.row + column * given.column] *
                    head.output.start[row * head.output.row + column * head.output.column];
    }
  }
  for (std::int64_t first = 0; first < head.keys; first += tile) {
    const auto count = std::min(tile, head.keys - first);
    to_lanes(keys, tile, head.key, first, count, columns, head.scale);
    to_lanes(values, tile, head.value, first, count, columns, 1);
    from_lanes({key_rows, padded, 1}, 0, count, columns, keys, tile);
    for (std::int64_t start = 0; start < head.queries; start += block) {
      const auto rows = std::min(block, head.queries - start);
      const float *own_queries = query.start + start * query.row,
                  *own_given = given.start + start * given.row;
      Product<float>{chances,      own_queries, keys,    tile, query.row,
                     query.column, tile,        columns, false}
          .run(rows, tile);
      Product<float>{slopes, own_given, values, tile, given.row, given.column, tile, columns, false}
          .run(rows, tile);
      for (std::int64_t row = 0; row < rows; ++row) {
        const float log_sum = head.log_sums.start[(start + row) * head.log_sums.row],
                    mean = means[start + row];
        for (auto at = row * tile; at < (row + 1) * tile; at += width<float>) {
          const auto chance = softmax_term(get<V>(chances + at) - log_sum);
          put(chances + at, chance);
          put(slopes + at, chance * (get<V>(slopes + at) - mean));
        }
      }
      Product<float>{of_values, own_given, chances, tile,     given.column,
                     given.row, tile,      rows,    start > 0}
          .run(columns, tile);
      Product<float>{of_keys,   own_queries, slopes, tile,     query.column,
                     query.row, tile,        rows,   start > 0}
          .run(columns, tile);
      Product<float>{
          of_queries + start * padded, slopes, key_rows, padded, tile, 1, padded, count, true}
          .run(rows, padded);
    }
    for (std::int64_t at = 0; at < lanes; at += width<float>)
      put(of_keys + at, get<V>(of_keys + at) * head.scale);
    from_lanes(head.of_key, first, count, columns, of_keys, tile);
    from_lanes(head.of_value, first, count, columns, of_values, tile);
  }
  for (std::int64_t row = 0; row < head.queries; ++row)
    from_lanes(head.of_query, row, 1, columns, of_queries + row * padded, 1);
}
