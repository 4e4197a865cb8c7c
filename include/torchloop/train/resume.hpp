#pragma once

#include <filesystem>
#include <torchloop/checkpoint/folder.hpp>
#include <torchloop/runtime/saving.hpp>
#include <torchloop/train/trainer_state.hpp>

namespace torchloop { inline namespace v1 { namespace detail {

/// Restores the newest whole checkpoint in a folder. Returns whether there was one.
inline bool resume(TrainerState& trainer, const std::filesystem::path& folder) {
  const auto& collectives = trainer.collectives();
  CheckpointFolder::Found found;
  collectives.on_rank_zero([&] { found = CheckpointFolder(folder).newest_whole(); });
  const auto name = collectives.all_gather(found.path.filename().string()).front();
  if (name.empty()) return false;
  collectives.on_all([&] {
    if (collectives.rank() != 0) found.state = read_checkpoint(folder / name);
  });
  restore_runtime(trainer.runtime_state(), found.state, Take::everything);
  trainer.fit.restored = true;
  for (const auto& [path, cause] : found.damaged) {
    TORCH_WARN(cause, "; resuming from ", name);
    // Out of the way, or `keep` would count it and remove a whole one.
    std::filesystem::rename(path, path.string() + ".damaged");
  }
  return true;
}

}}}  // namespace torchloop::v1::detail
