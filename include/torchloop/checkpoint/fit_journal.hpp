#pragma once

#include <array>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <torchloop/data/identity.hpp>
#include <torchloop/metrics/history.hpp>
#include <vector>

namespace torchloop { inline namespace v1 { namespace detail {

/// One call of `fit`: what it was asked for, and how far the trainer had come when it ended.
struct FitEntry {
  /// The trainer's number in its runtime, and the limits as they were given, with -1 for none.
  struct Call {
    std::int64_t trainer = 0, epochs = -1, updates = -1;
    bool operator==(const Call&) const = default;
  };
  struct Totals {
    std::int64_t epochs = 0, batches = 0, updates = 0, samples = 0;
    bool operator==(const Totals&) const = default;
  };

  Call call{};
  Totals totals{};
  /// The limit on epochs that a call with no limits was given.
  std::int64_t default_epochs = -1;
  std::string stopped_by{};
  /// The length of the history before it, and the records that it added.
  std::int64_t first_record = 0;
  std::vector<Record> records{};
};

/// The fits of a program that resume from one place, in the order of their calls.
///
/// A checkpoint holds the entries of the fits that had ended, and last that of the fit which wrote
/// it. When the program runs again, these tell which of its calls is that fit.
struct FitJournal {
  std::filesystem::path path{};
  std::vector<FitEntry> ended{};
  /// The length of the history when the current fit was first called.
  std::optional<std::int64_t> first_record{};
  /// What the last fit trained on.
  DataIdentity last_data{};

  /// The entries of the newest checkpoint at `ahead_path`, until the program has caught up with it.
  std::vector<FitEntry> ahead{};
  std::filesystem::path ahead_path{};
  /// Whether the last fit was passed over, with no checkpoint of its end to restore.
  bool passed_over = false;
};

/// The numbers of an entry, with their keys in a checkpoint.
template <class Entry>
auto numbers_of(Entry& entry) {
  return std::array{std::pair{"trainer", &entry.call.trainer},
                    std::pair{"epoch_limit", &entry.call.epochs},
                    std::pair{"update_limit", &entry.call.updates},
                    std::pair{"default_epochs", &entry.default_epochs},
                    std::pair{"epochs", &entry.totals.epochs},
                    std::pair{"batches", &entry.totals.batches},
                    std::pair{"updates", &entry.totals.updates},
                    std::pair{"samples", &entry.totals.samples},
                    std::pair{"first_record", &entry.first_record}};
}

/// In columns, since a program may call `fit` thousands of times.
inline State saved_fits(const std::vector<FitEntry>& entries) {
  State state;
  std::map<std::string, std::vector<std::int64_t>> columns;
  Records all;
  for (std::size_t i = 0; i < entries.size(); ++i) {
    const auto& entry = entries[i];
    for (const auto& [key, number] : numbers_of(entry)) columns[key].push_back(*number);
    columns["records"].push_back(std::ssize(entry.records));
    columns["provisional_records"].push_back(
        std::ranges::count(entry.records, true, &Record::provisional));
    for (const auto& record : entry.records) all.list.emplace_back(record).provisional = false;
    if (!entry.stopped_by.empty()) state.set("stopped_by/" + std::to_string(i), entry.stopped_by);
  }
  for (const auto& [key, column] : columns) state.set(key, column);
  state.set("history", all.saved());
  return state;
}

inline std::vector<FitEntry> loaded_fits(const State& state) {
  std::map<std::string, std::vector<std::int64_t>> columns;
  const auto cell = [&](const std::string& key, std::size_t row) {
    if (!columns.contains(key)) columns[key] = state.get<std::vector<std::int64_t>>(key);
    return columns[key].at(row);
  };
  const auto all = Records::loaded(state.get<State>("history")).list;
  std::vector<FitEntry> entries(state.get<std::vector<std::int64_t>>("trainer").size());
  require(!entries.empty(), "checkpoint: its list of fits is empty");
  for (std::size_t i = 0, next_record = 0; i < entries.size(); ++i) {
    auto& entry = entries[i];
    for (const auto& [key, number] : numbers_of(entry)) *number = cell(key, i);
    // The provisional records are the last ones.
    for (auto left = cell("records", i); left > 0; --left) {
      entry.records.emplace_back(all.at(next_record++)).provisional =
          left <= cell("provisional_records", i);
    }
    const auto key = "stopped_by/" + std::to_string(i);
    if (state.contains(key)) entry.stopped_by = state.get<std::string>(key);
  }
  return entries;
}

}}}  // namespace torchloop::v1::detail
