#pragma once

#include <array>
#include <cstdint>
#include <string_view>
#include <torchloop/core/platform.hpp>

namespace torchloop { inline namespace v1 { namespace detail {

/// CRC-32C. `crc` is the value of what came before.
inline std::uint32_t crc32c(std::string_view bytes, std::uint32_t crc = 0) {
  static constexpr auto table = [] {
    std::array<std::uint32_t, 256> made{};
    for (std::uint32_t byte = 0; byte < 256; ++byte) {
      made[byte] = byte;
      for (int bit = 0; bit < 8; ++bit) {
        made[byte] = (made[byte] >> 1U) ^ (0x82f63b78U * (made[byte] & 1U));
      }
    }
    return made;
  }();
  crc = crc32c_of_words(bytes, ~crc);
  for (const char byte : bytes) {
    crc = (crc >> 8U) ^ table[(crc & 0xffU) ^ static_cast<std::uint8_t>(byte)];
  }
  return ~crc;
}

}}}  // namespace torchloop::v1::detail
