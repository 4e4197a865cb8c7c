#pragma once

#include <cstring>
#include <string>
#include <string_view>
#include <torchloop/core/batch.hpp>
#include <torchloop/core/failure.hpp>

namespace torchloop { inline namespace v1 { namespace detail {

// A batch's layout is all of it but its tensors, as bytes: the keys of its maps, the lengths of its
// vectors, which optionals are set, and the numbers and strings that its `tensors()` ties.

template <class>
struct AnyMember {
  template <class T>
  operator T() const;
};

/// Whether a struct certainly has members that its `tensors()` leaves out.
template <class T, class... Members>
constexpr bool has_untied_members(const std::tuple<Members&...>&) {
  // One that lies in the padding shows only in how many values the struct can be made of.
  if constexpr (std::is_aggregate_v<T> && !(std::is_array_v<Members> || ...)) {
    if (requires { T{AnyMember<Members>()..., AnyMember<void>()}; }) return true;
  }
  return sizeof(T) > (((sizeof(Members) + alignof(T) - 1) / alignof(T) * alignof(T)) + ... + 0);
}

/// Walks a batch, and either writes its layout down or gives it one that was written.
class LayoutWalk {
 public:
  template <class B>
  static LayoutWalk write(B& batch) {
    LayoutWalk walk;
    walk.visit(batch);
    return walk;
  }

  /// Tensors that have a place in the new layout stay, and the other places get undefined ones.
  /// Returns the bytes that follow the layout.
  template <class B>
  static std::string_view read(B& batch, std::string_view bytes) {
    LayoutWalk walk;
    walk.unread_ = bytes;
    walk.reads_ = true;
    walk.visit(batch);
    return walk.unread_;
  }

  /// For a batch that is to come back whole.
  const std::string& whole(std::string_view operation) const {
    require(left_out.empty(), operation, ": a checkpoint cannot hold all of ", left_out,
            ". Have its tensors() tie every member; those may be tensors, numbers, strings and "
            "containers of them");
    return written;
  }

  std::string written;
  /// The name of a type that the layout does not cover, if there is one.
  std::string left_out;

 private:
  template <class T>
  void visit(T& value) {
    if constexpr (std::same_as<T, torch::Tensor>) {
      return;
    } else if constexpr (std::is_const_v<T>) {
      left_out = c10::demangle_type<T>();
    } else if constexpr (std::is_array_v<T>) {
      for (auto& element : value) visit(element);
    } else if constexpr (std::is_arithmetic_v<T> || std::is_enum_v<T>) {
      value = exchanged(value);
    } else if constexpr (TiesTensors<T>) {
      auto members = value.tensors();
      if (has_untied_members<T>(members)) left_out = c10::demangle_type<T>();
      visit(members);
    } else if constexpr (is_instance<T, torch::data::Example>) {
      visit(value.data);
      if constexpr (requires { value.target; }) visit(value.target);
    } else if constexpr (is_instance<T, std::optional> && requires { value.emplace(); }) {
      if (!exchanged(value.has_value())) value.reset();
      else visit(value ? *value : value.emplace());
    } else if constexpr (MapLike<T> && requires { value[{}]; }) {
      visit_map(value);
    } else if constexpr (requires {
                           value.resize(0);
                           *&*value.begin();
                           requires std::default_initializable<typename T::value_type>;
                         }) {
      value.resize(length(value.size()));
      for (auto& element : value) visit(element);
    } else if constexpr (TupleLike<T>) {
      std::apply([this](auto&... elements) { (this->visit(elements), ...); }, value);
    } else {
      left_out = c10::demangle_type<T>();
    }
  }

  template <class Map>
  void visit_map(Map& map) {
    auto left = length(map.size());
    if (!reads_) {
      return for_each_entry(map, [this](auto key, auto& element) {
        this->visit(key);
        this->visit(element);
      });
    }
    for (auto before = std::exchange(map, {}); left > 0; --left) {
      typename Map::key_type key{};
      visit(key);
      visit(map[key] = std::move(before[key]));
    }
  }

  std::size_t length(std::size_t own) {
    const auto count = exchanged(std::uint64_t{own});
    require(count <= std::uint64_t{1} << 32U, of_another_type);
    return count;
  }

  /// Writes a number and returns it, or returns the one that it reads.
  template <class T>
  T exchanged(T number) {
    if (!reads_) {
      written.append(reinterpret_cast<const char*>(&number), sizeof(T));
      return number;
    }
    require(unread_.size() >= sizeof(T), of_another_type);
    unread_.copy(reinterpret_cast<char*>(&number), sizeof(T));
    unread_.remove_prefix(sizeof(T));
    return number;
  }

  static constexpr std::string_view of_another_type =
      "checkpoint: it holds a batch of another type than the program's";

  bool reads_ = false;
  std::string_view unread_;
};

}}}  // namespace torchloop::v1::detail
