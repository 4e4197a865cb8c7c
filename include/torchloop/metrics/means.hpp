#pragma once

#include <algorithm>
#include <string>
#include <string_view>
#include <torchloop/metrics/sum.hpp>
#include <vector>

namespace torchloop::inline v1 {

class Step;

namespace detail {

[[noreturn]] inline void fail_unknown_metric(std::string_view name,
                                             const std::vector<std::string>& names) {
  fail("metric: there is no \"", name, "\"; ",
       names.empty() ? "none has been recorded" : "the names are: " + c10::Join(", ", names));
}

}  // namespace detail

/// The weighted means that a step has reported so far. Only reading one waits for the device.
class Means {
 public:
  /// Full names, such as "train/loss", in the order of their first report.
  std::vector<std::string> names() const {
    std::vector<std::string> names;
    names.reserve(entries_.size());
    for (const auto& entry : entries_) names.push_back(entry.name);
    return names;
  }

  bool contains(std::string_view name) const {
    return std::ranges::count(entries_, name, &Entry::name) > 0;
  }

  /// NaN where all its weights were 0.
  double operator[](std::string_view name) const {
    const auto entry = std::ranges::find(entries_, name, &Entry::name);
    if (entry == entries_.end()) detail::fail_unknown_metric(name, names());
    return entry->total.read() / entry->weight.read();
  }

 private:
  friend Step;

  struct Entry {
    std::string name;
    detail::Sum total{};
    detail::Sum weight{};
  };

  void add(std::string_view prefix, std::string_view name, const detail::Number& value,
           const detail::Number& weight) {
    if (weight.on_host()) detail::require_not_negative("mean", "weight", weight.value());
    auto& entry = find_or_add(prefix, name);
    entry.weight.add_scaled(weight, 1);
    // 0 * NaN is NaN, so a value of weight 0 is left out and not scaled.
    if (!weight.on_host()) {
      const auto& factor = weight.tensor();
      const auto wide = value.to(factor.device(), detail::wide_float(factor.device()));
      entry.total.add((wide * factor).masked_fill_(factor == 0, 0));
    } else if (weight.value() != 0) {
      entry.total.add_scaled(value, weight.value());
    }
  }

  Entry& find_or_add(std::string_view prefix, std::string_view name) {
    for (auto& entry : entries_) {
      if (std::string_view(entry.name).substr(prefix.size()) == name) return entry;
    }
    return entries_.emplace_back(Entry{std::string(prefix).append(name)});
  }

  std::vector<Entry> entries_;
};

}  // namespace torchloop::inline v1
