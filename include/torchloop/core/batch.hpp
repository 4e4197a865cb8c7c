#pragma once

#include <torch/data/example.h>
#include <torch/types.h>

#include <map>
#include <optional>
#include <ranges>
#include <tuple>
#include <type_traits>
#include <utility>

namespace torchloop { inline namespace v1 {

/// The default batch.
struct Batch {
  torch::Tensor input{};
  torch::Tensor target{};
  auto tensors() { return std::tie(input, target); }
};

namespace detail {

template <class T, template <class...> class Template>
inline constexpr bool is_instance = false;
template <template <class...> class Template, class... Arguments>
inline constexpr bool is_instance<Template<Arguments...>, Template> = true;

template <class T>
concept TupleLike = requires { std::tuple_size<T>::value; };

// Copies would take the move to the device and leave the batch itself behind.
template <class T>
inline constexpr bool is_tie = false;
template <class... Members>
inline constexpr bool is_tie<std::tuple<Members&...>> = (!std::is_const_v<Members> && ...);

template <class T>
concept TiesTensors = is_tie<decltype(std::declval<T&>().tensors())>;

template <class Qualified>
constexpr bool holds_tensors() {
  using T = std::remove_cvref_t<Qualified>;
  if constexpr (std::same_as<T, torch::Tensor> || TiesTensors<T> ||
                is_instance<T, torch::data::Example>) {
    return true;
  } else if constexpr (is_instance<T, std::optional>) {
    return holds_tensors<typename T::value_type>();
  } else if constexpr (std::ranges::range<T>) {
    using Element = std::ranges::range_value_t<T>;
    // A filesystem path is a range of paths.
    if constexpr (std::same_as<Element, T>) return false;
    else return holds_tensors<Element>();
  } else if constexpr (TupleLike<T>) {
    return []<std::size_t... I>(std::index_sequence<I...>) {
      return (holds_tensors<std::tuple_element_t<I, T>>() || ...);
    }(std::make_index_sequence<std::tuple_size_v<T>>{});
  } else {
    return false;
  }
}

template <class T>
concept MapLike = requires { typename T::mapped_type; };

/// A map's entries in the order of its keys. That of a hash map depends on how it was filled.
template <bool Sorts = true, MapLike Map, class Visit>
void for_each_entry(Map& map, const Visit& visit) {
  if constexpr (Sorts && requires {
                  typename Map::hasher;
                  requires std::totally_ordered<typename Map::key_type>;
                }) {
    std::map<typename Map::key_type, typename Map::mapped_type*> sorted;
    for (auto& [key, value] : map) sorted[key] = &value;
    for (const auto& [key, value] : sorted) visit(key, *value);
  } else {
    for (auto& [key, value] : map) visit(key, value);
  }
}

/// Calls `visit(torch::Tensor&)` on every tensor of `value`, undefined ones too, in a fixed order.
template <bool Sorts = true, class T, class Visit>
void for_each_slot(T& value, const Visit& visit) {
  if constexpr (!holds_tensors<T>()) {
    return;
  } else if constexpr (std::same_as<T, torch::Tensor>) {
    visit(value);
  } else if constexpr (TiesTensors<T>) {
    auto members = value.tensors();
    for_each_slot<Sorts>(members, visit);
  } else if constexpr (is_instance<T, torch::data::Example>) {
    for_each_slot<Sorts>(value.data, visit);
    if constexpr (requires { value.target; }) for_each_slot<Sorts>(value.target, visit);
  } else if constexpr (is_instance<T, std::optional>) {
    if (value) for_each_slot<Sorts>(*value, visit);
  } else if constexpr (MapLike<T>) {
    for_each_entry<Sorts>(
        value, [&](const auto&, auto& element) { for_each_slot<Sorts>(element, visit); });
  } else if constexpr (std::ranges::range<T>) {
    for (auto& element : value) for_each_slot<Sorts>(element, visit);
  } else {
    std::apply([&](auto&... elements) { (for_each_slot<Sorts>(elements, visit), ...); }, value);
  }
}

template <class T, class Visit>
void for_each_tensor(T& value, const Visit& visit) {
  for_each_slot(value, [&](torch::Tensor& tensor) {
    if (tensor.defined()) visit(tensor);
  });
}

}  // namespace detail

/// A tensor, a struct whose `tensors()` returns `std::tie` of its members, a LibTorch `Example`,
/// or any tuple, vector, map or optional of those.
template <class T>
concept BatchLike = detail::holds_tensors<T>();

}}  // namespace torchloop::v1
