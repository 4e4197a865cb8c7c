#pragma once

#include <string>
#include <torchloop/models/codes.hpp>
#include <vector>

namespace torchloop { inline namespace v1 { namespace detail {

/// Python's nested tuples, dicts and classes reach a graph as a flat list of leaves. This names
/// each by its path, such as "logits" or "states.1".
class LeafNames {
 public:
  /// `module` is the graph module of an exported program.
  explicit LeafNames(const Json& module)
      : signature_(module.at("module_call_graph").at(0).at("signature")),
        tuples_(module.at("treespec_namedtuple_fields")) {}

  /// The inputs' tree is a pair of the positional arguments and those given by keyword.
  std::vector<std::string> of_inputs() const {
    const auto spec = Json::parse(string_in(signature_.at("in_spec")));
    const auto& pair = spec.at(1).at("children_spec");
    const auto& names = signature_.at("forward_arg_names");
    std::vector<std::string> leaves;
    std::size_t index = 0;
    for (const auto& argument : array_in(pair.at(0).at("children_spec"))) {
      add(argument, index < names.size() ? string_in(names.at(index)) : std::to_string(index),
          leaves);
      ++index;
    }
    add(pair.at(1), "", leaves);
    return leaves;
  }

  std::vector<std::string> of_outputs() const {
    std::vector<std::string> leaves;
    add(Json::parse(string_in(signature_.at("out_spec"))).at(1), "", leaves);
    return leaves;
  }

 private:
  void add(const Json& tree, const std::string& path, std::vector<std::string>& leaves,
           int depth = 0) const {
    require(depth < 32, "its inputs or outputs are nested too deeply");
    if (tree.at("type").is_null()) return leaves.push_back(path.empty() ? "0" : path);
    const auto& children = array_in(tree.at("children_spec"));
    const auto keys = keys_of(tree.at("context"), children.size());
    for (std::size_t i = 0; i < children.size(); ++i)
      add(children[i], path.empty() ? keys[i] : path + '.' + keys[i], leaves, depth + 1);
  }

  /// A dict's context lists its keys, a dataclass's starts with that list, and a named tuple's is
  /// the name of its class. Other children are numbered.
  std::vector<std::string> keys_of(const Json& context, std::size_t count) const {
    const auto text = context.is_string() ? string_in(context) : "";
    const auto parsed = Json::parse(text, nullptr, /*allow_exceptions=*/false);
    const auto* listed = tuples_.contains(text) ? &tuples_.at(text).at("field_names") : &parsed;
    if (listed->is_array() && !listed->empty() && listed->front().is_array())
      listed = &listed->front();
    std::vector<std::string> keys;
    for (std::size_t i = 0; i < count; ++i) {
      const auto* key = listed->is_array() && listed->size() == count ? &listed->at(i) : nullptr;
      keys.push_back(key == nullptr || key->is_structured() ? std::to_string(i)
                     : key->is_string()                     ? string_in(*key)
                                                            : key->dump());
    }
    return keys;
  }

  const Json &signature_, &tuples_;
};

}}}  // namespace torchloop::v1::detail
