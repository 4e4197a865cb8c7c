#pragma once

#include <bit>
#include <charconv>
#include <chrono>
#include <cstdint>
#include <cstring>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <torchloop/core/platform.hpp>

namespace torchloop { inline namespace v1 { namespace detail {

static_assert(std::endian::native == std::endian::little, "the file formats are little-endian");

inline constexpr std::string_view partial_suffix = ".partial";

template <class T>
std::string little_endian(T value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

/// A file, or memory that stands in for one.
struct Bytes {
  std::string name;
  std::uint64_t size = 0;
  std::function<void(std::uint64_t offset, void* into, std::size_t count)> read;
  /// All of it, where it is mapped.
  std::shared_ptr<char> mapped{};

  std::string text(std::uint64_t offset, std::uint64_t count) const {
    std::string result(count, '\0');
    read(offset, result.data(), result.size());
    return result;
  }
};

inline Bytes open_bytes(const std::filesystem::path& path) {
  std::error_code error;
  const auto size = std::filesystem::file_size(path, error);
  require(!error, "cannot open ", path.string(), ": ", error.message());
  return {path.string(), size,
          [file = std::make_shared<File>(File::to_read(path))](std::uint64_t offset, void* into,
                                                               std::size_t count) {
            file->read_at(offset, into, count);
          }};
}

inline Bytes map_bytes(const std::filesystem::path& path) {
  auto bytes = open_bytes(path);
  if (bytes.size > 0) bytes.mapped = File::to_read(path).map(bytes.size);
  return bytes;
}

/// `memory` must outlive the result.
inline Bytes bytes_in_memory(std::string_view memory) {
  return {"the data", memory.size(), [memory](std::uint64_t offset, void* into, std::size_t count) {
            require(offset <= memory.size() && count <= memory.size() - offset,
                    "the data ends early");
            memory.copy(static_cast<char*>(into), count, offset);
          }};
}

inline void make_folder(const std::filesystem::path& folder) {
  std::error_code error;
  std::filesystem::create_directories(folder, error);
  require(!error, "cannot create the folder ", folder.string(), ": ", error.message());
}

/// Removes the files "TARGET.PROCESS.partial" that killed writers have left. A writer on another
/// machine has no process here, and is known by its lock or, where there are no locks, by a recent
/// write.
inline void remove_dead_partials(const std::filesystem::path& target) {
  const auto start = target.filename().string() + '.';
  std::error_code ignored;
  for (const auto& name : names_in(target.parent_path(), ignored)) {
    if (!name.starts_with(start)) continue;
    const auto file = target.parent_path() / name;
    int writer = 0;
    const auto* end =
        std::from_chars(name.data() + start.size(), name.data() + name.size(), writer).ptr;
    if (end != partial_suffix || writer <= 0 || process_exists(writer)) continue;
    try {
      const auto lock = File::to_lock(file).try_lock();
      const auto an_hour_ago =
          std::filesystem::file_time_type::clock::now() - std::chrono::hours(1);
      if (lock == Lock::taken ||
          (lock == Lock::unsupported && std::filesystem::last_write_time(file) < an_hour_ago))
        std::filesystem::remove(file, ignored);
    } catch (const std::runtime_error&) {
      continue;  // it is gone, or another user's
    }
  }
}

/// A file that is written beside its final name, and takes that name only at `commit`. So the name
/// holds either all that it held before or all that was written, whatever happens.
class StagedFile {
 public:
  /// Has `write` fill the file, and syncs it.
  StagedFile(const std::filesystem::path& path, const std::function<void(const File&)>& write)
      : StagedFile(path) {
    const auto& file = file_.emplace(File::to_write(partial_));
    file.try_lock();
    write(file);
    file.sync();
  }

  ~StagedFile() {
    std::error_code already_committed;
    std::filesystem::remove(partial_, already_committed);
  }

  StagedFile(const StagedFile&) = delete;
  StagedFile& operator=(const StagedFile&) = delete;

  void commit() const {
    std::error_code error;
    std::filesystem::rename(partial_, target_, error);
    require(!error, "cannot write ", target_.string(), ": ", error.message());
    File::to_read(target_.parent_path()).sync();
  }

 private:
  /// Delegating to this has the destructor clean up after a `write` that throws.
  explicit StagedFile(const std::filesystem::path& path) {
    require(path.has_filename(), "cannot write \"", path.string(), "\": it names no file");
    make_folder(std::filesystem::absolute(path).parent_path());
    // Through a symbolic link, which a rename would replace.
    target_ = std::filesystem::weakly_canonical(std::filesystem::absolute(path));
    partial_ = text_of(target_.string(), '.', process_id(), partial_suffix);
    remove_dead_partials(target_);
  }

  std::filesystem::path target_, partial_;
  /// Open until the end, since its lock shows that the writer lives.
  std::optional<File> file_;
};

inline void write_atomically(const std::filesystem::path& path,
                             const std::function<void(const File&)>& write) {
  StagedFile(path, write).commit();
}

}}}  // namespace torchloop::v1::detail
