#pragma once

#include <random>

#include "tests/support/testing.hpp"

namespace testing {

/// A model of random operations, with odd sizes, views, broadcasts and changes in place. Its seed
/// decides all, so two of one seed are equal.
class RandomNet : public nn::Module {
 public:
  RandomNet(std::uint64_t seed, torch::Dtype dtype, std::int64_t most_rows = 9001)
      : seed_(seed), dtype_(dtype), dice_(seed) {
    rows = std::min(most_rows, one_of({1, 3, 16, 37, 64, 130, 1100, 9001}));
    columns = width();
    torch::manual_seed(seed);
    forward(torch::ones({rows, columns}, dtype));  // which makes the weights
    is_built_ = true;
  }

  /// Values of one row for each of the input's.
  Tensor forward(const Tensor& given) {
    dice_.seed(seed_ + 1);
    next_weight_ = 0;
    input_ = given.detach().requires_grad_();
    values_ = {linear(input_)};
    for (auto left = from(2, 12); left > 0; --left)
      values_.push_back(step(from(0, 2) > 0 ? values_.back() : earlier()));
    auto result = values_.back() + earlier().mean(1, true) + values_.front().sum(1, true) / 16;
    values_.clear();
    input_.reset();
    return result;
  }

  std::int64_t rows = 0, columns = 0;

 private:
  std::int64_t from(std::int64_t low, std::int64_t high) {
    return low + static_cast<std::int64_t>(dice_() % static_cast<std::uint64_t>(high - low + 1));
  }
  template <class T>
  T one_of(const std::vector<T>& all) {
    return all[dice_() % all.size()];
  }
  std::int64_t one_of(std::initializer_list<std::int64_t> all) { return one_of(std::vector(all)); }
  std::int64_t width() {
    return rows > 2000 ? one_of({1, 2, 3, 4, 9}) : one_of({1, 2, 3, 4, 7, 16, 17, 37, 64});
  }
  Tensor earlier() { return one_of(values_); }

  Tensor weight(const std::vector<std::int64_t>& sizes, double scale = 1) {
    if (!is_built_)
      weights_.push_back(
          register_parameter(std::to_string(weights_.size()), scale * torch::randn(sizes, dtype_)));
    return weights_.at(next_weight_++);
  }

  Tensor linear(const Tensor& x) {
    const auto outputs = width(), kind = from(0, 2);
    const double scale = 1 / std::sqrt(x.size(1));
    if (kind == 0) return x.mm(weight({x.size(1), outputs}, scale));
    const auto matrix = weight({outputs, x.size(1)}, scale);
    return kind == 1 ? torch::linear(x, matrix, weight({outputs})) : matrix.mm(x.t()).t();
  }

  /// Something that `x` can be combined with.
  Tensor partner(const Tensor& x) {
    const auto other = earlier();
    switch (from(0, 5)) {
      case 0:
        return weight({x.size(1)});
      case 1:
        return weight({});
      case 2:
        return other.select(1, -1).unsqueeze(1);
      case 3:
        return x.mean(0);
      default:
        return other.size(1) == x.size(1) ? other : other.mean(1, true);
    }
  }

  /// One of the columns for each row.
  Tensor classes(const Tensor& x) {
    return torch::arange(x.size(0)).mul(from(1, 5)).remainder(x.size(1));
  }

  Tensor step(const Tensor& x) {
    const auto size = x.size(1);
    switch (from(0, 47)) {
      case 0:
        return x.tanh();
      case 1:
        return x.sigmoid();
      case 2:
        return x.relu();
      case 3:
        return torch::leaky_relu(x, 0.2);
      case 4:
        return torch::silu(x);
      case 5:
        return (-x.square()).exp();
      case 6:
        return (x.abs() + 1).sqrt() + (x * x + 1).rsqrt();
      case 7:
        return 1 - x.tanh().pow(3) / 2;
      case 8:
        return x.clamp(-0.5, 0.7) + x.clamp_min(0.1);
      case 9:
        return x.add(partner(x), 0.5);
      case 10:
        return x - partner(x);
      case 11:
        return x * partner(x).tanh();
      case 12:
        return x / (partner(x).square() + 1);
      case 13:
        return torch::maximum(x, partner(x) + 0.3);
      case 14:
        return x.slice(1, from(0, size - 1), size, 2);
      case 15:
        return torch::cat({x, earlier(), x.select(1, 0).unsqueeze(1)}, 1);
      case 16:
        return x.t().contiguous().tanh().t();
      case 17:
        return x.reshape({-1}).sigmoid().view({-1, size});
      case 18:
        return x.clone().mul_(0.5).add_(partner(x)).addmm_(x, weight({size, size}, 0.1)).tanh_();
      case 19: {
        auto copy = x.clone();
        copy.select(1, from(0, size - 1)).mul_(-2);
        copy.slice(0, 0, 2).add_(1);
        return copy;
      }
      case 20:
        return x.softmax(1) + x.sin();
      case 21:
        return torch::where(x > 0, x, torch::gelu(x));
      case 22:
        return is_training() ? torch::dropout(x, 0.3, true) + 0.1 * torch::randn_like(x) : x * 1;
      case 23:
        return x - x.square().mean().add(1).sqrt();
      case 24:
        return (x.unsqueeze(2) * weight({2})).sum(2) + x.roll(1, 0);
      case 25:
        return x.sum(1, true).expand({-1, 3}) / size;
      case 26: {
        const auto first = values_.front().tanh();
        return torch::autograd::grad({first.sum()}, {input_}, {}, true, /*create_graph=*/true)[0] *
               x.mean(1, true);
      }
      case 27:
        return (x.square() + 0.5).log();
      case 28:
        return torch::layer_norm(torch::cat({x, x.cos(), 3 - x}, 1), {3 * size}, weight({3 * size}),
                                 from(0, 1) > 0 ? weight({3 * size}) : Tensor(), 0.1);
      case 29:
        return x.log_softmax(1) - x.unsqueeze(0).softmax(-1)[0];
      case 30:
        return torch::elu(x, 0.7) + torch::selu(x) + torch::gelu(x, "tanh");
      case 31:
        return torch::softplus(x, 2, 3) + x.abs().log1p() - (-x.abs()).expm1() + x.erf();
      case 32:
        return x.gather(1, classes(x).unsqueeze(1)) + x;
      case 33: {
        auto targets = classes(x);
        if (rows > 1) targets[0] = -100;
        const auto weights = from(0, 1) > 0 ? weight({size}).detach().abs() + 1 : Tensor();
        const auto loss = torch::cross_entropy_loss(x, targets, weights, from(0, 2));
        return x + (loss.dim() > 0 ? loss.unsqueeze(1) : loss / rows);
      }
      case 34:
        return x.amax(1, true) - std::get<0>(x.min(1, true)) + x;
      case 35:
        return torch::embedding(weight({size, 5}), classes(x), from(-1, 0)) * x.mean(1, true);
      case 36:
        return torch::huber_loss(x, x.detach().sin() * 3, at::Reduction::None, 0.8) +
               torch::smooth_l1_loss(x, x.detach().cos(), at::Reduction::Mean, 0.5);
      case 37:
        return torch::binary_cross_entropy_with_logits(x, x.detach().sigmoid().flip(1), {},
                                                       weight({size}).detach().abs(), from(0, 1)) +
               torch::binary_cross_entropy(x.nan_to_num().tanh() * 0.4 + 0.5, torch::ones_like(x)) +
               x;
      case 38:
        return x.masked_fill((x > 0.2).logical_and(~(x >= 0.9)) | (x < -0.9), 0.5) +
               torch::hardtanh(x);
      case 39:
        return torch::lerp(x, partner(x), from(0, 1) > 0 ? 0.2 : 0.9)
            .addcmul(x.tanh(), x.sin(), 0.5)
            .addcdiv(x, x.square() + 1);
      case 40:
        return torch::minimum(x, partner(x) - 0.3) + (x.square() + 1).pow(-0.5);
      case 41:
        return torch::stack({x, x.to(torch::kDouble).tanh().to(dtype_)}, 1).flatten(1);
      default:
        return linear(x);
    }
  }

  std::uint64_t seed_;
  torch::Dtype dtype_;
  std::mt19937_64 dice_;
  Tensors weights_, values_;
  Tensor input_;
  std::size_t next_weight_ = 0;
  bool is_built_ = false;
};

}  // namespace testing
