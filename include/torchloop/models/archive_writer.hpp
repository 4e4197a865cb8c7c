#pragma once

#include <torch/version.h>

#include <map>
#include <string>
#include <torchloop/io/pt_writer.hpp>
#include <torchloop/models/graph_writer.hpp>
#include <vector>

namespace torchloop { inline namespace v1 { namespace detail {

/// A size that varies: the dimensions of the inputs that have it.
struct FreeSize {
  std::vector<std::pair<std::size_t, std::size_t>> places;
  bool is_batch = false;
};

/// A traced model as the records of a `.pt2`.
class ArchiveWriter {
 public:
  /// The trace was made with `weights_of(module)`.
  ArchiveWriter(const CallTrace& trace, const torch::nn::Module& module,
                const std::vector<std::string>& inputs, const std::vector<FreeSize>& free_sizes) {
    const auto weights = weights_of(module);
    const auto parameters = module.parameters().size(), outputs = trace.graph.outputs.size();
    std::map<Slot, std::string> names;
    for (std::size_t i = 0; i < inputs.size(); ++i) names[weights.size() + i] = inputs[i];
    for (std::size_t i = 0; i < outputs; ++i)
      names.try_emplace(trace.graph.outputs[i].slot,
                        outputs == 1 ? "output" : text_of("output_", i));
    const GraphWriter writer(trace, names);

    std::vector<Slot> slots;
    auto specs = Json::array(), results = Json::array();
    const auto add = [&](Slot slot, const std::string& kind, const std::string& name,
                         const torch::Tensor& tensor) {
      slots.push_back(slot);
      stored_.push_back({kind, name, tensor});
      Json spec{{"arg", tagged("name", writer.name_of(slot))}, {kind + "_name", name}};
      if (kind == "buffer") spec["persistent"] = true;
      specs.push_back(tagged(kind, spec));
    };
    for (Slot slot = 0; slot < weights.size(); ++slot)
      add(slot, slot < parameters ? "parameter" : "buffer", weights[slot].first,
          weights[slot].second);
    for (const auto& [slot, tensor] : trace.constants)
      add(slot, "tensor_constant", text_of("lifted_tensor_", slot), tensor);
    for (std::size_t i = 0; i < inputs.size(); ++i)
      specs.push_back(tagged(
          "user_input", tagged("arg", writer.argument_in(slots.emplace_back(weights.size() + i)))));
    for (const auto& output : trace.graph.outputs)
      results.push_back(tagged("user_output", tagged("arg", writer.argument_in(output.slot))));

    auto graph = writer.graph(slots);
    auto ranges = Json::object();
    for (const auto& size : free_sizes) {
      const auto symbol = text_of('s', ranges.size());
      ranges[symbol] = {{"min_val", 2}, {"max_val", nullptr}};
      for (const auto& [input, dimension] : size.places)
        let_vary(graph["tensor_values"][inputs[input]], dimension, symbol);
    }
    const Json root{{"fqn", ""}, {"signature", signature(inputs, outputs)}};
    program = {{"graph_module",
                {{"graph", graph},
                 {"signature", {{"input_specs", specs}, {"output_specs", results}}},
                 {"module_call_graph", Json::array({root})},
                 {"metadata", Json::object()},
                 {"treespec_namedtuple_fields", Json::object()}}},
               {"opset_version", tagged("aten", 10)},
               {"range_constraints", ranges},
               {"schema_version", {{"major", export_schema_major}, {"minor", 14}}},
               {"verifiers", Json::array({"TRAINING"})},
               {"torch_version", TORCH_VERSION},
               {"guards_code", Json::array()}};
  }

  /// Of the graph's `i`-th input.
  const torch::Tensor& tensor(std::size_t i) const { return stored_[i].tensor; }

  void write_to(const File& file) const {
    const auto text = program.dump();
    write_torch_zip(file, [&](const WriteRecord& write) {
      write_tensors(write, /*constants=*/false);
      write_tensors(write, /*constants=*/true);
      write("models/model.json", text);
      write("data/sample_inputs/model.pt", "");  // the example is the user's data
      write("archive_format", "pt2");
      write("archive_version", "0");
    });
  }

  Json program;

 private:
  struct Stored {
    std::string kind, name;
    torch::Tensor tensor;
  };

  static void let_vary(Json& about, std::size_t dimension, const std::string& symbol) {
    const auto formula = text_of("Symbol('", symbol, "', positive=True, integer=True)");
    auto& sizes = about["sizes"];
    sizes[dimension] = tagged("as_expr", {{"expr_str", formula}, {"hint", sizes[dimension]}});
    // The strides follow.
    std::vector<std::string> factors;
    bool varies = false;
    for (auto i = sizes.size(); i-- > 0;) {
      auto& stride = about["strides"][i];
      if (varies) {
        const auto hint = stride.contains("as_expr") ? stride["as_expr"]["hint"] : stride;
        stride = tagged("as_expr",
                        {{"expr_str", "Mul(" + c10::Join(", ", factors) + ')'}, {"hint", hint}});
      }
      const bool is_free = sizes[i].contains("as_expr");
      factors.push_back(is_free ? string_in(sizes[i]["as_expr"]["expr_str"])
                                : text_of("Integer(", sizes[i]["as_int"].dump(), ')'));
      varies |= is_free;
    }
  }

  /// Python's trees of arguments and results: tensors in tuples, and a single result as it is.
  static Json signature(const std::vector<std::string>& inputs, std::size_t outputs) {
    const auto tree = [](const Json& type, const Json& context, const std::vector<Json>& children) {
      return Json{{"type", type}, {"context", context}, {"children_spec", children}};
    };
    const auto tuple = [&](const std::vector<Json>& children) {
      return tree("builtins.tuple", "null", children);
    };
    const auto leaf = tree(nullptr, nullptr, {});
    const auto arguments =
        tuple({tuple(std::vector(inputs.size(), leaf)), tree("builtins.dict", "[]", {})});
    return {{"inputs", Json::array()},
            {"outputs", Json::array()},
            {"in_spec", Json::array({1, arguments}).dump()},
            {"out_spec",
             Json::array({1, outputs == 1 ? leaf : tuple(std::vector(outputs, leaf))}).dump()},
            {"forward_arg_names", inputs}};
  }

  /// Tied weights share a record.
  void write_tensors(const WriteRecord& write, bool constants) const {
    const std::string folder = constants ? "data/constants/" : "data/weights/";
    auto config = Json::object();
    std::map<std::string, std::string> records;
    for (const auto& [kind, name, tensor] : stored_) {
      if ((kind == "tensor_constant") != constants) continue;
      const auto [record, is_new] = records.try_emplace(
          identity_of(tensor), text_of(constants ? "tensor_" : "weight_", records.size()));
      if (is_new) write(folder + record->second, bytes_of(as_stored(tensor)));
      const bool is_parameter = kind == "parameter";
      config[name] = {{"path_name", record->second},
                      {"is_param", is_parameter},
                      {"use_pickle", false},
                      {"tensor_meta", about_tensor(tensor.scalar_type(), tensor.sizes(),
                                                   is_parameter && tensor.requires_grad())}};
    }
    write(folder + (constants ? "model_constants_config.json" : "model_weights_config.json"),
          tagged("config", config).dump());
  }

  std::vector<Stored> stored_;
};

}}}  // namespace torchloop::v1::detail
