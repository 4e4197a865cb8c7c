// Preloaded, it fails system calls as the file systems of clusters do. Each variable is an errno:
// FLOCK_FAILS, FOLDER_SYNC_FAILS and FILE_SYNC_FAILS. READ_FAILS is the number of the one read of a
// safetensors file that gives EIO.

#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <filesystem>
#include <string>

namespace {

int setting(const char* name) {
  const char* text = std::getenv(name);
  return text == nullptr ? 0 : std::stoi(text);
}

long unless(int error, long call, int descriptor, auto... arguments) {
  if (error == 0) return syscall(call, descriptor, arguments...);
  errno = error;
  return -1;
}

}  // namespace

// Under the C library's names, without redeclaring its functions.
int faulty_flock(int descriptor, int operation) asm("flock");
int faulty_fsync(int descriptor) asm("fsync");
ssize_t faulty_pread(int descriptor, void* into, size_t count, off_t offset) asm("pread");

int faulty_flock(int descriptor, int operation) {
  return static_cast<int>(unless(setting("FLOCK_FAILS"), SYS_flock, descriptor, operation));
}

int faulty_fsync(int descriptor) {
  struct stat status{};
  fstat(descriptor, &status);
  return static_cast<int>(
      unless(setting(S_ISDIR(status.st_mode) ? "FOLDER_SYNC_FAILS" : "FILE_SYNC_FAILS"), SYS_fsync,
             descriptor));
}

ssize_t faulty_pread(int descriptor, void* into, size_t count, off_t offset) {
  static int reads = 0;
  const auto path = std::filesystem::read_symlink("/proc/self/fd/" + std::to_string(descriptor));
  const bool fails = path.extension() == ".safetensors" && ++reads == setting("READ_FAILS");
  return unless(fails ? EIO : 0, SYS_pread64, descriptor, into, count, offset);
}
