#pragma once

#include <filesystem>
#include <string>
#include <torchloop/io/crc.hpp>
#include <torchloop/io/safetensors.hpp>

namespace torchloop { inline namespace v1 { namespace detail {

inline constexpr std::string_view checkpoint_version = "1";

/// A checkpoint whose bytes are not the ones that were written.
class Damaged : public Failure {
 public:
  using Failure::Failure;
};

/// The checksum covers the whole file, with its own digits as zeros.
inline constexpr std::string_view no_checksum = "00000000";

inline std::size_t checksum_offset(const std::string& header) {
  constexpr std::string_view field = R"("crc32c":")";
  const auto found = header.find(field);
  require(found != std::string::npos, "it has no checksum, so it is not a torchloop checkpoint");
  return found + field.size();
}

inline std::string checksum_digits(std::uint32_t crc) {
  std::string digits;
  for (unsigned shift = 32; shift > 0; shift -= 4) {
    digits += "0123456789abcdef"[crc >> (shift - 4) & 15U];
  }
  return digits;
}

/// The second step of a save. Committing the result is the third.
[[nodiscard]] inline StagedFile write_checkpoint(const std::filesystem::path& path,
                                                 const State& snapshot) {
  NamedTensors tensors(snapshot.tensors().begin(), snapshot.tensors().end());
  const auto header = safetensors_header(tensors, {{"crc32c", std::string(no_checksum)},
                                                   {"torchloop", std::string(checkpoint_version)}});
  const auto write = [&](const File& file) {
    file.write(header);
    auto crc = crc32c(header);
    for (const auto& named : tensors) {
      const auto values = as_stored(named.second);
      // In pieces, so that the second pass over each finds it in the processor's cache.
      for (auto rest = bytes_of(values); !rest.empty();) {
        const auto piece = rest.substr(0, std::size_t{4} << 20U);
        file.write(piece);
        crc = crc32c(piece, crc);
        rest.remove_prefix(piece.size());
      }
    }
    file.seek(checksum_offset(header));
    file.write(checksum_digits(crc));
  };
  return {path, write};
}

inline State read_checkpoint(const std::filesystem::path& path) {
  const auto bytes = open_bytes(path);
  State state;
  Safetensors file;
  try {
    file = parse_safetensors(bytes);
    const auto offset = checksum_offset(file.header);
    const auto expected = file.header.substr(offset, no_checksum.size());
    auto crc = crc32c(file.header.replace(offset, no_checksum.size(), no_checksum));
    for (const auto& stored : file.tensors) {
      const auto tensor = stored.read();
      crc = crc32c(bytes_of(tensor), crc);
      state.set(stored.name, tensor);
    }
    require(checksum_digits(crc) == expected, "its checksum does not match");
  } catch (const Failure& failure) {
    throw Damaged(c10::str("checkpoint: cannot use ", bytes.name, ": ", failure.what()));
  }
  // After the checksum, so that a damaged digit does not pass for a newer version.
  require(file.metadata["torchloop"] == checkpoint_version, "checkpoint: ", bytes.name,
          " has format version ", file.metadata["torchloop"], ", but this torchloop reads up to ",
          checkpoint_version, "; use a newer torchloop");
  return state;
}

}}}  // namespace torchloop::v1::detail
