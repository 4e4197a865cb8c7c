#pragma once

#include <string>
#include <torchloop/core/definitions.hpp>
#include <torchloop/core/handles.hpp>

namespace torchloop { inline namespace v1 {

namespace detail {

std::string summary_of(const torch::nn::Module& module);

}  // namespace detail

/// A table of a model's layers with their parameters and memory. Tied weights count once in the
/// total.
template <ModuleLike Module>
std::string summary(const Module& model) {
  return detail::summary_of(detail::pointee(model));
}

}}  // namespace torchloop::v1

#if TORCHLOOP_DEFINITIONS

#include <array>
#include <cstdint>
#include <iomanip>
#include <sstream>
#include <torchloop/core/weights.hpp>
#include <vector>

namespace torchloop { inline namespace v1 { namespace detail {

inline std::string with_commas(std::int64_t number) {
  auto digits = std::to_string(number);
  for (auto at = std::ssize(digits) - 3; at > 0; at -= 3) digits.insert(digits.begin() + at, ',');
  return digits;
}

inline std::string as_memory(std::int64_t bytes) {
  constexpr std::array units{"B", "kB", "MB", "GB", "TB"};
  auto amount = static_cast<double>(bytes);
  std::size_t unit = 0;
  for (; amount >= 1000 && unit + 1 < units.size(); ++unit) amount /= 1000;
  auto text = plain_stream();
  text << std::fixed << std::setprecision(unit == 0 ? 0 : 1) << amount << ' ' << units[unit];
  return text.str();
}

struct Footprint {
  std::int64_t parameters = 0;
  std::int64_t trainable = 0;
  std::int64_t bytes = 0;
};

inline Footprint footprint_of(const torch::nn::Module& module, bool recurse) {
  Footprint sum;
  for (const auto& [name, tensor] : without_ties(module.named_parameters(recurse).pairs())) {
    sum.parameters += tensor.numel();
    sum.trainable += tensor.requires_grad() ? tensor.numel() : 0;
    sum.bytes += tensor.numel() * tensor.element_size();
  }
  for (const auto& buffer : module.buffers(recurse)) {
    sum.bytes += buffer.numel() * buffer.element_size();
  }
  return sum;
}

using Table = std::vector<std::array<std::string, 4>>;

inline void add_layers(Table& table, const torch::nn::Module& module, const std::string& path) {
  const auto own = footprint_of(module, /*recurse=*/false);
  if (own.bytes > 0 || module.children().empty()) {
    auto type = module.name().substr(0, module.name().find('<'));
    if (type.ends_with("Impl")) type.resize(type.size() - 4);
    table.push_back({path.empty() ? "(model)" : path, type.substr(type.rfind(':') + 1),
                     with_commas(own.parameters), as_memory(own.bytes)});
  }
  for (const auto& child : module.named_children()) {
    add_layers(table, *child.value(), path.empty() ? child.key() : path + '.' + child.key());
  }
}

TORCHLOOP_INLINE std::string summary_of(const torch::nn::Module& module) {
  Table table{{"layer", "type", "parameters", "memory"}};
  add_layers(table, module, "");
  std::array<int, 4> widths{};
  for (const auto& row : table) {
    for (std::size_t i = 0; i < row.size(); ++i) {
      widths[i] = std::max(widths[i], static_cast<int>(row[i].size()));
    }
  }
  auto text = plain_stream();
  for (const auto& row : table) {
    for (std::size_t i = 0; i < row.size(); ++i) {
      text << (i < 2 ? std::left : std::right) << std::setw(widths[i]) << row[i]
           << (i < 3 ? "  " : "\n");
    }
  }
  const auto all = footprint_of(module, /*recurse=*/true);
  text << with_commas(all.parameters) << " parameters, " << with_commas(all.trainable)
       << " trainable, " << as_memory(all.bytes) << " with buffers\n";
  return text.str();
}

}}}  // namespace torchloop::v1::detail

#endif
