#pragma once

#include <torch/nn/module.h>

#include <concepts>
#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <torchloop/core/definitions.hpp>
#include <vector>

namespace torchloop { inline namespace v1 {

namespace detail {
struct ExportedModel;
}  // namespace detail

/// Options of `Exported`.
struct ExportedOptions {
  /// Runs the graph as it is where it cannot follow a mode, as when it was exported in eval mode
  /// and is trained. Otherwise that is a failure.
  bool unchecked = false;
};

/// A PyTorch model that `torch.export.save` wrote, as a module that trains. It has Python's
/// submodules, parameters and buffers, with their names, ties and frozen flags. A copy shares them.
class Exported : public torch::nn::Module {
 public:
  /// Reads an archive of `model.train()`. `eval()`, also of a submodule, then turns dropout off and
  /// has norms use their statistics.
  explicit Exported(const std::filesystem::path& archive, const ExportedOptions& options = {});
  /// For a model whose modes differ by more than that. The second archive is of `model.eval()`, and
  /// runs on the first one's weights.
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
  ExportedOptions options_;
};

}}  // namespace torchloop::v1

#if TORCHLOOP_DEFINITIONS

#include <torchloop/models/mode_checks.hpp>
#include <torchloop/models/recomputed_blocks.hpp>
#include <torchloop/models/submodule_patterns.hpp>

namespace torchloop { inline namespace v1 {

namespace detail {

inline void with_archive(const std::filesystem::path& path,
                         const std::function<void(const ReadRecord&)>& use) {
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

}  // namespace detail

TORCHLOOP_INLINE Exported::Exported(const std::filesystem::path& archive,
                                    const ExportedOptions& options)
    : Module("Exported"), options_(options) {
  detail::with_archive(archive,
                       [&](const auto& read) { model_ = detail::load_exported(read, *this); });
  detail::find_mode_faults(*model_, archive.string());
}

TORCHLOOP_INLINE Exported::Exported(const std::filesystem::path& training,
                                    const std::filesystem::path& evaluation,
                                    const ExportedOptions& options)
    : Module("Exported"), options_(options) {
  detail::with_archive(training,
                       [&](const auto& read) { model_ = detail::load_exported(read, *this); });
  detail::with_archive(evaluation,
                       [&](const auto& read) { detail::load_for_evaluation(read, *model_); });
  detail::find_mode_faults(*model_, training.string());
}

TORCHLOOP_INLINE std::vector<torch::Tensor> Exported::forward(
    const std::vector<torch::Tensor>& inputs) {
  auto& program = detail::program_for(*model_, is_training());
  program.rules.check(inputs);
  if (!options_.unchecked) {
    model_->faults.check(*this);
    detail::check_submodules(*model_, is_training());
  }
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
