#pragma once

#include <map>
#include <optional>
#include <torchloop/core/state.hpp>
#include <torchloop/io/stored.hpp>
#include <torchloop/models/arithmetic.hpp>
#include <torchloop/models/call_tracer.hpp>
#include <vector>

namespace torchloop { inline namespace v1 { namespace detail {

/// Makes one graph for all sizes out of traces at several. Each integer that differs between them
/// becomes a formula in the sizes of earlier tensors.
class SizeFormulas {
 public:
  /// `labels` say what the inputs of each trace were.
  static CallTrace merge(const std::vector<CallTrace>& traces,
                         const std::vector<std::string>& labels) {
    SizeFormulas formulas(traces);
    for (std::size_t i = 1; i < traces.size(); ++i)
      require_same_calls(traces[0], traces[i], labels[0], labels[i]);
    const auto& first = traces[0].graph;
    for (Slot slot = 0; slot < first.inputs; ++slot) formulas.learn_sizes_of(slot);
    for (std::size_t place = 0; place < first.nodes.size(); ++place) formulas.add_node(place);
    return std::move(formulas.merged_);
  }

 private:
  /// A number in each trace.
  using Series = std::vector<std::int64_t>;

  struct Size {
    Series series;
    Slot tensor;
    std::int64_t dimension;
  };

  /// (times * the product of the factors + plus) / over, rounded down.
  struct Formula {
    std::vector<const Size*> factors;
    std::int64_t times = 1, plus = 0, over = 1;
  };

  explicit SizeFormulas(const std::vector<CallTrace>& traces)
      : traces_(traces), merged_(traces[0]) {
    merged_.graph.nodes.clear();
  }

  static bool are_alike(const Operand& a, const Operand& b) {
    return a.kind == b.kind && a.slot == b.slot && a.constant.tagKind() == b.constant.tagKind() &&
           std::ranges::equal(a.items, b.items, are_alike);
  }

  static void require_same_calls(const CallTrace& a, const CallTrace& b, const std::string& at_a,
                                 const std::string& at_b) {
    const auto &first = a.graph.nodes, &second = b.graph.nodes;
    const auto [x, y] =
        std::ranges::mismatch(first, second, [](const Node& one, const Node& other) {
          return *one.op() == *other.op() && one.outputs == other.outputs &&
                 std::ranges::equal(one.inputs, other.inputs, are_alike);
        });
    const auto name = [](auto node, auto end) {
      return node == end ? "nothing more" : node->op()->schema().name();
    };
    require(x == first.end() && y == second.end() &&
                std::ranges::equal(a.graph.outputs, b.graph.outputs, are_alike),
            "it branches or loops on a size, or keeps state between calls: at ", at_a, " it calls ",
            name(x, first.end()), " where at ", at_b, " it calls ",
            name(x, first.end()) == name(y, second.end()) ? "it in another way"
                                                          : name(y, second.end()));
    const auto is_same = [](const auto& one, const auto& other) {
      return one.second.sizes() == other.second.sizes() &&
             bytes_of(as_stored(one.second)) == bytes_of(as_stored(other.second));
    };
    require(std::ranges::equal(a.constants, b.constants, is_same),
            "a tensor that it fills in C++, or keeps between calls, is another at ", at_a,
            " than at ", at_b, ". Compute that with LibTorch's operations, such as arange");
  }

  void learn_sizes_of(Slot slot) {
    const auto& sizes = traces_[0].values[slot].sizes;
    for (std::size_t dimension = 0; sizes && dimension < sizes->size(); ++dimension) {
      Series series;
      for (const auto& trace : traces_) {
        const auto& own = trace.values[slot].sizes;
        if (own && own->size() == sizes->size()) series.push_back((*own)[dimension]);
      }
      if (series.size() == traces_.size() && varies(series) &&
          std::ranges::count(sizes_, series, &Size::series) == 0)
        sizes_.push_back({series, slot, static_cast<std::int64_t>(dimension)});
    }
  }

  static bool varies(const Series& series) {
    return std::ranges::count(series, series[0]) != std::ssize(series);
  }

  void add_node(std::size_t place) {
    auto node = traces_[0].graph.nodes[place];
    for (std::size_t i = 0; i < node.inputs.size(); ++i) {
      std::vector<const Operand*> each;
      each.reserve(traces_.size());
      for (const auto& trace : traces_) each.push_back(&trace.graph.nodes[place].inputs[i]);
      generalize(node.inputs[i], each, node.op()->schema(), i);
    }
    for (const auto slot : node.outputs) learn_sizes_of(slot);
    merged_.graph.nodes.push_back(std::move(node));
  }

  void generalize(Operand& operand, const std::vector<const Operand*>& each,
                  const c10::FunctionSchema& schema, std::size_t index) {
    for (std::size_t i = 0; i < operand.items.size(); ++i) {
      auto items = each;
      for (auto& item : items) item = &item->items[i];
      generalize(operand.items[i], items, schema, index);
    }
    std::vector<std::string> texts;
    Series series;
    for (const auto* one : each) {
      const auto& value = one->constant;
      texts.push_back(text_of(value));
      // A size that was cast to double, as in `sum / double(rows)`, serves as well uncast.
      if (value.isInt()) series.push_back(value.toInt());
      else if (value.isDouble() && std::abs(value.toDouble()) < 1e15 &&
               value.toDouble() == std::floor(value.toDouble()) &&
               schema.arguments()[index].type()->kind() == c10::TypeKind::NumberType)
        series.push_back(static_cast<std::int64_t>(value.toDouble()));
    }
    if (std::ranges::count(texts, texts[0]) == std::ssize(texts)) return;
    const auto formula = series.size() == each.size() ? formula_for(series) : std::nullopt;
    if (!formula) {
      fail("the argument ", schema.arguments()[index].name(), " of ", schema.name(),
           " changes from call to call (", c10::Join(", ", texts),
           "), and is no sum or product of sizes. Compute it with tensors: "
           "torch::full({}, x.size(1)).sqrt() follows a size, and std::sqrt(x.size(1)) does not");
    }
    const auto [known, is_new] = computed_.try_emplace(series);
    if (is_new) known->second = compute(*formula);
    operand = Operand::in(known->second);
  }

  /// The simplest that fits: one of fewer factors comes first.
  std::optional<Formula> formula_for(const Series& wanted) const {
    if (const auto same = std::ranges::find(sizes_, wanted, &Size::series); same != sizes_.end())
      return Formula{{&*same}};
    std::vector<std::vector<const Size*>> products{{}};
    for (std::size_t next = 0; next < products.size() && products[next].size() < 3; ++next) {
      for (const auto& size : sizes_) {
        auto factors = products[next];
        if (!factors.empty() && &size < factors.back()) continue;
        factors.push_back(&size);
        if (auto formula = fitted(factors, wanted)) return formula;
        products.push_back(std::move(factors));
      }
    }
    return std::nullopt;
  }

  static std::optional<Formula> fitted(const std::vector<const Size*>& factors,
                                       const Series& wanted) {
    Series product(wanted.size(), 1);
    for (std::size_t i = 0; i < wanted.size(); ++i) {
      for (const auto* factor : factors) {
        if (c10::mul_overflows(product[i], factor->series[i], &product[i]) ||
            product[i] > INT32_MAX)
          return std::nullopt;
      }
    }
    const auto fits = [&](const Formula& formula) {
      for (std::size_t i = 0; i < wanted.size(); ++i) {
        if (arithmetic::floor_divide(formula.times * product[i] + formula.plus, formula.over)
                .toLong() != wanted[i])
          return false;
      }
      return true;
    };
    const auto [low, high] = std::ranges::minmax_element(product);
    const auto at = [&](auto place) {
      return wanted[static_cast<std::size_t>(place - product.begin())];
    };
    if (*low == *high || std::ranges::any_of(wanted, [](auto number) {
          return number < INT32_MIN || number > INT32_MAX;
        }))
      return std::nullopt;
    const auto times = (at(high) - at(low)) / (*high - *low);
    if (Formula line{factors, times, at(low) - times * *low}; fits(line)) return line;
    for (std::int64_t over = 2; over <= 64; ++over) {
      for (const auto plus : {std::int64_t{0}, over - 1}) {
        if (Formula part{factors, 1, plus, over}; fits(part)) return part;
      }
    }
    return std::nullopt;
  }

  Slot compute(const Formula& formula) {
    static const auto size_of =
        c10::Dispatcher::singleton().findSchemaOrThrow("aten::sym_size", "int");
    const auto add = [&](Node node, std::int64_t number) {
      node.outputs = {merged_.add({.number = number})};
      return Operand::in(merged_.graph.nodes.emplace_back(std::move(node)).outputs[0]);
    };
    const auto number_in = [&](const Operand& operand) {
      return operand.has_slot() ? merged_.values[operand.slot].number : operand.constant.toInt();
    };
    const auto apply = [&](const char* name, const Operand& first, const Operand& second) {
      const auto function = arithmetic_named(name)->function;
      torch::jit::Stack stack{number_in(first), number_in(second)};
      function(stack);
      return add({function, {first, second}}, stack[0].toInt());
    };
    Operand result;
    for (const auto* factor : formula.factors) {
      const auto size =
          add({size_of, {Operand::in(factor->tensor), Operand::of(factor->dimension)}},
              factor->series[0]);
      result = result.has_slot() ? apply("mul", result, size) : size;
    }
    if (formula.times != 1) result = apply("mul", result, Operand::of(formula.times));
    if (formula.plus != 0) result = apply("add", result, Operand::of(formula.plus));
    if (formula.over != 1) result = apply("floordiv", result, Operand::of(formula.over));
    return result.slot;
  }

  const std::vector<CallTrace>& traces_;
  CallTrace merged_;
  /// Each way in which a tensor's size varies, where it is first seen.
  std::vector<Size> sizes_;
  std::map<Series, Slot> computed_;
};

}}}  // namespace torchloop::v1::detail
