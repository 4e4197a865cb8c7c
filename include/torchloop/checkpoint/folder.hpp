#pragma once

#include <charconv>
#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <torchloop/checkpoint/file.hpp>
#include <vector>

namespace torchloop { inline namespace v1 { namespace detail {

/// A run's folder of checkpoints. One process of a group uses it.
class CheckpointFolder {
 public:
  explicit CheckpointFolder(std::filesystem::path path) : path_(std::move(path)) {}

  /// Creates the folder, and keeps other runs out for as long as the result lives.
  [[nodiscard]] File lock() const {
    make_folder(path_);
    auto lock = File::to_append(path_ / ".lock");
    require(lock.try_lock(), "Checkpointing: another run is using ", path_.string());
    // A run that was killed may have left what it was writing.
    for (const auto& name : names()) {
      const bool ours = name.starts_with(prefix) || name.starts_with(best_name);
      if (ours && name.ends_with(partial_suffix)) std::filesystem::remove(path_ / name);
    }
    return lock;
  }

  static std::string name_at(std::int64_t updates) {
    auto digits = std::to_string(updates);
    digits.insert(0, 8 - std::min<std::size_t>(digits.size(), 8), '0');
    return c10::str(prefix, digits, suffix);
  }

  /// Newest first. The best one counts only where there is no other.
  std::vector<std::filesystem::path> checkpoints() const {
    std::multimap<std::int64_t, std::filesystem::path, std::greater<>> numbered;
    for (const auto& name : names()) {
      if (!name.starts_with(prefix)) continue;
      std::int64_t updates = 0;
      const auto [end, error] =
          std::from_chars(name.data() + prefix.size(), name.data() + name.size(), updates);
      if (error == std::errc() && end == suffix) numbered.emplace(updates, path_ / name);
    }
    std::vector<std::filesystem::path> paths;
    paths.reserve(numbered.size());
    for (const auto& entry : numbered) paths.push_back(entry.second);
    if (paths.empty() && std::filesystem::exists(path_ / best_name)) {
      paths.push_back(path_ / best_name);
    }
    return paths;
  }

  struct Found {
    std::filesystem::path path;
    State state;
    std::vector<std::pair<std::filesystem::path, std::string>> damaged;
  };

  /// The newest checkpoint that is whole. Its path is empty where there are none at all.
  Found newest_whole() const {
    Found found;
    std::string causes;
    for (const auto& path : checkpoints()) {
      try {
        found.state = read_checkpoint(path);
        found.path = path;
        return found;
      } catch (const Damaged& damage) {
        found.damaged.emplace_back(path, damage.what());
        causes += c10::str("\n  ", damage.what());
      }
    }
    require(causes.empty(), "Checkpointing: every checkpoint in ", path_.string(),
            " is damaged:", causes);
    return found;
  }

  /// Removes all but the `count` newest, and never the one just `written`.
  void keep(std::int64_t count, const std::filesystem::path& written) const {
    for (const auto& path : checkpoints()) {
      if (--count < 0 && path != written) std::filesystem::remove(path);
    }
  }

  static constexpr std::string_view best_name = "best.safetensors";

 private:
  static constexpr std::string_view prefix = "checkpoint-";
  static constexpr std::string_view suffix = ".safetensors";

  std::vector<std::string> names() const {
    std::vector<std::string> names;
    for (const auto& entry : std::filesystem::directory_iterator(path_)) {
      names.push_back(entry.path().filename().string());
    }
    return names;
  }

  std::filesystem::path path_;
};

}}}  // namespace torchloop::v1::detail
