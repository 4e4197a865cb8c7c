#pragma once

#include <filesystem>
#include <functional>
#include <string>
#include <torchloop/core/definitions.hpp>
#include <torchloop/core/handles.hpp>
#include <vector>

namespace torchloop { inline namespace v1 {

/// Options of `load_weights`.
struct LoadOptions {
  /// Keys that start with one of these, after `rename`, are left out in the file and the model.
  std::vector<std::string> skip{};
  /// Turns a key of the file into the model's key.
  std::function<std::string(const std::string&)> rename{};
  /// Weights that the file lacks stay as they are. A key that the model lacks is still a failure.
  bool partial = false;
  /// In a checkpoint that has several models, the name of the one to take.
  std::string model{};
};

/// Options of `save_weights`.
struct SaveWeightsOptions {
  /// Leaves out the parameters that require no gradient, as around adapters.
  bool trainable_only = false;
  /// Turns a key of the model into the file's key.
  std::function<std::string(const std::string&)> rename{};
  /// With false it leaves out the buffers. Those may have changed in training, as a BatchNorm's
  /// statistics do even where its parameters are frozen.
  bool buffers = true;
};

namespace detail {

void load_module(const torch::nn::Module& module, const std::filesystem::path& path,
                 const LoadOptions& options);
void save_module(const torch::nn::Module& module, const std::filesystem::path& path,
                 const SaveWeightsOptions& options);
void copy_module(const torch::nn::Module& from, const torch::nn::Module& to);

}  // namespace detail

/// Writes a model's parameters and buffers under PyTorch's key names, atomically. The name's
/// ending chooses the format: `.safetensors`, `.pt` or `.pth`.
template <ModuleLike Module>
void save_weights(const Module& model, const std::filesystem::path& path,
                  const SaveWeightsOptions& options = {}) {
  detail::save_module(detail::pointee(model), path, options);
}

/// Loads a safetensors file, an index of shards, a `torch.save`d state dict or a checkpoint's
/// model: all of it, or nothing. Other float types are converted to the model's.
template <ModuleLike Module>
void load_weights(const Module& model, const std::filesystem::path& path,
                  const LoadOptions& options = {}) {
  detail::load_module(detail::pointee(model), path, options);
}

/// Copies parameters and buffers between two models of one structure, on any devices.
template <ModuleLike From, ModuleLike To>
void copy_weights(const From& from, const To& to) {
  detail::copy_module(detail::pointee(from), detail::pointee(to));
}

}}  // namespace torchloop::v1

#if TORCHLOOP_DEFINITIONS

#include <set>
#include <torchloop/core/modes.hpp>
#include <torchloop/io/matching.hpp>
#include <torchloop/io/original_weights.hpp>
#include <torchloop/io/pt_writer.hpp>
#include <torchloop/io/weight_files.hpp>

namespace torchloop { inline namespace v1 { namespace detail {

inline std::set<std::string> not_persistent_in(const torch::nn::Module& module) {
  std::set<std::string> keys;
  for_each_loaded(module, [&](const std::string& path, const LoadedModule& part) {
    for (const auto& name : part.not_persistent) keys.insert(path + name);
  });
  return keys;
}

/// Leaves out the tensors of objects that have none of the model's keys, such as a `defaultdict` of
/// metrics beside the weights. Where no weight is found at all, they stay, to be listed.
inline void drop_other_objects(std::vector<Stored>& stored, const NamedTensors& weights) {
  const std::map<std::string, torch::Tensor> wanted(weights.begin(), weights.end());
  std::set<std::string> with_weights;
  for (const auto& entry : stored) {
    if (wanted.contains(entry.name)) with_weights.insert(entry.inside);
  }
  if (with_weights.empty() && !weights.empty()) return;
  std::erase_if(stored, [&](const Stored& entry) {
    return !entry.inside.empty() && !with_weights.contains(entry.inside);
  });
}

/// A weight of which a checkpoint has only the checksum. The model's own serves if it has that.
inline Stored omitted_weight(const std::string& key, std::int64_t checksum,
                             const NamedTensors& weights) {
  const auto own = std::ranges::find(weights, key, &NamedTensors::value_type::first);
  if (own != weights.end() && checksum_of(own->second) == checksum)
    return as_if_stored(std::array{*own}).front();
  return unreadable(
      key, text_of("it was saved with save_frozen off, and its run began with another frozen ", key,
                   " than this model has. Load the same frozen weights first"));
}

TORCHLOOP_INLINE void load_module(const torch::nn::Module& module,
                                  const std::filesystem::path& path, const LoadOptions& options) {
  const auto skipped = [&](const std::string& key) {
    return std::ranges::any_of(options.skip,
                               [&](const auto& start) { return key.starts_with(start); });
  };
  auto weights = weights_of(module);
  std::erase_if(weights, [&](const auto& weight) { return skipped(weight.first); });
  auto file = open_weights(path, options.model);
  auto& stored = file.tensors;
  const auto& advice = file.advice;

  for (auto& entry : stored) {
    if (options.rename) entry.name = options.rename(entry.name);
  }
  for (const auto& [key, checksum] : file.omitted)
    stored.push_back(omitted_weight(options.rename ? options.rename(key) : key, checksum, weights));
  std::erase_if(stored, [&](const Stored& entry) { return skipped(entry.name); });
  drop_other_objects(stored, weights);
  std::set<std::string_view> keys;
  for (const auto& entry : stored) {
    require(keys.insert(entry.name).second, "load_weights: two keys of ", path.string(),
            " become \"", entry.name, '"');
    try {
      entry.check();
    } catch (const Failure& failure) {
      fail("cannot read ", path.string(), ": ", failure.what());
    }
  }
  std::erase_if(weights, [&, optional = not_persistent_in(module)](const auto& weight) {
    return optional.contains(weight.first) && !keys.contains(weight.first);
  });
  if (options.partial) {
    require(!stored.empty(), "load_weights: ", path.string(), " has no weights to load");
    // Where no key fits, the message needs all of the model's for its hint.
    const auto is_absent = [&](const auto& weight) { return !keys.contains(weight.first); };
    if (!std::ranges::all_of(weights, is_absent)) std::erase_if(weights, is_absent);
  }
  match_weights(weights, stored,
                "load_weights: " + path.string() + " does not fit the model" +
                    (advice.empty() ? "" : ". " + advice))
      .run();
}

TORCHLOOP_INLINE void save_module(const torch::nn::Module& module,
                                  const std::filesystem::path& path,
                                  const SaveWeightsOptions& options) {
  const auto extension = extension_of(path);
  const bool safetensors = extension == ".safetensors";
  require(safetensors || extension == ".pt" || extension == ".pth", "save_weights: the name ",
          path.string(), " must end in .safetensors, .pt or .pth");
  auto weights = weights_of(module);
  const TensorSet parameters(module.parameters());
  std::erase_if(weights, [&, left_out = not_persistent_in(module)](const auto& weight) {
    return parameters.contains(weight.second)
               ? options.trainable_only && !weight.second.requires_grad()
               : !options.buffers || left_out.contains(weight.first);
  });
  require(!options.trainable_only ||
              std::ranges::any_of(module.parameters(), &torch::Tensor::requires_grad),
          "save_weights: trainable_only is set, but no parameter requires a gradient");
  std::set<std::string> keys;
  for (auto& [key, tensor] : weights) {
    if (options.rename) key = options.rename(key);
    require(keys.insert(key).second, "save_weights: two keys of the model become \"", key, '"');
  }
  write_atomically(path, [&](const File& file) {
    if (!safetensors) write_pt(weights, file);
    else write_safetensors(without_ties(weights), [&](std::string_view part) { file.write(part); });
  });
}

TORCHLOOP_INLINE void copy_module(const torch::nn::Module& from, const torch::nn::Module& to) {
  match_weights(weights_of(to), as_if_stored(weights_of(from)), "copy_weights: the models differ")
      .run();
}

}}}  // namespace torchloop::v1::detail

#endif
