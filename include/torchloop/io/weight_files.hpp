#pragma once

#include <filesystem>
#include <string>
#include <torchloop/io/pt_reader.hpp>
#include <torchloop/io/safetensors.hpp>
#include <vector>

namespace torchloop { inline namespace v1 { namespace detail {

inline std::string extension_of(const std::filesystem::path& path) {
  auto extension = path.extension().string();
  for (auto& letter : extension) letter = static_cast<char>(std::tolower(letter & 0xff));
  return extension;
}

/// The tensors of a weights file in any format, unread.
inline std::vector<Stored> open_weights(const std::filesystem::path& path) {
  if (extension_of(path) == ".json") return open_shards(path);
  const auto file = open_bytes(path);
  // By content, since people also name these files .bin, .ckpt and .pth.tar.
  const auto start = file.text(0, std::min<std::uint64_t>(file.size, 9));
  const bool braced = start.size() == 9 && start.back() == '{';
  const bool safetensors =
      braced || (extension_of(path) == ".safetensors" && !start.starts_with("PK\3\4"));
  return safetensors ? open_safetensors(file).tensors : open_pt(file);
}

}}}  // namespace torchloop::v1::detail
