#pragma once

#include <torch/nn/module.h>

#include <cstdint>
#include <torchloop/core/definitions.hpp>
#include <torchloop/metrics/weight.hpp>

namespace torchloop { inline namespace v1 { namespace detail {

/// The target that LibTorch's losses leave out, unless they are told another.
inline constexpr std::int64_t padding_target = -100;

/// What a loss or a metric divides by.
struct Divisor {
  enum class Kind : std::uint8_t {
    /// It is taken to be the batch's samples.
    unknown,
    nothing,
    elements,
    output_rows,
    /// The targets that are not `ignored`, each by the weight of its class.
    targets,
    /// The targets that are one of the output's classes.
    targets_in_range
  };

  Kind kind = Kind::unknown;
  std::int64_t ignored = padding_target;
  torch::Tensor class_weights{};
  bool of_module = false;
  bool smooths_labels = false;
};

/// Knows LibTorch's own loss modules, and no class that derives from one.
Divisor divisor_of_module(const torch::nn::Module& module);

/// The divisor's value for a slice of so many `samples`. With `exact`, a count on an accelerator is
/// one that an update reads, and so can leave out a slice whose gradient is NaN.
Weight weight_of(const Divisor& divisor, const torch::Tensor& output, const torch::Tensor& target,
                 std::int64_t samples, bool exact);

}}}  // namespace torchloop::v1::detail

#if TORCHLOOP_DEFINITIONS

#include <ATen/ExpandUtils.h>
#include <torch/nn/modules/loss.h>

#include <typeinfo>
#include <variant>

namespace torchloop { inline namespace v1 { namespace detail {

template <class Options>
Divisor divisor_of_options(const Options& options, Divisor::Kind of_mean) {
  using Kind = Divisor::Kind;
  Divisor divisor{std::holds_alternative<torch::enumtype::kSum>(options.reduction()) ? Kind::nothing
                                                                                     : of_mean};
  if constexpr (std::same_as<Options, torch::nn::KLDivLossOptions>) {
    if (std::holds_alternative<torch::enumtype::kBatchMean>(options.reduction()))
      divisor.kind = Kind::output_rows;
  }
  if constexpr (requires { options.ignore_index(); }) divisor.ignored = options.ignore_index();
  if constexpr (requires { options.label_smoothing(); })
    divisor.smooths_labels = options.label_smoothing() > 0;
  divisor.of_module = true;
  return divisor;
}

/// Sets `divisor` where the module is one of `Losses`.
template <class... Losses>
void look_for(const torch::nn::Module& module, Divisor::Kind of_mean, Divisor& divisor) {
  const auto one = [&]<class Loss>(const Loss*) {
    if (typeid(module) != typeid(Loss)) return;
    const auto& loss = dynamic_cast<const Loss&>(module);
    divisor = divisor_of_options(loss.options, of_mean);
    if constexpr (requires { loss.options.ignore_index(); }) divisor.class_weights = loss.weight;
  };
  (one(static_cast<const Losses*>(nullptr)), ...);
}

TORCHLOOP_INLINE Divisor divisor_of_module(const torch::nn::Module& module) {
  namespace nn = torch::nn;
  using Kind = Divisor::Kind;
  Divisor divisor;
  look_for<nn::CrossEntropyLossImpl, nn::NLLLossImpl>(module, Kind::targets, divisor);
  look_for<nn::MSELossImpl, nn::L1LossImpl, nn::SmoothL1LossImpl, nn::HuberLossImpl,
           nn::BCELossImpl, nn::BCEWithLogitsLossImpl, nn::KLDivLossImpl, nn::PoissonNLLLossImpl,
           nn::SoftMarginLossImpl, nn::HingeEmbeddingLossImpl>(module, Kind::elements, divisor);
  look_for<nn::MultiMarginLossImpl, nn::MultiLabelMarginLossImpl, nn::MultiLabelSoftMarginLossImpl>(
      module, Kind::output_rows, divisor);
  return divisor;
}

/// The divisor where there is no padding, and no class has a weight.
inline std::int64_t plain_count(Divisor::Kind kind, const torch::Tensor& output,
                                const torch::Tensor& target) {
  if (output.dim() == 0) return target.numel();
  if (kind == Divisor::Kind::output_rows) return output.size(0);
  if (kind != Divisor::Kind::elements)
    return output.numel() / std::max<std::int64_t>(output.size(output.dim() < 2 ? 0 : 1), 1);
  return output.sizes() == target.sizes()
             ? output.numel()
             : c10::multiply_integers(at::infer_size(output.sizes(), target.sizes()));
}

inline torch::Tensor count_targets(const Divisor& divisor, const torch::Tensor& output,
                                   const torch::Tensor& target) {
  const auto wide = wide_float(target.device());
  const auto classes = target.to(torch::kLong);
  if (divisor.kind == Divisor::Kind::targets_in_range)
    return (classes.clamp(0, output.size(1) - 1) == classes).sum(wide);
  if (!divisor.class_weights.defined()) return (classes != divisor.ignored).sum(wide);
  const auto ignored = classes.flatten() == divisor.ignored;
  return divisor.class_weights.index_select(0, classes.flatten().masked_fill(ignored, 0))
      .masked_fill_(ignored, 0)
      .sum(wide);
}

TORCHLOOP_INLINE Weight weight_of(const Divisor& divisor, const torch::Tensor& output,
                                  const torch::Tensor& target, std::int64_t samples, bool exact) {
  using Kind = Divisor::Kind;
  Weight weight{samples};
  weight.summed = divisor.kind == Kind::nothing;
  if (divisor.kind == Kind::unknown || weight.summed) return weight;
  const auto plain = static_cast<double>(plain_count(divisor.kind, output, target));
  weight.count = plain;
  if (plain == 0) return weight;
  weight.unit = plain / static_cast<double>(samples);
  // Targets that are probabilities have no padding, and their mean ignores the classes' weights.
  if (divisor.kind == Kind::elements || divisor.kind == Kind::output_rows ||
      target.is_floating_point())
    return weight;
  const auto counted = count_targets(divisor, output, target);
  // By a tensor, as an accelerator would multiply by a number's reciprocal, and miss 1 by a bit.
  if (counted.is_cpu() || exact) weight.count = counted;
  else weight.fraction = counted / at::full_like(counted, plain);
  return weight;
}

}}}  // namespace torchloop::v1::detail

#endif
