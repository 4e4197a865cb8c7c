#pragma once

#include <algorithm>
#include <charconv>
#include <cstdint>
#include <filesystem>
#include <limits>
#include <optional>
#include <set>
#include <string>
#include <torchloop/checkpoint/earlier_history.hpp>
#include <torchloop/checkpoint/parts.hpp>
#include <torchloop/checkpoint/stop_notes.hpp>
#include <tuple>
#include <vector>

namespace torchloop { inline namespace v1 { namespace detail {

/// A run's folder of checkpoints. One process of a group uses it.
///
/// Checkpoints are in the order of the fits that wrote them, and then of their updates. The last
/// one of an earlier fit outlives its name: it becomes fit-N.safetensors, so that a program which
/// runs again finds the end of each fit.
class CheckpointFolder {
 public:
  static constexpr std::string_view best_name = "best.safetensors";

  struct Entry {
    std::int64_t fit, updates;
    std::filesystem::path path;
  };

  explicit CheckpointFolder(std::filesystem::path path) : path_(std::move(path)) {}

  /// Creates the folder, and keeps other runs out for as long as the result lives.
  [[nodiscard]] File lock() const {
    make_folder(path_);
    auto lock = File::to_append(path_ / ".lock");
    const auto outcome = lock.try_lock();
    require(outcome != Lock::held_by_another, "Checkpointing: another run is using ",
            path_.string());
    if (outcome == Lock::unsupported) {
      TORCH_WARN("Checkpointing: the file system of ", path_.string(),
                 " has no locks, so nothing keeps a second run out of that folder");
    }
    // A run that was killed may have left what it was writing.
    for (const auto& name : names()) {
      const bool ours = name.starts_with(regular_prefix) || name.starts_with(best_name) ||
                        name.starts_with(StopNotes::prefix);
      if (ours && name.ends_with(partial_suffix)) std::filesystem::remove(path_ / name);
    }
    remove_unused_parts();
    return lock;
  }

  /// Newest first. The best one counts only where there is no other. One whose start is damaged may
  /// be of any fit, so it comes first, and is reported when the run resumes.
  std::vector<Entry> checkpoints() const { return checkpoints_among(names()); }

  std::filesystem::path path_for(std::int64_t updates) const {
    auto digits = std::to_string(updates);
    digits.insert(0, 8 - std::min<std::size_t>(digits.size(), 8), '0');
    return path_ / text_of(regular_prefix, digits, suffix);
  }

  /// Before `fit` writes to `path`, which an earlier fit may have ended with.
  void make_room(const std::filesystem::path& path, std::int64_t fit) const {
    if (!std::filesystem::exists(path)) return;
    std::set<std::int64_t> fits{fit, last};
    for (const auto& entry : checkpoints()) {
      if (fits.insert(entry.fit).second && entry.path == path) keep_as_end(entry);
    }
  }

  /// After `written`: removes all but the `newest`, and the last one of so many `earlier_fits`.
  void prune(const std::filesystem::path& written, std::int64_t newest,
             std::int64_t earlier_fits) const {
    StopNotes(path_).remove(StopNotes::final);
    auto listed = names();
    if (earlier_fits >= std::ssize(listed)) drop_settled_ends(listed);
    std::set<std::int64_t> fits{fit_of_checkpoint(written).value_or(last), last};
    std::vector<std::int64_t> ends;
    for (const auto& entry : checkpoints_among(listed)) {
      const bool has_later_end = entry.updates != last && entry.fit != last &&
                                 std::filesystem::exists(numbered(end_prefix, entry.fit + 1));
      const bool is_kept_end =
          !has_later_end && fits.insert(entry.fit).second && --earlier_fits >= 0;
      if ((entry.updates != last && --newest >= 0) || entry.path == written) continue;
      if (is_kept_end) ends.push_back(entry.fit + 1);
      if (!is_kept_end) std::filesystem::remove(entry.path);
      else if (entry.updates != last) keep_as_end(entry);
    }
    store_history_once(ends);
    if (std::ranges::any_of(listed, PartsFolder::is_such_a_name)) remove_unused_parts();
  }

  /// The last checkpoint of a fit, or nothing.
  std::filesystem::path end_of(std::int64_t fit) const {
    if (auto kept = numbered(end_prefix, fit + 1); std::filesystem::exists(kept)) return kept;
    const auto all = checkpoints();
    const auto found = std::ranges::find(all, fit, &Entry::fit);
    return found == all.end() ? "" : found->path;
  }

  /// The fits that the newest fit-N.safetensors lists. It always has its history.
  std::vector<FitEntry> fits_in_newest_end() const {
    const auto all = checkpoints();
    const auto found = std::ranges::find(all, last, &Entry::updates);
    return found == all.end() ? std::vector<FitEntry>() : fits_in(found->path);
  }

  /// Before the best one changes, when so many `fits` have ended: keeps the one that they left.
  void keep_earlier_best(std::int64_t fits, std::int64_t earlier_fits) const {
    const auto best = path_ / best_name;
    if (earlier_fits == 0 || !std::filesystem::exists(best) || fit_of_checkpoint(best) >= fits)
      return;
    const auto kept = numbered(earlier_best_prefix, fits);
    if (std::filesystem::exists(kept)) return;
    std::error_code no_links;
    std::filesystem::create_hard_link(best, kept, no_links);
    if (no_links) {
      const auto copy = path_ / text_of(best_name, partial_suffix);
      std::filesystem::copy_file(best, copy, std::filesystem::copy_options::overwrite_existing);
      File::to_append(copy).sync();
      std::filesystem::rename(copy, kept);
    }
    if (earlier_fits >= fits) return;
    for (const auto& name : names()) {
      if (number_in(name, earlier_best_prefix).value_or(last) <= fits - earlier_fits)
        std::filesystem::remove(path_ / name);
    }
  }

  /// The file that has what was the best one when so many `fits` had ended.
  std::filesystem::path best_after(std::int64_t fits) const {
    if (auto kept = numbered(earlier_best_prefix, fits); std::filesystem::exists(kept)) return kept;
    auto first = last;
    for (const auto& name : names()) {
      if (const auto number = number_in(name, earlier_best_prefix); number >= fits)
        first = std::min(first, number.value_or(last));
    }
    return first == last ? path_ / best_name : numbered(earlier_best_prefix, first);
  }

  bool has_provisional_best() const { return std::filesystem::exists(path_ / aside_name); }

  /// A checkpoint that is not found by its name, or nothing.
  std::string stray_checkpoint() const {
    if (!checkpoints().empty()) return {};
    for (const auto& name : names()) {
      if (name.ends_with(suffix) && std::filesystem::is_regular_file(path_ / name) &&
          fit_of_checkpoint(path_ / name))
        return name;
    }
    return {};
  }

  /// Before a provisional value's checkpoint becomes the best one.
  void set_best_aside() const {
    if (std::filesystem::exists(path_ / best_name) &&
        !std::filesystem::exists(path_ / aside_name)) {
      std::filesystem::rename(path_ / best_name, path_ / aside_name);
    }
  }

  /// Once training has gone on, and that provisional value is gone from the history.
  void take_best_back() const {
    if (std::filesystem::exists(path_ / aside_name)) {
      std::filesystem::rename(path_ / aside_name, path_ / best_name);
    }
  }

 private:
  static constexpr std::string_view regular_prefix = "checkpoint-";
  static constexpr std::string_view end_prefix = "fit-";
  static constexpr std::string_view earlier_best_prefix = "best-after-fit-";
  static constexpr std::string_view suffix = ".safetensors";
  static constexpr std::string_view aside_name = "best-before-last.safetensors";

  static constexpr auto last = std::numeric_limits<std::int64_t>::max();

  static std::optional<std::int64_t> number_in(const std::string& name, std::string_view prefix) {
    if (!name.starts_with(prefix)) return std::nullopt;
    std::int64_t number = 0;
    const auto [end, error] =
        std::from_chars(name.data() + prefix.size(), name.data() + name.size(), number);
    return error == std::errc() && end == suffix ? std::optional(number) : std::nullopt;
  }

  std::filesystem::path numbered(std::string_view prefix, std::int64_t number) const {
    return path_ / text_of(prefix, number, suffix);
  }

  std::vector<Entry> checkpoints_among(const std::vector<std::string>& names) const {
    std::vector<Entry> found;
    const auto add = [&](std::string_view name, std::int64_t updates) {
      found.push_back({fit_of_checkpoint(path_ / name).value_or(last), updates, path_ / name});
    };
    for (const auto& name : names) {
      if (const auto updates = number_in(name, regular_prefix)) add(name, *updates);
      else if (const auto number = number_in(name, end_prefix))
        found.push_back({*number - 1, last, path_ / name});
    }
    if (found.empty() && std::filesystem::exists(path_ / best_name)) add(best_name, 0);
    std::ranges::sort(found, std::greater(), [](const Entry& entry) {
      return std::tie(entry.fit, entry.updates, entry.path);
    });
    return found;
  }

  /// Where all ends are kept, nothing is left to do to the old ones, which may be thousands.
  static void drop_settled_ends(std::vector<std::string>& names) {
    constexpr std::int64_t recent = 16;
    std::int64_t newest = 0;
    for (const auto& name : names)
      newest = std::max(newest, number_in(name, end_prefix).value_or(0));
    std::erase_if(names, [&](const std::string& name) {
      return number_in(name, end_prefix).value_or(last) < newest - recent;
    });
  }

  static std::vector<FitEntry> fits_in(const std::filesystem::path& file) {
    const auto snapshot = read_checkpoint_file(open_bytes(file), /*verifies=*/true);
    return snapshot.contains("fits") ? loaded_fits(snapshot) : std::vector<FitEntry>();
  }

  /// `ends` are the N of each fit-N.safetensors, newest first. That one stays whole.
  void store_history_once(const std::vector<std::int64_t>& ends) const try {
    for (std::size_t i = 1; i < ends.size() && is_much_history(numbered(end_prefix, ends[i]));
         ++i) {
      const auto entries = fits_in(numbered(end_prefix, ends.front()));
      for (const auto& file :
           {numbered(earlier_best_prefix, ends[i]), numbered(end_prefix, ends[i])}) {
        if (std::filesystem::exists(file) && is_much_history(file))
          leave_history_out(file, entries);
      }
      if (is_much_history(numbered(end_prefix, ends[i])))
        return;  // nor will the older ones give it up
    }
  } catch (const Damaged&) {
    return;  // a run that needs the file reports it
  }

  void remove_unused_parts() const {
    PartsFolder::remove_unused(path_, [](const std::string& name) {
      return name == best_name || number_in(name, regular_prefix);
    });
  }

  void keep_as_end(const Entry& entry) const {
    std::filesystem::rename(entry.path, numbered(end_prefix, entry.fit + 1));
  }

  std::vector<std::string> names() const {
    std::error_code error;
    auto names = names_in(path_, error);
    require(!error || error == std::errc::no_such_file_or_directory, "cannot read the folder ",
            path_.string(), ": ", error.message());
    return names;
  }

  std::filesystem::path path_;
};

}}}  // namespace torchloop::v1::detail
