// The optimizers' kernels, which lane_set.hpp includes.

/// `V` is a vector, or one element.
template <class V, class T>
[[gnu::always_inline]] inline void adam_at(const AdamStep& step, T* weight, const T* gradient,
                                           T* mean, T* square) {
  V slope = get<V>(gradient);
  if (step.penalty != 0) slope += static_cast<T>(step.penalty) * get<V>(weight);
  const V first = get<V>(mean) + static_cast<T>(1 - step.beta1) * (slope - get<V>(mean));
  const V second =
      static_cast<T>(step.beta2) * get<V>(square) + static_cast<T>(1 - step.beta2) * slope * slope;
  const V spread =
      square_root(second) * static_cast<T>(step.second_correction) + static_cast<T>(step.eps);
  put<V>(mean, first);
  put<V>(square, second);
  put<V>(weight,
         get<V>(weight) * static_cast<T>(step.decay) - static_cast<T>(step.size) * first / spread);
}

template <class T>
void adam(const AdamStep& given, void* weights, const void* gradients, void* means, void* squares,
          std::int64_t count) {
  const auto step = given;
  auto *weight = static_cast<T*>(weights), *mean = static_cast<T*>(means),
       *square = static_cast<T*>(squares);
  const auto* gradient = static_cast<const T*>(gradients);
  std::int64_t i = 0;
  for (; i + width<T> <= count; i += width<T>)
    adam_at<Vector<T>>(step, weight + i, gradient + i, mean + i, square + i);
  // A root and a division for each of the rest would take most of a small weight's time.
  for (; i + any_processor::width<T> <= count; i += any_processor::width<T>)
    adam_at<any_processor::Vector<T>>(step, weight + i, gradient + i, mean + i, square + i);
  for (; i < count; ++i) adam_at<T>(step, weight + i, gradient + i, mean + i, square + i);
}

template <class V, class T>
[[gnu::always_inline]] inline void sgd_at(const SgdStep& step, T* weight, const T* gradient,
                                          T* velocity, std::int64_t i) {
  V slope = get<V>(gradient + i);
  if (step.penalty != 0) slope += static_cast<T>(step.penalty) * get<V>(weight + i);
  if (step.momentum != 0) {
    const V speed = step.is_first ? slope
                                  : static_cast<T>(step.momentum) * get<V>(velocity + i) +
                                        static_cast<T>(1 - step.dampening) * slope;
    put<V>(velocity + i, speed);
    slope = step.nesterov ? slope + static_cast<T>(step.momentum) * speed : speed;
  }
  put<V>(weight + i, get<V>(weight + i) - static_cast<T>(step.lr) * slope);
}

template <class T>
void sgd(const SgdStep& given, void* weights, const void* gradients, void* velocities,
         std::int64_t count) {
  const auto step = given;
  auto *weight = static_cast<T*>(weights), *velocity = static_cast<T*>(velocities);
  const auto* gradient = static_cast<const T*>(gradients);
  std::int64_t i = 0;
  for (; i + width<T> <= count; i += width<T>)
    sgd_at<Vector<T>>(step, weight, gradient, velocity, i);
  for (; i < count; ++i) sgd_at<T>(step, weight, gradient, velocity, i);
}

template <class T>
void add_to(void* sums, const void* terms, std::int64_t count) {
  auto* sum = static_cast<T*>(sums);
  const auto* term = static_cast<const T*>(terms);
  std::int64_t i = 0;
  for (; i + width<T> <= count; i += width<T>)
    put(sum + i, get<Vector<T>>(sum + i) + get<Vector<T>>(term + i));
  for (; i < count; ++i) sum[i] += term[i];
}
