#pragma once

#include <algorithm>
#include <string>
#include <torchloop/distributed/collectives.hpp>
#include <torchloop/metrics/means.hpp>
#include <utility>
#include <vector>

// What the processes have reported, each for itself, as values over all. They call these together.

namespace torchloop { inline namespace v1 { namespace detail {

inline std::vector<std::pair<std::string, double>> values_over_group(
    const Means& own, const Collectives& collectives) {
  Means all = collectives.several() ? Means() : own;
  auto& total = Access::state(all);
  if (collectives.several()) {
    for (const auto& part : collectives.all_gather(Access::state(own).saved()))
      total.add_saved(part);
  }
  std::vector<std::pair<std::string, double>> values;
  for (auto& entry : total.entries) {
    auto& set = entry.set;
    if (!set || !collectives.several()) {
      values.emplace_back(entry.name, all[entry.name]);
      continue;
    }
    // A process that has had no samples lacks the metric's function. The last that has it computes.
    const auto* reported = Access::state(own).find(entry.name);
    set->method = reported != nullptr ? reported->set.value_or(SetSummary()).method : nullptr;
    const auto rank = static_cast<double>(collectives.rank());
    const double computing = collectives.largest(set->method ? rank : 0);
    double value = 0;
    collectives.on_all([&] { value = rank == computing ? set->value() : 0; });
    values.emplace_back(entry.name, collectives.all_reduce({value}).front());
  }
  return values;
}

/// Before a save. A run that resumes there may end the epoch before any step has run.
inline void note_values_of_sets(Means& own, const Collectives& collectives) {
  auto& entries = Access::state(own).entries;
  if (!collectives.any(
          std::ranges::any_of(entries, [](const auto& entry) { return entry.set.has_value(); })))
    return;
  try {
    for (const auto& [name, value] : values_over_group(own, collectives)) {
      for (auto& entry : entries) {
        if (auto& set = entry.set; set && entry.name == name) set->saved_value = value;
      }
    }
  } catch (const Failure&) {
    return;  // a part of an epoch may lack a class; the whole is judged at its end
  }
}

}}}  // namespace torchloop::v1::detail
