#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <variant>
#include <vector>

namespace example {

/// The flags that all examples take.
struct Flags {
  std::int64_t epochs = 1;
  std::int64_t batch_size = 1;
  double lr = 1e-3;
  std::optional<std::int64_t> updates{};
  std::string device = "auto";
  std::string precision = "fp32";
  bool capture = false;
  std::uint64_t seed = 0;
  int threads = 0;
  double timeout = 600;
  std::filesystem::path json{};
  std::filesystem::path out{};
  std::int64_t save_every = 0;
  bool compile = true;
};

/// A flag of one example: a path, a positive number or a switch.
struct OwnFlag {
  std::string name;
  std::variant<std::filesystem::path*, std::int64_t*, bool*> value;
  std::string help;
  bool required = false;
};

/// Returns the exit status where the program is to end: after `--help` or a bad flag.
std::optional<int> parse_flags(int argc, char** argv, const std::string& description, Flags& flags,
                               const std::vector<OwnFlag>& own);

}  // namespace example
