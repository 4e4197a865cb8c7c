#pragma once

#include <algorithm>
#include <string_view>
#include <torchloop/io/files.hpp>
#include <utility>

namespace torchloop { inline namespace v1 { namespace detail {

/// Fails where the start of a file shows it to be something that people take for weights.
inline void refuse_look_alike(const Bytes& file) {
  const auto start = file.text(0, std::min<std::uint64_t>(file.size, 64));
  // A safetensors file starts with a length, which may be any bytes.
  if (start.size() > 8 && start[8] == '{' && start[7] == '\0') return;
  const auto text = std::string_view(start).substr(
      std::min(start.find_first_not_of("\xef\xbb\xbf \t\r\n"), start.size()));
  constexpr std::string_view page =
      "a web page, which a download gave in place of the file. Use the link to the raw file";
  for (const auto& [magic, kind] :
       std::initializer_list<std::pair<std::string_view, std::string_view>>{
           {"version https://git-lfs",
            "a Git LFS pointer, not the file itself. Run `git lfs pull` in its repository"},
           {"/annex/objects/",
            "a git-annex pointer, not the file itself. Run `git annex get` on it"},
           {"<!DOCTYPE", page},
           {"<!doctype", page},
           {"<html", page},
           {"<?xml", page},
           {"\x1f\x8b", "compressed with gzip. Unpack it first"},
           {"GGUF", "a GGUF file. Use the model's safetensors"},
           {"\x89HDF", "an HDF5 file. Convert it to safetensors in Python"}}) {
    require(!text.starts_with(magic), "cannot read ", file.name, ": it is ", kind);
  }
}

}}}  // namespace torchloop::v1::detail
