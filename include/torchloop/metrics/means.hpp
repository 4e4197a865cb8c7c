#pragma once

#include <algorithm>
#include <string>
#include <string_view>
#include <torchloop/core/access.hpp>
#include <torchloop/metrics/sum.hpp>
#include <vector>

namespace torchloop { inline namespace v1 {

namespace detail {

[[noreturn]] inline void fail_unknown_metric(std::string_view name,
                                             const std::vector<std::string>& names) {
  fail("metric: there is no \"", name, "\"; ",
       names.empty() ? "none has been recorded" : "the names are: " + c10::Join(", ", names));
}

/// Weighted sums by name, in the order of their first report.
struct Tally {
  struct Entry {
    std::string name;
    Sum total{};
    Sum weight{};
  };

  void add(std::string_view prefix, std::string_view name, const Number& value,
           const Number& weight) {
    if (weight.on_host()) require_not_negative("mean", "weight", weight.value());
    auto& entry = find_or_add(prefix, name);
    entry.weight.add_scaled(weight, 1);
    // 0 * NaN is NaN, so a value of weight 0 is left out and not scaled.
    if (!weight.on_host()) {
      const auto& factor = weight.tensor();
      const auto wide = value.to(factor.device(), wide_float(factor.device()));
      entry.total.add((wide * factor).masked_fill_(factor == 0, 0));
    } else if (weight.value() != 0) {
      entry.total.add_scaled(value, weight.value());
    }
  }

  Entry& find_or_add(std::string_view prefix, std::string_view name) {
    for (auto& entry : entries) {
      const std::string_view full = entry.name;
      if (full.starts_with(prefix) && full.substr(prefix.size()) == name) return entry;
    }
    return entries.emplace_back(Entry{std::string(prefix).append(name)});
  }

  const Entry* find(std::string_view name) const {
    for (const auto& entry : entries) {
      if (entry.name == name) return &entry;
    }
    return nullptr;
  }

  State saved() const {
    State state;
    for (std::size_t i = 0; i < entries.size(); ++i) {
      state.set(c10::str(i, "/name"), entries[i].name);
      state.set(c10::str(i, "/total"), entries[i].total.saved());
      state.set(c10::str(i, "/weight"), entries[i].weight.saved());
    }
    return state;
  }

  void add_saved(const State& state) {
    for (std::size_t i = 0; state.contains(c10::str(i)); ++i) {
      auto& entry = find_or_add("", state.get<std::string>(c10::str(i, "/name")));
      entry.total.add_saved(state.get<State>(c10::str(i, "/total")));
      entry.weight.add_saved(state.get<State>(c10::str(i, "/weight")));
    }
  }

  std::vector<Entry> entries;
};

}  // namespace detail

/// The weighted means that a step has reported. Only reading one waits for the device.
class Means {
 public:
  /// Full names, such as "train/loss", in the order of their first report.
  std::vector<std::string> names() const {
    std::vector<std::string> names;
    names.reserve(state_.entries.size());
    for (const auto& entry : state_.entries) names.push_back(entry.name);
    return names;
  }

  /// Whether a metric has this full name.
  bool contains(std::string_view name) const { return state_.find(name) != nullptr; }

  /// Reads a mean. It is NaN where all its weights were 0.
  double operator[](std::string_view name) const {
    const auto* entry = state_.find(name);
    if (entry == nullptr) detail::fail_unknown_metric(name, names());
    return entry->total.read() / entry->weight.read();
  }

  /// The weighted sum of a metric's values, with no wait for the device.
  Number sum(std::string_view name) const {
    const auto* entry = state_.find(name);
    if (entry == nullptr) detail::fail_unknown_metric(name, names());
    return entry->total.lazy();
  }

 private:
  friend detail::Access;
  detail::Tally state_;
};

}}  // namespace torchloop::v1
