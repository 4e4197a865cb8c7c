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
  /// At the n-th update the share is at most n / (n + 9), so that the first weights are soon
  /// forgotten, and a short run has a good average too.
  bool warm_up = true;
};

/// Keeps an exponential average of all models' parameters, and uses it in validation and
/// `evaluate`. So it does with their statistics: the buffers with "mean", "var" or "std" in their
/// own name.
class WeightAverage : public Callback {
 public:
  /// By default the decay is 0.999.
  explicit WeightAverage(const WeightAverageOptions& options = {})
      : decay_(options.decay), warm_up_(options.warm_up) {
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
    if (updates_ < 0) updates_ = fresh_ ? 0 : run.updates();
    if (!by_name_.tensors().empty()) bind(run);
  }

  void on_update_end(Run& run) override {
    const auto count = static_cast<double>(++updates_);
    if (averages_.empty() || std::ranges::any_of(waiting_, &Waiting::has_trained)) {
      bind(run);
      if (std::exchange(fresh_, false) || averages_.empty()) return;
    }
    const torch::NoGradGuard no_gradients;
    auto wide = parameters_;
    for (auto& parameter : wide) parameter = at_least_float(parameter);
    at::_foreach_lerp_(averages_, wide,
                       1 - (warm_up_ ? std::min(decay_, count / (count + 9)) : decay_));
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
    state.set("updates", updates_);
    state.set("average", by_name_);
  }

  void load(const State& state) override {
    fresh_ = state.get<bool>("fresh");
    // Before format 3 it did not count, and the trainer's count stands in.
    updates_ = state.contains("updates") ? state.get<std::int64_t>("updates") : -1;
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

  /// A layer's statistics fit only the weights that they were taken under.
  static std::map<std::string, torch::Tensor> averaged_in(const Runtime& runtime) {
    auto averaged = runtime.parameters();
    for (const auto& named : runtime.weights()) {
      const auto own_name = named.first.substr(named.first.find_last_of("./") + 1);
      for (const auto* word : {"mean", "var", "std"}) {
        if (own_name.find(word) != std::string::npos) averaged.insert(named);
      }
    }
    return averaged;
  }

  /// Pairs each parameter with its average, on its device. A parameter that is new, or has another
  /// shape than before, starts from itself.
  void bind(Run& run) {
    unbind();
    const auto unchanged = run.runtime().unchanged_weights();
    for (const auto& [name, parameter] : averaged_in(run.runtime())) {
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
  bool warm_up_;
  std::int64_t updates_ = 0;
  State by_name_;
  std::vector<torch::Tensor> parameters_, averages_, trained_;
  std::vector<Waiting> waiting_;
  bool fresh_ = true;
  int depth_ = 0;
};

}}  // namespace torchloop::v1
