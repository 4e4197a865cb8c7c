#pragma once

#include <string>
#include <torchloop/device/placement.hpp>
#include <torchloop/metrics/functions.hpp>
#include <torchloop/runtime/model.hpp>
#include <torchloop/train/step.hpp>

namespace torchloop { inline namespace v1 {

namespace detail {

template <class Metric>
void report(Step& step, Metric& metric, int number, const auto& output,
            const torch::Tensor& target) {
  if constexpr (requires { std::string_view(metric.name); }) {
    step.mean(metric.name, metric(output, target));
  } else {
    step.mean("metric" + std::to_string(number), metric(output, target));
  }
}

}  // namespace detail

/// The usual step: minimizes `loss(net(input), target)`, and reports it as "loss" along with each
/// `metric(output, target)`. A metric without a name (see `named`) is "metric1", "metric2" and so
/// on. A loss that is a module moves to the model's device.
template <class Module, class Loss, class... Metrics>
auto supervised(Model<Module> net, Optimizer optimizer, Loss loss, Metrics... metrics) {
  if constexpr (ModuleLike<Loss>) detail::move_to(detail::Access::state(net).device, loss);
  return [=](Step& step, const Batch& batch) mutable {
    const auto output = net(batch.input);
    const torch::Tensor value = loss(output, batch.target);
    step.minimize(optimizer, value);
    step.mean("loss", value);
    const torch::NoGradGuard no_gradients;
    [[maybe_unused]] int number = 0;
    (detail::report(step, metrics, ++number, output, batch.target), ...);
  };
}

}}  // namespace torchloop::v1
