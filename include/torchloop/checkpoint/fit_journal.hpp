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
    std::int64_t trainer = 0, epochs = -1, updates = -1, more_epochs = -1, more_updates = -1;
    bool is_relative() const { return more_epochs >= 0 || more_updates >= 0; }
    bool operator==(const Call&) const = default;
  };
  struct Totals {
    std::int64_t epochs = 0, batches = 0, updates = 0, samples = 0;
    bool operator==(const Totals&) const = default;
  };

  /// Turns a trainer's history from before this fit into that after it.
  void add_to(std::vector<Record>& history) const {
    history.resize(std::min(history.size(), static_cast<std::size_t>(first_record)));
    history.insert(history.end(), records.begin(), records.end());
  }

  Call call{};
  Totals totals{};
  /// The totals that its limits came to, with -1 for none.
  std::int64_t last_epoch = -1, last_update = -1;
  /// 1 where its end is known to have been saved, to be kept.
  std::int64_t was_saved = 0;
  std::string stopped_by{};
  /// The length of the history before it, and the records that it added.
  std::int64_t first_record = 0;
  std::vector<Record> records{};
};

/// Options and data by their names, as text.
using Choices = std::map<std::string, std::string>;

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
  /// Whether the program has said that it can do without such checkpoints.
  bool skips_lost_fits = false;
  /// What the program had set when the current fit was first called, and a checksum of the options
  /// of the calls before that.
  Choices choices{};
  std::uint32_t earlier_calls = 0;
};

/// The numbers of an entry, with their keys in a checkpoint.
template <class Entry>
auto numbers_of(Entry& entry) {
  return std::array{std::pair{"trainer", &entry.call.trainer},
                    std::pair{"epoch_limit", &entry.call.epochs},
                    std::pair{"update_limit", &entry.call.updates},
                    std::pair{"more_epochs", &entry.call.more_epochs},
                    std::pair{"more_updates", &entry.call.more_updates},
                    std::pair{"last_epoch", &entry.last_epoch},
                    std::pair{"last_update", &entry.last_update},
                    std::pair{"was_saved", &entry.was_saved},
                    std::pair{"epochs", &entry.totals.epochs},
                    std::pair{"batches", &entry.totals.batches},
                    std::pair{"updates", &entry.totals.updates},
                    std::pair{"samples", &entry.totals.samples},
                    std::pair{"first_record", &entry.first_record}};
}

/// In columns, since a program may call `fit` thousands of times. The records that also stand in
/// `history`, which is that of the `current` fit's trainer, are only counted.
inline State saved_fits(const std::vector<FitEntry>& ended, const FitEntry& current,
                        const std::vector<Record>& history) {
  State state;
  const auto keys = numbers_of(current);
  std::array<std::vector<std::int64_t>, std::tuple_size_v<decltype(keys)>> columns;
  std::vector<std::int64_t> in_history, others, provisional;
  Records rest;
  for (std::size_t row = 0; row <= ended.size(); ++row) {
    const auto& entry = row < ended.size() ? ended[row] : current;
    const auto numbers = numbers_of(entry);
    for (std::size_t i = 0; i < numbers.size(); ++i) columns[i].push_back(*numbers[i].second);
    const auto first_other =
        std::mismatch(
            entry.records.begin(), entry.records.end(),
            history.begin() + std::min(entry.first_record, std::ssize(history)), history.end(),
            [](const Record& own, const Record& other) { return !own.provisional && own == other; })
            .first;
    in_history.push_back(first_other - entry.records.begin());
    others.push_back(entry.records.end() - first_other);
    provisional.push_back(
        std::ranges::count(first_other, entry.records.end(), true, &Record::provisional));
    for (auto record = first_other; record != entry.records.end(); ++record)
      rest.list.emplace_back(*record).provisional = false;
    if (!entry.stopped_by.empty()) state.set("stopped_by/" + std::to_string(row), entry.stopped_by);
  }
  for (std::size_t i = 0; i < keys.size(); ++i) state.set(keys[i].first, columns[i]);
  state.set("records_in_history", in_history);
  state.set("records", others);
  state.set("provisional_records", provisional);
  state.set("history", rest.saved());
  return state;
}

/// Adds the columns that came with format 3.
inline State fits_from_format_2(State fits) {
  const auto by_default = fits.get("default_epochs"), none = at::full_like(by_default, -1);
  fits.set("more_epochs", none.masked_fill(by_default >= 0, 1));
  fits.set("more_updates", none);
  fits.set("last_epoch", at::maximum(by_default, fits.get("epoch_limit")));
  fits.set("last_update", fits.get("update_limit"));
  fits.set("was_saved", at::zeros_like(none));  // it kept only the latest four
  fits.set("records_in_history", at::zeros_like(none));
  return fits;
}

/// The entries in a checkpoint.
inline std::vector<FitEntry> loaded_fits(const State& snapshot) {
  auto state = snapshot.get<State>("fits");
  if (state.contains("default_epochs")) state = fits_from_format_2(state);
  std::map<std::string_view, std::vector<std::int64_t>> columns;
  const auto cell = [&](const char* key, std::size_t row) {
    auto& column = columns[key];
    if (column.empty()) column = state.get<std::vector<std::int64_t>>(key);
    return column.at(row);
  };
  std::vector<FitEntry> entries(state.get<std::vector<std::int64_t>>("trainer").size());
  require(!entries.empty(), "checkpoint: its list of fits is empty");
  const auto history =
      Records::loaded(
          snapshot.get<State>(text_of("trainer/", cell("trainer", entries.size() - 1), "/history")))
          .list;
  const auto rest = Records::loaded(state.get<State>("history")).list;
  for (std::size_t i = 0, next_record = 0; i < entries.size(); ++i) {
    auto& entry = entries[i];
    for (const auto& [key, number] : numbers_of(entry)) *number = cell(key, i);
    for (std::int64_t n = 0, count = cell("records_in_history", i); n < count; ++n)
      entry.records.push_back(history.at(static_cast<std::size_t>(entry.first_record + n)));
    // The provisional records are the last ones.
    for (auto left = cell("records", i); left > 0; --left) {
      entry.records.emplace_back(rest.at(next_record++)).provisional =
          left <= cell("provisional_records", i);
    }
    const auto key = "stopped_by/" + std::to_string(i);
    if (state.contains(key)) entry.stopped_by = state.get<std::string>(key);
  }
  return entries;
}

}}}  // namespace torchloop::v1::detail
