#pragma once

#include <concepts>
#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <torchloop/core/definitions.hpp>
#include <torchloop/core/handles.hpp>
#include <torchloop/core/model_function.hpp>
#include <vector>

namespace torchloop { inline namespace v1 {

namespace detail {
struct ExportedModel;
class ModeRules;
}  // namespace detail

/// Options of `Exported`.
struct ExportedOptions {
  /// Trains and evaluates a plain archive of `model.train()`, as `torch.export.save` writes. Its
  /// gradients are then those of its graph, and `eval()` only turns dropout off and has norms use
  /// their statistics. The model may do otherwise, and nothing shows it.
  bool unchecked = false;
};

/// What an `Exported` model takes as one of its inputs.
struct InputType {
  torch::Dtype dtype;
  /// A size that varies is -1.
  std::vector<std::int64_t> shape;
};

/// A PyTorch model from a `.pt2` archive, as a module. It has Python's submodules, parameters and
/// buffers, with their names, ties and frozen flags. A copy shares them. It starts in eval mode,
/// and `Runtime::model` puts it in training mode unless `eval()` was called.
class Exported : public detail::LoadedModule {
 public:
  /// An archive from `torchloop.export` trains and evaluates. A plain one, from `save_model` or
  /// `torch.export.save`, runs as it was written.
  explicit Exported(const std::filesystem::path& archive, const ExportedOptions& options = {});
  /// Two plain archives, of `model.train()` and `model.eval()`. The second runs on the first one's
  /// weights. Nothing has compared their gradients with the model's.
  Exported(const std::filesystem::path& training, const std::filesystem::path& evaluation,
           const ExportedOptions& options = {});

  /// Takes the inputs in the order of `input_names`, and returns the first output.
  template <std::convertible_to<torch::Tensor>... Tensors>
  torch::Tensor forward(const Tensors&... inputs) {
    return forward(std::vector<torch::Tensor>{inputs...}).front();
  }
  /// Returns all outputs, in the order of `output_names`.
  std::vector<torch::Tensor> forward(const std::vector<torch::Tensor>& inputs);
  /// Takes the inputs by name, and returns all outputs by name. Entries that are no input, such as
  /// a batch's labels, are left aside.
  std::map<std::string, torch::Tensor> forward(const std::map<std::string, torch::Tensor>& inputs);

  /// The tensors among the arguments of the export. A nested one has its path, as in "batch.mask".
  std::vector<std::string> input_names() const;
  /// Their types and shapes, in the same order.
  std::vector<InputType> input_types() const;
  /// The keys of the outputs, or their places in a tuple, as in "logits", "0" or "states.1".
  std::vector<std::string> output_names() const;

  /// Runs each of these submodules under `tl::recompute`, and no others. A path is as in
  /// `named_modules`, and "*" in it stands for any one name, as in "layers.*".
  void recompute(const std::vector<std::string>& submodules);

  void to(torch::Device device, bool non_blocking = false) override;
  void to(torch::Dtype dtype, bool non_blocking = false) override;
  void to(torch::Device device, torch::Dtype dtype, bool non_blocking = false) override;

 private:
  std::shared_ptr<detail::ExportedModel> model_;
  std::shared_ptr<const detail::ModeRules> rules_;
};

/// A dimension of one of a model's inputs.
struct InputDimension {
  std::size_t input = 0, dimension = 1;
  /// Says that this input has its batch here and not in dimension 0, as an LSTM's state does.
  bool is_batch = false;
};

/// Options of `save_model`.
struct SaveModelOptions {
  /// The sizes that vary besides the batch's, such as a length. Where two inputs have the same size
  /// in the same dimension, and both are named, those stay equal.
  std::vector<InputDimension> varying{};
  /// Whether dimension 0 varies, in all inputs that have as many rows as the first.
  bool batch_varies = true;
};

namespace detail {
void save_traced(torch::nn::Module& module, const ModelFunction& forward, Tensors example,
                 const std::filesystem::path& path, const SaveModelOptions& options);
}  // namespace detail

/// Writes what a model does in eval mode, and its weights, as a `.pt2` archive: atomically, and
/// only once its graph has matched the model at sizes that were not traced. `example` has the
/// arguments of its `forward`. `torch.export.load` and `Exported` run the file, and `python -m
/// torchloop onnx` converts it.
template <ModuleLike Module>
void save_model(Module&& model, const std::vector<torch::Tensor>& example,
                const std::filesystem::path& path, const SaveModelOptions& options = {}) {
  // Its modes are put back, so a const model stays as it was.
  auto& module = const_cast<std::remove_const_t<detail::Pointee<Module>>&>(detail::pointee(model));
  detail::save_traced(module, detail::forward_of(module), example, path, options);
}

}}  // namespace torchloop::v1

#if TORCHLOOP_DEFINITIONS

#include <torchloop/io/weight_files.hpp>
#include <torchloop/models/mode_checks.hpp>
#include <torchloop/models/model_saver.hpp>
#include <torchloop/models/recomputed_blocks.hpp>
#include <torchloop/models/submodule_patterns.hpp>

namespace torchloop { inline namespace v1 {

namespace detail {

inline void with_archive(const std::filesystem::path& path,
                         const std::function<void(const Archive&)>& use) {
  const auto file = open_bytes(path);
  refuse_look_alike(file);
  const c10::InferenceMode trainable_tensors(false);
  reading_archive(file.name, [&] { use(open_pt2(file)); });
}

inline ExportedProgram& program_for(ExportedModel& model, bool training) {
  return !training && model.for_evaluation ? *model.for_evaluation : model.program;
}

inline void move_constants(ExportedProgram& program, torch::Device device) {
  for (auto& source : program.sources) {
    if (source.kind == ExportedProgram::Source::Kind::constant && source.tensor.device() != device)
      source.tensor = source.tensor.to(device);
  }
}

/// That of the weights or, in a model with none, of the inputs.
inline torch::Device device_of(const ExportedProgram& program,
                               const std::vector<torch::Tensor>& inputs) {
  for (const auto& source : program.sources) {
    if (source.kind <= ExportedProgram::Source::Kind::buffer) return source.tensor.device();
  }
  return inputs.empty() ? torch::kCPU : inputs.front().device();
}

inline std::vector<FreeSize> free_sizes_of(const Tensors& example,
                                           const SaveModelOptions& options) {
  auto varying = options.varying;
  const auto size_of = [&](const InputDimension& place) {
    require(place.input < example.size() && place.dimension < example[place.input].sizes().size(),
            "the example has no dimension ", place.dimension, " of input ", place.input);
    require(example[place.input].numel() > 0, "the example's input ", place.input, " is empty");
    return example[place.input].sizes()[place.dimension];
  };
  for (std::size_t i = 0; options.batch_varies && i < example.size(); ++i) {
    const auto is_named = [&](const InputDimension& place) {
      return place.input == i && place.is_batch;
    };
    if (example[i].dim() == 0 || std::ranges::any_of(varying, is_named)) continue;
    const auto batch = std::ranges::find_if(varying, &InputDimension::is_batch);
    if (batch == varying.end() || size_of(*batch) == example[i].size(0))
      varying.push_back({i, 0, true});
  }
  std::map<std::tuple<bool, std::size_t, std::int64_t>, FreeSize> found;
  std::set<std::pair<std::size_t, std::size_t>> seen;
  std::ranges::stable_partition(varying, &InputDimension::is_batch);
  for (const auto& place : varying) {
    if (!seen.emplace(place.input, place.dimension).second) continue;
    auto& size = found[{!place.is_batch, place.is_batch ? 0 : place.dimension, size_of(place)}];
    size.places.emplace_back(place.input, place.dimension);
    size.is_batch = place.is_batch;
  }
  std::vector<FreeSize> sizes;
  sizes.reserve(found.size());
  for (const auto& entry : found) sizes.push_back(entry.second);
  return sizes;
}

/// As Python's arguments, so with no dots.
inline std::vector<std::string> input_names_of(const torch::nn::Module& module, std::size_t count) {
  std::vector<std::string> names;
  if (const auto* exported = module.as<Exported>()) names = exported->input_names();
  for (auto& name : names) std::ranges::replace(name, '.', '_');
  while (names.size() < count)
    names.push_back(count == 1 ? "input" : text_of("input_", names.size()));
  return names;
}

TORCHLOOP_INLINE void save_traced(torch::nn::Module& module, const ModelFunction& forward,
                                  Tensors example, const std::filesystem::path& path,
                                  const SaveModelOptions& options) try {
  require(extension_of(path) == ".pt2",
          "its name must end in .pt2. For ONNX, then run python -m torchloop onnx");
  require(!example.empty() && std::ranges::all_of(example, &torch::Tensor::defined),
          "the example needs a tensor for each input");
  const c10::InferenceMode ordinary_tensors(false);
  const torch::NoGradGuard no_gradients;
  const auto weights = weights_of(module);
  const auto device = (weights.empty() ? example.front() : weights.front().second).device();
  for (auto& input : example) input = input.detach().to(device);
  const AutocastScope full_precision(device.type(), Precision::fp32);
  const EvalMode evaluating({&module});
  const auto archive = ModelSaver(module, forward, example, free_sizes_of(example, options))
                           .checked_archive(input_names_of(module, example.size()));
  write_atomically(path, [&](const File& file) { archive.write_to(file); });
} catch (const Failure& failure) {
  const std::string_view cause = failure.what();
  fail("save_model: cannot write the model to ", path.string(), ": ", cause,
       cause.find("size") == cause.npos
           ? ""
           : ". For the example's sizes alone, set .batch_varies = false and leave .varying empty");
}

}  // namespace detail

TORCHLOOP_INLINE Exported::Exported(const std::filesystem::path& archive,
                                    const ExportedOptions& options)
    : LoadedModule("Exported") {
  detail::with_archive(archive, [&](const detail::Archive& opened) {
    detail::ModelLoader loader(*this);
    model_ = std::make_shared<detail::ExportedModel>(
        opened.is_checked ? loader.checked(opened.read)
                          : loader.plain(opened.read, options.unchecked));
  });
  using Rules = detail::ModeRules;
  const auto& evaluation = model_->for_evaluation;
  if (!evaluation && options.unchecked) detail::guess_resting_layers(*model_);
  rules_ =
      std::make_shared<Rules>(options.unchecked ? Rules()
                              : evaluation ? Rules::of_pair(*model_, *evaluation)
                                           : Rules::of_plain(model_->program, archive.string()));
}

TORCHLOOP_INLINE Exported::Exported(const std::filesystem::path& training,
                                    const std::filesystem::path& evaluation,
                                    const ExportedOptions& options)
    : LoadedModule("Exported") {
  detail::ModelLoader loader(*this);
  detail::with_archive(training, [&](const detail::Archive& opened) {
    detail::require(!opened.is_checked,
                    "torchloop.export wrote it, so it has both modes. Give it alone");
    model_ = std::make_shared<detail::ExportedModel>(loader.plain(opened.read, /*switches=*/true));
  });
  detail::with_archive(evaluation, [&](const detail::Archive& opened) {
    loader.add_evaluation(opened.read, *model_);
  });
  detail::guess_resting_layers(*model_);
  const auto& second = detail::program_for(*model_, /*training=*/false);
  if (!options.unchecked) detail::require_both_modes(model_->program, second);
  rules_ = std::make_shared<detail::ModeRules>(
      options.unchecked ? detail::ModeRules() : detail::ModeRules::of_pair(*model_, second));
}

TORCHLOOP_INLINE std::vector<torch::Tensor> Exported::forward(
    const std::vector<torch::Tensor>& inputs) {
  auto& program = detail::program_for(*model_, !rules_->evaluates(*model_, is_training()));
  program.rules.check(inputs);
  const auto device = detail::device_of(program, inputs);
  detail::move_constants(program, device);
  return detail::run_program(program, inputs,
                             {device, [this](std::size_t module) {
                                return module == 0 ? is_training()
                                                   : model_->modules[module]->is_training();
                              }});
}

TORCHLOOP_INLINE std::map<std::string, torch::Tensor> Exported::forward(
    const std::map<std::string, torch::Tensor>& inputs) {
  const auto& program = detail::program_for(*model_, is_training());
  std::vector<torch::Tensor> listed;
  for (const auto& name : program.rules.names()) {
    const auto found = inputs.find(name);
    if (found == inputs.end())
      detail::fail("Exported: the input \"", name, "\" is missing; the model takes ",
                   c10::Join(", ", program.rules.names()));
    listed.push_back(found->second);
  }
  const auto outputs = forward(listed);
  std::map<std::string, torch::Tensor> named;
  for (std::size_t i = 0; i < outputs.size(); ++i) named[program.outputs[i].first] = outputs[i];
  return named;
}

TORCHLOOP_INLINE std::vector<std::string> Exported::input_names() const {
  return detail::program_for(*model_, is_training()).rules.names();
}

TORCHLOOP_INLINE std::vector<InputType> Exported::input_types() const {
  std::vector<InputType> types;
  for (const auto& [dtype, sizes] : detail::program_for(*model_, is_training()).rules.inputs()) {
    auto& shape = types.emplace_back(InputType{dtype, {}}).shape;
    for (const auto& size : sizes) shape.push_back(size.formula.empty() ? size.least : -1);
  }
  return types;
}

TORCHLOOP_INLINE std::vector<std::string> Exported::output_names() const {
  std::vector<std::string> names;
  for (const auto& output : detail::program_for(*model_, is_training()).outputs)
    names.push_back(output.first);
  return names;
}

TORCHLOOP_INLINE void Exported::recompute(const std::vector<std::string>& submodules) {
  auto& program = model_->program;
  program.recomputing = detail::with_recomputed_blocks(
      program.graph, detail::regions_of(program.modules, submodules));
}

TORCHLOOP_INLINE void Exported::to(torch::Device device, bool non_blocking) {
  Module::to(device, non_blocking);
  for (const bool training : {true, false})
    detail::move_constants(detail::program_for(*model_, training), device);
}

TORCHLOOP_INLINE void Exported::to(torch::Dtype dtype, bool) {
  detail::fail("Exported: its graph has its types written in, so it cannot become ", dtype,
               ". Convert the model before the export, or give the Runtime a precision");
}

TORCHLOOP_INLINE void Exported::to(torch::Device, torch::Dtype dtype, bool non_blocking) {
  to(dtype, non_blocking);
}

}}  // namespace torchloop::v1

#endif
