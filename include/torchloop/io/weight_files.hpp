#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <torchloop/io/checkpoint_file.hpp>
#include <torchloop/io/look_alikes.hpp>
#include <torchloop/io/matching.hpp>
#include <torchloop/io/pt_reader.hpp>
#include <torchloop/io/safetensors.hpp>
#include <vector>

namespace torchloop { inline namespace v1 { namespace detail {

inline std::string extension_of(const std::filesystem::path& path) {
  auto extension = path.extension().string();
  for (auto& letter : extension) letter = static_cast<char>(std::tolower(letter & 0xff));
  return extension;
}

/// With `any_root`, a .pt file may also be one tensor, or a list of them.
inline WeightFile open_one_file(const Bytes& file,
                                const std::shared_ptr<PtArchive::LastRecord>& last,
                                bool any_root = false) {
  refuse_look_alike(file);
  // By content, since people also name these files .bin, .ckpt and .pth.tar.
  const auto start = file.text(0, std::min<std::uint64_t>(file.size, 9));
  const bool braced = start.size() == 9 && start.back() == '{';
  const bool safetensors =
      braced || (extension_of(file.name) == ".safetensors" && !start.starts_with("PK\3\4"));
  if (!safetensors) return open_pt(file, last, any_root);
  auto opened = open_safetensors(file);
  return {.tensors = std::move(opened.tensors),
          .is_checkpoint = opened.metadata.contains("torchloop")};
}

/// One model of a checkpoint, or with no name its only one.
inline WeightFile open_model_in_checkpoint(const std::filesystem::path& path, std::string model) {
  const auto saved = read_checkpoint_file(open_bytes(path), /*verifies=*/true);
  auto models = names_below(saved, "model");
  models.merge(names_below(saved, "omitted"));
  if (model.empty() && models.size() == 1) model = *models.begin();
  require(models.contains(model), "load_weights: ", path.string(), " is a checkpoint with ",
          models.empty()
              ? "no model"
              : "the models " + c10::Join(", ", models) + ". Name one of them as .model");
  WeightFile file{as_if_stored(saved.get<State>("model/" + model).tensors())};
  const auto omitted = saved.get<State>("omitted/" + model);
  for (const auto& [key, checksum] : omitted.tensors())
    file.omitted[key] = checksum.item<std::int64_t>();
  return file;
}

/// What an index such as `model.safetensors.index.json` lists: each shard with its keys.
inline std::map<std::string, std::vector<std::string>> read_index(const Bytes& file) {
  std::map<std::string, std::vector<std::string>> keys_by_shard;
  bool has_map = false;
  require(file.size <= largest_header, "it is past the limit of ", largest_header, " bytes");
  JsonWalk::over(file.text(0, file.size),
                 [&](const JsonWalk::Path& path, const nlohmann::json& value) {
                   if (path[0] != "weight_map") return;
                   if (path.size() == 1) has_map = value.is_object();
                   if (path.size() != 2 || !has_map) return;
                   const auto shard = value.is_string() ? value.get<std::string>() : "";
                   const auto inside = std::filesystem::path(shard).lexically_normal();
                   require(inside.has_filename() && inside.is_relative() && *inside.begin() != "..",
                           "the shard of \"", path[1], "\" is not a file in the index's folder");
                   keys_by_shard[shard].push_back(path[1]);
                 });
  require(has_map, "it has no weight_map");
  return keys_by_shard;
}

inline WeightFile open_shards(const std::filesystem::path& path,
                              const std::shared_ptr<PtArchive::LastRecord>& last) {
  const auto file = open_bytes(path);
  refuse_look_alike(file);
  std::map<std::string, std::vector<std::string>> keys_by_shard;
  try {
    keys_by_shard = read_index(file);
  } catch (const SystemFailure&) {
    throw;
  } catch (const Failure& failure) {
    fail(file.name, " is not an index of shards: ", failure.what());
  }
  WeightFile all;
  for (const auto& [shard, keys] : keys_by_shard) {
    std::map<std::string, Stored> held;
    std::string problem;
    try {
      for (const auto& stored : open_one_file(open_bytes(path.parent_path() / shard), last).tensors)
        held.emplace(stored.name, stored);
    } catch (const Failure& failure) {
      problem = failure.what();
    }
    for (const auto& key : keys) {
      if (held.contains(key)) all.tensors.push_back(held.at(key));
      else
        all.tensors.push_back(unreadable(
            key, problem.empty() ? text_of("it lists \"", key, "\" in ", shard, ", which lacks it")
                                 : problem));
    }
  }
  return all;
}

/// The tensors of a weights file in any format, unread.
inline WeightFile open_weights(const std::filesystem::path& path, const std::string& model = "") {
  require(!std::filesystem::is_directory(path), "cannot read ", path.string(),
          ": it is a directory; name the weights file or the index inside it");
  const auto last = std::make_shared<PtArchive::LastRecord>();
  auto file = extension_of(path) == ".json" ? open_shards(path, last)
                                            : open_one_file(open_bytes(path), last);
  if (file.is_checkpoint) return open_model_in_checkpoint(path, model);
  require(model.empty(), "load_weights: .model names a model of a checkpoint, and ", path.string(),
          " is none");
  return file;
}

}}}  // namespace torchloop::v1::detail
