#pragma once

#include <array>
#include <cstdint>
#include <string_view>

namespace torchloop::inline v1::detail {

/// CRC-32C, sixteen bytes at a time. `crc` is the value of what came before.
inline std::uint32_t crc32c(std::string_view bytes, std::uint32_t crc = 0) {
  static const auto tables = [] {
    std::array<std::array<std::uint32_t, 256>, 16> made{};
    for (std::uint32_t byte = 0; byte < 256; ++byte) {
      auto value = byte;
      for (auto& table : made) {
        for (int bit = 0; bit < 8; ++bit) value = (value >> 1U) ^ (0x82f63b78U * (value & 1U));
        table[byte] = value;
      }
    }
    return made;
  }();
  const auto at = [&](std::size_t index) { return static_cast<std::uint8_t>(bytes[index]); };
  crc = ~crc;
  for (; bytes.size() >= 16; bytes.remove_prefix(16)) {
    crc = [&]<std::size_t... I>(std::index_sequence<I...>) {
      return (tables[15 - I][at(I) ^ (I < 4 ? (crc >> (8 * (I % 4))) & 0xffU : 0U)] ^ ...);
    }(std::make_index_sequence<16>{});
  }
  for (std::size_t i = 0; i < bytes.size(); ++i) {
    crc = (crc >> 8U) ^ tables[0][(crc & 0xffU) ^ at(i)];
  }
  return ~crc;
}

}  // namespace torchloop::inline v1::detail
