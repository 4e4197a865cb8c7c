#pragma once

#include <filesystem>
#include <map>
#include <random>
#include <set>
#include <string>
#include <torchloop/io/checkpoint_file.hpp>

namespace torchloop { inline namespace v1 { namespace detail {

/// The folder "NAME.TOKEN.parts" beside a checkpoint, with a file for each process's shard.
///
/// Each save has a new token, so it never touches the parts of the checkpoint that it replaces. The
/// checkpoint names its folder, and so finds it after being renamed.
class PartsFolder {
 public:
  static std::string new_token() {
    std::random_device random;
    return checksum_digits(random()) + checksum_digits(random());
  }

  /// For a checkpoint that is to be written, at its `real_path`.
  PartsFolder(const std::filesystem::path& checkpoint, const std::string& token)
      : path_(text_of(checkpoint.string(), '.', token, suffix)), token_(token) {}

  /// The one that a checkpoint names.
  PartsFolder(const std::filesystem::path& checkpoint, const State& saved)
      : path_(real_path(checkpoint).parent_path() /
              std::filesystem::path(saved.get<std::string>("parts/folder")).filename()),
        token_(saved.get<std::string>("parts/token")) {}

  void name_in(State& snapshot) const {
    snapshot.set("parts/folder", path_.filename().string());
    snapshot.set("parts/token", token_);
  }

  /// A part is there only once it is whole.
  bool has(std::int64_t rank) const { return std::filesystem::exists(file_of(rank)); }

  /// Once all have been written. It lists the folder, since NFS may remember a name as missing.
  void require_all(std::int64_t ranks) const {
    const std::set<std::filesystem::path> found(std::filesystem::directory_iterator(path_), {});
    for (std::int64_t rank = 0; rank < ranks; ++rank) {
      require(found.contains(file_of(rank)), "save: rank 0 does not see the part that rank ", rank,
              " has written, ", file_of(rank).string(),
              ". With shard_optimizers, all processes must share one file system");
    }
  }

  void write(std::int64_t rank, State shard) const {
    shard.set("part", label_of(rank));
    write_checkpoint(file_of(rank), shard).commit();
    File::to_read(path_.parent_path()).sync();
  }

  /// Its tensors are unread, and keep no file open: there may be more parts than a process can
  /// open.
  State read(std::int64_t rank, bool verifies) const {
    const auto path = file_of(rank);
    if (!has(rank)) throw Damaged(text_of("checkpoint: its part ", path.string(), " is missing"));
    auto bytes = open_bytes(path);
    bytes.read = [path](std::uint64_t offset, void* into, std::size_t count) {
      File::to_read(path).read_at(offset, into, count);
    };
    auto shard = read_checkpoint_file(bytes, verifies);
    if (!shard.contains("part") || shard.get<std::string>("part") != label_of(rank))
      throw Damaged(
          text_of("checkpoint: its part ", path.string(), " is of another process or save"));
    return shard;
  }

  /// Whether a file is there that has parts, or that may have had them.
  static bool are_named_by(const std::filesystem::path& file) try {
    return std::filesystem::exists(file) && metadata_at_start(file, "parts") != "";
  } catch (const Failure&) {
    return true;
  }

  static bool is_such_a_name(const std::string& name) { return name.ends_with(suffix); }

  /// Removes the parts in `folder` that no file there names, if `is_ours` accepts the name of the
  /// checkpoint that they were written for. Those of other names may be of a save under way.
  static void remove_unused(const std::filesystem::path& folder,
                            const std::function<bool(const std::string&)>& is_ours) {
    std::map<std::string, std::filesystem::path> unused;
    std::error_code error;
    const auto names = names_in(folder, error);
    if (error) return;
    for (const auto& name : names) {
      if (!is_such_a_name(name)) continue;
      const auto stem = std::filesystem::path(name).stem();
      if (stem.has_extension() && is_ours(stem.stem().string()))
        unused[stem.extension().string().substr(1)] = folder / name;
    }
    for (const auto& name : names) {
      if (unused.empty()) return;
      try {
        if (std::filesystem::is_regular_file(folder / name))
          unused.erase(metadata_at_start(folder / name, "parts").value_or(""));
      } catch (const Failure&) {
        if (name.ends_with(".safetensors")) return;  // it may need any of them
      }
    }
    for (const auto& [token, path] : unused) {
      if (token.size() == 2 * no_checksum.size()) std::filesystem::remove_all(path, error);
    }
  }

  static std::filesystem::path real_path(const std::filesystem::path& path) {
    return std::filesystem::weakly_canonical(std::filesystem::absolute(path));
  }

 private:
  static constexpr std::string_view suffix = ".parts";

  std::filesystem::path file_of(std::int64_t rank) const {
    return path_ / text_of(rank, ".safetensors");
  }
  std::string label_of(std::int64_t rank) const { return text_of(token_, '/', rank); }

  std::filesystem::path path_;
  std::string token_;
};

}}}  // namespace torchloop::v1::detail
