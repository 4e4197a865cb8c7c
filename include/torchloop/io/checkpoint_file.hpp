#pragma once

#include <charconv>
#include <filesystem>
#include <optional>
#include <sstream>
#include <string>
#include <torchloop/io/crc.hpp>
#include <torchloop/io/look_alikes.hpp>
#include <torchloop/io/safetensors.hpp>
#include <torchloop/io/unread.hpp>

namespace torchloop { inline namespace v1 { namespace detail {

/// What this release writes. It reads all earlier versions too.
inline constexpr std::string_view checkpoint_version = "3";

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

/// The second step of a save. Committing the result is the third. A snapshot's "parts/token" goes
/// into the metadata too, where it is found without reading the file.
[[nodiscard]] inline StagedFile write_checkpoint(const std::filesystem::path& path,
                                                 const State& snapshot) {
  auto tensors = storable(snapshot);
  Metadata metadata{{"crc32c", std::string(no_checksum)},
                    {"torchloop", std::string(checkpoint_version)}};
  if (snapshot.contains("fits")) {
    metadata["fit"] = std::to_string(snapshot.get("fits/trainer").numel() - 1);
  } else if (snapshot.contains("fit")) {
    metadata["fit"] = std::to_string(snapshot.get<std::int64_t>("fit"));
  }
  std::vector<std::string> needs;
  for (const auto* need : {"history_left_out", "omitted", "parts"}) {
    if (snapshot.contains(need)) needs.emplace_back(need);
  }
  if (!needs.empty()) metadata["needs"] = c10::Join(",", needs);
  if (snapshot.contains("parts")) metadata["parts"] = snapshot.get<std::string>("parts/token");
  const auto header = safetensors_header(tensors, metadata);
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

/// A field of the metadata, or "". It reads only the start of the file, and gives nothing where
/// that is damaged, or no checkpoint's.
inline std::optional<std::string> metadata_at_start(const std::filesystem::path& path,
                                                    const std::string& name) {
  const auto bytes = open_bytes(path);
  auto start = bytes.text(0, std::min<std::uint64_t>(bytes.size, 256));
  start.resize(std::min(start.size(), start.find('}', sizeof(std::uint64_t))));
  if (start.find(R"("torchloop":")") == std::string::npos) return std::nullopt;
  const auto field = '"' + name + R"(":")";
  const auto at = start.find(field);
  if (at == std::string::npos) return "";
  start.erase(0, at + field.size());
  return start.substr(0, start.find('"'));
}

/// The number of fits that had ended before the one which wrote a checkpoint.
inline std::optional<std::int64_t> fit_of_checkpoint(const std::filesystem::path& path) {
  const auto digits = metadata_at_start(path, "fit");
  if (!digits) return std::nullopt;
  std::int64_t fit = 0;
  std::from_chars(digits->data(), digits->data() + digits->size(), fit);
  return fit;
}

/// Format 1 has the numbers in its keys as the global locale groups them, as in "name/1.000".
inline State without_digit_groups(const State& state) {
  State plain;
  for (const auto& [key, tensor] : state.tensors()) {
    auto mended = key;
    for (const std::string_view before :
         {"rank/", "/history/name/", "/means/", "/loose/#", "/state/#"}) {
      const auto at = mended.find(before);
      if (at == std::string::npos || (before == "rank/" && at > 0) || key.starts_with("model/") ||
          key.find("/tracked/") < at || key.find("/callbacks/") < at)
        continue;
      const auto first = at + before.size();
      auto number = mended.substr(first, mended.find('/', first) - first);
      const auto length = number.size();
      std::erase_if(number, [](char letter) { return letter < '0' || letter > '9'; });
      if (number.size() > 3) mended.replace(first, length, number);
    }
    plain.set(mended, tensor);
  }
  return plain;
}

/// Reads through the file, a piece at a time.
inline void require_checksum(const Bytes& bytes, std::string header) {
  const auto offset = checksum_offset(header);
  const auto expected = header.substr(offset, no_checksum.size());
  auto crc = crc32c(header.replace(offset, no_checksum.size(), no_checksum));
  std::string piece;
  for (std::uint64_t at = header.size(); at < bytes.size; at += piece.size()) {
    piece.resize(std::min<std::uint64_t>(bytes.size - at, std::uint64_t{1} << 20U));
    bytes.read(at, piece.data(), piece.size());
    crc = crc32c(piece, crc);
  }
  require(checksum_digits(crc) == expected, "its checksum does not match");
}

/// Weights and their optimizers' state, which are read one at a time, as they are put in place.
inline bool stays_unread(const Stored& stored) {
  const auto& key = stored.name;
  return key.starts_with("shard/") ||
         ((key.starts_with("model/") ||
           (key.starts_with("optimizer/") && key.find("/state/") != key.npos)) &&
          c10::multiply_integers(stored.shape) > 1);
}

/// One file. Without `verifies`, another process checks its checksum and its version.
inline State read_checkpoint_file(const Bytes& bytes, bool verifies) {
  State state;
  Safetensors file;
  try {
    file = parse_safetensors(bytes);
    if (verifies) require_checksum(bytes, file.header);
    for (const auto& entry : file.tensors) {
      const auto stored = as_it_was_given(entry);
      stored.check();
      state.set(stored.name, stays_unread(stored) ? unread(stored) : stored.read());
    }
  } catch (const SystemFailure&) {
    throw;
  } catch (const Failure& failure) {
    throw Damaged(text_of("checkpoint: cannot use ", bytes.name, ": ", failure.what()));
  }
  if (!verifies) return state;
  // After the checksum, so that a damaged digit does not pass for a newer version.
  const auto& written_as = file.metadata["torchloop"];
  require(written_as == "1" || written_as == "2" || written_as == checkpoint_version,
          "checkpoint: ", bytes.name, " has format version ", written_as,
          ", but this torchloop reads up to ", checkpoint_version, "; use a newer torchloop");
  // A checkpoint that is not whole in this one file says what its reader must know.
  std::istringstream needs(file.metadata["needs"]);
  for (std::string need; std::getline(needs, need, ',');) {
    require(need == "history_left_out" || need == "omitted" || need == "parts",
            "checkpoint: ", bytes.name, " needs \"", need,
            "\", which this torchloop cannot read; use a newer torchloop");
  }
  return written_as == "1" ? without_digit_groups(state) : state;
}

}}}  // namespace torchloop::v1::detail
