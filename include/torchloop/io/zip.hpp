#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <torchloop/core/state.hpp>
#include <torchloop/io/crc.hpp>
#include <torchloop/io/files.hpp>
#include <torchloop/io/stored.hpp>
#include <vector>

// Zip archives, as .npz and .pt2 files are. LibTorch's reader opens only those that PyTorch wrote.

namespace torchloop { inline namespace v1 { namespace detail {

/// miniz's inflater, which is part of LibTorch. Returns the number of bytes that it wrote.
extern "C" std::size_t tinfl_decompress_mem_to_mem(void* into, std::size_t room, const void* from,
                                                   std::size_t count, int flags);

inline constexpr std::string_view damaged_zip = "its zip archive is truncated or damaged";

/// A little-endian number of `width` bytes.
inline std::uint64_t number_at(std::string_view bytes, std::size_t offset, std::size_t width) {
  require(offset + width <= bytes.size(), damaged_zip);
  std::uint64_t number = 0;
  bytes.copy(reinterpret_cast<char*>(&number), width, offset);
  return number;
}

inline std::string part_of_zip(const Bytes& file, std::uint64_t offset, std::uint64_t count) {
  require(offset <= file.size && count <= file.size - offset, damaged_zip);
  return file.text(offset, count);
}

struct ZipMember {
  /// As a tensor of bytes.
  torch::Tensor content(const Bytes& file) const {
    require((flags & 1U) == 0, "it is encrypted");
    require(method == 0 || method == 8,
            "it is compressed in another way than by deflate, as np.savez_compressed does");
    const auto local = part_of_zip(file, offset, 30);
    const auto start = offset + 30 + number_at(local, 26, 2) + number_at(local, 28, 2);
    // Deflate cannot shrink more than that, so a small file cannot claim much memory.
    require(start <= file.size && packed_size <= file.size - start &&
                (method == 0 ? size == packed_size : size / 1032 <= packed_size),
            damaged_zip);
    auto bytes = at::empty({static_cast<std::int64_t>(size)}, at::kByte);
    if (method == 0) {
      file.read(start, bytes.data_ptr(), size);
    } else if (size > 0) {
      const auto packed = file.text(start, packed_size);
      require(tinfl_decompress_mem_to_mem(bytes.data_ptr(), size, packed.data(), packed.size(),
                                          0) == size,
              damaged_zip);
    }
    require(zip_crc(bytes_of(bytes)) == crc, "its checksum does not match");
    return bytes;
  }

  /// Its content, as a file that is mapped.
  Bytes unpack(const Bytes& file) const {
    const auto kept = std::make_shared<torch::Tensor>(content(file));
    auto bytes = bytes_in_memory(bytes_of(*kept));
    bytes.mapped = {kept, static_cast<char*>(kept->data_ptr())};
    return bytes;
  }

  std::string name;
  std::uint64_t flags, method, crc, size, packed_size, offset;
};

/// Where the last record starts. Its signature may also stand in its own numbers, and in the
/// comment that follows it, so the one counts whose comment ends the file. Failing that, the file
/// has been padded, and the last whole one counts.
inline std::size_t end_record_in(std::string_view tail) {
  constexpr std::size_t size = 22;
  constexpr std::string_view signature = "PK\5\6";
  require(tail.size() >= size, damaged_zip);
  const auto last = tail.rfind(signature, tail.size() - size);
  require(last != tail.npos, damaged_zip);
  for (auto at = last; at != tail.npos; at = at > 0 ? tail.rfind(signature, at - 1) : tail.npos) {
    if (at + size + number_at(tail, at + 20, 2) == tail.size()) return at;
  }
  return last;
}

/// The central directory, which the last records of the file point to.
inline std::string directory_of_zip(const Bytes& file) {
  const auto tail_size = std::min<std::uint64_t>(file.size, 66'000);
  const auto tail = file.text(file.size - tail_size, tail_size);
  const auto end = end_record_in(tail);
  auto size = number_at(tail, end + 12, 4), offset = number_at(tail, end + 16, 4);
  if (end >= 20 && tail.compare(end - 20, 4, "PK\6\7") == 0) {
    const auto wide_end = part_of_zip(file, number_at(tail, end - 12, 8), 56);
    size = number_at(wide_end, 40, 8);
    offset = number_at(wide_end, 48, 8);
  }
  require(size <= largest_header, "its list of members is past the limit of ", largest_header,
          " bytes");
  return part_of_zip(file, offset, size);
}

inline std::vector<ZipMember> members_of_zip(const Bytes& file) {
  const auto directory = directory_of_zip(file);
  std::vector<ZipMember> members;
  std::uint64_t packed = 0;
  for (std::string_view rest = directory; !rest.empty();) {
    const auto field = [&](std::size_t offset, std::size_t width) {
      return number_at(rest, offset, width);
    };
    const auto name_size = field(28, 2), extra_size = field(30, 2),
               length = 46 + name_size + extra_size + field(32, 2);
    require(rest.starts_with("PK\1\2") && length <= rest.size(), damaged_zip);
    auto& member = members.emplace_back(ZipMember{std::string(rest.substr(46, name_size)),
                                                  field(8, 2), field(10, 2), field(16, 4),
                                                  field(24, 4), field(20, 4), field(42, 4)});
    // Numbers of more than 32 bits are in the extra field with the id 1.
    auto extra = rest.substr(46 + name_size, extra_size);
    while (extra.size() >= 4 && number_at(extra, 0, 2) != 1)
      extra.remove_prefix(std::min<std::size_t>(extra.size(), 4 + number_at(extra, 2, 2)));
    std::size_t next = 4;
    for (auto* number : {&member.size, &member.packed_size, &member.offset}) {
      if (*number == UINT32_MAX) *number = number_at(extra, std::exchange(next, next + 8), 8);
    }
    require(member.packed_size <= file.size - packed, damaged_zip);  // they would overlap
    packed += member.packed_size;
    rest.remove_prefix(length);
  }
  return members;
}

/// Writes members uncompressed, with sizes of 64 bits throughout.
class ZipWriter {
 public:
  explicit ZipWriter(const File& file) : file_(file) {}

  /// The member is `head` and then `body`.
  void add(const std::string& name, std::string_view head, std::string_view body) {
    require(name.size() <= UINT16_MAX,
            "the name of a member of a zip archive is past the limit of ", UINT16_MAX, " bytes");
    const auto sizes = u64(head.size() + body.size()) + u64(head.size() + body.size());
    // The version needed, names in UTF-8, no compression, and the first day of 1980.
    const auto fields = u16(45) + u16(0x800) + u16(0) + u16(0) + u16(33) +
                        u32(zip_crc(body, zip_crc(head))) + u64(UINT64_MAX) + u16(name.size());
    directory_ += "PK\1\2" + u16(45) + fields + u16(28) + std::string(10, '\0') + u32(UINT32_MAX) +
                  name + u16(1) + u16(24) + sizes + u64(offset_);
    ++count_;
    write("PK\3\4" + fields + u16(20) + name + u16(1) + u16(16) + sizes);
    write(head);
    write(body);
  }

  void finish() {
    const auto start = offset_;
    write(directory_);
    const auto wide_end = offset_;
    if (count_ > 0) {
      write("PK\6\6" + u64(44) + u16(45) + u16(45) + u64(0) + u64(count_) + u64(count_) +
            u64(directory_.size()) + u64(start));
      write("PK\6\7" + u32(0) + u64(wide_end) + u32(1));
    }
    write("PK\5\6" + u32(0) + std::string(12, count_ > 0 ? '\xff' : '\0') + u16(0));
  }

 private:
  static std::string u16(std::uint64_t number) { return little_endian(number).substr(0, 2); }
  static std::string u32(std::uint64_t number) { return little_endian(number).substr(0, 4); }
  static std::string u64(std::uint64_t number) { return little_endian(number); }

  void write(std::string_view bytes) {
    file_.write(bytes);
    offset_ += bytes.size();
  }

  const File& file_;
  std::string directory_;
  std::uint64_t offset_ = 0, count_ = 0;
};

}}}  // namespace torchloop::v1::detail
