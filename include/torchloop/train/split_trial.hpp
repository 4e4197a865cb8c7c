#pragma once

#include <array>
#include <functional>
#include <memory>
#include <optional>
#include <torchloop/core/weights.hpp>
#include <torchloop/metrics/divisor.hpp>
#include <torchloop/train/step.hpp>

namespace torchloop { inline namespace v1 { namespace detail {

struct Replica;

/// Finds out whether a `supervised` step gives the same on parts of a batch as on all of it, as
/// slices, processes and means over padded batches assume.
///
/// It runs the model and the functions on a few rows of the first batches, whole and in two parts,
/// in eval mode and with no trace. Where they throw or draw random numbers, it cannot tell, and
/// lets them pass.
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
  static constexpr int most_trials = 4;
  static constexpr std::int64_t most_rows = 16;

  void run(const Replica& replica, Batch batch, const Subject& subject, bool is_split);

  /// Of batches that were split, and of others.
  std::array<int, 2> trials_{};
  /// A lone row, which waits for a second.
  std::optional<Batch> waiting_;
};

}}}  // namespace torchloop::v1::detail

#if TORCHLOOP_DEFINITIONS

#include <torch/nn/modules/batchnorm.h>

namespace torchloop { inline namespace v1 { namespace detail {

/// A scope in which modules run in eval mode and fp32, and after which their buffers and the
/// generators are as before.
class Rehearsal {
 public:
  Rehearsal(const std::vector<torch::nn::Module*>& modules, torch::Device device)
      : device_(device),
        random_(random_state(device)),
        evaluating_(Access::make<EvaluationScope>(named(modules))) {
    for (const auto* module : modules) {
      for (const auto& buffer : module->buffers())
        buffers_.emplace_back(buffer, buffer.detach().clone());
    }
  }

  /// Puts all back. Returns whether the generators had moved.
  bool end() const {
    for (const auto& [buffer, values] : buffers_) {
      if (!same_bits(buffer, values)) overwrite(buffer, values);
    }
    const auto now = random_state(device_);
    const bool has_drawn = std::ranges::any_of(now.tensors(), [&](const auto& entry) {
      return !entry.second.equal(random_.get(entry.first));
    });
    if (has_drawn) set_random_state(device_, random_);
    return has_drawn;
  }

 private:
  using Named = std::vector<std::pair<std::string, std::shared_ptr<torch::nn::Module>>>;

  static Named named(const std::vector<torch::nn::Module*>& modules) {
    Named all;
    for (auto* module : modules)
      all.emplace_back("", std::shared_ptr<torch::nn::Module>(std::shared_ptr<void>(), module));
    return all;
  }

  torch::Device device_;
  State random_;
  std::vector<std::pair<torch::Tensor, torch::Tensor>> buffers_;
  NoAutocast no_autocast_;
  EvaluationScope evaluating_;
};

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

/// One function's value from its values on parts, as an update or an epoch would have it.
struct JoinedScore {
  void add(const SplitTrial::Score& score, std::int64_t rows) {
    const double weight = score.weight ? score.weight->count.value() : static_cast<double>(rows);
    if (weight == 0) return;
    total += weight * score.value.value();
    weights += weight;
    largest = std::max(largest, std::abs(score.value.value()));
  }

  double total = 0, weights = 0, largest = 0;
};

/// What shows that the whole of `batch` and its two parts differ, or nothing.
inline std::string difference_of_parts(const Batch& batch, std::int64_t cut,
                                       const SplitTrial::Subject& subject, bool compares_rows,
                                       std::size_t functions) {
  const auto rows = batch.input.size(0);
  // Copies, since the model and the functions may work in place.
  const auto copy = [](const torch::Tensor& tensor, std::int64_t first, std::int64_t count) {
    return tensor.defined() ? (tensor.dim() > 0 ? tensor.narrow(0, first, count) : tensor).clone()
                            : tensor;
  };
  const auto score = [&](const SplitTrial::Pass& pass, std::size_t function, Tensors outputs,
                         std::int64_t first, std::int64_t count) {
    for (auto& output : outputs) output = output.defined() ? output.clone() : output;
    return pass.score(function, outputs, copy(batch.target, first, count));
  };
  const auto whole = subject.run(copy(batch.input, 0, rows));
  std::vector<double> expected(functions, NAN);
  for (std::size_t i = 0; i < functions; ++i) {
    if (!subject.own_functions[i].empty())
      expected[i] = score(whole, i, whole.outputs, 0, rows).value.value();
  }

  double tolerance = 1e-3;
  std::vector<JoinedScore> joined(functions);
  for (const auto& [first, count] : {std::pair{std::int64_t{0}, cut}, std::pair{cut, rows - cut}}) {
    auto part = subject.run(copy(batch.input, first, count));
    for (std::size_t i = 0; i < std::min(part.outputs.size(), whole.outputs.size()); ++i) {
      auto& own = part.outputs[i];
      const auto& all = whole.outputs[i];
      if (!own.defined() || !all.defined() || all.dim() == 0 || all.size(0) != rows ||
          own.sizes() != all.narrow(0, first, count).sizes())
        continue;
      const auto wanted = all.narrow(0, first, count);
      if (own.element_size() <= 2) tolerance = tolerance_for(own);
      const auto size_of = [](const torch::Tensor& tensor) {
        return at_least_float(tensor).abs().square().mean().sqrt().item<double>();
      };
      if (compares_rows && (own.is_floating_point() || own.is_complex()) &&
          size_of(own - wanted) > tolerance_for(own) * size_of(all) + 1e-6)
        return "the model's output for a row depends on the other rows, as it does where the first "
               "dimension is time. Put the samples first, as with batch_first";
      own = wanted;  // so that the functions see no rounding
    }
    for (std::size_t i = 0; i < functions; ++i) {
      if (std::isfinite(expected[i]))
        joined[i].add(score(part, i, part.outputs, first, count), count);
    }
  }
  for (std::size_t i = 0; i < functions; ++i) {
    const double found = joined[i].total / joined[i].weights;
    if (!std::isfinite(expected[i]) || joined[i].weights == 0 ||
        std::abs(found - expected[i]) <= tolerance * joined[i].largest + 1e-7)
      continue;
    return text_of(subject.own_functions[i], " is ", expected[i], " on ", rows, " rows, but ",
                   found,
                   " as the mean over two parts of them. If it is a sum, or divides by tokens or "
                   "class weights, make it a mean and have it return "
                   "tl::WeightedMean{mean, divisor}");
  }
  return {};
}

TORCHLOOP_INLINE void SplitTrial::ask(const std::shared_ptr<SplitTrial>& trial,
                                      const StepState& step, const Batch& batch,
                                      c10::function_ref<Subject()> make_subject) {
  const bool is_split = step.is_split();
  auto& running = step.runtime->running_step;
  if (trial->trials_.at(is_split) >= most_trials || step.samples == 0 || !running) return;
  const bool may_be_padded = batch.target.defined() &&
                             c10::isIntegralType(batch.target.scalar_type(), /*includeBool=*/false);
  if (!is_split && !may_be_padded) return;
  running->afterwards = [trial, batch, is_split, subject = make_subject(),
                         replica = step.runtime->replica.get()] {
    trial->run(*replica, batch, subject, is_split);
  };
}

TORCHLOOP_INLINE void SplitTrial::run(const Replica& replica, Batch batch, const Subject& subject,
                                      bool is_split) {
  ++trials_.at(is_split);
  const auto& names = subject.own_functions;
  const bool has_own_function = !std::ranges::all_of(names, &std::string::empty);
  if (!is_split && !has_own_function) return;
  if (!batch.input.defined() || batch.input.dim() == 0) return;

  const Rehearsal rehearsal(subject.modules, replica.device);
  std::string difference;
  try {
    if (const auto earlier = std::exchange(waiting_, std::nullopt);
        earlier && batch.input.size(0) == 1)
      batch = join_batches(std::vector{*earlier, batch},
                           [](const Tensors& parts) { return at::cat(parts); });
    const auto given = batch.input.size(0), rows = std::min(given, most_rows);
    if (rows == 1)
      waiting_ = map_tensors(batch, [](const torch::Tensor& tensor) { return tensor.clone(); });
    const bool is_padded = has_own_function && batch.target.defined() &&
                           c10::isIntegralType(batch.target.scalar_type(), /*includeBool=*/false) &&
                           (batch.target.to(torch::kLong) == subject.padding).any().item<bool>();
    const bool compares_rows = is_split && !has_norm_without_statistics(*subject.modules.front());
    batch = slice_batch(batch, given, 0, rows);
    // Halves, and then a small part, whose classes or lengths are hardly ever those of the whole.
    for (const auto cut : {rows / 2, std::int64_t{rows > 3 ? 1 : 0}}) {
      if (cut > 0 && difference.empty() && (is_split || is_padded))
        difference =
            difference_of_parts(batch, cut, subject, compares_rows, is_padded ? names.size() : 1);
    }
  } catch (const std::exception&) {
    difference.clear();
  }
  const bool has_drawn = rehearsal.end();
  if (difference.empty() || has_drawn) return;
  --trials_.at(is_split);  // so that it fails again
  fail("supervised: ",
       is_split ? "micro_batch or several processes would change the result"
                : "the targets have padding, and the result would depend on the batches",
       ", since ", difference,
       ". If the step is meant to see one part of a batch at a time, give it tl::per_slice(loss)");
}

}}}  // namespace torchloop::v1::detail

#endif
