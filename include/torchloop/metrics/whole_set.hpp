#pragma once

#include <functional>
#include <memory>
#include <string>
#include <torchloop/core/access.hpp>
#include <torchloop/core/definitions.hpp>
#include <torchloop/core/number.hpp>
#include <torchloop/metrics/goal.hpp>
#include <torchloop/metrics/set_summary.hpp>
#include <utility>

namespace torchloop { inline namespace v1 {

/// A metric that is no mean over batches, and so is computed from a whole validation or epoch, over
/// all processes. Give it to `supervised` or `Step::metric`.
class WholeSetMetric {
 public:
  /// The name under which it is reported.
  std::string name;
  /// Which way it should go.
  Goal goal;

  /// One that keeps all outputs is computed in validation only. This gives one that training
  /// reports too.
  WholeSetMetric in_training() const {
    auto copy = *this;
    copy.state_.in_training = true;
    return copy;
  }

  /// Its value, where these are the whole set.
  double operator()(const torch::Tensor& outputs, const torch::Tensor& targets) const;

 private:
  friend detail::Access;

  WholeSetMetric(std::string given_name, Goal given_goal, detail::SetMethod method)
      : name(std::move(given_name)), goal(given_goal) {
    state_.in_training = method.merge != detail::SetMethod::Merge::rows;
    state_.method = std::make_shared<const detail::SetMethod>(std::move(method));
  }

  struct {
    std::shared_ptr<const detail::SetMethod> method;
    bool in_training = false;
  } state_;
};

namespace detail {

enum class StockMetric : std::uint8_t { auroc, average_precision, macro_f1, r2, perplexity };
WholeSetMetric make_metric(StockMetric which) noexcept;

/// What a metric keeps of one batch.
Tensors summarize(const WholeSetMetric& metric, const torch::Tensor& output,
                  const torch::Tensor& target);

}  // namespace detail

/// The area under the ROC curve: of one score, or the mean over the classes that occur, each
/// against the rest. It keeps all outputs.
inline const WholeSetMetric auroc = detail::make_metric(detail::StockMetric::auroc);

/// The precision at each score, weighted by the recall that it adds. Otherwise it is like `auroc`.
inline const WholeSetMetric average_precision =
    detail::make_metric(detail::StockMetric::average_precision);

/// The mean F1 of the classes that occur or are predicted. It keeps counts.
inline const WholeSetMetric macro_f1 = detail::make_metric(detail::StockMetric::macro_f1);

/// The coefficient of determination, as a mean over the outputs [N, C, ...] of dimension 1. A
/// target of NaN is left out. It keeps sums.
inline const WholeSetMetric r2 = detail::make_metric(detail::StockMetric::r2);

/// The exponential of `cross_entropy` over all targets. It keeps sums.
inline const WholeSetMetric perplexity = detail::make_metric(detail::StockMetric::perplexity);

/// A metric of one's own. `function` gets all outputs and all targets, each joined along its first
/// dimension, on the CPU.
WholeSetMetric whole_set(std::string name,
                         std::function<Number(torch::Tensor, torch::Tensor)> function,
                         Goal goal = Goal::automatic);

/// The same metric under another name.
inline WholeSetMetric named(std::string name, WholeSetMetric metric, Goal goal = Goal::automatic) {
  metric.name = std::move(name);
  if (goal != Goal::automatic) metric.goal = goal;
  return metric;
}

}}  // namespace torchloop::v1

#if TORCHLOOP_DEFINITIONS
#include <torchloop/metrics/set_formulas.hpp>

namespace torchloop { inline namespace v1 {

namespace detail {

TORCHLOOP_INLINE WholeSetMetric make_metric(StockMetric which) noexcept {
  using Merge = SetMethod::Merge;
  const auto make = Access::make<WholeSetMetric, const char*, Goal, SetMethod>;
  const auto rows = [](const torch::Tensor& output, const torch::Tensor& target) {
    return scores_and_targets("metric", output, target);
  };
  switch (which) {
    case StockMetric::auroc:
      return make("auroc", Goal::maximize, {Merge::rows, rows, finish_auroc});
    case StockMetric::average_precision:
      return make("average_precision", Goal::maximize,
                  {Merge::rows, rows, finish_average_precision});
    case StockMetric::macro_f1:
      return make("macro_f1", Goal::maximize, {Merge::counts, summarize_f1, finish_f1});
    case StockMetric::r2:
      return make("r2", Goal::maximize, {Merge::moments, summarize_r2, finish_r2});
    default:
      return make("perplexity", Goal::minimize,
                  {Merge::counts, summarize_perplexity, finish_perplexity});
  }
}

TORCHLOOP_INLINE Tensors summarize(const WholeSetMetric& metric, const torch::Tensor& output,
                                   const torch::Tensor& target) {
  require(output.defined(), metric.name, ": the output is undefined");
  require(target.defined(), metric.name, ": the batch has no target");
  const NoAutocast no_autocast;
  return Access::state(metric).method->summarize(output.detach(), target.detach());
}

}  // namespace detail

TORCHLOOP_INLINE double WholeSetMetric::operator()(const torch::Tensor& outputs,
                                                   const torch::Tensor& targets) const {
  detail::SetSummary summary;
  summary.add(name, state_.method, detail::summarize(*this, outputs, targets));
  return summary.value();
}

TORCHLOOP_INLINE WholeSetMetric whole_set(
    std::string name, std::function<Number(torch::Tensor, torch::Tensor)> function, Goal goal) {
  detail::require(function != nullptr, "whole_set: the function is empty");
  const auto rows = [](const torch::Tensor& output, const torch::Tensor& target) {
    return detail::Tensors{at::atleast_1d(output), at::atleast_1d(target)};
  };
  const auto finish = [of_all = std::move(function)](const detail::Tensors& all) {
    return of_all(all[0], all[1]).value();
  };
  return detail::Access::make<WholeSetMetric>(
      std::move(name), goal, detail::SetMethod{detail::SetMethod::Merge::rows, rows, finish});
}

}}  // namespace torchloop::v1
#endif
