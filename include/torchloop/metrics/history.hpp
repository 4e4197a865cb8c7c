#pragma once

#include <algorithm>
#include <cstdint>
#include <string>
#include <string_view>
#include <torchloop/core/access.hpp>
#include <torchloop/metrics/means.hpp>
#include <vector>

namespace torchloop { inline namespace v1 {

/// One value of one metric.
struct Record {
  /// The full name, such as "valid/loss".
  std::string name{};
  /// The epoch that it belongs to, from 1.
  std::int64_t epoch = 0;
  /// The updates taken until then.
  std::int64_t updates = 0;
  /// The mean over the epoch or the validation, and over all processes.
  double value = 0;
  /// Added only because `fit` ended there. It goes when training goes on.
  bool provisional = false;

  bool operator==(const Record&) const = default;
};

namespace detail {

struct Records {
  State saved() const {
    std::vector<std::string> names;
    std::vector<std::int64_t> metrics, epochs, updates;
    std::vector<double> values;
    for (const auto& record : list) {
      if (record.provisional) continue;
      metrics.push_back(std::ranges::find(names, record.name) - names.begin());
      if (metrics.back() == std::ssize(names)) names.push_back(record.name);
      epochs.push_back(record.epoch);
      updates.push_back(record.updates);
      values.push_back(record.value);
    }
    State state;
    for (std::size_t i = 0; i < names.size(); ++i) state.set(text_of("name/", i), names[i]);
    state.set("metric", metrics);
    state.set("epoch", epochs);
    state.set("updates", updates);
    state.set("value", values);
    return state;
  }

  static Records loaded(const State& state) {
    const auto metrics = state.get<std::vector<std::int64_t>>("metric");
    const auto epochs = state.get<std::vector<std::int64_t>>("epoch");
    const auto updates = state.get<std::vector<std::int64_t>>("updates");
    const auto values = state.get<std::vector<double>>("value");
    std::vector<std::string> names;
    while (state.contains(text_of("name/", names.size())))
      names.push_back(state.get<std::string>(text_of("name/", names.size())));
    Records records;
    records.list.reserve(metrics.size());
    for (std::size_t i = 0; i < metrics.size(); ++i) {
      records.list.push_back({names.at(static_cast<std::size_t>(metrics[i])), epochs.at(i),
                              updates.at(i), values.at(i)});
    }
    return records;
  }

  std::vector<Record> list;
  std::string stopped_by;
};

}  // namespace detail

/// The metrics of a run: one value an epoch for "train/...", one a validation for "valid/...".
class History {
 public:
  /// A metric's newest value. An unknown name is a failure that lists the known ones.
  double last(std::string_view name) const {
    for (auto record = state_.list.rbegin(); record != state_.list.rend(); ++record) {
      if (record->name == name) return record->value;
    }
    detail::fail_unknown_metric(name, names());
  }

  /// All of a metric's values, oldest first.
  std::vector<double> series(std::string_view name) const {
    std::vector<double> values;
    for (const auto& record : state_.list) {
      if (record.name == name) values.push_back(record.value);
    }
    if (values.empty()) detail::fail_unknown_metric(name, names());
    return values;
  }

  /// The metrics' names, in the order of their first value.
  std::vector<std::string> names() const {
    std::vector<std::string> names;
    for (const auto& record : state_.list) {
      if (std::ranges::count(names, record.name) == 0) names.push_back(record.name);
    }
    return names;
  }

  /// Every value with its place in the run, oldest first.
  const std::vector<Record>& records() const { return state_.list; }

  /// The reason that a callback gave for stopping. It is empty where `fit` reached its limit.
  std::string stopped_by() const { return state_.stopped_by; }

  bool operator==(const History& other) const { return state_.list == other.state_.list; }

 private:
  friend detail::Access;
  detail::Records state_;
};

}}  // namespace torchloop::v1
