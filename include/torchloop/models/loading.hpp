#pragma once

#include <torch/nn/module.h>

#include <memory>
#include <optional>
#include <string>
#include <torchloop/models/program.hpp>

namespace torchloop { inline namespace v1 { namespace detail {

/// What an `Exported` module runs.
struct ExportedModel {
  ExportedProgram program;
  std::optional<ExportedProgram> for_evaluation{};
  /// By their numbers in `program`. The first stands for the model itself, which may move.
  std::vector<std::shared_ptr<torch::nn::Module>> modules{};
  ModeFaults faults{};
  /// The same for submodules: each with a mode that the graph for training cannot follow.
  std::vector<std::pair<std::size_t, bool>> unfollowed{};
};

/// The submodule at a path such as "encoder.0", which is made if it is not there.
inline std::shared_ptr<torch::nn::Module> submodule_at(
    torch::nn::Module& root, const std::string& path,
    std::map<std::string, std::shared_ptr<torch::nn::Module>>& made) {
  if (path.empty()) return {std::shared_ptr<void>(), &root};
  require(std::ranges::count(path, '.') < 100, "its modules are nested too deeply");
  auto& module = made[path];
  if (!module) {
    const auto dot = path.rfind('.');
    const auto parent = submodule_at(root, dot == path.npos ? "" : path.substr(0, dot), made);
    module = parent->register_module(path.substr(dot + 1),
                                     std::make_shared<torch::nn::Module>("Module"));
  }
  return module;
}

/// Gives `root` Python's tree of modules, with its parameters and buffers.
inline std::shared_ptr<ExportedModel> load_exported(const ReadRecord& read,
                                                    torch::nn::Module& root) {
  using Kind = ExportedProgram::Source::Kind;
  auto model = std::make_shared<ExportedModel>();
  model->program = ProgramReader::read(json_record(read, "models/model.json"), /*switches=*/true);
  std::map<std::string, std::shared_ptr<torch::nn::Module>> made;
  for (const auto& path : model->program.modules)
    model->modules.push_back(submodule_at(root, path, made));
  ArchiveTensors tensors(read);
  for (auto& source : model->program.sources) {
    if (!source.is_stored()) continue;
    source.tensor = tensors.read(source.name);
    // What changes must be in checkpoints, even if Python's `state_dict` leaves it out.
    if (source.kind == Kind::constant && source.written) source.kind = Kind::buffer;
    if (source.kind == Kind::constant) continue;
    const auto dot = source.name.rfind('.');
    const auto owner =
        submodule_at(root, dot == std::string::npos ? "" : source.name.substr(0, dot), made);
    const auto key = source.name.substr(dot + 1);
    if (source.kind == Kind::buffer) owner->register_buffer(key, source.tensor);
    else owner->register_parameter(key, source.tensor, source.tensor.requires_grad());
  }
  return model;
}

/// Takes an archive's graph and constants. Its weights are not read: they are the model's.
inline void load_for_evaluation(const ReadRecord& read, ExportedModel& model) {
  using Source = ExportedProgram::Source;
  auto program = ProgramReader::read(json_record(read, "models/model.json"), /*switches=*/false);
  std::map<std::string, torch::Tensor> weights;
  for (const auto& source : model.program.sources) {
    if (source.kind <= Source::Kind::buffer) weights[source.name] = source.tensor;
  }
  ArchiveTensors tensors(read);
  for (auto& source : program.sources) {
    if (!source.is_stored()) continue;
    const auto found = weights.find(source.name);
    if (found == weights.end() && source.kind == Source::Kind::constant) {
      source.tensor = tensors.read(source.name);
      continue;
    }
    const auto& stored = tensors.stored(source.name);
    require(found != weights.end() && found->second.sizes() == stored.shape &&
                found->second.scalar_type() == stored.dtype,
            "it is of another model than the archive for training, which has no ", source.name,
            " of ", stored.dtype, c10::IntArrayRef(stored.shape));
    source.tensor = found->second;
  }
  model.for_evaluation = std::move(program);
}

/// Calls `load`, and turns whatever a damaged archive makes it throw into a failure.
inline void reading_archive(const std::string& name, const std::function<void()>& load) {
  try {
    load();
  } catch (const Failure& failure) {
    fail("Exported: cannot read ", name, ": ", failure.what());
  } catch (const Json::exception& error) {
    fail("Exported: cannot read ", name, ": it is damaged: ", error.what());
  } catch (const c10::Error& error) {
    fail("Exported: cannot read ", name, ": ", error.msg());
  }
}

}}}  // namespace torchloop::v1::detail
