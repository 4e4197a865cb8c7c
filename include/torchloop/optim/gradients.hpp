#pragma once

#include <functional>
#include <memory>
#include <torchloop/core/scaling.hpp>
#include <torchloop/hooks/gradient_hooks.hpp>
#include <torchloop/metrics/weight.hpp>
#include <torchloop/optim/backward.hpp>

namespace torchloop { inline namespace v1 { namespace detail {

/// The sum of an update's weights.
struct TotalWeight {
  /// As if each `Weight::fraction` were 1.
  Number count;
  /// On the device: what the fractions take off that. Undefined where none matters.
  torch::Tensor shortfall{};
  bool summed = false;

  /// The factor that turns sum(w g) / `reference` into the update's gradient. `read_count` is the
  /// value of `count`, and is not 0.
  Number factor(double reference, double read_count) const {
    if (summed) return reference;
    if (!shortfall.defined()) return reference / read_count;
    const auto rest = read_count - shortfall;
    return (at::full_like(rest, reference) / rest).masked_fill_(rest <= 0, 0);
  }
};

/// Adds up weighted gradients for one update. The parameters hold sum(w g) / reference, where the
/// reference is of the weights' own size: so nothing overflows, and one batch is not scaled at all.
class WeightedGradients {
 public:
  using Arrived = std::function<void(std::size_t)>;

  /// With `alone`, no other process adds to these gradients.
  explicit WeightedGradients(bool alone) : alone_(alone) {}

  /// Whether there was a backward pass since the last `clear`.
  bool pending() const { return pending_; }
  const Tensors& parameters() const { return parameters_; }
  double reference() const { return reference_ == 0 ? 1 : reference_; }
  /// The `Weight::unit` that the weights are added up in, or 0.
  double unit() const { return unit_; }
  TotalWeight total() const {
    return {on_device_.defined() ? Number(on_device_ + on_host_) : on_host_, shortfall_,
            summed_.value_or(false)};
  }

  /// Where only the accelerator knows the weights: a tensor that is above 0 if any is.
  torch::Tensor counted(double read_count) const {
    return shortfall_.defined() ? read_count - shortfall_ : unapplied_fraction_;
  }

  [[gnu::flatten]] void begin(const torch::optim::Optimizer& optimizer) {
    if (pending_) return;
    // The list is mostly the last one, and copying a handle takes two atomic operations.
    std::size_t count = 0;
    for (const auto& group : optimizer.param_groups()) {
      for (const auto& parameter : group.params()) {
        parameter.mutable_grad().reset();
        if (!parameter.requires_grad()) continue;
        if (count == parameters_.size()) parameters_.emplace_back();
        if (auto& own = parameters_[count++]; !own.is_same(parameter)) own = parameter;
      }
    }
    parameters_.resize(count);
    pending_ = true;
  }

  /// `arrived`, if given, gets each parameter's index just before its gradient is added.
  void backward(const BackwardPass& pass, const Weight& given, const torch::Tensor& loss_scale,
                bool retain_graph, const Arrived& arrived) {
    const auto weight = in_units(given);
    const auto [factor, fraction] = admit(weight, given);
    if (factor == 0) return;
    std::shared_ptr<GradientHooks::Function> attached;
    if (arrived || !weight.on_host()) {
      attached = hooks_.attach(parameters_, [&](std::size_t index, const torch::Tensor& gradient) {
        if (arrived) arrived(index);
        return weight.on_host() ? gradient : weigh(gradient, weight.tensor());
      });
    }
    const auto& wide = pass.loss();
    auto seed = backward_seed(wide, factor, loss_scale);
    if (fraction.defined())
      seed = (seed.defined() ? seed * fraction : fraction).to(wide.options()).reshape(wide.sizes());
    if (!seed.defined()) seed = one_like(wide);
    auto one = std::move(one_);
    pass.run(parameters_, seed, retain_graph);
    // A view of it may have become a parameter's gradient, which is changed in place.
    if (one.defined() && one.storage().use_count() == 1) one_ = std::move(one);
  }

  /// For a pass that has no weight, and brings gradients of the other processes' losses.
  void follow(const BackwardPass& pass, const Weight& weight, bool retain_graph) {
    in_units(weight);
    reference_ = reference();
    pass.run(parameters_, at::ones_like(pass.loss()), retain_graph);
  }

  /// Adds gradients that a compiled step computed. They land at the same addresses in every
  /// update, so that the update can be compiled too. Where they are `lent`, and are the update's
  /// first, they serve as they are until `give_back`.
  void accept(const Tensors& gradients, const Weight& given, bool lent) {
    const bool first = reference_ == 0;
    const auto weight = in_units(given);
    const auto [factor, fraction] = admit(weight, given);
    if (factor == 0) return;
    if (unapplied_fraction_.defined())
      unapplied_fraction_ = unapplied_fraction_.clone();  // the next replay overwrites it
    if (lent && first && factor == 1 && weight.on_host() && !fraction.defined()) {
      return borrow(gradients);
    }
    kept_.resize(parameters_.size());
    Tensors fresh, sums, terms;
    for (std::size_t i = 0; i < parameters_.size(); ++i) {
      if (!gradients.at(i).defined()) continue;
      auto& sum = parameters_[i].mutable_grad();
      if (!sum.defined()) fresh.push_back(sum = kept_like(i));
      sums.push_back(sum);
      terms.push_back(weight.on_host() ? gradients[i] : weigh(gradients[i], weight.tensor()));
    }
    if (sums.empty()) return;
    if (fraction.defined()) terms = at::_foreach_mul(terms, as_factor_of(terms, fraction));
    if (fresh.size() == sums.size() && factor == 1) {
      at::_foreach_copy_(sums, terms);
      return;
    }
    if (!fresh.empty()) at::_foreach_zero_(fresh);
    at::_foreach_add_(sums, terms, factor);
  }

  bool borrows() const { return borrows_; }

  void give_back() {
    kept_.resize(parameters_.size());
    for (std::size_t i = 0; i < parameters_.size(); ++i) {
      if (auto& gradient = parameters_[i].mutable_grad(); gradient.defined())
        gradient = kept_like(i).copy_(gradient);
    }
    borrows_ = false;
  }

  /// The gradients that there are, made dense.
  Tensors list() const {
    Tensors gradients;
    gradients.reserve(parameters_.size());
    for (const auto& parameter : parameters_) {
      auto& gradient = parameter.mutable_grad();
      if (!gradient.defined()) continue;
      if (!borrows_) gradient = plain_gradient(gradient);
      gradients.push_back(gradient);
    }
    return gradients;
  }

  /// Trades the parameters' gradients for this object's own, where another optimizer shares them.
  void swap_with_stash() {
    stash_.resize(parameters_.size());
    for (std::size_t i = 0; i < stash_.size(); ++i) {
      std::swap(stash_[i], parameters_[i].mutable_grad());
    }
  }

  void drop_gradients() {
    for (const auto& parameter : parameters_) parameter.mutable_grad().reset();
  }

  [[gnu::flatten]] void clear() {
    if (pending_) drop_gradients();
    stash_.clear();
    on_device_.reset();
    shortfall_.reset();
    unapplied_fraction_.reset();
    reference_ = on_host_ = unit_ = 0;
    summed_.reset();
    pending_ = borrows_ = false;
  }

 private:
  [[gnu::flatten]] void borrow(const Tensors& gradients) {
    for (std::size_t i = 0; i < parameters_.size(); ++i)
      parameters_[i].mutable_grad() = gradients.at(i);
    borrows_ = true;
  }

  Number in_units(const Weight& weight) {
    if (weight.unit == 0) return weight.count;
    if (unit_ == 0) unit_ = weight.unit;
    return weight.count.on_host() ? Number(weight.count.value() / unit_)
                                  : weight.count.tensor() / unit_;
  }

  /// Counts the weight, and returns the factors on the loss. The one on the host is 0 for a batch
  /// that adds nothing, and the one on the device may be undefined.
  std::pair<double, torch::Tensor> admit(const Number& count, const Weight& weight) {
    const bool first = reference_ == 0;
    require(first || summed_.value_or(weight.summed) == weight.summed,
            "backward: one update cannot have both a loss that is a sum and one that is a mean");
    summed_ = weight.summed;
    if (const auto earlier = std::exchange(unapplied_fraction_, {}); earlier.defined()) {
      scale(list(), earlier);
      shortfall_ = (1 - earlier) * on_host_;
    }
    const double factor = admit_count(weight.summed ? 1 : count);
    if (!weight.fraction.defined() || factor == 0) return {factor, {}};
    // Most updates have one batch, whose weight then cancels out.
    if (first && alone_) {
      unapplied_fraction_ = weight.fraction;
      return {factor, {}};
    }
    const auto missing = (1 - weight.fraction) * count.value();
    shortfall_ = shortfall_.defined() ? shortfall_ + missing : missing;
    return {factor, weight.fraction};
  }

  double admit_count(const Number& weight) {
    if (!weight.on_host()) {
      const auto& tensor = weight.tensor();
      const auto wide = tensor.to(wide_float(tensor.device()));
      on_device_ = on_device_.defined() ? on_device_ + wide : wide.clone();
      reference_ = reference();
      return 1;
    }
    const double value = weight.value();
    if (value > 2 * reference_) {
      if (reference_ != 0) {
        for (const auto& gradient : list()) gradient.mul_(reference_ / value);
      }
      reference_ = value;
    }
    on_host_ += value;
    return value == 0 ? 0 : value / reference_;
  }

  /// Masked and not only scaled, because 0 * NaN is NaN.
  torch::Tensor weigh(const torch::Tensor& gradient, const torch::Tensor& weight) const {
    auto weighted = (plain_gradient(gradient) * weight).masked_fill_(weight == 0, 0);
    return reference_ == 1 ? weighted : weighted.div_(reference_);
  }

  /// Autograd would make a new one for each pass.
  const torch::Tensor& one_like(const torch::Tensor& loss) {
    const bool fits = one_.defined() && one_.dim() == loss.dim() &&
                      one_.device() == loss.device() && one_.dtype() == loss.dtype();
    if (!fits) one_ = at::ones_like(loss);
    return one_;
  }

  torch::Tensor kept_like(std::size_t index) {
    auto& kept = kept_[index];
    const auto& parameter = parameters_[index];
    if (ThreadMode::recording() != nullptr)
      return at::empty_like(parameter);  // which its plan places
    const bool fits = kept.defined() && kept.sizes() == parameter.sizes() &&
                      kept.device() == parameter.device() && kept.dtype() == parameter.dtype();
    if (!fits) kept = at::empty_like(parameter);
    return kept;
  }

  Tensors parameters_, kept_, stash_;
  GradientHooks hooks_;
  double reference_ = 0;
  double on_host_ = 0;
  double unit_ = 0;
  torch::Tensor on_device_, shortfall_, unapplied_fraction_, one_;

  bool alone_;
  std::optional<bool> summed_;
  bool pending_ = false;
  bool borrows_ = false;
};

}}}  // namespace torchloop::v1::detail
