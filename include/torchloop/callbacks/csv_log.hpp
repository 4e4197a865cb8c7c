#pragma once

#include <filesystem>
#include <span>
#include <string>
#include <torchloop/train/callback.hpp>
#include <vector>

namespace torchloop { inline namespace v1 {

/// Keeps the history in a CSV file, from rank 0: `epoch`, `updates` and a column for each metric.
/// The file always mirrors this run's history, so a resumed run has each row once.
class CsvLog : public Callback {
 public:
  /// An earlier file at `path` is replaced when the first row is known.
  explicit CsvLog(std::filesystem::path path) : path_(std::move(path)) {}

  void on_fit_begin(Run& run) override;
  void on_validation_end(Run& run) override { write(run); }
  void on_epoch_end(Run& run) override { write(run); }
  void after_epoch(Run& run) override { write(run); }
  void on_record(Run& run) override { write(run); }
  void on_fit_end(Run& run) override { write(run); }
  void load(const State&) override { columns_.clear(); }

 private:
  static bool same_row(const Record& a, const Record& b);
  static std::string quoted(const std::string& text);
  /// Whether the file still mirrors the history up to its last row, as after an earlier fit.
  bool goes_on(const History& history) const;
  void write(const Run& run);
  std::string rows(std::span<const Record> records) const;

  std::filesystem::path path_;
  std::vector<std::string> columns_;
  /// The file's last row, which may still gain values: its first record, and its text.
  std::size_t last_row_ = 0;
  std::string last_text_;
  Record before_last_row_;
  std::uintmax_t bytes_ = 0;
};

}}  // namespace torchloop::v1

#if TORCHLOOP_DEFINITIONS

#include <array>
#include <charconv>
#include <torchloop/io/files.hpp>

namespace torchloop { inline namespace v1 {

TORCHLOOP_INLINE void CsvLog::on_fit_begin(Run& run) {
  if (run.runtime().rank() != 0) return;
  // So that a bad path fails now, and not after an epoch.
  detail::make_folder(std::filesystem::absolute(path_).parent_path());
  detail::File::to_append(path_);
  if (!goes_on(run.history())) {
    last_row_ = 0;
    columns_.clear();
  }
  write(run);
}

TORCHLOOP_INLINE bool CsvLog::goes_on(const History& history) const {
  const auto& records = history.records();
  return last_row_ > 0 && last_row_ <= records.size() &&
         records[last_row_ - 1] == before_last_row_ &&
         std::filesystem::file_size(path_) == bytes_ && history.names() == columns_;
}

TORCHLOOP_INLINE bool CsvLog::same_row(const Record& a, const Record& b) {
  return a.epoch == b.epoch && a.updates == b.updates;
}

TORCHLOOP_INLINE std::string CsvLog::quoted(const std::string& text) {
  if (text.find_first_of(",\"\r\n") == std::string::npos) return text;
  std::string result = "\"";
  for (const char letter : text) result.append(letter == '"' ? 2 : 1, letter);
  return result + '"';
}

TORCHLOOP_INLINE void CsvLog::write(const Run& run) {
  const std::span records = run.history().records();
  if (run.runtime().rank() != 0 || records.empty() || run.replayed()) return;
  const auto has_column = [&](const Record& record) {
    return std::ranges::count(columns_, record.name) > 0;
  };
  if (!columns_.empty() && last_row_ <= records.size() &&
      std::ranges::all_of(records.subspan(last_row_), has_column)) {
    const auto text = rows(records.subspan(last_row_));
    const auto kept = text.starts_with(last_text_) ? last_text_.size() : 0;
    if (kept == 0) {
      std::filesystem::resize_file(path_, std::filesystem::file_size(path_) - last_text_.size());
    }
    if (kept < text.size()) {
      detail::File::to_append(path_).write(std::string_view(text).substr(kept));
    }
  } else {
    columns_ = run.history().names();
    std::string header = "epoch,updates";
    for (const auto& name : columns_) header += ',' + quoted(name);
    detail::write_atomically(
        path_, [&](const detail::File& file) { file.write(header + '\n' + rows(records)); });
  }
  last_row_ = records.size() - 1;
  while (last_row_ > 0 && same_row(records[last_row_ - 1], records.back())) --last_row_;
  last_text_ = rows(records.subspan(last_row_));
  if (last_row_ > 0) before_last_row_ = records[last_row_ - 1];
  bytes_ = std::filesystem::file_size(path_);
}

TORCHLOOP_INLINE std::string CsvLog::rows(std::span<const Record> records) const {
  std::string text;
  while (!records.empty()) {
    std::size_t count = 1;
    while (count < records.size() && same_row(records.front(), records[count])) ++count;
    const auto row = records.first(count);
    text += std::to_string(row.front().epoch) + ',' + std::to_string(row.front().updates);
    for (const auto& name : columns_) {
      text += ',';
      const auto found = std::ranges::find(row, name, &Record::name);
      if (found == row.end()) continue;
      std::array<char, 32> digits{};
      text.append(digits.data(),
                  std::to_chars(digits.data(), digits.data() + digits.size(), found->value).ptr);
    }
    text += '\n';
    records = records.subspan(count);
  }
  return text;
}

}}  // namespace torchloop::v1

#endif
