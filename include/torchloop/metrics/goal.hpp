#pragma once

#include <algorithm>
#include <cstdint>
#include <initializer_list>
#include <string>
#include <string_view>
#include <torchloop/core/definitions.hpp>
#include <vector>

namespace torchloop { inline namespace v1 {

/// Which way a watched metric should go.
enum class Goal : std::uint8_t {
  /// As the metric or its name says: "auc" goes up, and "loss" down. Where neither says, it is a
  /// failure.
  automatic,
  minimize,
  maximize
};

namespace detail {

/// Gives `automatic` where the name says nothing.
Goal goal_by_name(std::string_view name);

/// Whether this name was maximized in format 1, whose checkpoints do not say which way a best value
/// went.
inline bool maximized_in_format_1(std::string_view name) {
  return std::ranges::any_of(
      std::initializer_list<std::string_view>{"accuracy", "precision", "recall", "f1"},
      [&](std::string_view word) { return name.find(word) != name.npos; });
}

}  // namespace detail

}}  // namespace torchloop::v1

#if TORCHLOOP_DEFINITIONS

namespace torchloop { inline namespace v1 { namespace detail {

/// The runs of letters and digits in lower case, each whole and also split at "camelCase" humps.
inline std::vector<std::string> words_of(std::string_view name) {
  const auto upper = [](char letter) { return letter >= 'A' && letter <= 'Z'; };
  const auto lower = [](char letter) { return letter >= 'a' && letter <= 'z'; };
  std::vector<std::string> words;
  for (const bool at_humps : {false, true}) {
    char before = ' ';
    words.emplace_back();
    for (const char letter : name) {
      const bool in_word = upper(letter) || lower(letter) || (letter >= '0' && letter <= '9');
      if (!in_word || (at_humps && upper(letter) && lower(before))) words.emplace_back();
      if (in_word) words.back() += upper(letter) ? static_cast<char>(letter - 'A' + 'a') : letter;
      before = letter;
    }
  }
  return words;
}

TORCHLOOP_INLINE Goal goal_by_name(std::string_view name) {
  using List = std::initializer_list<std::string_view>;
  const auto words = words_of(name.substr(name.find('/') + 1));  // a set's name says nothing
  // A word may have a number after it, as in "acc5" or "map50".
  const auto has = [&](List list) {
    return std::ranges::any_of(words, [&](std::string_view word) {
      return std::ranges::count(list, word) +
                 std::ranges::count(list, word.substr(0, word.find_last_not_of("0123456789") + 1)) >
             0;
    });
  };
  if (has({"err", "error", "errors", "logloss", "loss", "losses"})) return Goal::minimize;
  const bool up =
      has({"acc",         "accuracy", "ap",          "auc",     "auprc",  "auroc",     "bleu",
           "correlation", "dice",     "f1",          "fbeta",   "iou",    "jaccard",   "kappa",
           "map",         "mcc",      "miou",        "mrr",     "ndcg",   "precision", "psnr",
           "r2",          "recall",   "return",      "returns", "reward", "rewards",   "rouge",
           "sensitivity", "sharpe",   "specificity", "ssim"});
  const bool down = has({"bce", "cer", "cost", "divergence", "fid", "kl", "mae", "mape", "mse",
                         "nll", "perplexity", "ppl", "regret", "rmse", "wer"}) ||
                    name.ends_with("cross_entropy");
  if (up == down) return Goal::automatic;
  return up ? Goal::maximize : Goal::minimize;
}

}}}  // namespace torchloop::v1::detail

#endif
