#pragma once

#include <torch/nn.h>

#include <filesystem>
#include <fstream>
#include <stdexcept>
#include <string>
#include <vector>

namespace example {

inline constexpr std::int64_t context_bytes = 96;
inline constexpr std::int64_t padding = -100;  // which cross-entropy ignores

/// Each position of `next` has the byte that follows that of `bytes`.
struct Tokens {
  torch::Tensor bytes, next;
  auto tensors() { return std::tie(bytes, next); }
};

/// A source whose samples are the lines of a text file that are not blank.
class Lines {
 public:
  explicit Lines(const std::filesystem::path& path) {
    const auto fail = [&](const char* cause) {
      throw std::runtime_error(path.string() + ": " + cause);
    };
    std::ifstream file(path, std::ios::binary);
    if (!file || !std::filesystem::is_regular_file(path)) fail("it cannot be read");
    std::string text(std::istreambuf_iterator<char>(file), {});
    if (text.find('\0') != std::string::npos) {
      fail("it has zero bytes, as UTF-16 does; save it as UTF-8");
    }
    if (text.starts_with("\xEF\xBB\xBF")) text.erase(0, 3);
    std::ranges::replace(text, '\r', '\n');
    std::istringstream stream(text);
    for (std::string line; std::getline(stream, line);) {
      if (line.find_first_not_of(" \t") != std::string::npos) lines_.push_back('\n' + line + '\n');
    }
    if (lines_.empty()) fail("it has no text");
  }

  std::int64_t size() const { return std::ssize(lines_); }

  /// A line that is too long gives another piece of itself in each epoch.
  torch::Tensor get(std::int64_t index, const torch::Generator& generator) const {
    const auto& line = lines_[static_cast<std::size_t>(index)];
    const auto length = std::min(std::ssize(line), context_bytes + 1);
    const auto start =
        torch::randint(std::ssize(line) - length + 1, {}, generator).item<std::int64_t>();
    const std::vector<std::uint8_t> piece(line.begin() + start, line.begin() + start + length);
    return torch::tensor(piece, torch::kLong);
  }

  static Tokens collate(const std::vector<torch::Tensor>& lines) {
    const auto padded = torch::pad_sequence(lines, /*batch_first=*/true, padding);
    return {padded.slice(1, 0, -1).clamp_min(0), padded.slice(1, 1)};
  }

 private:
  std::vector<std::string> lines_;
};

}  // namespace example
