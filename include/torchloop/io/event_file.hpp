#pragma once

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <string>
#include <torchloop/io/crc.hpp>
#include <torchloop/io/files.hpp>

namespace torchloop { inline namespace v1 { namespace detail {

/// Writes TensorBoard's events: protocol buffers, each framed by its length and two checksums.
class EventFile {
 public:
  explicit EventFile(const std::filesystem::path& folder)
      : file_(File::to_write(new_name(folder))) {
    write(0, nested(3, "brain.Event:2"));
  }

  /// Makes the reader forget what earlier files hold from `step` on.
  void start_at(std::int64_t step) const { write(step, nested(7, "\x08\x01")); }

  void scalar(const std::string& tag, std::int64_t step, double value) const {
    const auto number = '\x15' + little_endian(static_cast<float>(value));
    write(step, nested(5, nested(1, nested(1, tag) + number)));
  }

 private:
  static std::chrono::system_clock::duration now() {
    return std::chrono::system_clock::now().time_since_epoch();
  }

  /// The reader takes files in the order of their names.
  static std::filesystem::path new_name(const std::filesystem::path& folder) {
    make_folder(folder);
    const auto time =
        std::to_string(std::chrono::duration_cast<std::chrono::microseconds>(now()).count());
    return folder / text_of("events.out.tfevents.", time.substr(0, time.size() - 6), '.',
                            time.substr(time.size() - 6), '.', process_id());
  }

  static std::string varint(std::uint64_t value) {
    std::string bytes;
    for (; value >= 0x80; value >>= 7U) bytes += static_cast<char>(value | 0x80U);
    return bytes + static_cast<char>(value);
  }

  static std::string nested(std::uint64_t field, const std::string& content) {
    return varint(field << 3U | 2U) + varint(content.size()) + content;
  }

  static std::string with_checksum(const std::string& bytes) {
    return bytes + little_endian<std::uint32_t>(std::rotr(crc32c(bytes), 15) + 0xa282ead8U);
  }

  void write(std::int64_t step, const std::string& content) const {
    const auto event = '\x09' + little_endian(std::chrono::duration<double>(now()).count()) +
                       '\x10' + varint(static_cast<std::uint64_t>(step)) + content;
    file_.write(with_checksum(little_endian<std::uint64_t>(event.size())) + with_checksum(event));
  }

  File file_;
};

}}}  // namespace torchloop::v1::detail
