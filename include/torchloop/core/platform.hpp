#pragma once

#include <dirent.h>
#include <fcntl.h>
#include <sys/file.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <cfenv>
#include <csignal>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <filesystem>
#include <memory>
#include <optional>
#include <string_view>
#include <system_error>
#include <torchloop/core/failure.hpp>
#include <utility>
#include <vector>

#ifdef __x86_64__
#include <cpuid.h>
#include <nmmintrin.h>
#endif

// Files, processes, the terminal and the processor, where standard C++ does not reach.

namespace torchloop { inline namespace v1 { namespace detail {

/// A system call that failed. That says nothing of what a file holds.
class SystemFailure : public Failure {
 public:
  using Failure::Failure;
};

/// Some file systems of clusters have no locks.
enum class Lock : std::uint8_t { taken, held_by_another, unsupported };

class File {
 public:
  static File to_read(const std::filesystem::path& path) { return {path, O_RDONLY}; }
  static File to_write(const std::filesystem::path& path) {
    return {path, O_WRONLY | O_CREAT | O_TRUNC};
  }
  static File to_append(const std::filesystem::path& path) {
    return {path, O_WRONLY | O_CREAT | O_APPEND};
  }

  /// One that exists, for its lock. NFS locks only a file that is open for writing.
  static File to_lock(const std::filesystem::path& path) { return {path, O_WRONLY | O_NONBLOCK}; }

  File(File&& other) noexcept
      : path_(std::move(other.path_)), descriptor_(std::exchange(other.descriptor_, -1)) {}
  ~File() {
    if (descriptor_ >= 0) ::close(descriptor_);
  }

  void read_at(std::uint64_t offset, void* into, std::size_t count) const {
    for (std::size_t done = 0; done < count;) {
      const auto got = ::pread(descriptor_, static_cast<char*>(into) + done, count - done,
                               static_cast<off_t>(offset + done));
      require(got != 0, path_.string(), " ends early");
      done += transferred(got, "read");
    }
  }

  /// The first bytes as memory, which outlives this object. Writing to it changes only this
  /// process's view.
  std::shared_ptr<char> map(std::size_t count) const {
    void* start =
        ::mmap(nullptr, count, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_NORESERVE, descriptor_, 0);
    check(start != MAP_FAILED, "map");
    return {static_cast<char*>(start), [count](char* mapped) { ::munmap(mapped, count); }};
  }

  void write(std::string_view bytes) const {
    while (!bytes.empty()) {
      bytes.remove_prefix(transferred(::write(descriptor_, bytes.data(), bytes.size()), "write"));
    }
  }

  void seek(std::size_t offset) const {
    check(::lseek(descriptor_, static_cast<off_t>(offset), SEEK_SET) >= 0, "seek in");
  }

  /// Some file systems cannot sync a folder, and some nothing at all. They have no more to offer.
  void sync() const {
    check(::fsync(descriptor_) == 0 || errno == EINVAL || errno == ENOSYS || errno == EOPNOTSUPP ||
              errno == leaked_not_supported,
          "sync");
  }

  /// The lock ends with this object, or with the process.
  Lock try_lock() const {
    if (::flock(descriptor_, LOCK_EX | LOCK_NB) == 0) return Lock::taken;
    return errno == EWOULDBLOCK ? Lock::held_by_another : Lock::unsupported;
  }

 private:
  /// ENOTSUPP, which is meant to stay inside Linux.
  static constexpr int leaked_not_supported = 524;

  File(std::filesystem::path path, int flags)
      : path_(std::move(path)), descriptor_(::open(path_.c_str(), flags | O_CLOEXEC, 0666)) {
    check(descriptor_ >= 0, "open");
    // The number of a standard stream that is closed: what the program prints would land here.
    if (descriptor_ > STDERR_FILENO) return;
    const int standard =
        std::exchange(descriptor_, ::fcntl(descriptor_, F_DUPFD_CLOEXEC, STDERR_FILENO + 1));
    ::close(standard);
    check(descriptor_ >= 0, "open");
  }

  void check(bool succeeded, const char* verb) const {
    if (succeeded) return;
    const auto cause = std::generic_category().message(errno);
    throw SystemFailure(text_of("cannot ", verb, " ", path_.string(), ": ", cause));
  }

  std::size_t transferred(ssize_t result, const char* verb) const {
    check(result >= 0 || errno == EINTR, verb);
    return result < 0 ? 0 : static_cast<std::size_t>(result);
  }

  std::filesystem::path path_;
  int descriptor_;
};

/// What `folder` holds. Every save asks, and the paths of a `directory_iterator` would take longer
/// than the save in a folder of a thousand fits.
inline std::vector<std::string> names_in(const std::filesystem::path& folder,
                                         std::error_code& error) {
  std::vector<std::string> names;
  const std::unique_ptr<DIR, int (*)(DIR*)> listing(::opendir(folder.c_str()), ::closedir);
  while (listing) {
    errno = 0;
    const auto* entry = ::readdir(listing.get());
    if (entry == nullptr) break;
    if (const std::string_view name = entry->d_name; name != "." && name != "..")
      names.emplace_back(name);
  }
  error.assign(errno, std::generic_category());
  return names;
}

inline int process_id() { return ::getpid(); }

/// On this machine.
inline bool process_exists(int id) { return ::kill(id, 0) == 0 || errno != ESRCH; }

#ifdef __x86_64__
[[gnu::target("sse4.2")]] inline std::uint32_t crc32c_by_sse(std::string_view& bytes,
                                                             std::uint32_t crc) {
  std::uint64_t wide = crc;
  const auto whole = bytes.substr(0, bytes.size() / 8 * 8);
  for (std::size_t at = 0; at < whole.size(); at += 8) {
    std::uint64_t word = 0;
    std::memcpy(&word, &whole[at], 8);
    wide = _mm_crc32_u64(wide, word);
  }
  bytes.remove_prefix(whole.size());
  return static_cast<std::uint32_t>(wide);
}

/// Takes all whole eight-byte words off `bytes`, where the processor has a CRC-32C instruction.
inline std::uint32_t crc32c_of_words(std::string_view& bytes, std::uint32_t crc) {
  return __builtin_cpu_supports("sse4.2") ? crc32c_by_sse(bytes, crc) : crc;
}
#else
inline std::uint32_t crc32c_of_words(std::string_view&, std::uint32_t crc) { return crc; }
#endif

/// The width of standard output, or nothing where it is not a terminal.
inline std::optional<std::size_t> terminal_columns() {
  winsize size{};
  if (ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) != 0) return std::nullopt;
  return size.ws_col > 0 ? size.ws_col : 80;
}

/// While it lives, no floating-point exception traps on this thread.
class [[nodiscard]] MaskedTraps {
 public:
#ifdef __x86_64__  // where the standard calls take as long as a small step's kernels
  MaskedTraps() {
    if (traps()) _mm_setcsr(before_ | _MM_MASK_MASK);
  }
  ~MaskedTraps() {
    if (traps()) _mm_setcsr(before_);
  }
#else
  MaskedTraps() { std::feholdexcept(&before_); }
  ~MaskedTraps() { std::fesetenv(&before_); }
#endif
  MaskedTraps(const MaskedTraps&) = delete;
  MaskedTraps& operator=(const MaskedTraps&) = delete;

 private:
#ifdef __x86_64__
  bool traps() const { return (before_ & _MM_MASK_MASK) != _MM_MASK_MASK; }

  unsigned before_ = _mm_getcsr();
#else
  std::fenv_t before_{};
#endif
};

inline bool cpu_is_amd() noexcept {
#ifdef __x86_64__
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  return __get_cpuid(0, &eax, &ebx, &ecx, &edx) && ebx == signature_AMD_ebx;
#else
  return false;
#endif
}

/// Which 16-bit floats the CPU is known to have no arithmetic for.
struct EmulatedFloats {
  bool bf16 = false;
  bool fp16 = false;
};

inline EmulatedFloats cpu_emulated_floats() {
#ifdef __x86_64__
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  const bool avx512_bf16 = __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && (eax >> 5U & 1U);
  const bool avx512_fp16 = __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && (edx >> 23U & 1U);
  return {.bf16 = !avx512_bf16, .fp16 = !avx512_fp16};
#else
  return {};
#endif
}

}}}  // namespace torchloop::v1::detail
