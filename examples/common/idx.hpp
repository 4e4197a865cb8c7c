#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

namespace example {

/// An IDX file of unsigned bytes.
struct Idx {
  std::vector<std::int64_t> shape;
  std::vector<std::uint8_t> bytes;
};

/// Reads a file of up to 1 GiB, gzipped or not. A fault is a `std::runtime_error` that names it.
Idx read_idx(const std::filesystem::path& path);

/// Finds a file such as "train-images-idx3-ubyte" under any of its usual names and places.
std::filesystem::path find_idx(const std::filesystem::path& folder, const std::string& name);

}  // namespace example
