#pragma once

#include <optional>
#include <string>
#include <torchloop/core/failure.hpp>
#include <vector>

namespace torchloop { inline namespace v1 { namespace detail {

/// Whether the module at `path` is the one that `pattern` names. A "*" stands for one name of a
/// path.
inline bool matches_pattern(std::string_view path, std::string_view pattern) {
  const auto name = path.substr(0, path.find('.')), wanted = pattern.substr(0, pattern.find('.'));
  if (name.empty() || (wanted != "*" && wanted != name)) return false;
  if (name == path || wanted == pattern) return name == path && wanted == pattern;
  return matches_pattern(path.substr(name.size() + 1), pattern.substr(wanted.size() + 1));
}

/// For each of the modules' `paths`, the number of the outermost module around it, itself included,
/// that a pattern names.
inline std::vector<std::optional<std::size_t>> regions_of(
    const std::vector<std::string>& paths, const std::vector<std::string>& patterns) {
  std::vector<std::optional<std::size_t>> regions(paths.size());
  for (const auto& pattern : patterns) {
    bool is_used = false;
    for (std::size_t named = 0; named < paths.size(); ++named) {
      if (!matches_pattern(paths[named], pattern)) continue;
      is_used = true;
      for (std::size_t i = 0; i < paths.size(); ++i) {
        auto& region = regions[i];
        if ((paths[i] + '.').starts_with(paths[named] + '.') &&
            (!region || paths[*region].size() > paths[named].size()))
          region = named;
      }
    }
    require(
        is_used, "Exported: there is no submodule \"", pattern,
        "\" to recompute. Give a path as in named_modules(), such as \"layers.0\" or \"layers.*\"");
  }
  return regions;
}

}}}  // namespace torchloop::v1::detail
