#pragma once

#include <torch/csrc/autograd/custom_function.h>

#include <torchloop/distributed/collectives.hpp>
#include <torchloop/hooks/batch_norm_override.hpp>
#include <torchloop/recompute/recomputation.hpp>

namespace torchloop { inline namespace v1 { namespace detail {

/// What the BatchNorm layers of one runtime need to know while they sum over processes.
struct NormGroup : torch::CustomClassHolder {
  explicit NormGroup(Collectives given) : collectives(std::move(given)) {}

  Collectives collectives;
  /// Whether the batch's rows count for nothing.
  bool has_filler = false;
  /// During an optimizer's backward pass: what turns this process's gradients into its part of the
  /// group's. Without it, each process's loss counts alike.
  std::function<double()> factor{};
};

/// The sum of a tensor over all processes. Each one's loss depends on it, so its gradient is a sum
/// too.
struct GroupSum : torch::autograd::Function<GroupSum> {
  static torch::Tensor forward(torch::autograd::AutogradContext* context, const torch::Tensor& own,
                               const c10::intrusive_ptr<NormGroup>& group) {
    context->saved_data["group"] = c10::IValue::make_capsule(group);
    return Recomputation::once([&] {
      auto sum = own.clone(at::MemoryFormat::Contiguous);
      group->collectives.start_all_reduce(sum)();
      return sum;
    });
  }

  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* context,
                                                 const torch::autograd::variable_list& gradients) {
    const auto group =
        c10::static_intrusive_pointer_cast<NormGroup>(context->saved_data["group"].toCapsule());
    const double factor = group->factor ? group->factor() : 1;
    return {apply(gradients[0] * factor, group) / factor, {}};
  }
};

/// BatchNorm in training, with the mean and the variance of all processes' rows.
inline torch::Tensor batch_norm_over(const c10::intrusive_ptr<NormGroup>& group,
                                     const BatchNormCall& call) {
  const NoAutocast no_autocast;
  const auto x = at_least_float(call.input);
  const auto channels = x.size(1), own_count = x.numel() / std::max<std::int64_t>(channels, 1);
  std::vector<std::int64_t> others{0}, per_channel(static_cast<std::size_t>(x.dim() - 1), 1);
  for (std::int64_t dimension = 2; dimension < x.dim(); ++dimension) others.push_back(dimension);
  per_channel.front() = channels;

  // Each process's variance is about its own mean, and the sums are wide, so that little cancels.
  const auto [own_variance, own_mean] = own_count > 0 ? at::var_mean(x, others, /*correction=*/0)
                                                      : std::tuple(x.sum(others), x.sum(others));
  const auto wide_mean = own_mean.to(wide_float(x.device()));
  const auto sums = GroupSum::apply(
      at::stack({at::ones_like(wide_mean), wide_mean, own_variance + wide_mean.square()}) *
          (group->has_filler ? 0 : own_count),
      group);
  const auto count = sums[0].detach();
  // Only then can the whole batch be so small, and then all processes look.
  require((own_count > 1 && !group->has_filler) || count[0].item<double>() > 1,
          "BatchNorm cannot train on one sample, which is all that the whole group's batch has. "
          "Set the Loader's drop_last");
  const auto mean = sums[1] / count, variance = (sums[2] / count - mean.square()).clamp_min(0);
  if (call.running_mean.defined()) {
    const auto blend = [&](const torch::Tensor& running, const torch::Tensor& now) {
      running.variable_data().lerp_(now.detach().to(running.scalar_type()), call.momentum);
    };
    blend(call.running_mean, mean);
    blend(call.running_var, variance.detach() * count / (count - 1));
  }
  auto scale = (variance + call.eps).rsqrt();
  if (call.weight.defined()) scale = scale * call.weight;
  const auto shift = call.bias.defined() ? call.bias - mean * scale : -mean * scale;
  const auto like_x = [&](const torch::Tensor& values) {
    return values.to(x.scalar_type()).view(per_channel);
  };
  return (x * like_x(scale)).add_(like_x(shift)).to(call.input.scalar_type());
}

}}}  // namespace torchloop::v1::detail
