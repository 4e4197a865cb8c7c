#pragma once

#include <torch/types.h>

#include <algorithm>
#include <cstdlib>
#include <stdexcept>
#include <torchloop/torchloop.hpp>

#include "examples/common/idx.hpp"

namespace example {

/// Where `scripts/fashion-mnist` puts the data set.
inline std::filesystem::path fashion_mnist_folder() {
  const char* cache = std::getenv("XDG_CACHE_HOME");
  const char* home = std::getenv("HOME");
  const auto base = cache != nullptr && *cache != '\0'
                        ? std::filesystem::path(cache)
                        : std::filesystem::path(home != nullptr ? home : "") / ".cache";
  return base / "torchloop" / "fashion-mnist";
}

/// The part "train" or "t10k": images [N, 784] in [0, 1], and labels [N].
inline torchloop::Batch read_fashion_mnist(const std::filesystem::path& folder,
                                           const std::string& part) {
  const auto images_path = find_idx(folder, part + "-images-idx3-ubyte");
  const auto labels_path = find_idx(folder, part + "-labels-idx1-ubyte");
  auto images = read_idx(images_path);
  auto labels = read_idx(labels_path);
  const auto count = images.shape[0];
  const auto fail = [](const std::filesystem::path& path, const auto&... cause) {
    throw std::runtime_error(c10::str(path.string(), ": ", cause...));
  };
  if (images.shape != std::vector<std::int64_t>{count, 28, 28} || count == 0) {
    fail(images_path, "it has shape ", c10::IntArrayRef(images.shape),
         ", not that of 28x28 images");
  }
  if (labels.shape != std::vector{count}) {
    fail(labels_path, "it has shape ", c10::IntArrayRef(labels.shape), ", but there are ", count,
         " images");
  }
  if (const int highest = std::ranges::max(labels.bytes); highest > 9) {
    fail(labels_path, "it has the label ", highest, ", but the classes are 0 to 9");
  }
  return {
      torch::from_blob(images.bytes.data(), {count, 784}, torch::kByte).to(torch::kFloat).div_(255),
      torch::from_blob(labels.bytes.data(), {count}, torch::kByte).to(torch::kLong)};
}

}  // namespace example
