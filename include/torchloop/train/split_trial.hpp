#pragma once

#include <array>
#include <bit>
#include <functional>
#include <memory>
#include <optional>
#include <torchloop/core/weights.hpp>
#include <torchloop/metrics/divisor.hpp>
#include <torchloop/train/step.hpp>

namespace torchloop { inline namespace v1 { namespace detail {

/// Finds out whether a `supervised` step gives the same on parts of a batch as on all of it, as
/// slices, processes and means over padded batches assume.
///
/// It runs the model and the functions on a few rows, whole and in two parts, in eval mode and with
/// no trace. Where they throw, it cannot tell, and lets them pass. The first four slices are tried,
/// and then the 8th, the 16th and so on, as a fresh model or a rare class may hide a difference.
class SplitTrial {
 public:
  /// A function's value, with what it says that it divided by.
  struct Score {
    Number value;
    std::optional<Weight> weight;
  };
  /// What the model gave for some rows. Each function is called with the output's tensors, which
  /// may have been replaced, and a target.
  struct Pass {
    Tensors outputs;
    std::function<Score(std::size_t function, const Tensors& outputs, const torch::Tensor& target)>
        score;
  };
  struct Subject {
    std::function<Pass(const torch::Tensor& input)> run;
    /// The model, and a loss that is a module.
    std::vector<torch::nn::Module*> modules;
    /// The loss's name and the metrics'. That of a function with a known divisor is empty.
    std::vector<std::string> own_functions;
    std::int64_t padding;
  };

  /// Has the trial run after this step, if one is still due.
  static void ask(const std::shared_ptr<SplitTrial>& trial, const StepState& step,
                  const Batch& batch, c10::function_ref<Subject()> make_subject);

 private:
  static constexpr std::int64_t most_rows = 64;
  static constexpr std::uint64_t first_trials = 4;

  /// Returns the difference that it has found, or nothing.
  std::string run(const RuntimeState& runtime, Batch batch, const Subject& subject, bool is_split);

  /// The slices so far: of batches that were not split, and of those that were.
  std::array<std::uint64_t, 2> slices_{};
  std::uint64_t padded_trials_ = 0;
  bool has_own_function_ = true;
  std::int64_t padding_ = padding_target;
  /// A lone row, which waits for a second.
  std::optional<Batch> waiting_;
};

}}}  // namespace torchloop::v1::detail

#if TORCHLOOP_DEFINITIONS

#include <torch/nn/modules/batchnorm.h>

#include <torchloop/train/rehearsal.hpp>

namespace torchloop { inline namespace v1 { namespace detail {

/// The relative difference that rounding can explain. Accelerators multiply floats in 19 bits.
inline double tolerance_for(const torch::Tensor& tensor) {
  return tensor.element_size() <= 2 ? 5e-2 : tensor.is_cpu() ? 1e-3 : 1e-2;
}

/// Such a layer takes the statistics of a slice in eval mode too, as any BatchNorm does in
/// training.
inline bool has_norm_without_statistics(const torch::nn::Module& model) {
  namespace nn = torch::nn;
  bool found = false;
  model.apply([&](const nn::Module& module) {
    const auto look = [&](const auto* norm) {
      found = found || (norm != nullptr && !norm->options.track_running_stats());
    };
    look(module.as<nn::BatchNorm1dImpl>());
    look(module.as<nn::BatchNorm2dImpl>());
    look(module.as<nn::BatchNorm3dImpl>());
  });
  return found;
}

inline bool may_be_padded(const torch::Tensor& target) {
  return target.defined() && c10::isIntegralType(target.scalar_type(), /*includeBool=*/false);
}

/// Some rows, whole and cut in two.
struct Comparison {
  /// A function's value on the whole, and as an update or an epoch would join its values on the
  /// parts.
  struct Values {
    bool differ() const {
      return std::isfinite(whole) && weights > 0 &&
             !(std::abs(joined() - whole) <= tolerance * largest + 1e-7);
    }
    double joined() const { return total / weights; }

    double whole = NAN, total = 0, weights = 0, largest = 0, tolerance = 1e-3;
  };

  bool model_joins_rows() const {
    const auto whole = pass(all).outputs;
    // One that gives other outputs for the same rows has random numbers or state of its own.
    return std::ranges::any_of(parts, [&](const Rows& rows) { return differ(whole, rows); }) &&
           !differ(whole, all);
  }

  Values values_of(std::size_t function) const {
    const auto whole = pass(all);
    Values values{score(whole, function, whole.outputs, all).value.value()};
    for (const auto& rows : parts) {
      auto part = pass(rows);
      // The whole's own outputs, so that the function sees no rounding.
      for (std::size_t i = 0; i < part.outputs.size(); ++i) {
        if (const auto same = same_rows(whole.outputs, part.outputs, i, rows); same.defined()) {
          part.outputs[i] = same;
          if (same.element_size() <= 2) values.tolerance = tolerance_for(same);
        }
      }
      const auto [value, given] = score(part, function, part.outputs, rows);
      const double weight = given ? given->count.value() : static_cast<double>(rows.count);
      if (weight == 0) continue;
      values.total += weight * value.value();
      values.weights += weight;
      values.largest = std::max(values.largest, std::abs(value.value()));
    }
    return values;
  }

  /// Whether a difference stands out from the noise of a function that draws random numbers.
  bool differs_each_time(std::size_t function) const {
    constexpr int rounds = 16;
    double sum = 0, squares = 0;
    for (int round = 0; round < rounds; ++round) {
      const auto values = values_of(function);
      if (!values.differ()) return false;
      sum += values.joined() - values.whole;
      squares += std::pow(values.joined() - values.whole, 2);
    }
    const double mean = sum / rounds, variance = squares / rounds - mean * mean;
    return !(mean * mean <= 16 * variance);
  }

  struct Rows {
    std::int64_t first, count;
  };

  /// A copy, since the model and the functions may work in place.
  static torch::Tensor copy_of(const torch::Tensor& tensor, const Rows& rows) {
    return tensor.defined()
               ? (tensor.dim() > 0 ? tensor.narrow(0, rows.first, rows.count) : tensor).clone()
               : tensor;
  }

  SplitTrial::Pass pass(const Rows& rows) const { return subject.run(copy_of(batch.input, rows)); }

  SplitTrial::Score score(const SplitTrial::Pass& of, std::size_t function, Tensors outputs,
                          const Rows& rows) const {
    for (auto& output : outputs) output = output.defined() ? output.clone() : output;
    return of.score(function, outputs, copy_of(batch.target, rows));
  }

  /// The rows of the whole's i-th output that the part's stands for, if its first dimension is the
  /// rows.
  torch::Tensor same_rows(const Tensors& whole, const Tensors& part, std::size_t i,
                          const Rows& rows) const {
    if (i >= whole.size() || !part[i].defined() || !whole[i].defined() || whole[i].dim() == 0 ||
        whole[i].size(0) != all.count)
      return {};
    const auto same = whole[i].narrow(0, rows.first, rows.count);
    return same.sizes() == part[i].sizes() ? same : torch::Tensor();
  }

  bool differ(const Tensors& whole, const Rows& rows) const {
    const auto size_of = [](const torch::Tensor& tensor) {
      return at_least_float(tensor).abs().square().mean().sqrt().item<double>();
    };
    const auto part = pass(rows).outputs;
    for (std::size_t i = 0; i < part.size(); ++i) {
      const auto same = same_rows(whole, part, i, rows);
      if (!same.defined() || !(same.is_floating_point() || same.is_complex())) continue;
      // The same rows again get the same kernels, so any noise shows.
      const double tolerance = rows.count == all.count ? 1e-5 : tolerance_for(same);
      if (size_of(part[i] - same) > tolerance * size_of(whole[i]) + 1e-6) return true;
    }
    return false;
  }

  const SplitTrial::Subject& subject;
  Batch batch;
  Rows all;
  std::array<Rows, 2> parts;
};

/// What shows that the whole and its parts differ in the first so many `functions`, or nothing.
inline std::string difference_in(const Comparison& comparison, bool compares_rows,
                                 std::size_t functions) {
  if (compares_rows && comparison.model_joins_rows())
    return "the model's output for a row depends on the other rows, as it does where the first "
           "dimension is time. Put the samples first, as with batch_first";
  for (std::size_t i = 0; i < functions; ++i) {
    const auto& name = comparison.subject.own_functions[i];
    const auto values = name.empty() ? Comparison::Values() : comparison.values_of(i);
    if (!values.differ() || !comparison.differs_each_time(i)) continue;
    return text_of(name, " is ", values.whole, " on ", comparison.all.count, " rows, but ",
                   values.joined(),
                   " as the mean over two parts of them. If it is a sum, or divides by tokens or "
                   "class weights, make it a mean and have it return "
                   "tl::WeightedMean{mean, divisor}");
  }
  return {};
}

TORCHLOOP_INLINE void SplitTrial::ask(const std::shared_ptr<SplitTrial>& trial,
                                      const StepState& step, const Batch& batch,
                                      c10::function_ref<Subject()> make_subject) {
  if (auto* mode = step.latest != nullptr ? ThreadMode::recording() : nullptr) {
    auto& action = mode->work.after.emplace_back(LateAction{"the trial of supervised"});
    action.run = [trial, latest = step.latest, subject = make_subject(),
                  late = Batch{action.keep(batch.input), action.keep(batch.target)}] {
      ask(trial, *latest, late, [&] { return subject; });
    };
    return;
  }
  const bool is_split = step.is_split(),
             watches_padding = trial->has_own_function_ && may_be_padded(batch.target);
  auto& running = step.runtime->running_step;
  if (step.samples == 0 || !running || (!is_split && !watches_padding)) return;
  // A lone row waits for the next, and does not count.
  const auto number = trial->waiting_ ? 0 : ++trial->slices_.at(is_split);
  const bool shows_padding = watches_padding && trial->padded_trials_ < first_trials &&
                             batch.target.is_cpu() &&
                             (batch.target.to(torch::kLong) == trial->padding_).any().item<bool>();
  if (number > first_trials && !std::has_single_bit(number) && !shows_padding) return;
  running->afterwards = [trial, batch, is_split, subject = make_subject(), runtime = step.runtime] {
    const auto difference = trial->run(*runtime, batch, subject, is_split);
    if (difference.empty()) return;
    *trial = {};  // so that it fails again
    runtime->refusal = text_of(
        "supervised: ",
        is_split ? "micro_batch or several processes would change the result"
                 : "the targets have padding, and the result would depend on the batches",
        ", since ", difference,
        ". If the step is meant to see one part of a batch at a time, give it tl::per_slice(loss)");
    if (!runtime->collectives().several()) runtime->throw_any_refusal();
  };
}

TORCHLOOP_INLINE std::string SplitTrial::run(const RuntimeState& runtime, Batch batch,
                                             const Subject& subject, bool is_split) {
  const auto earlier = std::exchange(waiting_, std::nullopt);
  has_own_function_ = !std::ranges::all_of(subject.own_functions, &std::string::empty);
  padding_ = subject.padding;
  const bool is_padded = has_own_function_ && may_be_padded(batch.target) &&
                         (batch.target.to(torch::kLong) == padding_).any().item<bool>();
  if (is_padded) ++padded_trials_;
  if ((!is_split && !is_padded) || !batch.input.defined() || batch.input.dim() == 0) return {};

  Rehearsal rehearsal(subject.modules, runtime);
  std::string difference;
  try {
    if (earlier && batch.input.size(0) == 1)
      batch = join_batches(std::vector{*earlier, batch},
                           [](const Tensors& parts) { return at::cat(parts); });
    const auto rows = std::min(batch.input.size(0), most_rows);
    if (rows == 1)
      waiting_ = map_tensors(batch, [](const torch::Tensor& tensor) { return tensor.clone(); });
    const bool compares_rows = is_split && !has_norm_without_statistics(*subject.modules.front());
    // Halves, and then a small part, whose classes or lengths are hardly ever those of the whole.
    for (const auto cut : {rows / 2, std::int64_t{rows > 3 ? 1 : 0}}) {
      if (cut == 0 || !difference.empty()) continue;
      difference = difference_in({subject, batch, {0, rows}, {{{0, cut}, {cut, rows - cut}}}},
                                 compares_rows, is_padded ? subject.own_functions.size() : 1);
    }
  } catch (const std::exception&) {
    difference.clear();
  }
  rehearsal.put_back();
  return difference;
}

}}}  // namespace torchloop::v1::detail

#endif
