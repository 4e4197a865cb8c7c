#pragma once

#include <filesystem>
#include <span>
#include <string>
#include <torchloop/checkpoint/fit_journal.hpp>
#include <torchloop/io/checkpoint_file.hpp>
#include <vector>

namespace torchloop { inline namespace v1 { namespace detail {

// A folder keeps the last checkpoint of each fit. If each held the whole history, the folder would
// grow with the square of the fits. So an earlier one whose history is a large part of it gives
// that up, and gets it back from the list of fits in a later one.

inline bool lacks_history(const State& snapshot) { return snapshot.contains("history_left_out"); }

/// The first records of a trainer's history, as it was when the fit with this number ended.
inline State history_after(const std::vector<FitEntry>& entries, std::int64_t fit,
                           const std::string& trainer, std::size_t length) {
  Records history;
  const auto number = std::stoll(trainer);
  for (const auto& entry :
       std::span(entries).first(std::min(entries.size(), static_cast<std::size_t>(fit + 1)))) {
    if (entry.call.trainer == number) entry.add_to(history.list);
  }
  history.list.resize(std::min(history.list.size(), length));
  return history.saved();
}

inline std::int64_t checksum_of_history(const State& history) {
  std::uint32_t crc = 0;
  for (const auto& entry : history.tensors()) crc = crc32c(bytes_of(entry.second), crc);
  return crc;
}

/// `entries` are those of a later checkpoint of the run.
inline State with_history(State snapshot, const std::vector<FitEntry>& entries) {
  for (const auto& trainer : names_below(snapshot, "history_left_out")) {
    const auto note = snapshot.get<std::vector<std::int64_t>>("history_left_out/" + trainer);
    const auto history = history_after(entries, snapshot.get<std::int64_t>("fit"), trainer,
                                       static_cast<std::size_t>(note.at(0)));
    require(checksum_of_history(history) == note.at(1),
            "checkpoint: it is of an earlier fit, and has left its history to a later "
            "fit-N.safetensors of its run, which is "
            "not beside it. Put it back in its folder, or take its weights with load_weights");
    snapshot.set("trainer/" + trainer + "/history", history);
  }
  return snapshot;
}

/// Whether a key of a checkpoint grows with the run.
inline bool is_history(const std::string& key) {
  return key.starts_with("fits/") ||
         (key.starts_with("trainer/") && key.find("/history/") == key.find('/', 8));
}

/// From the header alone: whether the history is worth writing the file again.
inline bool is_much_history(const std::filesystem::path& path) {
  if (metadata_at_start(path, "fit").value_or("").empty() ||
      metadata_at_start(path, "needs").value_or("").find("history") != std::string::npos)
    return false;
  const auto bytes = open_bytes(path);
  std::uint64_t history = 0;
  try {
    for (const auto& stored : parse_safetensors(bytes).tensors) {
      if (is_history(stored.name)) history += bytes_needed(stored.shape, stored.dtype).value_or(0);
    }
  } catch (const Failure&) {
    return false;  // it is damaged
  }
  return history > std::max<std::uint64_t>(bytes.size / 8, 4096);
}

/// Writes the file again without what `entries` give back.
inline void leave_history_out(const std::filesystem::path& path,
                              const std::vector<FitEntry>& entries) {
  const auto whole = read_checkpoint_file(open_bytes(path), /*verifies=*/true);
  const auto fit = whole.get("fits/trainer").numel() - 1;
  State lean;
  for (const auto& trainer : names_below(whole, "trainer")) {
    const auto own = whole.get<State>("trainer/" + trainer + "/history");
    const auto length = own.get("value").numel(), checksum = checksum_of_history(own);
    if (checksum_of_history(
            history_after(entries, fit, trainer, static_cast<std::size_t>(length))) == checksum)
      lean.set("history_left_out/" + trainer, std::vector{length, checksum});
    else lean.set("trainer/" + trainer + "/history", own);
  }
  if (!lacks_history(lean)) return;
  lean.set("fit", fit);
  for (const auto& [key, tensor] : whole.tensors()) {
    if (!is_history(key)) lean.set(key, values_of(tensor));
  }
  write_checkpoint(path, lean).commit();
}

}}}  // namespace torchloop::v1::detail
