#pragma once

#include <cmath>
#include <memory>
#include <torchloop/executors/cpu/direct_call.hpp>
#include <torchloop/executors/cpu/lane_targets.hpp>
#include <torchloop/executors/cpu/threads.hpp>
#include <vector>

namespace torchloop { inline namespace v1 { namespace detail {

/// Below so many elements, an image operation is not worth a second thread.
inline constexpr std::int64_t least_shared_elements = 1 << 15;

inline DirectCall pool_call(const ImageOp& op, const View& large, const View& small) {
  const auto threads =
      std::make_shared<ThreadedWork>(large.sizes[0], large.numel() < least_shared_elements);
  const auto kernel = op.kind == ImageOp::Kind::pool ? lane_kernels(at::kFloat).pool
                                                     : lane_kernels(at::kFloat).pool_backward;
  return [=](void* const* bases) {
    threads->run([&](std::int64_t image) {
      const auto start = image * small.numel() / small.sizes[0];
      kernel({op, small.sizes[2], small.sizes[3],
              first_of(large, bases) + image * large.numel() / large.sizes[0],
              first_of(small, bases) + start, first_of<std::uint8_t>(op.places, bases) + start});
    });
  };
}

/// GroupNorm or BatchNorm, in three steps: sums over pieces of each image, the numbers for each
/// channel of each image, and the pixels. A set is the channels of images that share statistics.
class NormCall {
 public:
  explicit NormCall(ImageOp op) : op_(std::move(op)) {}

  void operator()(void* const* bases) {
    const std::size_t direction = op_.kind == ImageOp::Kind::norm ? 0 : 1;
    const auto& kernels = lane_kernels(at::kFloat);
    if (direction == 1) find_scales(bases);
    for_each_piece(kernels.norm_sums[direction], bases);
    if (direction == 0) {
      find_statistics(bases);
      find_scales(bases);
    } else {
      find_gradients(bases);
    }
    if (op_.result) for_each_piece(kernels.norm[direction], bases);
  }

 private:
  /// So few that a sum in float rounds little, and that a piece stays in the cache.
  static constexpr std::int64_t piece_pixels = 128;
  enum Row : std::uint8_t { mean, scale, shift, bend, lift, rows };

  float* numbers(std::int64_t image, Row row) {
    return numbers_.data() + (image * rows + row) * channels_;
  }
  float* sums(std::int64_t piece, int which) {
    return sums_.data() + (2 * piece + which) * channels_;
  }
  std::int64_t pixels_in(std::int64_t piece) const {
    return std::min(piece_pixels, pixels_ - piece % pieces_ * piece_pixels);
  }

  void for_each_piece(void (*kernel)(const NormedPixels&), void* const* bases) {
    threads_->run([&](std::int64_t piece) {
      const auto image = piece / pieces_,
                 start = (image * pixels_ + piece % pieces_ * piece_pixels) * channels_;
      const auto part_of = [&](const auto& view) {
        auto* first = first_of(view, bases);
        return first != nullptr ? first + start : nullptr;
      };
      kernel({pixels_in(piece),
              channels_,
              op_.activation,
              part_of(op_.image),
              part_of(op_.gradient),
              part_of(op_.result),
              numbers(image, mean),
              numbers(image, scale),
              numbers(image, shift),
              numbers(image, bend),
              numbers(image, lift),
              {sums(piece, 0), sums(piece, 1)}});
    });
  }

  /// Calls `visit(image, channel, set)` for each channel of each image.
  template <class Visit>
  void for_each_channel(const Visit& visit) const {
    const auto together = op_.groups > 0 ? channels_ / op_.groups : 1;
    for (std::int64_t image = 0; image < images_; ++image) {
      for (std::int64_t channel = 0, set = image * op_.groups; channel < channels_; ++set) {
        for (std::int64_t i = 0; i < together; ++i)
          visit(image, channel++, static_cast<std::size_t>(set));
      }
    }
  }

  /// The same with a piece in place of the image, for each of its pieces.
  template <class Visit>
  void for_each_sum(const Visit& visit) const {
    for_each_channel([&](std::int64_t image, std::int64_t channel, std::size_t set) {
      for (std::int64_t i = 0; i < pieces_; ++i)
        visit(image * pieces_ + i, channel, set,
              static_cast<double>(std::min(piece_pixels, pixels_ - i * piece_pixels)));
    });
  }

  void find_statistics(void* const* bases) {
    std::ranges::fill(totals_, std::array<double, 2>{});
    for_each_sum([&](auto piece, auto channel, auto set, double count) {
      totals_[set][0] += count * sums(piece, 0)[channel];
    });
    for (auto& total : totals_) total[0] /= count_;
    for_each_sum([&](auto piece, auto channel, auto set, double count) {
      const double gap = sums(piece, 0)[channel] - totals_[set][0];
      totals_[set][1] += sums(piece, 1)[channel] + count * gap * gap;
    });
    const auto follow = [&](float* running, std::size_t set, double value) {
      if (running != nullptr)
        running[set] = static_cast<float>(op_.momentum * value + (1 - op_.momentum) * running[set]);
    };
    for (std::size_t set = 0; const auto& [average, squares] : totals_) {
      first_of(op_.mean, bases)[set] = static_cast<float>(average);
      first_of(op_.inverse_deviation, bases)[set] =
          static_cast<float>(1 / std::sqrt(squares / count_ + op_.epsilon));
      follow(first_of(op_.running_mean, bases), set, average);
      follow(first_of(op_.running_variance, bases), set++, squares / (count_ - 1));
    }
  }

  void find_scales(void* const* bases) {
    const float *weight = first_of(op_.weight, bases), *bias = first_of(op_.bias, bases),
                *means = first_of(op_.mean, bases),
                *inverse = first_of(op_.inverse_deviation, bases);
    for_each_channel([&](std::int64_t image, std::int64_t channel, std::size_t set) {
      numbers(image, mean)[channel] = means[set];
      numbers(image, scale)[channel] = inverse[set] * (weight != nullptr ? weight[channel] : 1);
      numbers(image, shift)[channel] = bias != nullptr ? bias[channel] : 0;
    });
  }

  void find_gradients(void* const* bases) {
    const float *weight = first_of(op_.weight, bases),
                *inverse = first_of(op_.inverse_deviation, bases);
    std::ranges::fill(totals_, std::array<double, 2>{});
    std::ranges::fill(of_channels_, std::array<double, 2>{});
    for_each_sum([&](auto piece, auto channel, auto set, double) {
      const double sum = sums(piece, 0)[channel],
                   products = double{sums(piece, 1)[channel]} * inverse[set],
                   factor = weight != nullptr ? weight[channel] : 1;
      totals_[set] = {totals_[set][0] + factor * sum, totals_[set][1] + factor * products};
      auto& own = of_channels_[static_cast<std::size_t>(channel)];
      own = {own[0] + sum, own[1] + products};
    });
    for_each_channel([&](std::int64_t image, std::int64_t channel, std::size_t set) {
      const double share = -inverse[set] / count_;
      numbers(image, lift)[channel] = static_cast<float>(share * totals_[set][0]);
      numbers(image, bend)[channel] = static_cast<float>(share * totals_[set][1] * inverse[set]);
    });
    for (std::size_t channel = 0; channel < of_channels_.size(); ++channel) {
      if (op_.of_bias)
        first_of(op_.of_bias, bases)[channel] = static_cast<float>(of_channels_[channel][0]);
      if (op_.of_weight)
        first_of(op_.of_weight, bases)[channel] = static_cast<float>(of_channels_[channel][1]);
    }
  }

  ImageOp op_;
  std::int64_t images_ = op_.image.sizes[0], channels_ = op_.image.sizes[1],
               pixels_ = op_.image.sizes[2] * op_.image.sizes[3],
               pieces_ = (pixels_ + piece_pixels - 1) / piece_pixels;
  using Pairs = std::vector<std::array<double, 2>>;
  Pairs totals_ =
            Pairs(static_cast<std::size_t>(op_.groups > 0 ? images_ * op_.groups : channels_)),
        of_channels_ = Pairs(static_cast<std::size_t>(channels_));
  /// The elements of a set.
  double count_ = static_cast<double>(op_.image.numel()) / static_cast<double>(totals_.size());
  std::vector<float> numbers_ =
                         std::vector<float>(static_cast<std::size_t>(images_ * rows * channels_)),
                     sums_ = std::vector<float>(
                         static_cast<std::size_t>(2 * images_ * pieces_ * channels_));
  std::shared_ptr<ThreadedWork> threads_ =
      std::make_shared<ThreadedWork>(images_ * pieces_, op_.image.numel() < least_shared_elements);
};

inline DirectCall image_call(const ImageOp& op) {
  if (op.kind == ImageOp::Kind::pool && op.result) return pool_call(op, op.image, *op.result);
  if (op.kind == ImageOp::Kind::pool_backward && op.result && op.gradient)
    return pool_call(op, *op.result, *op.gradient);
  return NormCall(op);
}

}}}  // namespace torchloop::v1::detail
