#pragma once

#include <algorithm>
#include <map>
#include <optional>
#include <string>
#include <torchloop/core/state.hpp>
#include <torchloop/core/weights.hpp>
#include <torchloop/io/files.hpp>
#include <torchloop/io/json.hpp>
#include <torchloop/io/stored.hpp>
#include <utility>
#include <vector>

namespace torchloop { inline namespace v1 { namespace detail {

/// Only checkpoints use metadata, and they have a few entries. Those past this many are not kept.
inline constexpr std::size_t most_metadata = 64;

using Metadata = std::map<std::string, std::string>;

struct Safetensors {
  std::string header;  // with the length before it
  Metadata metadata;
  std::vector<Stored> tensors;  // in the order of their data
};

/// What a header says of one tensor.
struct HeaderEntry {
  /// `path` starts with the tensor's name.
  void take(const JsonWalk::Path& path, const nlohmann::json& value) {
    const auto& field = path[1];
    if (field == "dtype" && path.size() == 2 && value.is_string()) dtype = value.get<std::string>();
    if (field != "shape" && field != "data_offsets") return;
    auto& list = field == "shape" ? shape : offsets;
    if (path.size() == 2) {
      require(value.is_array(), '"', name, "\" has no ", field);
      list.emplace();
      return;
    }
    require(value.is_number_unsigned() && value.get<std::int64_t>() >= 0, '"', name,
            "\" has a bad number in its ", field);
    if (!list || list->size() == most_dimensions)
      fail('"', name, "\" is past the limit of ", most_dimensions, " numbers in its ", field);
    list->push_back(value.get<std::int64_t>());
  }

  /// The tensor with its offsets, which count from `data_start`.
  std::pair<std::pair<std::int64_t, std::int64_t>, Stored> in(const Bytes& file,
                                                              std::uint64_t data_start) const {
    if (!dtype || !shape || !offsets)
      fail('"', name, "\" has no ", !dtype ? "dtype" : !shape ? "shape" : "data_offsets");
    const auto type = dtype_named(&DtypeNames::safetensors, *dtype);
    const auto& ends = *offsets;
    require(
        ends.size() == 2 && ends[0] <= ends[1] &&
            (!type || bytes_needed(*shape, *type) == static_cast<std::uint64_t>(ends[1] - ends[0])),
        "the shape and the data_offsets of \"", name, "\" do not agree");
    if (!type)
      return {{ends[0], ends[1]},
              unreadable(name, text_of('"', name, "\" has the unknown dtype ", *dtype))};
    const auto read = [file, sizes = *shape, element = *type,
                       start = data_start + static_cast<std::uint64_t>(ends[0])] {
      return tensor_at(file, start, sizes, element);
    };
    return {{ends[0], ends[1]}, {name, *type, *shape, read}};
  }

  std::string name;
  std::optional<std::string> dtype{};
  std::optional<std::vector<std::int64_t>> shape{}, offsets{};
};

inline Safetensors parse_safetensors(const Bytes& file) {
  require(file.size >= 8, "it has only ", file.size, " bytes");
  std::uint64_t length = 0;
  file.read(0, &length, 8);
  require(length <= largest_header, "its header claims ", length, " bytes, past the limit of ",
          largest_header);
  require(length <= file.size - 8, "it ends inside its header");
  Safetensors result{file.text(0, 8 + length), {}, {}};

  std::multimap<std::pair<std::int64_t, std::int64_t>, Stored> by_offsets;
  std::optional<HeaderEntry> entry;
  const auto close_entry = [&] {
    if (const auto whole = std::exchange(entry, std::nullopt))
      by_offsets.insert(whole->in(file, result.header.size()));
  };
  JsonWalk::over(std::string_view(result.header).substr(8), [&](const JsonWalk::Path& path,
                                                                const nlohmann::json& value) {
    if (path.size() == 1) {
      close_entry();
      if (path[0] != "__metadata__") entry = {path[0]};
    } else if (entry) {
      entry->take(path, value);
    } else if (path.size() == 2 && value.is_string() && result.metadata.size() < most_metadata) {
      result.metadata[path[1]] = value.get<std::string>();
    }
  });
  close_entry();

  std::int64_t end = 0;
  for (auto& [offsets, stored] : by_offsets) {
    require(offsets.first == end, "there is a gap or an overlap before \"", stored.name, '"');
    end = offsets.second;
    result.tensors.push_back(std::move(stored));
  }
  const auto held = file.size - result.header.size();
  require(static_cast<std::uint64_t>(end) == held, "its header describes ", end,
          " bytes of data, but it holds ", held);
  return result;
}

inline Safetensors open_safetensors(const Bytes& file) {
  try {
    return parse_safetensors(file);
  } catch (const SystemFailure&) {
    throw;
  } catch (const Failure& failure) {
    fail(file.name, " is not a whole safetensors file: ", failure.what());
  }
}

/// Sorts the tensors into the order of their data, widest first so that each is aligned, and
/// returns what goes before that data.
inline std::string safetensors_header(NamedTensors& tensors, const Metadata& metadata) {
  std::ranges::stable_sort(tensors, std::greater(),
                           [](const auto& named) { return named.second.element_size(); });
  std::string json = R"({"__metadata__":{"format":"pt")";
  for (const auto& [key, value] : metadata) {
    json += text_of(',', json_string(key), ':', json_string(value));
  }
  json += '}';
  std::int64_t end = 0;
  for (const auto& [name, tensor] : tensors) {
    const auto dtype = names_of(tensor.scalar_type()).safetensors;
    require(!dtype.empty(), "safetensors cannot hold \"", name, "\", of type ",
            tensor.scalar_type(), "; a .pt file can");
    const auto start = std::exchange(end, end + tensor.numel() * tensor.element_size());
    std::string shape;
    for (const auto size : tensor.sizes()) {
      shape += (shape.empty() ? "" : ",") + std::to_string(size);
    }
    json += ',' + json_string(name) + R"(:{"dtype":")" + std::string(dtype) + R"(","shape":[)" +
            shape + R"(],"data_offsets":[)" + std::to_string(start) + ',' + std::to_string(end) +
            "]}";
  }
  json += '}';
  json.resize((json.size() + 7) / 8 * 8, ' ');
  require(json.size() <= largest_header, "safetensors: the header would be past the limit of ",
          largest_header, " bytes");
  return little_endian<std::uint64_t>(json.size()) + json;
}

inline void write_safetensors(NamedTensors tensors,
                              const std::function<void(std::string_view)>& write) {
  write(safetensors_header(tensors, {}));
  for (const auto& named : tensors) write(bytes_of(as_stored(named.second)));
}

/// Ends the key of a complex tensor that safetensors has no type for, and that is stored as pairs.
inline constexpr std::string_view pairs_mark = "#complex";

inline NamedTensors storable(const State& state) {
  NamedTensors tensors;
  for (const auto& [key, tensor] : state.tensors()) {
    if (!tensor.is_complex() || tensor.scalar_type() == at::kComplexFloat)
      tensors.emplace_back(key, tensor);
    else
      tensors.emplace_back(text_of(key, pairs_mark),
                           at::view_as_real(tensor.detach().resolve_conj()));
  }
  return tensors;
}

/// Undoes `storable`.
inline Stored as_it_was_given(Stored stored) {
  if (!stored.name.ends_with(pairs_mark) || stored.shape.empty()) return stored;
  stored.name.resize(stored.name.size() - pairs_mark.size());
  stored.dtype = c10::toComplexType(stored.dtype);
  stored.shape.pop_back();
  stored.read = [pairs = stored.read] { return at::view_as_complex(pairs()); };
  return stored;
}

inline std::string encode(const State& state) {
  std::string bytes;
  write_safetensors(storable(state), [&](std::string_view part) { bytes += part; });
  return bytes;
}

inline State decode(std::string_view bytes) {
  State state;
  for (const auto& entry : open_safetensors(bytes_in_memory(bytes)).tensors) {
    const auto stored = as_it_was_given(entry);
    state.set(stored.name, stored.read());
  }
  return state;
}

}}}  // namespace torchloop::v1::detail
