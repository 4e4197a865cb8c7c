// libFuzzer target: the IDX reader may refuse an input, and do nothing else.

#include "examples/common/idx.hpp"

#include <unistd.h>

#include <fstream>
#include <stdexcept>

extern "C" int LLVMFuzzerTestOneInput(const char* data, std::size_t size) {  // NOLINT(*-naming)
  static const auto path =
      std::filesystem::temp_directory_path() / ("idx-" + std::to_string(getpid()));
  std::filesystem::remove(path);
  std::ofstream(path, std::ios::binary).write(data, static_cast<std::streamsize>(size));
  try {
    const auto idx = example::read_idx(path);
    std::int64_t bytes = 1;
    for (const auto length : idx.shape) bytes *= length;
    if (bytes != std::ssize(idx.bytes)) std::abort();
  } catch (const std::runtime_error&) {
    return 0;
  }
  return 0;
}
