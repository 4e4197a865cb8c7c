#pragma once

#include <string>
#include <torchloop/hooks/gradient_hooks.hpp>
#include <torchloop/models/archive.hpp>
#include <torchloop/models/graph_passes.hpp>
#include <torchloop/models/graph_reader.hpp>
#include <torchloop/models/input_rules.hpp>
#include <torchloop/models/leaf_names.hpp>
#include <torchloop/models/modes.hpp>

namespace torchloop { inline namespace v1 { namespace detail {

/// The graph of one archive, ready to run, with what its inputs and outputs mean.
struct ExportedProgram {
  /// One input of the graph.
  struct Source {
    /// A `constant` is a tensor that is not in Python's `state_dict`. An `unused` input is an
    /// argument that was no tensor, whose value the export wrote into the graph.
    enum class Kind : std::uint8_t { parameter, buffer, constant, tensor, integer, unused };

    bool is_stored() const { return kind <= Kind::constant; }

    Kind kind;
    std::string name{};
    /// Whether the graph changes it.
    bool written = false;
    /// The graph's output that is its new value, in a graph that changes nothing in place.
    std::optional<std::size_t> new_value{};
    /// Where `is_stored`. The module that runs the program sets it.
    torch::Tensor tensor{};
    /// Whether Python's `state_dict` has it.
    bool persistent = kind < Kind::constant;
    /// For a parameter that the graph is right for only while it trains, or only while frozen.
    std::optional<bool> requires_grad{};
    /// For a parameter whose gradient may not be the model's: what a backward pass fails with.
    std::shared_ptr<const std::string> untrainable{};
  };

  Graph graph;
  /// What runs in its place while gradients are on, if submodules are to be recomputed.
  std::optional<Graph> recomputing{};
  std::vector<Source> sources{};
  InputRules rules{};
  /// The outputs for the caller: each one's name, and its place among the graph's.
  std::vector<std::pair<std::string, std::size_t>> outputs{};
  /// The paths of the modules, by their numbers in the graph.
  std::vector<std::string> modules{};
  ModeFindings modes{};
  /// By `run_decompositions`, which is for inference.
  bool is_decomposed = false;
};

class ProgramReader {
 public:
  /// With `switches`, the graph follows the modes of its modules.
  /// Its modules are numbered after the `known` ones.
  static ExportedProgram read(const Json& json, bool switches,
                              std::vector<std::string> known = {""}) {
    const auto major = integer_in(json.at("schema_version").at("major"));
    require(major == export_schema_major, "its schema has version ", major,
            ", and this torchloop reads version ", export_schema_major,
            major > export_schema_major ? ". Use a newer torchloop"
                                        : ". Export it again with PyTorch 2.10 or later");
    ProgramReader reader(json);
    reader.program_.modules = std::move(known);
    reader.program_.is_decomposed = std::ranges::count(json.at("verifiers"), "TRAINING") == 0;
    reader.read_graph();
    reader.read_inputs();
    reader.read_outputs();
    reader.prepare(switches);
    return std::move(reader.program_);
  }

 private:
  using Source = ExportedProgram::Source;

  explicit ProgramReader(const Json& json)
      : json_(json), module_(json.at("graph_module")), leaves_(module_) {}

  void read_graph() {
    ModuleNumbers numbers;
    for (const auto& path : program_.modules) numbers.emplace(path, numbers.size());
    for (const auto& entry : array_in(module_.at("module_call_graph"))) {
      const auto& path = string_in(entry.at("fqn"));
      if (numbers.try_emplace(path, numbers.size()).second) program_.modules.push_back(path);
    }
    program_.graph = GraphReader::read(module_.at("graph"), numbers);
  }

  void read_inputs() {
    const auto names = leaves_.of_inputs();
    std::size_t next = 0;
    for (const auto& entry : array_in(module_.at("signature").at("input_specs"))) {
      const Tagged spec(entry);
      if (spec.tag != "user_input" && spec.tag != "constant_input") {
        program_.sources.push_back(stored(spec));
        continue;
      }
      require(next < names.size(), "it is damaged: an input has no name");
      program_.sources.push_back(spec.tag == "user_input"
                                     ? given(Tagged(spec.value.at("arg")), names[next])
                                     : Source{Source::Kind::unused});
      ++next;
    }
    require(program_.sources.size() == program_.graph.inputs,
            "it is damaged: its graph has other inputs than its signature");
    for (const auto& guard : array_in(json_.at("guards_code")))
      program_.rules.add_guard(string_in(guard));
  }

  static Source stored(const Tagged& spec) {
    require(spec.tag == "parameter" || spec.tag == "buffer" || spec.tag == "tensor_constant",
            "torchloop does not read an input of the kind ", spec.tag);
    const auto kind = spec.tag == "parameter" ? Source::Kind::parameter
                      : spec.tag == "buffer" && spec.value.at("persistent").get<bool>()
                          ? Source::Kind::buffer
                          : Source::Kind::constant;
    return {kind, string_in(spec.value.at(spec.tag + "_name"))};
  }

  Source given(const Tagged& argument, const std::string& name) {
    if (argument.tag == "as_sym_int") {
      program_.rules.add_integer(name);
      return {Source::Kind::integer, name};
    }
    if (argument.tag != "as_tensor") return {Source::Kind::unused};
    const auto& in_graph = string_in(argument.value.at("name"));
    program_.rules.add_tensor(name, module_.at("graph").at("tensor_values").at(in_graph),
                              json_.at("range_constraints"));
    return {Source::Kind::tensor, in_graph};
  }

  void read_outputs() {
    const auto names = leaves_.of_outputs();
    const auto& specs = array_in(module_.at("signature").at("output_specs"));
    require(specs.size() == program_.graph.outputs.size(),
            "it is damaged: its graph has other outputs than its signature");
    for (std::size_t i = 0, next = 0; i < specs.size(); ++i) {
      const Tagged spec(specs[i]);
      if (spec.tag.ends_with("_mutation")) {
        const auto& name =
            string_in(spec.value.at(spec.tag.substr(0, spec.tag.rfind('_')) + "_name"));
        const auto source = std::ranges::find(program_.sources, name, &Source::name);
        require(source != program_.sources.end() && source->kind <= Source::Kind::tensor,
                "it is damaged: it changes the unknown tensor ", name);
        source->new_value = i;
        continue;
      }
      require(spec.tag == "user_output", "torchloop does not read an output of the kind ",
              spec.tag);
      require(next < names.size(), "it is damaged: an output has no name");
      const auto& output = program_.graph.outputs[i];
      if (output.kind == Operand::Kind::value || output.constant.isScalar())
        program_.outputs.emplace_back(names[next], i);
      ++next;
    }
    require(!program_.outputs.empty(), "its model returns no tensor");
  }

  /// An export turns `self.buffer = value` into a copy at the end, which would spoil the old values
  /// for the backward pass.
  void find_assignments() {
    auto& graph = program_.graph;
    for (; !graph.nodes.empty(); graph.nodes.pop_back()) {
      const auto& node = graph.nodes.back();
      if (node.op() == nullptr ||
          node.op()->operator_name() != c10::OperatorName("aten::copy_", "") ||
          node.outputs.size() != 1)
        return;
      const auto& target = node.inputs[0];
      const auto is_used = [&](const Operand& output) {
        return output.has_slot() && output.slot == node.outputs[0];
      };
      if (!target.has_slot() || target.slot >= graph.inputs ||
          std::ranges::any_of(graph.outputs, is_used))
        return;
      auto& source = program_.sources[target.slot];
      if (!source.is_stored() || source.new_value) return;
      source.new_value = graph.outputs.size();
      graph.outputs.push_back(node.inputs[1]);
    }
  }

  void prepare(bool switches) {
    find_assignments();
    const auto written = relax_views(program_.graph);
    std::vector<bool> counters;
    for (std::size_t i = 0; i < written.size(); ++i) {
      auto& source = program_.sources[i];
      source.written = written[i] || source.new_value;
      counters.push_back(source.name.ends_with("num_batches_tracked"));
    }
    program_.modes = ModePass::over(program_.graph, counters, switches);
    free_after_last_use(program_.graph);
  }

  const Json &json_, &module_;
  LeafNames leaves_;
  ExportedProgram program_;
};

/// Runs a program on a caller's inputs, and returns its `outputs`.
inline std::vector<torch::Tensor> run_program(const ExportedProgram& program,
                                              const std::vector<torch::Tensor>& given,
                                              const GraphSetting& setting) {
  using Kind = ExportedProgram::Source::Kind;
  GraphRun::Values inputs;
  inputs.reserve(program.graph.slots);
  std::vector<std::pair<torch::Tensor, std::size_t>> changed;
  auto next = given.begin();
  for (const auto& source : program.sources) {
    if (source.kind == Kind::unused) {
      inputs.emplace_back();
      continue;
    }
    const auto& tensor = source.is_stored() ? source.tensor : *next++;
    // Not left to the backward pass, since the graph may keep that from the parameter.
    require(
        !source.requires_grad || *source.requires_grad == tensor.requires_grad() ||
            !torch::GradMode::is_enabled(),
        "Exported: ", source.name, source.requires_grad == true ? " trained" : " was frozen",
        " at the export, and the graph may not match the model otherwise. Export the model "
        "with just those parameters frozen that you will freeze: that passes, or names the cause");
    if (source.new_value) changed.emplace_back(tensor, *source.new_value);
    if (source.kind == Kind::integer) inputs.emplace_back(tensor.item<std::int64_t>());
    else if (source.untrainable && tensor.requires_grad() && torch::GradMode::is_enabled())
      inputs.emplace_back(refusing_gradient(tensor, source.untrainable));
    // The backward pass may need the old values of one that changes.
    else inputs.emplace_back(source.new_value ? tensor.clone() : tensor);
  }
  const auto& graph =
      program.recomputing && torch::GradMode::is_enabled() ? *program.recomputing : program.graph;
  const auto results = GraphRun::outputs_of(graph, std::move(inputs), setting);
  for (const auto& [tensor, output] : changed)
    tensor.detach().copy_(results[output].toTensor().detach());
  std::vector<torch::Tensor> outputs;
  for (const auto& output : program.outputs) {
    const auto& result = results[output.second];
    outputs.push_back(result.isTensor() ? result.toTensor()
                                        : at::full({}, result.toScalar(), setting.device));
  }
  return outputs;
}

}}}  // namespace torchloop::v1::detail
