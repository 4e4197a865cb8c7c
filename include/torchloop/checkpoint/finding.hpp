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

/// A checkpoint with all its parts. All processes call this, and if it is damaged, all throw that.
/// Each part's checksum is checked by one of them.
inline State read_checkpoint(const std::filesystem::path& path, const Collectives& collectives,
                             bool with_parts = true) {
  State snapshot;
  std::string damage;
  collectives.on_all([&] {
    try {
      const auto bytes = open_bytes(path);
      refuse_look_alike(bytes);
      snapshot = read_checkpoint_file(bytes, /*verifies=*/true);
      if (!with_parts || !snapshot.contains("parts")) return;
      const PartsFolder parts(path, snapshot);
      for (std::int64_t rank = 0; rank < snapshot.get<std::int64_t>("ranks"); ++rank) {
        const auto shard =
            parts.read(rank, /*verifies=*/rank % collectives.size() == collectives.rank());
        snapshot.set("shard", shard.get<State>("shard"));
      }
    } catch (const Damaged& found) {
      damage = found.what();
    }
  });
  for (const auto& any : collectives.all_gather(damage)) {
    if (!any.empty()) throw Damaged(any);
  }
  return snapshot;
}

/// The path that rank 0 chooses, on every process.
inline std::filesystem::path chosen_path(const Collectives& collectives,
                                         const std::function<std::filesystem::path()>& choose) {
  std::string path;
  collectives.on_rank_zero([&] { path = choose().string(); });
  return collectives.all_gather(path).front();
}

/// The checkpoint at `place`, or the newest whole one in that folder. Newer ones that are damaged
/// get a warning and another name. If all are damaged, that is a failure.
inline std::optional<State> read_newest(const std::filesystem::path& place,
                                        const Collectives& collectives) {
  if (!chosen_path(collectives, [&] {
         return std::filesystem::is_regular_file(place) ? place : "";
       }).empty())
    return read_checkpoint(place, collectives);
  std::vector<CheckpointFolder::Entry> all;
  collectives.on_rank_zero([&] { all = CheckpointFolder(place).checkpoints(); });
  std::vector<std::string> causes;
  std::optional<State> snapshot;
  while (!snapshot) {
    const auto path = chosen_path(
        collectives, [&] { return causes.size() < all.size() ? all[causes.size()].path : ""; });
    if (path.empty()) break;
    try {
      snapshot = read_checkpoint(path, collectives);
    } catch (const Damaged& damage) {
      causes.emplace_back(damage.what());
    }
  }
  require(causes.empty() || snapshot, "Checkpointing: every checkpoint in ", place.string(),
          " is damaged:\n  ", c10::Join("\n  ", causes));
  require(!snapshot || !lacks_history(*snapshot), "Checkpointing: the newest checkpoints in ",
          place.string(),
          " are gone or damaged, and those of the earlier fits do not hold the run's history. "
          "Start a new run from the weights of one, with load_weights");
  collectives.on_rank_zero([&] {
    for (std::size_t i = 0; i < causes.size(); ++i) {
      TORCH_WARN(causes[i], "; resuming from ", all[causes.size()].path.filename().string());
      // Otherwise pruning would count it, and remove a whole one in its place.
      std::filesystem::rename(all[i].path, all[i].path.string() + ".damaged");
    }
  });
  return snapshot;
}

/// The last checkpoint that an earlier fit wrote to the folder `place`, if it is there and whole.
inline std::optional<State> read_last_of_fit(const std::filesystem::path& place, std::int64_t fit,
                                             const Collectives& collectives) {
  const auto path = chosen_path(collectives, [&]() -> std::filesystem::path {
    if (!std::filesystem::is_directory(place)) return {};
    return CheckpointFolder(place).end_of(fit);
  });
  if (path.empty()) return std::nullopt;
  try {
    return read_checkpoint(path, collectives);
  } catch (const Damaged& damage) {
    if (collectives.rank() == 0) {
      TORCH_WARN(damage.what(), "; the fit that wrote it has no other last checkpoint");
    }
    return std::nullopt;
  }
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
  const auto& journal = found->second;
  const bool may_be_gone =
      journal.skips_lost_fits || (fits > 0 && journal.ended.back().was_saved == 0);
  require(may_be_gone || !std::filesystem::exists(best) || fit_of_checkpoint(best) < fits,
          "load: ", path.string(),
          " was written by a fit that comes later in this program, and what it held at this point "
          "is gone. "
          "If the program can do without it, give Checkpointing a .keep_fits");
  return best;
}

}}}  // namespace torchloop::v1::detail
