#pragma once

#include <array>
#include <charconv>
#include <optional>
#include <string>
#include <string_view>
#include <torchloop/models/arithmetic.hpp>

namespace torchloop { inline namespace v1 { namespace detail {

/// A condition on the inputs' sizes that held when a model was exported, such as the outcome of
/// `if x.shape[1] % 8:`. Where it does not hold, Python would have run other code than the graph's.
struct SizeGuard {
  struct Size {
    std::size_t input, dimension;
    /// The slot of `graph` that is to hold it.
    Slot slot;
  };

  std::string text;
  std::vector<Size> sizes{};
  Graph graph{};
};

/// An archive has a guard as a line of Python, such as "L['x'].size()[1] % 8 == 0". This reads
/// numbers, sizes, and the operators and functions on them, and nothing else.
class SizeGuardReader {
 public:
  /// Nothing where the line is about more than the sizes of the inputs with these names.
  static std::optional<SizeGuard> read(const std::string& text,
                                       const std::vector<std::string>& inputs) {
    if (text.size() > 2000) return std::nullopt;  // which also bounds the recursion
    SizeGuardReader reader(text, inputs);
    reader.guard_.graph.outputs = {reader.expression(0)};
    return reader.understood_ && reader.rest_.empty() ? std::optional(std::move(reader.guard_))
                                                      : std::nullopt;
  }

 private:
  struct Infix {
    std::string_view symbol, name;
    int precedence;
  };
  /// A symbol comes before any that it starts with.
  static constexpr std::array<Infix, 15> infixes{{{"or", "or_", 1},
                                                  {"and", "and_", 2},
                                                  {"==", "eq", 4},
                                                  {"!=", "ne", 4},
                                                  {"<=", "le", 4},
                                                  {">=", "ge", 4},
                                                  {"<", "lt", 4},
                                                  {">", "gt", 4},
                                                  {"+", "add", 5},
                                                  {"-", "sub", 5},
                                                  {"**", "pow", 8},
                                                  {"*", "mul", 6},
                                                  {"//", "floordiv", 6},
                                                  {"/", "truediv", 6},
                                                  {"%", "mod", 6}}};

  static constexpr std::array<std::pair<std::string_view, std::string_view>, 11> functions{
      {{"max(", "sym_max"},
       {"min(", "sym_min"},
       {"math.trunc(", "trunc"},
       {"math.floor(", "floor"},
       {"math.ceil(", "ceil"},
       {"round(", "round"},
       {"abs(", "abs"},
       {"float(", "sym_float"},
       {"torch.sym_float(", "sym_float"},
       {"math.sqrt(", "sym_sqrt"},
       {"torch._sym_sqrt(", "sym_sqrt"}}};

  SizeGuardReader(const std::string& text, const std::vector<std::string>& inputs)
      : guard_{text}, rest_(text), inputs_(inputs) {}

  Operand expression(int least_precedence) {
    auto left = term();
    while (understood_) {
      skip_spaces();
      const auto* infix = std::ranges::find_if(
          infixes, [&](const Infix& one) { return rest_.starts_with(one.symbol); });
      if (infix == infixes.end() || infix->precedence < least_precedence) break;
      take(infix->symbol);
      left = compute(infix->name,
                     {left, expression(infix->precedence + (infix->name == "pow" ? 0 : 1))});
    }
    return left;
  }

  Operand term() {
    if (take("not ")) return compute("sym_not", {expression(3)});
    if (take("-")) return compute("neg", {expression(7)});
    if (take("L")) return size();
    for (const auto& [written, name] : functions) {
      if (take(written)) return call(name);
    }
    if (!take("(")) return Operand::of(number());
    auto inner = expression(0);
    expect(")");
    return inner;
  }

  Operand call(std::string_view name) {
    auto value = expression(0);
    if (arithmetic_named(name)->arguments == 1) value = compute(name, {value});
    else
      while (take(",")) value = compute(name, {value, expression(0)});
    expect(")");
    return value;
  }

  c10::IValue number() {
    const auto digits = std::min(rest_.find_first_not_of("0123456789"), rest_.size());
    if (!rest_.substr(digits).starts_with('.')) return integer();
    double number = 0;
    const auto* end = std::from_chars(rest_.data(), rest_.data() + rest_.size(), number).ptr;
    understood_ = understood_ && end != rest_.data();
    rest_.remove_prefix(static_cast<std::size_t>(end - rest_.data()));
    return number;
  }

  /// What follows the L of "L['batch']['x'].size()[0]".
  Operand size() {
    const auto end = std::min(rest_.find(".size()["), rest_.size());
    const auto path = words_of(rest_.substr(0, end));
    rest_.remove_prefix(end);
    expect(".size()[");
    const auto dimension = static_cast<std::size_t>(integer());
    expect("]");
    // One that came through **kwargs has that name in front.
    auto input = std::ranges::find(inputs_, path, words_of);
    if (input == inputs_.end())
      input = std::ranges::find(inputs_, path.substr(path.find('_') + 1), words_of);
    // A strict export may number them.
    for (std::size_t i = 0; i < inputs_.size(); ++i) {
      if (path == text_of("flat_args_", i))
        input = inputs_.begin() + static_cast<std::ptrdiff_t>(i);
    }
    understood_ = understood_ && input != inputs_.end();
    guard_.sizes.push_back(
        {static_cast<std::size_t>(input - inputs_.begin()), dimension, guard_.graph.new_slot()});
    return Operand::in(guard_.sizes.back().slot);
  }

  /// "batch_x" for both "['batch']['x']" and "batch.x".
  static std::string words_of(std::string_view path) {
    std::string words;
    for (const char letter : path) {
      if (letter == '[' || letter == '.') words += words.empty() ? "" : "_";
      else if (letter != ']' && letter != '\'') words += letter;
    }
    return words;
  }

  std::int64_t integer() {
    std::int64_t number = 0;
    const auto [end, error] = std::from_chars(rest_.data(), rest_.data() + rest_.size(), number);
    understood_ = understood_ && error == std::errc();
    rest_.remove_prefix(static_cast<std::size_t>(end - rest_.data()));
    return number;
  }

  Operand compute(std::string_view name, std::vector<Operand> arguments) {
    const auto slot = guard_.graph.new_slot();
    guard_.graph.nodes.push_back({arithmetic_named(name)->function, std::move(arguments), {slot}});
    return Operand::in(slot);
  }

  void skip_spaces() { rest_.remove_prefix(std::min(rest_.find_first_not_of(' '), rest_.size())); }

  bool take(std::string_view word) {
    skip_spaces();
    const bool found = rest_.starts_with(word);
    if (found) rest_.remove_prefix(word.size());
    return found;
  }

  void expect(std::string_view word) { understood_ = take(word) && understood_; }

  SizeGuard guard_;
  std::string_view rest_;
  const std::vector<std::string>& inputs_;
  bool understood_ = true;
};

}}}  // namespace torchloop::v1::detail
