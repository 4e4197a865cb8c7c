#pragma once

#include <string>
#include <torchloop/device/placement.hpp>
#include <torchloop/device/precision.hpp>
#include <torchloop/metrics/divisor.hpp>
#include <torchloop/metrics/functions.hpp>
#include <torchloop/runtime/model.hpp>
#include <torchloop/train/step.hpp>

namespace torchloop { inline namespace v1 {

namespace detail {

template <class Function>
Divisor divisor_of(const Function& function) {
  using Kind = Divisor::Kind;
  if constexpr (is_instance<Function, NamedMetric>) return divisor_of(function.function);
  else if constexpr (ModuleLike<Function>) return divisor_of_module(pointee(function));
  else if constexpr (std::same_as<Function, CrossEntropy>) return {Kind::targets};
  else if constexpr (std::same_as<Function, Accuracy> || std::same_as<Function, TopKAccuracy>)
    return {Kind::targets_in_range};
  else if constexpr (std::same_as<Function, MeanSquaredError> ||
                     std::same_as<Function, MeanAbsoluteError>)
    return {Kind::elements};
  else return {};
}

/// One slice of a `supervised` step, once the model has run.
struct Scoring {
  /// The target as a metric is to see it: what the loss ignores is padding for torchloop's own.
  torch::Tensor target_for(const Divisor& metric) const;
  /// Nothing where the slice counts by its samples. That gets a warning if the target has padding.
  std::optional<Weight> weight(const Divisor& divisor, const torch::Tensor& seen_target,
                               bool exact) const;
  void tell_goal(const std::string& name, Goal goal) const;

  const StepState& step;
  /// Undefined where the model's output is no single tensor.
  torch::Tensor output;
  const torch::Tensor& target;
  Divisor loss;
};

/// Calls a loss or a metric. One that the device's autocast bans runs in fp32, as on a CPU.
template <class Function>
auto compute(Function& function, const auto& output, const torch::Tensor& target) {
  try {
    return function(output, target);
  } catch (const c10::Error& error) {
    if (!is_banned_by_autocast(error)) throw;
  }
  const NoAutocast no_autocast;
  const auto wide_target = at_least_float(target);
  return function(output, wide_target);
}

/// A function's value, and how much it counts.
template <class Function>
auto score(const Scoring& scoring, Function& function, const auto& output,
           const torch::Tensor& target, const Divisor& divisor, bool exact = false) {
  auto result = compute(function, output, target);
  if constexpr (std::same_as<decltype(result), WeightedMean>)
    return std::pair(result.value, std::optional<Weight>(result.weight));
  else return std::pair(std::move(result), scoring.weight(divisor, target, exact));
}

template <class Metric>
  requires(!std::same_as<Metric, WholeSetMetric>)
void report(const Scoring& scoring, Metric& metric, int number, const auto& output) {
  const auto divisor = divisor_of(metric);
  const auto [value, weight] = score(scoring, metric, output, scoring.target_for(divisor), divisor);
  if constexpr (is_instance<Metric, NamedMetric>) scoring.tell_goal(metric.name, metric.goal);
  if constexpr (requires { std::string_view(metric.name); })
    mean(scoring.step, metric.name, value, weight);
  else mean(scoring.step, "metric" + std::to_string(number), value, weight);
}

inline void report(const Scoring& scoring, WholeSetMetric& metric, int,
                   const torch::Tensor& output) {
  detail::metric(scoring.step, metric, output, scoring.target_for({Divisor::Kind::targets}));
}

}  // namespace detail

/// The usual step: minimizes `loss(net(input), target)`, and reports it as "loss" along with each
/// `metric(output, target)` or `WholeSetMetric`. A metric without a name (see `named`) is
/// "metric1", "metric2" and so on. A loss that is a module moves to the model's device.
///
/// Each value counts by what its function divides by, so padding and the split of a batch change no
/// result. That is known of torchloop's functions and LibTorch's loss modules. Any other counts by
/// the batch's samples, unless it returns a `WeightedMean`.
template <class Module, class Loss, class... Metrics>
auto supervised(Model<Module> net, Optimizer optimizer, Loss loss, Metrics... metrics) {
  // A slice of only such classes has the gradient 0 / 0.
  const auto class_weights = detail::divisor_of(loss).class_weights;
  const bool weightless_class =
      class_weights.defined() && (class_weights == 0).any().template item<bool>();
  if constexpr (ModuleLike<Loss>) detail::move_to(detail::Access::state(net).device, loss);
  return [=](Step& step, const Batch& batch) mutable {
    const auto output = net(batch.input);
    detail::Scoring scoring{
        detail::Access::state(step), {}, batch.target, detail::divisor_of(loss)};
    if constexpr (std::same_as<decltype(output), const torch::Tensor>) scoring.output = output;
    const auto [result, weight] =
        detail::score(scoring, loss, output, batch.target, scoring.loss, weightless_class);
    const torch::Tensor value = result;
    detail::minimize(scoring.step, optimizer, value, weight, /*retain_graph=*/false);
    detail::mean(scoring.step, "loss", value, weight);
    const torch::NoGradGuard no_gradients;
    [[maybe_unused]] int number = 0;
    (detail::report(scoring, metrics, ++number, output), ...);
  };
}

}}  // namespace torchloop::v1

#if TORCHLOOP_DEFINITIONS

namespace torchloop { inline namespace v1 { namespace detail {

TORCHLOOP_INLINE torch::Tensor Scoring::target_for(const Divisor& metric) const {
  const bool reads_classes =
      metric.kind == Divisor::Kind::targets || metric.kind == Divisor::Kind::targets_in_range;
  if (!reads_classes || metric.of_module || loss.ignored == padding_target ||
      target.is_floating_point())
    return target;
  const auto classes = target.to(torch::kLong);
  return classes.masked_fill(classes == loss.ignored, padding_target);
}

TORCHLOOP_INLINE void Scoring::tell_goal(const std::string& name, Goal goal) const {
  if (goal != Goal::automatic) step.runtime->goals[name] = goal;
}

TORCHLOOP_INLINE std::optional<Weight> Scoring::weight(const Divisor& divisor,
                                                       const torch::Tensor& seen_target,
                                                       bool exact) const {
  if (step.samples == 0) return std::nullopt;
  if (exact && divisor.smooths_labels && divisor.kind == Divisor::Kind::targets) {
    step.runtime->replica->warnings.give(
        "supervised: under label smoothing, a class of weight 0 adds to the loss but not to its "
        "divisor. "
        "A batch or slice that has only such classes is left out. Give them a small weight, or use "
        "ignore_index");
  }
  if (divisor.kind != Divisor::Kind::unknown && output.defined())
    return weight_of(divisor, output, seen_target, step.samples, exact);
  constexpr std::string_view message =
      "supervised: the targets have padding, and it is unknown whether a loss or a metric of your "
      "own leaves that out. "
      "Its values count by each batch's samples. If it divides by something else, have it return "
      "tl::WeightedMean{value, divisor}";
  auto& warnings = step.runtime->replica->warnings;
  if (warnings.given(message) || !target.defined() ||
      !c10::isIntegralType(target.scalar_type(), /*includeBool=*/false))
    return std::nullopt;
  const auto padded = (target.to(torch::kLong) == loss.ignored).any();
  if (step.tape != nullptr) step.tape->warnings.emplace_back(padded, message);
  else warnings.give_if(padded, message);
  return std::nullopt;
}

}}}  // namespace torchloop::v1::detail

#endif
