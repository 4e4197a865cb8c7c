// Attention with narrow heads or few keys, which is too small for BLAS. lane_set.hpp includes this.

/// For an `x` that is not above 0 by more than rounding. What is below e^-64 becomes 0, since it
/// would only make subnormal numbers, which are slow.
[[gnu::always_inline]] inline Vector<float> softmax_term(Vector<float> x) {
  const Exponential<float> parts(x < -64 ? splat(-64.F) : x);
  return x < -64 ? Vector<float>{} : (parts.rest + 1) * Exponential<float>::two_to(parts.power);
}

/// Brings `count` rows from `first` on into lanes, multiplied by `factor`. The other lanes get 0.
inline void to_lanes(float* lanes, std::int64_t line, const AttentionHead::Matrix& from,
                     std::int64_t first, std::int64_t count, std::int64_t columns, float factor) {
  if (count < line) std::fill_n(lanes, line * columns, 0);
  gather(lanes, line, from.start + first * from.row, from.column, from.row, columns, count);
  for (std::int64_t at = 0; at < line * columns; at += width<float>)
    put(lanes + at, get<Vector<float>>(lanes + at) * factor);
}

/// A result's columns lie side by side.
inline void from_lanes(const AttentionHead::Matrix& to, std::int64_t first, std::int64_t count,
                       std::int64_t columns, const float* lanes, std::int64_t line) {
  gather(to.start + first * to.row, to.row, lanes, 1, line, count, columns);
}

/// The queries are the lanes, so that each softmax is within one.
inline void attend(const AttentionHead& head) {
  using V = Vector<float>;
  constexpr std::int64_t tile = 2 * width<float>;
  const auto &key = head.key, &value = head.value;
  float *queries = floats_of_thread((2 * head.width + head.keys + 2) * tile),
        *mixed = queries + head.width * tile, *scores = mixed + head.width * tile;
  float *peaks = scores + head.keys * tile, *sums = peaks + tile;
  for (std::int64_t first = 0; first < head.queries; first += tile) {
    const auto count = std::min(tile, head.queries - first),
               keys = head.is_causal ? std::min(head.keys, first + count) : head.keys;
    to_lanes(queries, tile, head.query, first, count, head.width, head.scale);
    Product<float>{scores, key.start, queries, tile, key.row, key.column, tile, head.width, false}
        .run(keys, tile);
    for (std::int64_t lane = 0; lane < tile; lane += width<float>) {
      for (auto later = first + lane + 1; head.is_causal && later < keys; ++later) {
        float* score = scores + later * tile + lane;
        put(score, get<V>(lane_numbers<float>) < static_cast<float>(later - first - lane)
                       ? splat(-std::numeric_limits<float>::infinity())
                       : get<V>(score));
      }
      V peak = get<V>(scores + lane), other = peak, sum{};
      // Two at a time, as each comparison waits for the one before.
      for (auto at = lane + keys % 2 * tile; at < keys * tile; at += 2 * tile) {
        peak = peak > get<V>(scores + at) ? peak : get<V>(scores + at);
        other = other > get<V>(scores + at + tile) ? other : get<V>(scores + at + tile);
      }
      peak = peak > other ? peak : other;
      for (auto at = lane; at < keys * tile; at += tile) {
        const auto term = softmax_term(get<V>(scores + at) - peak);
        put(scores + at, term);
        sum += term;
      }
      put(peaks + lane, peak + logarithm<float>(sum));
      put(sums + lane, 1 / sum);
    }
    Product<float>{mixed, value.start, scores, tile, value.column, value.row, tile, keys, false}
        .run(head.width, tile);
    for (std::int64_t at = 0; at < head.width * tile; at += width<float>)
      put(mixed + at, get<V>(mixed + at) * get<V>(sums + at % tile));
    from_lanes(head.output, first, count, head.width, mixed, tile);
    from_lanes(head.log_sums, first, count, 1, peaks, tile);
  }
}

/// The keys are the lanes, as two of the three gradients are theirs. The softmax is computed again.
inline void attend_backward(const AttentionHead& head) {
  using V = Vector<float>;
  constexpr std::int64_t tile = 64, block = 32;
  const auto columns = head.width, padded = round_up(columns, width<float>), lanes = columns * tile;
  const auto floats = 4 * lanes + 2 * block * tile + (tile + head.queries) * padded + head.queries;
  float *keys = floats_of_thread(floats), *values = keys + lanes, *of_keys = values + lanes,
        *of_values = of_keys + lanes;
  float *chances = of_values + lanes, *slopes = chances + block * tile,
        *key_rows = slopes + block * tile;
  float *of_queries = key_rows + tile * padded, *means = of_queries + head.queries * padded;
  std::fill(key_rows, means, 0);
  const auto &query = head.query, &given = head.of_output;
  for (std::int64_t row = 0; row < head.queries; ++row) {
    float sum = 0;
    for (std::int64_t column = 0; column < columns; ++column)
      sum += given.start[row * given.row + column * given.column] *
             head.output.start[row * head.output.row + column * head.output.column];
    means[row] = sum;
  }
  for (std::int64_t first = 0; first < head.keys; first += tile) {
    const auto all = std::min(tile, head.keys - first);
    to_lanes(keys, tile, head.key, first, all, columns, head.scale);
    to_lanes(values, tile, head.value, first, all, columns, 1);
    from_lanes({key_rows, padded, 1}, 0, all, columns, keys, tile);
    std::fill_n(of_keys, 2 * lanes, 0);
    for (auto start = head.is_causal ? first : 0; start < head.queries; start += block) {
      const auto rows = std::min(block, head.queries - start),
                 count = head.is_causal ? std::min(all, start + rows - first) : all;
      const float *own_queries = query.start + start * query.row,
                  *own_given = given.start + start * given.row;
      Product<float>{chances,      own_queries, keys,    tile, query.row,
                     query.column, tile,        columns, false}
          .run(rows, count);
      Product<float>{slopes, own_given, values, tile, given.row, given.column, tile, columns, false}
          .run(rows, count);
      for (std::int64_t row = 0; row < rows; ++row) {
        const float log_sum = head.log_sums.start[(start + row) * head.log_sums.row],
                    mean = means[start + row];
        const auto seen = head.is_causal ? std::min(count, start + row - first + 1) : count;
        for (std::int64_t lane = 0, at = row * tile; lane < count;
             lane += width<float>, at += width<float>) {
          V chance = softmax_term(get<V>(chances + at) - log_sum);
          if (lane + width<float> > seen)
            chance = get<V>(lane_numbers<float>) < static_cast<float>(seen - lane) ? chance : V{};
          put(chances + at, chance);
          put(slopes + at, chance * (get<V>(slopes + at) - mean));
        }
      }
      Product<float>{of_values, own_given, chances, tile, given.column, given.row, tile, rows, true}
          .run(columns, count);
      Product<float>{of_keys, own_queries, slopes, tile, query.column, query.row, tile, rows, true}
          .run(columns, count);
      Product<float>{
          of_queries + start * padded, slopes, key_rows, padded, tile, 1, padded, count, true}
          .run(rows, padded);
    }
    for (std::int64_t at = 0; at < lanes; at += width<float>)
      put(of_keys + at, get<V>(of_keys + at) * head.scale);
    from_lanes(head.of_key, first, all, columns, of_keys, tile);
    from_lanes(head.of_value, first, all, columns, of_values, tile);
  }
  gather(head.of_query.start, head.of_query.row, of_queries, padded, 1, head.queries, columns);
}
