#pragma once

#include <c10/util/SmallVector.h>

#include <algorithm>
#include <string>
#include <string_view>
#include <torchloop/core/access.hpp>
#include <torchloop/metrics/set_summary.hpp>
#include <torchloop/metrics/sum.hpp>
#include <torchloop/metrics/weight.hpp>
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
    /// The `Weight::unit` that both sums are in, or 0 before it is known.
    double unit = 0;
    /// For a metric of a whole set, in place of the sums.
    std::optional<SetSummary> set{};
  };

  void add(std::string_view prefix, std::string_view name, const Number& value,
           const Weight& weight) {
    const auto& count = weight.count;
    if (count.on_host()) require_not_negative("mean", "weight", count.value());
    auto& entry = find_or_add(prefix, name);
    if (entry.unit == 0) entry.unit = weight.unit;
    const double on_host =
        (count.on_host() ? count.value() : 1) / (weight.unit == 0 ? 1 : entry.unit);
    const auto& on_device = count.on_host() ? weight.fraction : count.tensor();
    // 0 * NaN is NaN, so a value of weight 0 is left out and not scaled.
    if (on_device.defined()) {
      const auto wide = value.to(on_device.device(), wide_float(on_device.device()));
      entry.total.add_scaled((wide * on_device).masked_fill_(on_device == 0, 0), on_host);
      entry.weight.add_scaled(on_device, on_host);
    } else if (on_host != 0) {
      entry.total.add_scaled(value, on_host);
      entry.weight.add_scaled(on_host, 1);
    }
  }

  /// For a value that adds up over the parts of a batch. Each batch counts by its samples.
  void add_part(std::string_view prefix, std::string_view name, const Number& value,
                std::int64_t part_samples, std::int64_t batch_samples) {
    auto& entry = find_or_add(prefix, name);
    entry.total.add_scaled(value, static_cast<double>(batch_samples));
    entry.weight.add_scaled(part_samples, 1);
  }

  void add_to_set(std::string_view prefix, std::string_view name,
                  std::shared_ptr<const SetMethod> method, const Tensors& part) {
    auto& entry = find_or_add(prefix, name, /*of_set=*/true);
    if (auto& set = entry.set) set->add(entry.name, std::move(method), part);
  }

  Entry& find_or_add(std::string_view prefix, std::string_view name, bool of_set = false) {
    for (auto& entry : entries) {
      const std::string_view full = entry.name;
      if (!full.starts_with(prefix) || full.substr(prefix.size()) != name) continue;
      require(entry.set.has_value() == of_set, "metric: \"", full,
              "\" is both a mean and a metric of a whole set");
      return entry;
    }
    auto& added = entries.emplace_back(Entry{std::string(prefix).append(name)});
    if (of_set) added.set.emplace();
    return added;
  }

  /// Reads all means with one wait for the device.
  void bring_to_host() {
    std::vector<Sum*> sums;
    for (auto& entry : entries) sums.insert(sums.end(), {&entry.total, &entry.weight});
    Sum::bring_to_host(sums);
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
      state.set(text_of(i, "/name"), entries[i].name);
      if (const auto& set = entries[i].set) {
        state.set(text_of(i, "/set"), set->saved());
        continue;
      }
      state.set(text_of(i, "/total"), entries[i].total.saved());
      state.set(text_of(i, "/weight"), entries[i].weight.saved());
      if (entries[i].unit != 0) state.set(text_of(i, "/unit"), entries[i].unit);
    }
    return state;
  }

  void add_saved(const State& state) {
    for (std::size_t i = 0; state.contains(text_of(i)); ++i) {
      auto& entry = find_or_add("", state.get<std::string>(text_of(i, "/name")),
                                state.contains(text_of(i, "/set")));
      if (auto& set = entry.set) {
        set->add_saved(entry.name, state.get<State>(text_of(i, "/set")));
        continue;
      }
      const double unit =
          state.contains(text_of(i, "/unit")) ? state.get<double>(text_of(i, "/unit")) : 0;
      if (entry.unit == 0) entry.unit = unit;
      const double factor = unit == 0 ? 1 : unit / entry.unit;
      entry.total.add_saved(state.get<State>(text_of(i, "/total")), factor);
      entry.weight.add_saved(state.get<State>(text_of(i, "/weight")), factor);
    }
  }

  /// With room for the usual few, since `Trainer::step` returns a copy.
  c10::SmallVector<Entry, 2> entries;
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

  /// Reads a mean, which is NaN where all its weights were 0, or computes a metric of a whole set.
  double operator[](std::string_view name) const {
    const auto* entry = state_.find(name);
    if (entry == nullptr) detail::fail_unknown_metric(name, names());
    if (const auto& set = entry->set) return set->value();
    return entry->total.read() / entry->weight.read();
  }

  /// The weighted sum of a metric's values, with no wait for the device.
  Number sum(std::string_view name) const {
    const auto* entry = state_.find(name);
    if (entry == nullptr) detail::fail_unknown_metric(name, names());
    detail::require(!entry->set, "metric: \"", name, "\" is of a whole set, and so has no sum");
    return entry->total.lazy();
  }

 private:
  friend detail::Access;
  detail::Tally state_;
};

}}  // namespace torchloop::v1
