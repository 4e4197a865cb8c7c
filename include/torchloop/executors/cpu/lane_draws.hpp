// The Mersenne Twister of LibTorch's generators, a vector at a time. lane_set.hpp includes this.

/// `V` is a vector, or one word.
template <class V>
[[gnu::always_inline]] inline void renew(std::uint32_t* word, const std::uint32_t* far) {
  const V next = get<V>(word + 1), joined = (get<V>(word) & at::UMASK) | (next & at::LMASK);
  put<V>(word, get<V>(far) ^ (joined >> 1U) ^ (-(next & 1U) & at::MATRIX_A));
}

/// Renews `count` words of the state from `word` on. `far` is the word that the first is mixed
/// with.
inline void twist(std::uint32_t* word, const std::uint32_t* far, std::int64_t count) {
  const auto whole = count / width<float> * width<float>;
  for (std::int64_t i = 0; i < whole; i += width<float>)
    renew<Vector<std::uint32_t>>(word + i, far + i);
  for (auto i = whole; i < count; ++i) renew<std::uint32_t>(word + i, far + i);
}

/// The engine's next `count` words. `words` has room for a vector more.
inline void draw_words(at::mt19937_data_pod& engine, std::uint32_t* words, std::int64_t count) {
  constexpr std::int64_t size = at::MERSENNE_STATE_N, gap = at::MERSENNE_STATE_M;
  auto* state = engine.state_.data();
  for (std::int64_t done = 0; done < count;) {
    if (engine.left_ == 1) {
      twist(state, state + gap, size - gap);
      twist(state + size - gap, state, gap - 1);
      std::array last{state[size - 1], state[0]};
      renew<std::uint32_t>(last.data(), state + gap - 1);
      state[size - 1] = last[0];
      engine.left_ = size + 1;
      engine.next_ = 0;
    }
    const auto more = std::min<std::int64_t>(count - done, engine.left_ - 1);
    std::copy_n(state + engine.next_, more, words + done);
    engine.left_ -= static_cast<int>(more);
    engine.next_ += static_cast<std::uint32_t>(more);
    done += more;
  }
  for (std::int64_t i = 0; i < count; i += width<float>) {
    auto word = get<Vector<std::uint32_t>>(words + i);
    word ^= word >> 11U;
    word ^= (word << 7U) & 0x9d2c5680U;
    word ^= (word << 15U) & 0xefc60000U;
    put(words + i, word ^ (word >> 18U));
  }
}

/// Each element is 1 where a number of 53 bits, made of two words, is below `bound`, and else 0.
template <class T>
void draw_mask(at::mt19937_data_pod& engine, void* mask, std::int64_t count, std::uint64_t bound) {
  using Words = Vector<std::uint32_t>;
  constexpr std::int64_t block = 256, side = width<float>;
  constexpr std::make_index_sequence<side> lanes;
  const auto high_bound = static_cast<std::uint32_t>(bound >> 32U),
             low_bound = static_cast<std::uint32_t>(bound);
  std::array<std::uint32_t, 2 * (block + side)> words{};
  std::array<float, block + side> kept{};
  for (std::int64_t done = 0; done < count; done += block) {
    const auto more = std::min(block, count - done);
    draw_words(engine, words.data(), 2 * more);
    for (std::int64_t i = 0; i < more; i += side) {
      const auto first = get<Words>(words.data() + 2 * i),
                 second = get<Words>(words.data() + 2 * i + side);
      const Words high = every_second<0>(first, second, lanes) & 0x1fffffU,
                  low = every_second<1>(first, second, lanes);
      const auto one = splat(1.F), zero = splat(0.F);
      put(kept.data() + i, high == high_bound  ? (low < low_bound ? one : zero)
                           : high < high_bound ? one
                                               : zero);
    }
    std::copy_n(kept.data(), more, static_cast<T*>(mask) + done);
  }
}
