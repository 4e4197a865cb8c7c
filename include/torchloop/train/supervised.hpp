#pragma once

#include <string>
#include <torchloop/device/placement.hpp>
#include <torchloop/device/precision.hpp>
#include <torchloop/metrics/divisor.hpp>
#include <torchloop/metrics/functions.hpp>
#include <torchloop/runtime/model.hpp>
#include <torchloop/train/split_trial.hpp>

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
  /// Nothing where the slice counts by its samples.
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

/// Lets callbacks know a metric's goal before the first batch.
void declare_metric(const Optimizer& optimizer, const std::string& name, Goal goal);

template <class Metric>
std::string name_of(const Metric& metric, int number) {
  if constexpr (requires { std::string_view(metric.name); }) return std::string(metric.name);
  else return "metric" + std::to_string(number);
}

template <class Metric>
Goal goal_of(const Metric& metric) {
  if constexpr (requires { Goal{metric.goal}; }) return metric.goal;
  else return Goal::automatic;
}

/// For the trial: a function's value on an output.
template <class Function>
SplitTrial::Score plain_score(Function& function, const auto& output, const torch::Tensor& target) {
  if constexpr (std::same_as<Function, WholeSetMetric>) {
    return {0, std::nullopt};
  } else if constexpr (std::same_as<decltype(function(output, target)), WeightedMean>) {
    const auto result = function(output, target);
    return {result.value, result.weight};
  } else {
    return {function(output, target), std::nullopt};
  }
}

/// It works on copies of the functions, so that their own state stays as it is.
template <class Module, class Loss, class... Metrics>
SplitTrial::Subject subject_of(const Model<Module>& given, const Loss& loss,
                               const Metrics&... metrics) {
  auto net = given;
  Access::state(net).precision = Precision::fp32;
  SplitTrial::Subject subject{.run = {},
                              .modules = {net.ptr().get()},
                              .own_functions = {},
                              .padding = divisor_of(loss).ignored};
  const auto functions = std::make_shared<std::tuple<Loss, Metrics...>>(loss, metrics...);
  if constexpr (ModuleLike<Loss>) subject.modules.push_back(&pointee(std::get<0>(*functions)));
  const auto add = [&]<class Function>(const Function& function, const std::string& name) {
    const bool is_own = !std::same_as<Function, WholeSetMetric> &&
                        divisor_of(function).kind == Divisor::Kind::unknown;
    subject.own_functions.push_back(is_own ? name : "");
  };
  add(loss, "the loss");
  [[maybe_unused]] int number = 0;
  (add(metrics, name_of(metrics, ++number)), ...);
  subject.run = [net, functions](const torch::Tensor& input) {
    using Output = decltype(net(input));
    const auto output = std::make_shared<Output>(net(input));
    SplitTrial::Pass pass;
    if constexpr (BatchLike<Output>) pass.outputs = slots_of(*output);
    pass.score = [functions, output](std::size_t chosen, [[maybe_unused]] const Tensors& outputs,
                                     const torch::Tensor& target) {
      if constexpr (BatchLike<Output>) *output = with_slots(std::move(*output), outputs);
      SplitTrial::Score result{0, std::nullopt};
      std::size_t index = 0;
      std::apply(
          [&](auto&... all) {
            ((index++ == chosen ? void(result = plain_score(all, std::as_const(*output), target))
                                : void()),
             ...);
          },
          *functions);
      return result;
    };
    return pass;
  };
  return subject;
}

/// `supervised`, where `trial` is null for a loss that may see a slice.
template <class Module, class Loss, class... Metrics>
auto supervised_step(std::shared_ptr<SplitTrial> trial, Model<Module> net, Optimizer optimizer,
                     Loss loss, Metrics... metrics) {
  // A slice of only such classes has the gradient 0 / 0.
  const auto class_weights = divisor_of(loss).class_weights;
  const bool weightless_class =
      class_weights.defined() && (class_weights == 0).any().template item<bool>();
  if constexpr (ModuleLike<Loss>) move_to(Access::state(net).device, loss);
  [[maybe_unused]] int declared = 0;
  (declare_metric(optimizer, name_of(metrics, ++declared), goal_of(metrics)), ...);
  return [=](Step& step, const Batch& batch) mutable {
    if (trial)
      SplitTrial::ask(trial, Access::state(step), batch,
                      [&] { return subject_of(net, loss, metrics...); });
    const auto output = net(batch.input);
    Scoring scoring{Access::state(step), {}, batch.target, divisor_of(loss)};
    if constexpr (std::same_as<decltype(output), const torch::Tensor>) scoring.output = output;
    const auto [result, weight] =
        score(scoring, loss, output, batch.target, scoring.loss, weightless_class);
    const torch::Tensor value = result;
    minimize(scoring.step, optimizer, value, weight, /*retain_graph=*/false);
    mean(scoring.step, "loss", value, weight);
    const torch::NoGradGuard no_gradients;
    [[maybe_unused]] int number = 0;
    (report(scoring, metrics, ++number, output), ...);
  };
}

}  // namespace detail

/// What `per_slice` returns.
template <class Loss>
struct PerSlice {
  Loss loss;
};

/// Tells `supervised` that the loss and the model are meant to see one slice or share of a batch at
/// a time, as a contrastive loss may be. They are then not tried on parts of a batch.
template <class Loss>
PerSlice<Loss> per_slice(Loss loss) {
  return {std::move(loss)};
}

/// The usual step: minimizes `loss(net(input), target)`, and reports it as "loss" along with each
/// `metric(output, target)` or `WholeSetMetric`. A metric without a name (see `named`) is
/// "metric1", "metric2" and so on. A loss that is a module moves to the model's device.
///
/// Each value counts by what its function divides by, so padding and the split of a batch change no
/// result. That is known of torchloop's functions and LibTorch's loss modules. Any other counts by
/// the batch's samples, unless it returns a `WeightedMean`. Where batches are split or padded, that
/// is tried on a few rows of the first ones, and a difference is a failure.
template <class Module, class Loss, class... Metrics>
auto supervised(Model<Module> net, Optimizer optimizer, Loss loss, Metrics... metrics) {
  if constexpr (detail::is_instance<Loss, PerSlice>)
    return detail::supervised_step(nullptr, net, optimizer, std::move(loss.loss),
                                   std::move(metrics)...);
  else
    return detail::supervised_step(std::make_shared<detail::SplitTrial>(), net, optimizer,
                                   std::move(loss), std::move(metrics)...);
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

TORCHLOOP_INLINE void declare_metric(const Optimizer& optimizer, const std::string& name,
                                     Goal goal) {
  const auto runtime = runtime_of(optimizer);
  if (runtime && (goal != Goal::automatic || !runtime->goals.contains(name)))
    runtime->goals[name] = goal;
}

TORCHLOOP_INLINE void Scoring::tell_goal(const std::string& name, Goal goal) const {
  if (goal != Goal::automatic) step.runtime->goals[name] = goal;
}

TORCHLOOP_INLINE std::optional<Weight> Scoring::weight(const Divisor& divisor,
                                                       const torch::Tensor& seen_target,
                                                       bool exact) const {
  if (step.samples == 0) return std::nullopt;
  require(!exact || !divisor.smooths_labels || divisor.kind != Divisor::Kind::targets ||
              !(step.is_split() || step.accumulates),
          "supervised: under label smoothing, a class of weight 0 adds to the loss but not to its "
          "divisor, so accumulate, micro_batch "
          "or several processes would change the update. Give that class a small weight, or use "
          "ignore_index");
  if (divisor.kind == Divisor::Kind::unknown || !output.defined()) return std::nullopt;
  return weight_of(divisor, output, seen_target, step.samples, exact);
}

}}}  // namespace torchloop::v1::detail

#endif
