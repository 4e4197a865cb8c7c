// Pools and norms, whose lanes are an image's channels. lane_set.hpp includes this.

/// The first channel of the vector after the one at `at`. The last one may overlap the one before
/// it, and then computes some channels twice.
[[gnu::always_inline]] inline std::int64_t next_channels(std::int64_t at, std::int64_t channels) {
  return at + width<float> == channels ? channels
                                       : std::min(at + width<float>, channels - width<float>);
}

// NOLINTNEXTLINE(modernize-use-using): g++ needs it
typedef std::uint8_t Places __attribute__((vector_size(width<float>)));

/// Of equal elements the first counts, and of NaNs the last. What a ReLU cuts off has no place.
inline void pool(const PooledImage& image) {
  using V = Vector<float>;
  const auto& op = image.op;
  const auto channels = op.image.sizes[1], height = op.image.sizes[2], line = op.image.sizes[3];
  const bool rectifies = op.activation == ImageOp::Activation::relu;
  const auto [window, stride, padding] = std::array{op.window, op.stride, op.padding};
  float* out = image.small;
  auto* places = image.places;
  for (std::int64_t y = 0; y < image.height; ++y) {
    const auto top = y * stride[0] - padding[0], first_row = std::max<std::int64_t>(top, 0),
               end_row = std::min(top + window[0], height);
    for (std::int64_t x = 0; x < image.width; ++x, out += channels, places += channels) {
      const auto left = x * stride[1] - padding[1], first = std::max<std::int64_t>(left, 0),
                 end = std::min(left + window[1], line);
      for (std::int64_t at = 0; at < channels; at = next_channels(at, channels)) {
        V best = splat(rectifies ? 0 : -std::numeric_limits<float>::infinity());
        auto place = splat(static_cast<std::int32_t>(
            rectifies ? 255 : (first_row - top) * window[1] + first - left));
        for (auto row = first_row; row < end_row; ++row) {
          for (auto column = first; column < end; ++column) {
            const auto value = get<V>(image.large + (row * line + column) * channels + at);
            const auto here =
                splat(static_cast<std::int32_t>((row - top) * window[1] + column - left));
            place = value > best     ? here
                    : value == value ? place
                                     : here;  // NOLINT(misc-redundant-expression)
            best = value > best     ? value
                   : value == value ? best
                                    : value;  // NOLINT(misc-redundant-expression)
          }
        }
        put(out + at, best);
        put(places + at, __builtin_convertvector(place, Places));
      }
    }
  }
}

/// Each element adds up the windows that chose it, so all is written once.
inline void pool_backward(const PooledImage& image) {
  using V = Vector<float>;
  const auto& op = image.op;
  const auto channels = op.image.sizes[1], height = op.image.sizes[2], line = op.image.sizes[3];
  const auto [window, stride, padding] = std::array{op.window, op.stride, op.padding};
  const float* given = image.small;
  const auto* places = image.places;
  float* out = image.large;
  // The windows from `first` to before `end` cover a row, and those from `left` to `right` a
  // column.
  for (std::int64_t row = padding[0], first = 0, end = 0; row < height + padding[0]; ++row) {
    while (first * stride[0] + window[0] <= row) ++first;
    while (end < image.height && end * stride[0] <= row) ++end;
    for (std::int64_t column = padding[1], left = 0, right = 0; column < line + padding[1];
         ++column, out += channels) {
      while (left * stride[1] + window[1] <= column) ++left;
      while (right < image.width && right * stride[1] <= column) ++right;
      for (std::int64_t at = 0; at < channels; at = next_channels(at, channels)) {
        V sum{};
        for (auto y = first; y < end; ++y) {
          for (auto x = left; x < right; ++x) {
            const auto from = (y * image.width + x) * channels + at;
            const auto here = static_cast<std::int32_t>((row - y * stride[0]) * window[1] + column -
                                                        x * stride[1]);
            sum += __builtin_convertvector(get<Places>(places + from), Vector<std::int32_t>) == here
                       ? get<V>(given + from)
                       : V{};
          }
        }
        put(out + at, sum);
      }
    }
  }
}

/// Each channel's mean, and its sum of squares around that.
inline void norm_moments(const NormedPixels& given) {
  using V = Vector<float>;
  const auto part = given;
  const auto end = part.pixels * part.channels;
  for (std::int64_t at = 0; at < part.channels; at = next_channels(at, part.channels)) {
    V sum{}, squares{};
    for (auto i = at; i < end; i += part.channels) sum += get<V>(part.image + i);
    const V mean = sum / static_cast<float>(part.pixels);
    for (auto i = at; i < end; i += part.channels)
      squares += (get<V>(part.image + i) - mean) * (get<V>(part.image + i) - mean);
    put(part.sums[0] + at, mean);
    put(part.sums[1] + at, squares);
  }
}

inline void norm_forward(const NormedPixels& given) {
  using V = Vector<float>;
  const auto part = given;
  for (std::int64_t i = 0; i < part.pixels * part.channels; i += part.channels) {
    for (std::int64_t at = 0; at < part.channels; at = next_channels(at, part.channels)) {
      V y = (get<V>(part.image + i + at) - get<V>(part.mean + at)) * get<V>(part.scale + at) +
            get<V>(part.shift + at);
      if (part.activation == ImageOp::Activation::relu) y = y < 0 ? V{} : y;
      if (part.activation == ImageOp::Activation::silu) y /= 1 + exponential<float>(-y);
      put(part.result + i + at, y);
    }
  }
}

/// Each channel's sums of the norm's gradient, and of that times (x - mean). The gradient stays in
/// `result`, if there is one.
inline void norm_gradient_sums(const NormedPixels& given) {
  using V = Vector<float>;
  const auto part = given;
  for (std::int64_t at = 0; at < part.channels; at = next_channels(at, part.channels)) {
    const V mean = get<V>(part.mean + at), scale = get<V>(part.scale + at),
            shift = get<V>(part.shift + at);
    V sum{}, products{};
    for (auto i = at; i < part.pixels * part.channels; i += part.channels) {
      const V centred = get<V>(part.image + i) - mean, y = centred * scale + shift;
      V slope = get<V>(part.gradient + i);
      if (part.activation == ImageOp::Activation::relu) slope = y <= 0 ? V{} : slope;
      if (part.activation == ImageOp::Activation::silu) {
        const V gate = 1 / (1 + exponential<float>(-y));
        slope *= gate * (1 + y * (1 - gate));
      }
      if (part.result != nullptr) put(part.result + i, slope);
      sum += slope;
      products += slope * centred;
    }
    put(part.sums[0] + at, sum);
    put(part.sums[1] + at, products);
  }
}

/// `result` holds the norm's gradient, and gets that of the image.
inline void norm_backward(const NormedPixels& given) {
  using V = Vector<float>;
  const auto part = given;
  const auto last = part.channels - width<float>;
  for (std::int64_t i = 0; i < part.pixels * part.channels; i += part.channels) {
    const auto last_slopes = get<V>(part.result + i + last);  // before a vector overlaps them
    for (std::int64_t at = 0; at < part.channels; at = next_channels(at, part.channels)) {
      const V slope = at == last ? last_slopes : get<V>(part.result + i + at),
              centred = get<V>(part.image + i + at) - get<V>(part.mean + at);
      put(part.result + i + at, slope * get<V>(part.scale + at) + centred * get<V>(part.bend + at) +
                                    get<V>(part.lift + at));
    }
  }
}
