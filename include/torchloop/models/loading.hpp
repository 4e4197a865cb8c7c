#pragma once

#include <memory>
#include <optional>
#include <set>
#include <string>
#include <torchloop/core/modes.hpp>
#include <torchloop/models/program.hpp>

namespace torchloop { inline namespace v1 { namespace detail {

/// What an `Exported` module runs.
struct ExportedModel {
  /// That for training, or a plain archive's only one.
  ExportedProgram program;
  std::optional<ExportedProgram> for_evaluation{};
  /// By their numbers in `program`. The first stands for the model itself, which may move.
  std::vector<std::shared_ptr<LoadedModule>> modules{};
};

/// Gives a module Python's tree of submodules, with their parameters and buffers.
class ModelLoader {
 public:
  explicit ModelLoader(LoadedModule& root) : root_(root) {}

  /// One graph. With `switches`, it follows the modes of its modules.
  ExportedModel plain(const ReadRecord& read, bool switches) {
    ArchiveTensors tensors(read);
    auto model = with_graph(read, switches);
    bind(model.program, [&](const Source& source) { return tensors.read(source.name); });
    return model;
  }

  /// Adds a second archive's graph and constants. Its weights are not read: they are the model's.
  void add_evaluation(const ReadRecord& read, ExportedModel& model) {
    ArchiveTensors tensors(read);
    auto program = read_program(read, /*switches=*/false, model.program.modules);
    for (const auto& source : program.sources) {
      if (source.kind > Source::Kind::buffer) continue;
      const auto& stored = tensors.stored(source.name);
      const auto found = weights_.find(source.name);
      require(found != weights_.end() && found->second.sizes() == stored.shape &&
                  found->second.scalar_type() == stored.dtype,
              "it is of another model than the archive for training, which has no ", source.name,
              " of ", stored.dtype, c10::IntArrayRef(stored.shape));
    }
    bind(program, [&](const Source& source) { return tensors.read(source.name); });
    // Either graph may change a constant that the other reads.
    bind(model.program, [](const Source& source) { return source.tensor; });
    model.for_evaluation = std::move(program);
  }

  /// Both graphs of an archive from `torchloop.export`.
  ExportedModel checked(const ReadRecord& read) {
    const auto record = json_record(read, check_record);
    require(integer_in(record.at("format")) == 1,
            "a newer torchloop.export wrote it. Use a newer torchloop");
    const ReadRecord of_training = [&](const std::string& name) {
      return read("training/" + name);
    };
    auto model = with_graph(of_training, /*switches=*/true);
    ArchiveTensors weights(read), constants(of_training, /*with_weights=*/false);
    bind(model.program, [&](const Source& source) {
      return (source.persistent ? weights : constants).read(source.name);
    });
    add_evaluation(read, model);
    for (const auto& path : array_in(record.at("training").at("in_eval_mode"))) {
      if (const auto part = parts_.find(string_in(path)); part != parts_.end())
        part->second->rests = true;
    }
    // NOLINTBEGIN(bugprone-unchecked-optional-access): add_evaluation has set it
    for (const auto& [mode, program] :
         {std::pair{"training", &model.program}, {"eval", &*model.for_evaluation}})
      keep_to_check(*program, record.at(mode));
    // NOLINTEND(bugprone-unchecked-optional-access)
    return model;
  }

 private:
  using Source = ExportedProgram::Source;

  /// Refuses the sizes and the gradients for which the export has found the graph wrong.
  static void keep_to_check(ExportedProgram& program, const Json& check) {
    for (const auto& symbol : array_in(check.at("not_one")))
      program.rules.refuse_below_two(string_in(symbol));
    const auto flags = check.value("requires_grad", Json::object());
    for (auto& source : program.sources) {
      if (source.is_stored() && flags.contains(source.name))
        source.requires_grad = flags.at(source.name) == true;
    }
  }

  static ExportedProgram read_program(const ReadRecord& read, bool switches,
                                      std::vector<std::string> modules) {
    return ProgramReader::read(json_record(read, "models/model.json"), switches,
                               std::move(modules));
  }

  ExportedModel with_graph(const ReadRecord& read, bool switches) {
    ExportedModel model{read_program(read, switches, {""})};
    for (const auto& path : model.program.modules) model.modules.push_back(part_at(path));
    return model;
  }

  /// Gives each stored input its tensor: the model's weight of that name, or else what `read`
  /// gives.
  void bind(ExportedProgram& program, c10::function_ref<torch::Tensor(const Source&)> read) {
    for (auto& source : program.sources) {
      if (!source.is_stored()) continue;
      const auto known = weights_.find(source.name);
      source.tensor = known != weights_.end() ? known->second : read(source);
      // What changes must be in checkpoints, even if Python's `state_dict` leaves it out.
      if (source.kind == Source::Kind::constant && (source.written || known != weights_.end()))
        source.kind = Source::Kind::buffer;
      if (source.kind != Source::Kind::constant && known == weights_.end()) add_weight(source);
    }
  }

  void add_weight(const Source& source) {
    const auto dot = source.name.rfind('.');
    const auto owner = part_at(dot == std::string::npos ? "" : source.name.substr(0, dot));
    const auto key = source.name.substr(dot + 1);
    if (source.kind == Source::Kind::buffer) owner->register_buffer(key, source.tensor);
    else owner->register_parameter(key, source.tensor, source.tensor.requires_grad());
    if (!source.persistent) owner->not_persistent.insert(key);
    weights_[source.name] = source.tensor;
  }

  /// The submodule at a path such as "encoder.0", which is made if it is not there.
  std::shared_ptr<LoadedModule> part_at(const std::string& path) {
    if (path.empty()) return {std::shared_ptr<void>(), &root_};
    require(std::ranges::count(path, '.') < 100, "its modules are nested too deeply");
    auto& part = parts_[path];
    if (!part) {
      const auto dot = path.rfind('.');
      part = part_at(dot == std::string::npos ? "" : path.substr(0, dot))
                 ->register_module(path.substr(dot + 1), std::make_shared<LoadedModule>("Module"));
    }
    return part;
  }

  LoadedModule& root_;
  std::map<std::string, std::shared_ptr<LoadedModule>> parts_;
  std::map<std::string, torch::Tensor> weights_;
};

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
