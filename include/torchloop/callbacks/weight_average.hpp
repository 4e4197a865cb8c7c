#pragma once

#include <algorithm>
#include <string>
#include <torchloop/train/callback.hpp>
#include <utility>
#include <vector>

namespace torchloop { inline namespace v1 {

/// Options of `WeightAverage`.
struct WeightAverageOptions {
  /// The share of the average that stays at each update. It starts as the weights after the first.
  double decay = 0.999;
};

/// Keeps an exponential average of all models' parameters, and uses it in validation and
/// `evaluate`. Buffers, such as BatchNorm's statistics, are the model's own.
class WeightAverage : public Callback {
 public:
  /// By default the decay is 0.999.
  explicit WeightAverage(const WeightAverageOptions& options = {}) : decay_(options.decay) {
    if (!(decay_ >= 0 && decay_ <= 1)) {
      throw Failure(c10::str("WeightAverage: decay must be from 0 to 1, got ", decay_));
    }
  }

  /// After `fit`, which leaves the trained weights in the models, puts the average there.
  void apply() const {
    for (std::size_t i = 0; i < averages_.size(); ++i) {
      parameters_[i].detach().copy_(averages_[i]);
    }
    for (const auto& waiting : waiting_) {
      if (waiting.has_trained()) waiting.parameter.detach().copy_(waiting.original);
    }
  }

  void on_fit_begin(Run& run) override {
    if (!by_name_.tensors().empty()) bind(run);
  }

  void on_update_end(Run& run) override {
    if (averages_.empty() || std::ranges::any_of(waiting_, &Waiting::has_trained)) {
      bind(run);
      if (std::exchange(fresh_, false) || averages_.empty()) return;
    }
    const torch::NoGradGuard no_gradients;
    auto wide = parameters_;
    for (auto& parameter : wide) parameter = at_least_float(parameter);
    at::_foreach_lerp_(averages_, wide, 1 - decay_);
  }

  void on_evaluation_begin(Run& run) override {
    if (depth_++ > 0 || fresh_) return;
    bind(run);
    for (const auto& parameter : parameters_) trained_.push_back(parameter.detach().clone());
    apply();
  }

  void on_evaluation_end(Run&) override {
    depth_ = std::max(depth_ - 1, 0);
    if (depth_ > 0) return;
    for (std::size_t i = 0; i < trained_.size(); ++i) {
      parameters_[i].detach().copy_(trained_[i]);
    }
    trained_.clear();
  }

  void save(State& state) const override {
    state.set("fresh", fresh_);
    state.set("average", by_name_);
  }

  void load(const State& state) override {
    fresh_ = state.get<bool>("fresh");
    by_name_ = state.get<State>("average");
    unbind();
  }

 private:
  /// A parameter that has never changed is its own average, and needs no memory for one.
  struct Waiting {
    bool has_trained() const { return !original.is_alias_of(parameter); }
    torch::Tensor parameter, original;
  };

  void unbind() {
    parameters_.clear();
    averages_.clear();
    waiting_.clear();
  }

  /// In 16 bits, an average would not move at all under a decay near 1.
  static torch::Tensor at_least_float(const torch::Tensor& tensor) {
    return tensor.to(c10::promoteTypes(tensor.scalar_type(), torch::kFloat));
  }

  /// Pairs each parameter with its average, on its device. A parameter that is new, or has another
  /// shape than before, starts from itself.
  void bind(Run& run) {
    unbind();
    const auto unchanged = run.runtime().unchanged_weights();
    for (const auto& [name, parameter] : run.runtime().parameters()) {
      if (!parameter.is_floating_point() && !parameter.is_complex()) continue;
      const bool known = by_name_.contains(name) && by_name_.get(name).sizes() == parameter.sizes();
      const auto original = unchanged.find(name);
      if (original != unchanged.end() && original->second.is_alias_of(parameter) &&
          (!known || by_name_.get(name).is_same(original->second))) {
        waiting_.push_back({parameter, original->second});
        by_name_.set(name, original->second);
        continue;
      }
      const auto average = torch::empty_like(at_least_float(parameter.detach()));
      parameters_.push_back(parameter);
      averages_.push_back(average.copy_(known ? by_name_.get(name) : parameter.detach()));
      by_name_.set(name, average);
    }
  }

  double decay_;
  State by_name_;
  std::vector<torch::Tensor> parameters_, averages_, trained_;
  std::vector<Waiting> waiting_;
  bool fresh_ = true;
  int depth_ = 0;
};

}}  // namespace torchloop::v1
