#pragma once

#include <fcntl.h>
#include <sys/file.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <filesystem>
#include <optional>
#include <string_view>
#include <system_error>
#include <torchloop/core/failure.hpp>
#include <utility>

#ifdef __x86_64__
#include <cpuid.h>
#include <nmmintrin.h>
#endif

// Every call to the operating system or the processor is in this file, or in signals.hpp.

namespace torchloop { inline namespace v1 { namespace detail {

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

  void write(std::string_view bytes) const {
    while (!bytes.empty()) {
      bytes.remove_prefix(transferred(::write(descriptor_, bytes.data(), bytes.size()), "write"));
    }
  }

  void seek(std::size_t offset) const {
    check(::lseek(descriptor_, static_cast<off_t>(offset), SEEK_SET) >= 0, "seek in");
  }

  void sync() const { check(::fsync(descriptor_) == 0, "sync"); }

  /// Like `try_lock`, but also false where the file system has no locks.
  bool lock_if_possible() const { return ::flock(descriptor_, LOCK_EX | LOCK_NB) == 0; }

  /// False where another holds the lock. It ends with this object, or with the process.
  bool try_lock() const {
    const bool locked = lock_if_possible();
    check(locked || errno == EWOULDBLOCK, "lock");
    return locked;
  }

 private:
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
    fail("cannot ", verb, " ", path_.string(), ": ", cause);
  }

  std::size_t transferred(ssize_t result, const char* verb) const {
    check(result >= 0 || errno == EINTR, verb);
    return result < 0 ? 0 : static_cast<std::size_t>(result);
  }

  std::filesystem::path path_;
  int descriptor_;
};

inline int process_id() { return ::getpid(); }

/// On this machine.
inline bool process_exists(int id) { return ::kill(id, 0) == 0 || errno != ESRCH; }

#ifdef __x86_64__
/// Takes all whole eight-byte words off `bytes`, with the CRC-32C instruction of SSE 4.2.
[[gnu::target("sse4.2")]] inline std::uint32_t crc32c_of_words(std::string_view& bytes,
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
#else
inline std::uint32_t crc32c_of_words(std::string_view&, std::uint32_t crc) { return crc; }
#endif

/// The width of standard output, or nothing where it is not a terminal.
inline std::optional<std::size_t> terminal_columns() {
  winsize size{};
  if (ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) != 0) return std::nullopt;
  return size.ws_col > 0 ? size.ws_col : 80;
}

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
