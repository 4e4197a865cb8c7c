#pragma once

#include <filesystem>
#include <string>
#include <torchloop/checkpoint/fit_journal.hpp>
#include <torchloop/io/files.hpp>
#include <torchloop/io/stored.hpp>

namespace torchloop { inline namespace v1 { namespace detail {

/// Small files beside a run's checkpoints, which say that a callback has stopped a fit.
///
/// The checkpoints cannot say so themselves. A program that ends after a stop, as after a time
/// limit, must go on with that fit when it runs again; one that was killed, or had begun its next
/// fit, must not.
class StopNotes {
 public:
  static constexpr std::string_view prefix = ".stop";
  /// From the fit's last save until the program ends in good order, or begins its next fit.
  static constexpr std::string_view pending = ".stopping";
  /// From the start of the next fit until that has a checkpoint, which then holds the stop.
  static constexpr std::string_view final = ".stopped";

  explicit StopNotes(std::filesystem::path folder) : folder_(std::move(folder)) {}

  /// `fit` is the entry's number. One that no callback stopped removes the note.
  void write(std::string_view name, std::size_t fit, const FitEntry& entry) const {
    if (entry.stopped_by.empty() || !std::filesystem::is_directory(folder_)) return remove(name);
    write_atomically(folder_ / name,
                     [&](const File& file) { file.write(heading(fit, entry) + entry.stopped_by); });
  }

  void remove(std::string_view name) const {
    if (std::filesystem::is_directory(folder_)) std::filesystem::remove(folder_ / name);
  }

  /// Why that fit was stopped at the entry's moment, or nothing.
  std::string reason(std::size_t fit, const FitEntry& entry) const {
    for (const auto name : {final, pending}) {
      if (!std::filesystem::is_regular_file(folder_ / name)) continue;
      const auto bytes = open_bytes(folder_ / name);
      const auto text = bytes.text(0, bytes.size), start = heading(fit, entry);
      if (text.starts_with(start)) return text.substr(start.size());
    }
    return {};
  }

 private:
  static std::string heading(std::size_t fit, const FitEntry& entry) {
    return std::to_string(fit) + ' ' + std::to_string(entry.totals.epochs) + ' ' +
           std::to_string(entry.totals.batches) + '\n';
  }

  std::filesystem::path folder_;
};

}}}  // namespace torchloop::v1::detail
