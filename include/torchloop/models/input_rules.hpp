#pragma once

#include <map>
#include <string>
#include <torchloop/graph/runner.hpp>
#include <torchloop/models/codes.hpp>
#include <torchloop/models/size_guard.hpp>

namespace torchloop { inline namespace v1 { namespace detail {

/// The inputs that a model was exported for: their types and shapes, and how their sizes relate.
class InputRules {
 public:
  struct Size {
    std::int64_t least = 0, most = INT64_MAX;
    /// Sizes with one formula, such as "Symbol('s0')", are equal. A fixed size has none.
    std::string formula{};
    /// What it was in the export.
    Json example{};
  };
  struct Input {
    torch::Dtype dtype;
    std::vector<Size> sizes{};
  };

  /// `about` is the input's entry in the graph's tensor values, and `ranges` those of all symbols.
  void add_tensor(std::string name, const Json& about, const Json& ranges) {
    names_.push_back(std::move(name));
    auto& input = inputs_.emplace_back(Input{dtype_in(about.at("dtype"))});
    for (const auto& size : array_in(about.at("sizes")))
      input.sizes.push_back(size_in(size, ranges));
  }

  /// A Python int that may vary. It is given as a tensor with no dimensions.
  void add_integer(std::string name) {
    names_.push_back(std::move(name));
    inputs_.push_back({at::kLong});
  }

  /// After all inputs.
  void add_guard(const std::string& text) {
    auto guard = SizeGuardReader::read(text, names_);
    if (guard && !guard->sizes.empty() && std::ranges::all_of(guard->sizes, [&](const auto& size) {
          return size.dimension < inputs_[size.input].sizes.size();
        })) {
      guards_.push_back(std::move(*guard));
    } else if (!guard && text.find(".size()") != text.npos && text.find(".stride()") == text.npos &&
               text.find(".storage_offset()") == text.npos) {
      unread_guard_ = text;
    }
  }

  /// For a size at which the model does something else when it is 1.
  void refuse_below_two(const std::string& symbol) {
    for (auto& input : inputs_) {
      for (auto& size : input.sizes) {
        if (size.formula.starts_with("Symbol('" + symbol + '\'')) size.least = 2;
      }
    }
  }

  const std::vector<std::string>& names() const { return names_; }
  const std::vector<Input>& inputs() const { return inputs_; }

  void check(const std::vector<torch::Tensor>& given) const {
    if (given.size() != inputs_.size()) {
      fail("Exported: the model takes ", inputs_.size(),
           inputs_.size() == 1 ? " input (" : " inputs (", c10::Join(", ", names_), "), got ",
           given.size());
    }
    for (std::size_t i = 0; i < given.size(); ++i) check_input(given, i);
    for (const auto& guard : guards_) {
      // An export takes each size that varies to be 2 or more, and some guards say only that.
      if (holds(guard, given, 0) ||
          (guard.text.find("==") == std::string::npos && holds(guard, given, 2)))
        continue;
      const auto& first = guard.sizes.front();
      refuse(given, first.input, text_of("the export holds only where ", guard.text),
             first.dimension);
    }
  }

 private:
  static Size size_in(const Json& json, const Json& ranges) {
    if (json.contains("as_int"))
      return {integer_in(json.at("as_int")), integer_in(json.at("as_int"))};
    Size size{.formula = string_in(json.at("as_expr").at("expr_str")),
              .example = json.at("as_expr").at("hint")};
    constexpr std::string_view start = "Symbol('";
    if (!size.formula.starts_with(start)) return size;  // the guards cover it
    const auto range = ranges.find(
        size.formula.substr(start.size(), size.formula.find('\'', start.size()) - start.size()));
    if (range == ranges.end()) return size;
    if (!range->at("min_val").is_null()) size.least = integer_in(range->at("min_val"));
    if (!range->at("max_val").is_null()) size.most = integer_in(range->at("max_val"));
    if (size.least <= 2) size.least = 0;  // as in Python, and a process's share may have no rows
    return size;
  }

  void check_input(const std::vector<torch::Tensor>& given, std::size_t i) const {
    const auto& [dtype, sizes] = inputs_[i];
    const auto& tensor = given[i];
    require(tensor.defined(), "Exported: the input \"", names_[i], "\" is undefined");
    const bool from_autocast = dtype == at::kFloat &&
                               c10::isReducedFloatingType(tensor.scalar_type()) &&
                               at::autocast::is_autocast_enabled(tensor.device().type());
    require(tensor.scalar_type() == dtype || from_autocast, "Exported: the input \"", names_[i],
            "\" is ", tensor.scalar_type(), ", but the model was exported for ", dtype);
    if (tensor.sizes().size() != sizes.size())
      refuse(given, i, text_of("it must have ", sizes.size(), " dimensions"), 0);
    for (std::size_t d = 0; d < sizes.size(); ++d) {
      const auto& [least, most, formula, example] = sizes[d];
      if (tensor.sizes()[d] < least || tensor.sizes()[d] > most) {
        const bool small = tensor.sizes()[d] < least;
        refuse(given, i,
               text_of("dimension ", d, " must be ",
                       least == most ? ""
                       : small       ? "at least "
                                     : "at most ",
                       small ? least : most),
               d);
      }
      if (formula.empty()) continue;
      require_like_earlier(given, i, d);
      if (!unread_guard_.empty() && example != Json{{"as_int", tensor.sizes()[d]}})
        refuse(given, i, "only the example's sizes are known to meet " + unread_guard_, d);
    }
  }

  void require_like_earlier(const std::vector<torch::Tensor>& given, std::size_t i,
                            std::size_t d) const {
    for (std::size_t other = 0; other <= i; ++other) {
      for (std::size_t e = 0; e < inputs_[other].sizes.size(); ++e) {
        if (inputs_[other].sizes[e].formula != inputs_[i].sizes[d].formula) continue;
        if (given[other].sizes()[e] == given[i].sizes()[d]) return;
        refuse(given, i,
               text_of("dimension ", d, " must be ", given[other].sizes()[e], ", like dimension ",
                       e, " of \"", names_[other], '"'),
               d);
      }
    }
  }

  /// With each size taken as at least `least`.
  static bool holds(const SizeGuard& guard, const std::vector<torch::Tensor>& given,
                    std::int64_t least) {
    GraphRun::Values values(guard.graph.slots);
    for (const auto& [input, dimension, slot] : guard.sizes)
      values[slot] = std::max(given[input].sizes()[dimension], least);
    return GraphRun::outputs_of(guard.graph, std::move(values), {}).front().toScalar().toBool();
  }

  [[noreturn]] void refuse(const std::vector<torch::Tensor>& given, std::size_t i,
                           const std::string& rule, std::size_t dimension) const {
    std::vector<std::string> expected;
    for (const auto& size : inputs_[i].sizes)
      expected.push_back(size.formula.empty() ? text_of(size.least) : "*");
    fail("Exported: the input \"", names_[i], "\" has shape ", given[i].sizes(),
         ", but the model was exported for [", c10::Join(", ", expected), "]: ", rule,
         ". A size varies as far as the export's dynamic_shapes and the example input let it, as "
         "in dynamic_shapes={\"",
         names_[i], "\": {", dimension, ": torch.export.Dim.DYNAMIC}}");
  }

  std::vector<std::string> names_;
  std::vector<Input> inputs_;
  std::vector<SizeGuard> guards_;
  /// A condition on the sizes that cannot be evaluated here.
  std::string unread_guard_;
};

}}}  // namespace torchloop::v1::detail
