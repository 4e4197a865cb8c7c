#include "examples/common/idx.hpp"

#include <zlib.h>

#include <algorithm>
#include <cerrno>
#include <memory>
#include <stdexcept>
#include <system_error>

namespace example {
namespace {

class Reader {
 public:
  explicit Reader(const std::filesystem::path& path)
      : path_(path), file_(gzopen(path.c_str(), "rb"), &gzclose) {
    if (!file_) fail(std::generic_category().message(errno));
  }

  /// Up to `count` bytes. Memory grows with what the file holds, not with what its header says.
  std::vector<std::uint8_t> take(std::size_t count) {
    constexpr std::size_t chunk = std::size_t{1} << 20U;
    std::vector<std::uint8_t> bytes;
    while (bytes.size() < count) {
      const auto held = bytes.size();
      bytes.resize(std::min(count, held + chunk));
      const int got = gzread(file_.get(), &bytes[held], static_cast<unsigned>(bytes.size() - held));
      int error = Z_OK;
      gzerror(file_.get(), &error);
      if (error == Z_ERRNO) fail(std::generic_category().message(errno));
      if (error == Z_BUF_ERROR) fail("it is truncated: its gzip stream ends early");
      if (got < 0) fail("its gzip stream is damaged");
      bytes.resize(held + static_cast<std::size_t>(got));
      if (got == 0) break;
    }
    return bytes;
  }

  [[noreturn]] void fail(const std::string& cause) const {
    throw std::runtime_error(path_.string() + ": " + cause);
  }

 private:
  std::filesystem::path path_;
  std::unique_ptr<gzFile_s, int (*)(gzFile)> file_;
};

}  // namespace

Idx read_idx(const std::filesystem::path& path) {
  constexpr std::int64_t most_bytes = std::int64_t{1} << 30;
  Reader reader(path);
  const auto magic = reader.take(4);
  if (magic.empty()) reader.fail("it is empty");
  if (magic.size() < 4 || magic[0] != 0 || magic[1] != 0 || magic[2] != 8 || magic[3] == 0) {
    reader.fail("it is not an IDX file of unsigned bytes");
  }
  Idx idx;
  std::int64_t promised = 1;
  for (int dimension = 0; dimension < magic[3]; ++dimension) {
    const auto digits = reader.take(4);
    if (digits.size() < 4) reader.fail("it is truncated inside its header");
    std::int64_t length = 0;
    for (const auto digit : digits) length = length * 256 + digit;
    promised *= length;
    if (promised > most_bytes) reader.fail("its header promises more than the limit of 1 GiB");
    idx.shape.push_back(length);
  }
  idx.bytes = reader.take(static_cast<std::size_t>(promised));
  if (std::ssize(idx.bytes) < promised) {
    reader.fail("it is truncated: its header promises " + std::to_string(promised) +
                " bytes, but it holds " + std::to_string(idx.bytes.size()));
  }
  if (!reader.take(1).empty()) reader.fail("it holds more bytes than its header says");
  return idx;
}

std::filesystem::path find_idx(const std::filesystem::path& folder, const std::string& name) {
  auto dotted = name;
  dotted[name.find("-idx")] = '.';
  for (const auto& place : {folder, folder / "FashionMNIST" / "raw", folder / "raw"}) {
    for (const auto& spelling : {name, name + ".gz", dotted, dotted + ".gz"}) {
      if (std::filesystem::is_regular_file(place / spelling)) return place / spelling;
    }
  }
  throw std::runtime_error((folder / name).string() +
                           ": it is missing, also as .gz and under FashionMNIST/raw; "
                           "scripts/fashion-mnist fetches the data set");
}

}  // namespace example
