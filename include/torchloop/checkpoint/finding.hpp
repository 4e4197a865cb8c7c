#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <torchloop/checkpoint/folder.hpp>
#include <torchloop/checkpoint/phases.hpp>
#include <torchloop/distributed/collectives.hpp>
#include <vector>

// Reads the checkpoint that a run resumes from. Rank 0 chooses it, and every process gets it.

namespace torchloop { inline namespace v1 { namespace detail {

/// `chosen` is what rank 0 read from `path`. Where that is empty, there is no checkpoint.
inline std::optional<State> read_on_all(const std::filesystem::path& path, State chosen,
                                        const Collectives& collectives) {
  const auto name = collectives.all_gather(path.string()).front();
  if (name.empty()) return std::nullopt;
  collectives.on_all([&] {
    if (collectives.rank() != 0) chosen = read_checkpoint(name);
  });
  return chosen;
}

/// The checkpoint at `place`, or the newest whole one in that folder. Newer ones that are damaged
/// get a warning and another name. If all are damaged, that is a failure.
inline std::optional<State> read_newest(const std::filesystem::path& place,
                                        const Collectives& collectives) {
  std::filesystem::path path;
  State snapshot;
  collectives.on_rank_zero([&] {
    if (std::filesystem::is_regular_file(place)) {
      snapshot = read_checkpoint(path = place);
      return;
    }
    std::vector<std::filesystem::path> damaged;
    std::vector<std::string> causes;
    for (const auto& entry : CheckpointFolder(place).checkpoints()) {
      try {
        snapshot = read_checkpoint(entry.path);
        path = entry.path;
        break;
      } catch (const Damaged& damage) {
        damaged.push_back(entry.path);
        causes.emplace_back(damage.what());
      }
    }
    require(damaged.empty() || !path.empty(), "Checkpointing: every checkpoint in ", place.string(),
            " is damaged:\n  ", c10::Join("\n  ", causes));
    if (const auto stray = path.empty() ? CheckpointFolder(place).stray_checkpoint() : "";
        !stray.empty()) {
      TORCH_WARN("resume: training starts afresh, since ", stray, " in ", place.string(),
                 " is not named checkpoint-NUMBER.safetensors");
    }
    for (std::size_t i = 0; i < damaged.size(); ++i) {
      TORCH_WARN(causes[i], "; resuming from ", path.filename().string());
      // Otherwise pruning would count it, and remove a whole one in its place.
      std::filesystem::rename(damaged[i], damaged[i].string() + ".damaged");
    }
  });
  return read_on_all(path, std::move(snapshot), collectives);
}

/// The last checkpoint that an earlier fit wrote to the folder `place`, if it is there and whole.
inline std::optional<State> read_last_of_fit(const std::filesystem::path& place, std::int64_t fit,
                                             const Collectives& collectives) {
  std::filesystem::path path;
  State snapshot;
  collectives.on_rank_zero([&] {
    if (!std::filesystem::is_directory(place)) return;
    const auto all = CheckpointFolder(place).checkpoints();
    const auto found = std::ranges::find(all, fit, &CheckpointFolder::Entry::fit);
    if (found == all.end()) return;
    try {
      snapshot = read_checkpoint(found->path);
      path = found->path;
    } catch (const Damaged& damage) {
      TORCH_WARN(damage.what());
    }
  });
  return read_on_all(path, std::move(snapshot), collectives);
}

/// What a program means by `path` between two fits. When it runs again, a later fit may already
/// have replaced its folder's best checkpoint.
inline std::filesystem::path as_it_was_then(const std::filesystem::path& path,
                                            const Phases& phases) {
  if (path.filename() != CheckpointFolder::best_name) return path;
  const auto found = phases.journals.find(
      std::filesystem::weakly_canonical(std::filesystem::absolute(path).parent_path()));
  if (found == phases.journals.end() || found->second.first_record) return path;
  const auto fits = std::ssize(found->second.ended);
  auto best =
      CheckpointFolder(path.parent_path().empty() ? "." : path.parent_path()).best_after(fits);
  if (std::filesystem::exists(best) && fit_of_checkpoint(best) >= fits) {
    TORCH_WARN("load: ", path.string(),
               " was written by a fit that comes later in this program, and what it held at this "
               "point is gone");
  }
  return best;
}

}}}  // namespace torchloop::v1::detail
