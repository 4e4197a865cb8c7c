#pragma once

#include <cstdint>
#include <cstring>
#include <deque>
#include <string_view>
#include <torchloop/core/failure.hpp>
#include <unordered_map>
#include <utility>
#include <vector>

namespace torchloop { inline namespace v1 { namespace detail {

/// A pickled value as mere data. A call is noted, with its function and arguments, and never made.
struct Pickled {
  enum class Kind : std::uint8_t { other, integer, text, global, sequence, dict, call, persistent };

  const Pickled& item(std::size_t index) const {
    require(index < items.size(), "its pickle has too few items in a tuple");
    return *items[index];
  }

  /// A dict's value under a key, or null.
  const Pickled* find(std::string_view key) const {
    for (std::size_t i = 0; kind == Kind::dict && i + 1 < items.size(); i += 2) {
      if (items[i]->text == key) return items[i + 1];
    }
    return nullptr;
  }

  Kind kind = Kind::other;
  std::int64_t integer = 0;
  std::string_view text{};
  std::string_view module{};
  /// Elements; or keys and values in turn; or a function and its arguments.
  std::vector<const Pickled*> items{};
  /// An object's attributes.
  const Pickled* state = nullptr;
  /// Whether a dict is of a class of its own, such as a `defaultdict`.
  bool subclass = false;
};

/// Reads the binary pickle protocols, 2 to 5. The values refer to this object and to `bytes`.
class PickleReader {
 public:
  explicit PickleReader(std::string_view bytes) : rest_(bytes) {}

  const Pickled& read() {
    for (char code = take(1)[0]; code != '.'; code = take(1)[0]) {
      require(read_scalar(code) || read_container(code) || read_reference(code),
              "its pickle has the unsupported opcode ", static_cast<unsigned char>(code) + 0);
      require(stack_.size() + marks_.size() + values_.size() + memo_.size() < 10'000'000,
              "its pickle is past the limit of 10 million entries");
    }
    return *pop();
  }

 private:
  using Kind = Pickled::Kind;

  bool read_scalar(char code) {
    switch (code) {
      case 'K':
        return push({Kind::integer, number<std::uint8_t>()});
      case 'M':
        return push({Kind::integer, number<std::uint16_t>()});
      case 'J':
        return push({Kind::integer, number<std::int32_t>()});
      case '\x8a':
        return push(long_integer(take(number<std::uint8_t>())));
      case 'X':
      case 'T':
        return push({Kind::text, 0, take(number<std::uint32_t>())});
      case '\x8c':
      case 'U':
        return push({Kind::text, 0, take(number<std::uint8_t>())});
      case 'B':
        return push({Kind::other, 0, take(number<std::uint32_t>())});
      case 'C':
        return push({Kind::other, 0, take(number<std::uint8_t>())});
      case '\x8d':
        return push({Kind::text, 0, take(number<std::uint64_t>())});
      case '\x8e':
      case '\x96':
        return push({Kind::other, 0, take(number<std::uint64_t>())});
      case '\x8b':
        return push(long_integer(take(number<std::uint32_t>())));
      case '\x98':
        return top() != nullptr;  // makes a buffer read-only
      case 'G':
        return push({Kind::other, 0, take(8)});
      case '\x88':
        return push({Kind::integer, 1});
      case '\x89':
        return push({Kind::integer, 0});
      case 'N':
        return push({});
      case '\x80':
        return !take(1).empty();  // the protocol
      case '\x95':
        return !take(8).empty();  // a frame's length
      default:
        return false;
    }
  }

  bool read_container(char code) {
    switch (code) {
      case '(':
        marks_.push_back(stack_.size());
        return true;
      case '}':
        return push({Kind::dict});
      case ')':
      case ']':
      case '\x8f':
        return push({Kind::sequence});
      case 't':
      case '\x91':
        return collect(Kind::sequence, since_mark());
      case '\x85':
        return collect(Kind::sequence, 1);
      case '\x86':
        return collect(Kind::sequence, 2);
      case '\x87':
        return collect(Kind::sequence, 3);
      case 'a':
        return extend(1);
      case 's':
        return set_items(2);
      case 'u':
        return set_items(since_mark());
      case 'e':
      case '\x90':
        return extend(since_mark());
      case '0':
        return pop() != nullptr;
      case '1':
        pop(since_mark());
        return true;
      case 'b': {
        const auto* state = pop();
        top()->state = state;
        return true;
      }
      case '\x92':
        return pop() != nullptr && call();  // without its keyword arguments
      case 'Q':
        return collect(Kind::persistent, 1);
      case 'R':
      case '\x81':
        return call();
      default:
        return false;
    }
  }

  bool read_reference(char code) {
    switch (code) {
      case 'c': {
        const auto module = line();
        return push({Kind::global, 0, line(), module});
      }
      case '\x93': {
        const auto name = pop()->text;
        return push({Kind::global, 0, name, pop()->text});
      }
      case 'q':
        return remember(number<std::uint8_t>());
      case 'r':
        return remember(number<std::uint32_t>());
      case '\x94':
        return remember(memo_.size());
      case 'h':
        return recall(number<std::uint8_t>());
      case 'j':
        return recall(number<std::uint32_t>());
      default:
        return false;
    }
  }

  std::string_view take(std::size_t count) {
    require(count <= rest_.size(), "its pickle ends early");
    return std::exchange(rest_, rest_.substr(count)).substr(0, count);
  }

  std::string_view line() {
    const auto text = take(rest_.find('\n'));
    take(1);
    return text;
  }

  template <class T>
  T number() {
    T value{};
    take(sizeof value).copy(reinterpret_cast<char*>(&value), sizeof value);
    return value;
  }

  static Pickled long_integer(std::string_view bytes) {
    if (bytes.size() > 8) return {};
    std::int64_t value = !bytes.empty() && (bytes.back() & 0x80) != 0 ? -1 : 0;
    std::memcpy(&value, bytes.data(), bytes.size());
    return {Kind::integer, value};
  }

  bool push(Pickled value) {
    stack_.push_back(&values_.emplace_back(std::move(value)));
    return true;
  }

  Pickled* top() {
    require(!stack_.empty(), "its pickle is damaged");
    return stack_.back();
  }

  Pickled* pop() {
    auto* value = top();
    stack_.pop_back();
    return value;
  }

  std::size_t since_mark() {
    require(!marks_.empty() && marks_.back() <= stack_.size(), "its pickle is damaged");
    const auto count = stack_.size() - marks_.back();
    marks_.pop_back();
    return count;
  }

  std::vector<const Pickled*> pop(std::size_t count) {
    require(count <= stack_.size(), "its pickle is damaged");
    std::vector<const Pickled*> items(stack_.end() - static_cast<std::ptrdiff_t>(count),
                                      stack_.end());
    stack_.resize(stack_.size() - count);
    return items;
  }

  bool collect(Kind kind, std::size_t count) { return push({.kind = kind, .items = pop(count)}); }

  bool extend(std::size_t count) {
    const auto items = pop(count);
    top()->items.insert(top()->items.end(), items.begin(), items.end());
    return true;
  }

  bool set_items(std::size_t count) {
    const auto items = pop(count);
    if (top()->kind == Kind::call) *top() = {.kind = Kind::dict, .subclass = true};
    top()->items.insert(top()->items.end(), items.begin(), items.end());
    return true;
  }

  bool call() {
    auto items = pop(2);
    if (items[0]->module == "collections" && items[0]->text.ends_with("OrderedDict")) {
      return push({Kind::dict});
    }
    return push({.kind = Kind::call, .items = std::move(items)});
  }

  bool remember(std::size_t slot) {
    memo_[slot] = top();
    return true;
  }

  bool recall(std::size_t slot) {
    require(memo_.contains(slot), "its pickle is damaged");
    stack_.push_back(memo_[slot]);
    return true;
  }

  std::string_view rest_;
  std::deque<Pickled> values_;
  std::vector<Pickled*> stack_;
  std::vector<std::size_t> marks_;
  std::unordered_map<std::size_t, Pickled*> memo_;
};

}}}  // namespace torchloop::v1::detail
