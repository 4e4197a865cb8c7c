#pragma once

#include <array>
#include <cstdint>
#include <string_view>
#include <torchloop/core/platform.hpp>

namespace torchloop { inline namespace v1 { namespace detail {

/// A byte at a time, on the register's inverted bits.
template <std::uint32_t Polynomial>
std::uint32_t advance_crc(std::string_view bytes, std::uint32_t crc) {
  static constexpr auto table = [] {
    std::array<std::uint32_t, 256> made{};
    for (std::uint32_t byte = 0; byte < 256; ++byte) {
      made[byte] = byte;
      for (int bit = 0; bit < 8; ++bit) {
        made[byte] = (made[byte] >> 1U) ^ (Polynomial * (made[byte] & 1U));
      }
    }
    return made;
  }();
  for (const char byte : bytes) {
    crc = (crc >> 8U) ^ table[(crc & 0xffU) ^ static_cast<std::uint8_t>(byte)];
  }
  return crc;
}

/// CRC-32C. `crc` is the value of what came before.
inline std::uint32_t crc32c(std::string_view bytes, std::uint32_t crc = 0) {
  crc = crc32c_of_words(bytes, ~crc);
  return ~advance_crc<0x82f63b78U>(bytes, crc);
}

/// The CRC-32 of zip archives.
inline std::uint32_t zip_crc(std::string_view bytes, std::uint32_t crc = 0) {
  return ~advance_crc<0xedb88320U>(bytes, ~crc);
}

}}}  // namespace torchloop::v1::detail
