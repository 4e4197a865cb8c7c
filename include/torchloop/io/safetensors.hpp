#pragma once

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>
#include <string>
#include <torchloop/core/state.hpp>
#include <torchloop/core/weights.hpp>
#include <torchloop/io/files.hpp>
#include <torchloop/io/stored.hpp>
#include <utility>
#include <vector>

namespace torchloop { inline namespace v1 { namespace detail {

using Metadata = std::map<std::string, std::string>;

inline std::string json_string(const std::string& text) {
  try {
    return nlohmann::json(text).dump();
  } catch (const nlohmann::json::exception&) {
    fail("the name \"", text, "\" is not UTF-8");
  }
}

/// Refuses deep nesting first, which would take the parser gigabytes.
inline nlohmann::json parse_json(const std::string& text) {
  int depth = 0;
  bool quoted = false;
  for (std::size_t i = 0; i < text.size(); ++i) {
    const char next = text[i];
    if (next == '\\') ++i;
    else if (next == '"') quoted = !quoted;
    else if (!quoted) depth += (next == '[' || next == '{') - (next == ']' || next == '}');
    require(depth <= 32, "its JSON is nested too deeply");
  }
  auto json = nlohmann::json::parse(text, nullptr, /*allow_exceptions=*/false);
  require(json.is_object(), "its JSON is damaged");
  return json;
}

struct Safetensors {
  std::string header;  // with the length before it
  Metadata metadata;
  std::vector<Stored> tensors;  // in the order of their data
};

inline std::vector<std::int64_t> lengths_in(const nlohmann::json& entry, const char* field,
                                            const std::string& name) {
  require(entry.contains(field) && entry[field].is_array(), '"', name, "\" has no ", field);
  std::vector<std::int64_t> lengths;
  for (const auto& length : entry[field]) {
    require(length.is_number_unsigned() && length.get<std::int64_t>() >= 0, '"', name,
            "\" has a bad number in its ", field);
    lengths.push_back(length.get<std::int64_t>());
  }
  return lengths;
}

inline Safetensors parse_safetensors(const Bytes& file) {
  require(file.size >= 8, "it has only ", file.size, " bytes");
  std::uint64_t length = 0;
  file.read(0, &length, 8);
  require(length <= largest_header, "its header claims ", length, " bytes, past the limit of ",
          largest_header);
  require(length <= file.size - 8, "it ends inside its header");
  Safetensors result{file.text(0, 8 + length), {}, {}};
  const auto json = parse_json(result.header.substr(8));

  std::multimap<std::pair<std::int64_t, std::int64_t>, Stored> by_offsets;
  for (const auto& [name, entry] : json.get_ref<const nlohmann::json::object_t&>()) {
    if (name == "__metadata__") {
      for (const auto& item : entry.items()) {
        if (item.value().is_string()) result.metadata[item.key()] = item.value().get<std::string>();
      }
      continue;
    }
    require(entry.contains("dtype") && entry["dtype"].is_string(), '"', name, "\" has no dtype");
    const auto type_name = entry["dtype"].get<std::string>();
    const auto dtype = dtype_named(&DtypeNames::safetensors, type_name);
    if (!dtype) fail('"', name, "\" has the unknown dtype ", type_name);
    const auto shape = lengths_in(entry, "shape", name);
    const auto offsets = lengths_in(entry, "data_offsets", name);
    require(offsets.size() == 2 && offsets[0] <= offsets[1] &&
                bytes_needed(shape, *dtype) == static_cast<std::uint64_t>(offsets[1] - offsets[0]),
            "the shape and the data_offsets of \"", name, "\" do not agree");
    const auto start = result.header.size() + static_cast<std::uint64_t>(offsets[0]);
    const auto read = [file, shape, type = *dtype, start] {
      auto tensor = at::empty(shape, type);
      file.read(start, tensor.data_ptr(), tensor.nbytes());
      return tensor;
    };
    by_offsets.emplace(std::pair(offsets[0], offsets[1]), Stored{name, *dtype, shape, read});
  }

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
    json += c10::str(',', json_string(key), ':', json_string(value));
  }
  json += '}';
  std::int64_t end = 0;
  for (const auto& [name, tensor] : tensors) {
    const auto dtype = names_of(tensor.scalar_type()).safetensors;
    require(!dtype.empty(), "safetensors cannot hold \"", name, "\", of type ",
            tensor.scalar_type());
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

inline std::string encode(const State& state) {
  std::string bytes;
  write_safetensors({state.tensors().begin(), state.tensors().end()},
                    [&](std::string_view part) { bytes += part; });
  return bytes;
}

inline State decode(std::string_view bytes) {
  State state;
  for (const auto& stored : open_safetensors(bytes_in_memory(bytes)).tensors) {
    state.set(stored.name, stored.read());
  }
  return state;
}

/// The tensors of all shards that a `model.safetensors.index.json` lists.
inline std::vector<Stored> open_shards(const std::filesystem::path& path) {
  const auto file = open_bytes(path);
  std::map<std::string, std::vector<std::string>> keys_by_shard;
  try {
    require(file.size <= largest_header, "it is past the limit of ", largest_header, " bytes");
    const auto index = parse_json(file.text(0, file.size));
    require(index.contains("weight_map") && index["weight_map"].is_object(),
            "it has no weight_map");
    for (const auto& item : index["weight_map"].items()) {
      const auto shard = item.value().is_string() ? item.value().get<std::string>() : "";
      const auto inside = std::filesystem::path(shard).lexically_normal();
      require(inside.has_filename() && inside.is_relative() && *inside.begin() != "..",
              "the shard of \"", item.key(), "\" is not a file in the index's folder");
      keys_by_shard[shard].push_back(item.key());
    }
  } catch (const Failure& failure) {
    fail(file.name, " is not an index of shards: ", failure.what());
  }
  std::vector<Stored> tensors;
  for (const auto& [shard, keys] : keys_by_shard) {
    std::map<std::string, Stored> held;
    for (const auto& stored : open_safetensors(open_bytes(path.parent_path() / shard)).tensors) {
      held.emplace(stored.name, stored);
    }
    for (const auto& key : keys) {
      require(held.contains(key), file.name, " lists \"", key, "\" in ", shard, ", which lacks it");
      tensors.push_back(held.at(key));
    }
  }
  return tensors;
}

}}}  // namespace torchloop::v1::detail
