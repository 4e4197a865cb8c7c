#pragma once

#include <cstdint>
#include <torchloop/core/access.hpp>
#include <torchloop/core/partial_sums.hpp>
#include <torchloop/core/thread_mode.hpp>
#include <torchloop/metrics/functions.hpp>
#include <torchloop/metrics/targets.hpp>

namespace torchloop { inline namespace v1 {

/// Counts each pair of true and predicted class, on the device. Only reading waits for it.
class ConfusionMatrix {
 public:
  /// An empty matrix for 2 to 32,768 classes.
  explicit ConfusionMatrix(std::int64_t classes) {
    detail::require(classes >= 2 && classes <= 32768,
                    "ConfusionMatrix: classes must be from 2 to 32768, got ", classes);
    state_.counts = at::zeros({classes, classes}, torch::kLong);
  }

  /// Adds scores [N, C, ...] against class indices. A target that is no class is not counted.
  void add(const torch::Tensor& output, const torch::Tensor& target) {
    const auto classes = state_.counts.size(0);
    const auto truth = detail::true_classes("ConfusionMatrix", output, target).flatten();
    detail::require(output.size(1) == classes, "ConfusionMatrix: made for ", classes,
                    " classes, got an output of shape ", output.sizes());
    const auto known = truth.clamp(0, classes - 1);
    const auto cells = known * classes + output.argmax(1).flatten();
    const auto counts_each = (known == truth).to(torch::kLong);
    const auto add_counts = [this](const torch::Tensor& places, const torch::Tensor& counted) {
      const auto counts = state_.counts.to(places.device());
      state_ = {counts.flatten()
                    .index_add(0, places, counted)
                    .clamp_min_(nan_mark << 14)
                    .view_as(counts)};
    };
    changes_.apply("ConfusionMatrix::add", add_counts, cells,
                   counts_each + counts_each * detail::has_nan(output).flatten() * nan_mark);
  }

  /// On the CPU: a row for each true class, a column for each predicted one. After a score of NaN,
  /// this and the other readings are a failure.
  torch::Tensor counts() const {
    detail::ThreadMode::catch_up("it reads a ConfusionMatrix");
    auto cells = detail::host_copy(state_.counts);
    detail::require((cells >= 0).all().item<bool>(),
                    "ConfusionMatrix: it was given scores that are NaN, which predict no class");
    return cells;
  }

  /// For each class, the share of its predictions that were right; 0 where there were none.
  torch::Tensor precision() const { return hits_over(1, 0); }
  /// For each class, the share of its samples that were found; 0 where there were none.
  torch::Tensor recall() const { return hits_over(0, 1); }
  /// For each class, the harmonic mean of precision and recall. `.mean()` gives the macro average.
  torch::Tensor f1() const { return hits_over(0.5, 0.5); }

  /// Sets all counts to 0.
  void reset() {
    changes_.apply("ConfusionMatrix::reset", [this] { state_ = {at::zeros_like(state_.counts)}; });
  }

  /// Saves the counts, for `Runtime::track`.
  void save(State& state) const {
    state.set("counts", state_.counts);
    if (!state_.of_all_processes) detail::mark_partial_sum(state, "counts");
  }

  /// Loads what `save` saved.
  void load(const State& state) {
    const auto saved = state.get("counts");
    detail::require(saved.sizes() == state_.counts.sizes(),
                    "ConfusionMatrix: cannot load counts of shape ", saved.sizes(), " into ",
                    state_.counts.sizes());
    state_ = {saved, !detail::is_partial_sum(state, "counts")};
  }

 private:
  friend detail::Access;
  /// A sample with a score of NaN makes its cell negative, which lasts through saves and sums.
  static constexpr std::int64_t nan_mark = -(std::int64_t{1} << 36);

  torch::Tensor hits_over(double predicted, double actual) const {
    const auto cells = counts().to(torch::kDouble);
    return (cells.diagonal() / (cells.sum(0) * predicted + cells.sum(1) * actual)).nan_to_num(0);
  }

  detail::LateChanges changes_;
  struct Counts {
    torch::Tensor counts;
    /// From `Runtime::sum` until the next `add`.
    bool of_all_processes = false;
  } state_;
};

}}  // namespace torchloop::v1
