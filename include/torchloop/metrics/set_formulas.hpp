#pragma once

#include <cmath>
#include <torchloop/core/number.hpp>
#include <torchloop/core/weights.hpp>
#include <torchloop/device/precision.hpp>
#include <torchloop/metrics/divisor.hpp>
#include <torchloop/metrics/targets.hpp>

// The two halves of each of torchloop's metrics of a whole set; see `SetMethod`. Whether scores are
// probabilities is decided from the whole set, so that no result depends on the batch size.

namespace torchloop { inline namespace v1 { namespace detail {

/// [N, C, ...] as [rows, C]. With fewer dimensions there is one column.
inline torch::Tensor as_columns(const torch::Tensor& tensor) {
  return tensor.dim() < 2 ? tensor.reshape({-1, 1})
                          : tensor.movedim(1, -1).reshape({-1, tensor.size(1)});
}

/// Scores [rows, C], with class indices [rows], or with a target from 0 to 1 for each score.
inline Tensors scores_and_targets(std::string_view name, const torch::Tensor& output,
                                  const torch::Tensor& target) {
  require(target.defined(), name, ": the batch has no target");
  require_real(name, output, target);
  const auto scores = as_columns(at_least_float(output));
  if (target.sizes() == output.sizes() || (scores.size(1) == 1 && target.numel() == output.numel()))
    return {scores, as_columns(target.reshape(output.sizes())).to(torch::kFloat)};
  check_classes(name, output, target);
  return {scores, target.flatten().to(torch::kLong)};
}

inline torch::Tensor is_fraction(const torch::Tensor& values) {
  return (values >= 0) & (values <= 1);
}

/// What tells padding from labels that are coded in another way: how many targets are the first
/// class, another class, one past the last class, and any other value but -100 and NaN.
inline torch::Tensor count_labels(const torch::Tensor& targets, std::int64_t columns) {
  const auto last = targets.dim() == 1 ? columns - 1 : 1;
  const auto is_class = (targets >= 0) & (targets <= last);
  const auto is_past = targets == last + 1;
  const auto is_padding = (targets == padding_target) | targets.isnan();
  return at::stack({(is_class & (targets <= 0.5)).sum(), (is_class & (targets > 0.5)).sum(),
                    is_past.sum(), (~(is_class | is_past | is_padding)).sum()});
}

/// Labels of -1 and 1, 0 and 255, or from 1 on, would otherwise lose a class as padding.
inline void require_labels_from_zero(const torch::Tensor& counts, bool is_binary) {
  const auto has = [&](int kind) { return counts[kind].item<std::int64_t>() > 0; };
  const bool lost_a_class =
      is_binary ? has(2) || (has(3) && !(has(0) && has(1))) : has(2) && !has(0);
  require(!lost_a_class,
          "metric: the labels must be 0 and 1, or count the classes from 0, but these are coded in "
          "another way, "
          "such as -1 and 1, 1 and 2, or 0 and 255. Convert them, as with target > 0, and mark "
          "padding with -100");
}

/// Of one class against the rest: the hits and the false alarms down to each distinct score, after
/// a first 0. The function gets both, and is not called where there is nothing to find.
template <class Area>
double area_of(const torch::Tensor& scores, const torch::Tensor& is_positive, const Area& area) {
  if (!is_positive.any().item<bool>()) return NAN;
  const auto [sorted, order] = scores.sort(0, /*descending=*/true);
  const auto ends_tie =
      at::cat({sorted.slice(0, 0, -1) != sorted.slice(0, 1), at::ones({1}, torch::kBool)});
  const auto down_to_each = [&](const torch::Tensor& flags) {
    return at::constant_pad_nd(flags.cumsum(0, torch::kDouble).masked_select(ends_tie), {1, 0});
  };
  const auto found = is_positive.index_select(0, order);
  return area(down_to_each(found), down_to_each(~found)).template item<double>();
}

/// The mean of `area` over the classes for which it is defined.
template <class Area>
double mean_area(const Tensors& rows, const Area& area) {
  auto scores = rows[0].to(torch::kDouble), targets = rows[1];
  const auto classes = scores.size(1);
  const auto labels = count_labels(targets, classes);
  require_labels_from_zero(
      labels, targets.dim() == 2 || (classes == 2 && labels[2].item<std::int64_t>() == 0));
  if (targets.dim() == 2 && classes > 1) {
    const auto has_target = is_fraction(targets).any(1);
    if ((is_one_class(targets) | ~has_target).all().item<bool>())
      targets = targets.argmax(1).masked_fill_(~has_target, -1);
  }
  const bool indices = targets.dim() == 1;
  const auto counted = indices
                           ? ((targets >= 0) & (targets < classes)).unsqueeze(1).expand_as(scores)
                           : is_fraction(targets);
  if (indices) {
    const auto are_probabilities =
        (is_fraction(scores).all(1) & is_one_class(scores)) | ~counted.select(1, 0);
    if (!are_probabilities.all().item<bool>()) scores = scores.softmax(1);
  }
  if ((scores.isnan() & counted).any().item<bool>()) return NAN;
  std::vector<double> areas;
  for (std::int64_t c = 0; c < classes; ++c) {
    const auto own = counted.select(1, c);
    const auto is_positive = indices ? targets == c : targets.select(1, c) > 0.5;
    areas.push_back(
        area_of(scores.select(1, c).masked_select(own), is_positive.masked_select(own), area));
  }
  return at::tensor(areas, torch::kDouble).nanmean().item<double>();
}

inline double finish_auroc(const Tensors& rows) {
  return mean_area(rows, [](const torch::Tensor& hits, const torch::Tensor& alarms) {
    return at::trapezoid(hits, alarms) / (hits[-1] * alarms[-1]);
  });
}

inline double finish_average_precision(const Tensors& rows) {
  return mean_area(rows, [](const torch::Tensor& hits, const torch::Tensor& alarms) {
    return (hits.diff() * (hits / (hits + alarms)).slice(0, 1)).sum() / hits[-1];
  });
}

/// For each class: its hits, and its predictions plus its targets.
inline torch::Tensor count_classes(const torch::Tensor& scores, const torch::Tensor& truth) {
  const auto predicted = scores.argmax(1), known = truth.clamp(0, scores.size(1) - 1);
  const auto count = [&](const torch::Tensor& classes, const torch::Tensor& counted) {
    return at::zeros({scores.size(1)}, truth.options())
        .index_add_(0, classes, counted.to(torch::kLong));
  };
  return at::stack({count(predicted, predicted == truth),
                    count(predicted, known == truth) + count(known, known == truth)});
}

/// The same where each column is a question of yes or no. One column is two classes.
inline torch::Tensor count_answers(torch::Tensor says_yes, const torch::Tensor& targets) {
  auto is_yes = targets > 0.5;
  if (targets.size(1) == 1) {
    says_yes = at::cat({~says_yes, says_yes}, 1);
    is_yes = at::cat({~is_yes, is_yes}, 1);
  }
  const auto count = [&](const torch::Tensor& flags) {
    return (flags & is_fraction(targets)).sum(0);
  };
  return at::stack({count(says_yes & is_yes), count(says_yes) + count(is_yes)});
}

/// The last tensor has `count_labels`, and then the scores of NaN that count.
inline Tensors summarize_f1(const torch::Tensor& output, const torch::Tensor& target) {
  const auto rows = scores_and_targets("macro_f1", output, target);
  const auto &scores = rows[0], &targets = rows[1];
  const auto unscored = targets.dim() == 1
                            ? has_nan(scores) & (targets >= 0) & (targets < scores.size(1))
                            : scores.isnan() & is_fraction(targets);
  const auto faults = at::cat({count_labels(targets, scores.size(1)), unscored.sum().view(1)});
  if (targets.dim() == 1) return {count_classes(scores, targets), faults};
  const auto has_target = is_fraction(targets).any(1);
  const auto not_one_class = scores.size(1) == 1 ? has_target : has_target & ~is_one_class(targets);
  return {count_classes(scores, targets.argmax(1).masked_fill_(~has_target, -1)),
          count_answers(scores > 0, targets), count_answers(scores > 0.5, targets),
          at::stack({not_one_class.sum(), (is_fraction(targets) & ~is_fraction(scores)).sum()}),
          faults};
}

inline double finish_f1(const Tensors& counts) {
  const bool for_each_score = counts.size() > 2;
  const auto& faults = counts.back();
  require_labels_from_zero(
      faults, for_each_score || (counts[0].size(1) == 2 && faults[2].item<std::int64_t>() == 0));
  if (faults[4].item<std::int64_t>() > 0) return NAN;
  const bool answers = for_each_score && counts[3][0].item<std::int64_t>() > 0;
  const bool logits = answers && counts[3][1].item<std::int64_t>() > 0;
  const auto chosen = counts[logits ? 1 : answers ? 2 : 0].to(torch::kDouble);
  return (2 * chosen[0] / chosen[1]).nanmean().item<double>();
}

inline Tensors summarize_r2(const torch::Tensor& output, const torch::Tensor& target) {
  require_same_shape("r2", output, target);
  require_real("r2", output, target);
  const auto wide = wide_float(output.device());
  const auto truth = as_columns(target).to(wide);
  const auto missing = truth.isnan();
  const auto total = [&](const torch::Tensor& terms) {
    return terms.masked_fill(missing, 0).sum(0);
  };
  const auto count = (~missing).sum(0, /*keepdim=*/false, wide);
  const auto mean = total(truth) / count.clamp_min(1);
  return {count, mean, total((truth - mean).square()),
          total((as_columns(output).to(wide) - truth).square())};
}

inline double finish_r2(const Tensors& moments) {
  const auto &spread = moments[2], &error = moments[3];
  // A constant target gives 1 if it is met, and otherwise 0.
  const auto each = at::where(spread == 0, (error == 0) + 0 * error, 1 - error / spread);
  return each.masked_select(moments[0] >= 2).mean().item<double>();
}

/// The loss of the scores as logits, and the targets. Then the same of the rows that may be
/// probabilities.
inline Tensors summarize_perplexity(const torch::Tensor& output, const torch::Tensor& target) {
  const bool soft_targets = check_classes("perplexity", output, target);
  const auto wide = wide_float(output.device());
  const auto scores = at_least_float(output);
  const auto truth = soft_targets ? target : target.to(torch::kLong);
  const auto each = at::cross_entropy_loss(scores, truth, {}, at::Reduction::None);
  const auto counted = soft_targets ? at::ones_like(each, torch::kBool) : truth != padding_target;
  const auto log_likelihood =
      soft_targets ? at::xlogy(truth, scores).sum(1)
                   : scores.gather(1, truth.clamp_min(0).unsqueeze(1)).squeeze(1).log();
  const auto are_probabilities = (scores.amin(1) >= 0) & is_one_class(scores) & counted;
  return {at::stack({each.sum(wide), counted.sum(wide)}),
          at::stack({-log_likelihood.masked_fill(~are_probabilities, 0).sum(wide),
                     are_probabilities.sum(wide)})};
}

inline double finish_perplexity(const Tensors& sums) {
  const auto& chosen = sums[1][1].equal(sums[0][1]) ? sums[1] : sums[0];
  return (chosen[0] / chosen[1]).exp().item<double>();
}

}}}  // namespace torchloop::v1::detail
