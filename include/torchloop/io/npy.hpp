#pragma once

#include <algorithm>
#include <array>
#include <charconv>
#include <string>
#include <torchloop/io/files.hpp>
#include <torchloop/io/stored.hpp>
#include <vector>

// NumPy's file of one array: a magic word, a version, a header that is a Python dict, and the
// values.

namespace torchloop { inline namespace v1 { namespace detail {

inline constexpr std::string_view npy_magic = "\x93NUMPY";

inline constexpr std::array<std::pair<std::string_view, torch::Dtype>, 14> npy_types{
    {{"b1", at::kBool},
     {"i1", at::kChar},
     {"i2", at::kShort},
     {"i4", at::kInt},
     {"i8", at::kLong},
     {"u1", at::kByte},
     {"u2", at::kUInt16},
     {"u4", at::kUInt32},
     {"u8", at::kUInt64},
     {"f2", at::kHalf},
     {"f4", at::kFloat},
     {"f8", at::kDouble},
     {"c8", at::kComplexFloat},
     {"c16", at::kComplexDouble}}};

class NpyHeader {
 public:
  explicit NpyHeader(std::string_view text) : rest_(text) {
    expect("{");
    std::string seen;
    while (!take("}")) {
      const auto key = quoted();
      expect(":");
      if (key == "descr") read_type();
      else if (key == "shape") read_shape();
      else if (key == "fortran_order")
        require((fortran_order = take("True")) || take("False"), damaged);
      else fail(damaged);
      seen += key.front();
      take(",");
    }
    std::ranges::sort(seen);
    require(seen == "dfs", damaged);
  }

  torch::Dtype dtype = at::kByte;
  bool big_endian = false;
  bool fortran_order = false;
  std::vector<std::int64_t> shape;

 private:
  static constexpr std::string_view damaged = "its header is damaged";

  bool take(std::string_view word) {
    rest_.remove_prefix(std::min(rest_.find_first_not_of(" \t\r\n"), rest_.size()));
    const bool found = rest_.starts_with(word);
    if (found) rest_.remove_prefix(word.size());
    return found;
  }

  void expect(std::string_view word) { require(take(word), damaged); }

  std::string_view quoted() {
    const std::string_view quote = take("\"") ? "\"" : (expect("'"), "'");
    const auto text = rest_.substr(0, rest_.find(quote));
    rest_.remove_prefix(text.size());
    expect(quote);
    return text;
  }

  void read_type() {
    require(!take("["),
            "it is a structured array. In Python, save each field as an array of its own");
    auto code = quoted();
    big_endian = code.starts_with('>');
    if (code.find_first_of("<>|=") == 0) code.remove_prefix(1);
    require(!code.starts_with('O'),
            "it is an object array, as NumPy makes of rows of different lengths, a dict or None. "
            "In Python, save arrays of numbers");
    require(!code.starts_with('U') && !code.starts_with('S'),
            "it is an array of strings. In Python, turn them into numbers");
    require(!code.starts_with('M') && !code.starts_with('m'),
            "it is an array of dates or durations. In Python, save its .astype('int64')");
    const auto* known = std::ranges::find(npy_types, code, &decltype(npy_types)::value_type::first);
    require(known != npy_types.end(), "no tensor has its type ", code.substr(0, 16),
            ". In Python, save its .astype('float32') or the like");
    dtype = known->second;
  }

  void read_shape() {
    expect("(");
    while (!take(")")) {
      require(shape.size() < most_dimensions, "it is past the limit of ", most_dimensions,
              " dimensions");
      const auto [end, error] =
          std::from_chars(rest_.data(), rest_.data() + rest_.size(), shape.emplace_back());
      require(error == std::errc(), damaged);
      rest_.remove_prefix(static_cast<std::size_t>(end - rest_.data()));
      take("L");  // from Python 2
      take(",");
    }
  }

  std::string_view rest_;
};

inline torch::Tensor with_bytes_swapped(const torch::Tensor& flat) {
  const auto width = flat.element_size() / (flat.is_complex() ? 2 : 1);
  if (width == 1 || flat.numel() == 0) return flat;
  return flat.view(at::kByte).view({-1, width}).flip(1).flatten().view(flat.scalar_type());
}

inline torch::Tensor parse_npy(const Bytes& file) {
  const auto start = file.text(0, std::min<std::uint64_t>(file.size, 12));
  require(npy_magic.starts_with(start.substr(0, npy_magic.size())), "it is not a .npy file");
  require(start.size() == 12, file.size == 0 ? "it is empty" : "it is truncated inside its header");
  const int version = static_cast<unsigned char>(start[6]);
  require(version >= 1 && version <= 3, "it has version ", version,
          " of the .npy format, and torchloop reads 1 to 3");
  const std::size_t width = version == 1 ? 2 : 4;
  std::uint64_t length = 0;
  start.copy(reinterpret_cast<char*>(&length), width, 8);
  require(length <= largest_header, "its header claims ", length, " bytes, past the limit of ",
          largest_header);
  const auto offset = 8 + width + length;
  require(offset <= file.size, "it is truncated inside its header");

  const auto text = file.text(8 + width, length);
  NpyHeader header(text);
  const auto bytes = bytes_needed(header.shape, header.dtype);
  if (!bytes) fail("its shape ", c10::IntArrayRef(header.shape), " is impossible");
  const auto held = file.size - offset;
  require(held >= *bytes, "it is truncated: the shape ", c10::IntArrayRef(header.shape), " needs ",
          *bytes, " bytes, and it holds ", held);
  require(
      held == *bytes, "it has ", held - *bytes,
      " more bytes after its array, as when several were saved to one file. Use np.savez for that");

  if (header.fortran_order) std::ranges::reverse(header.shape);
  auto tensor = tensor_at(file, offset, header.shape, header.dtype);
  if (header.big_endian) tensor = with_bytes_swapped(tensor.flatten()).view(header.shape);
  std::vector<std::int64_t> backwards;
  for (auto dimension = tensor.dim(); dimension-- > 0;) backwards.push_back(dimension);
  return header.fortran_order ? tensor.permute(backwards) : tensor;
}

/// What goes before the row-major values of a tensor.
inline std::string npy_header(const std::string& name, const torch::Tensor& tensor) {
  const auto* known =
      std::ranges::find(npy_types, tensor.scalar_type(), &decltype(npy_types)::value_type::second);
  require(known != npy_types.end(), "NumPy has no type for \"", name, "\", which is ",
          tensor.scalar_type(), "; convert it, or use .safetensors");
  auto text = text_of("{'descr': '", tensor.element_size() == 1 ? '|' : '<', known->first,
                      "', 'fortran_order': False, 'shape': (");
  for (const auto length : tensor.sizes()) text += text_of(length, ',');
  text += "), }";
  // So that the values start at a multiple of 64.
  text.resize((text.size() + 11 + 63) / 64 * 64 - 11, ' ');
  return text_of(npy_magic, '\1', '\0', little_endian(static_cast<std::uint16_t>(text.size() + 1)),
                 text, '\n');
}

}}}  // namespace torchloop::v1::detail
