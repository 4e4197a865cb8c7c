#pragma once

#include <filesystem>
#include <functional>
#include <set>
#include <string>
#include <torchloop/core/handles.hpp>
#include <torchloop/io/matching.hpp>
#include <torchloop/io/pt_reader.hpp>
#include <torchloop/io/pt_writer.hpp>
#include <torchloop/io/safetensors.hpp>
#include <vector>

namespace torchloop { inline namespace v1 {

/// Options of `load_weights`.
struct LoadOptions {
  /// Keys that start with one of these, after `rename`, are left out in the file and the model.
  std::vector<std::string> skip{};
  /// Turns a key of the file into the model's key.
  std::function<std::string(const std::string&)> rename{};
};

namespace detail {

inline std::string extension_of(const std::filesystem::path& path) {
  auto extension = path.extension().string();
  for (auto& letter : extension) letter = static_cast<char>(std::tolower(letter & 0xff));
  return extension;
}

inline std::vector<Stored> open_weights(const std::filesystem::path& path) {
  if (extension_of(path) == ".json") return open_shards(path);
  const auto file = open_bytes(path);
  // By content, since people also name these files .bin, .ckpt and .pth.tar.
  const auto start = file.text(0, std::min<std::uint64_t>(file.size, 9));
  const bool braced = start.size() == 9 && start.back() == '{';
  const bool safetensors =
      braced || (extension_of(path) == ".safetensors" && !start.starts_with("PK\3\4"));
  return safetensors ? open_safetensors(file).tensors : open_pt(file);
}

inline void load_module(const torch::nn::Module& module, const std::filesystem::path& path,
                        const LoadOptions& options) {
  const auto skipped = [&](const std::string& key) {
    return std::ranges::any_of(options.skip,
                               [&](const auto& start) { return key.starts_with(start); });
  };
  auto stored = open_weights(path);
  for (auto& entry : stored) {
    if (options.rename) entry.name = options.rename(entry.name);
  }
  std::erase_if(stored, [&](const Stored& entry) { return skipped(entry.name); });
  std::set<std::string_view> keys;
  for (const auto& entry : stored) {
    require(keys.insert(entry.name).second, "load_weights: two keys of ", path.string(),
            " become \"", entry.name, '"');
  }
  auto weights = weights_of(module);
  std::erase_if(weights, [&](const auto& weight) { return skipped(weight.first); });
  match_weights(weights, stored, "load_weights: " + path.string() + " does not fit the model")
      .run();
}

inline void save_module(const torch::nn::Module& module, const std::filesystem::path& path) {
  const auto extension = extension_of(path);
  const bool safetensors = extension == ".safetensors";
  require(safetensors || extension == ".pt" || extension == ".pth", "save_weights: the name ",
          path.string(), " must end in .safetensors, .pt or .pth");
  const auto weights = weights_of(module);
  write_atomically(path, [&](const File& file) {
    if (!safetensors) write_pt(weights, file);
    else write_safetensors(without_ties(weights), [&](std::string_view part) { file.write(part); });
  });
}

}  // namespace detail

/// Writes a model's parameters and buffers under PyTorch's key names, atomically. The name's
/// ending chooses the format: `.safetensors`, `.pt` or `.pth`.
template <detail::ModuleLike Module>
void save_weights(const Module& model, const std::filesystem::path& path) {
  detail::save_module(detail::pointee(model), path);
}

/// Loads a safetensors file, an index of shards or a `torch.save`d state dict: all of it, or
/// nothing. Other float types are converted to the model's.
template <detail::ModuleLike Module>
void load_weights(const Module& model, const std::filesystem::path& path,
                  const LoadOptions& options = {}) {
  detail::load_module(detail::pointee(model), path, options);
}

/// Copies parameters and buffers between two models of one structure, on any devices.
template <detail::ModuleLike From, detail::ModuleLike To>
void copy_weights(const From& from, const To& to) {
  detail::match_weights(detail::weights_of(detail::pointee(to)),
                        detail::as_if_stored(detail::weights_of(detail::pointee(from))),
                        "copy_weights: the models differ")
      .run();
}

}}  // namespace torchloop::v1
