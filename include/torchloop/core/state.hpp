#pragma once

#include <torch/types.h>

#include <cstdint>
#include <cstring>
#include <map>
#include <set>
#include <string>
#include <string_view>
#include <torchloop/core/failure.hpp>
#include <type_traits>
#include <vector>

namespace torchloop { inline namespace v1 {

namespace detail {

template <class T>
torch::Tensor tensor_of(const T* data, std::size_t count) {
  auto tensor = at::empty({static_cast<std::int64_t>(count)}, c10::CppTypeToScalarType<T>::value);
  if (count > 0) std::memcpy(tensor.data_ptr(), data, count * sizeof(T));
  return tensor;
}

inline torch::Tensor tensor_of(std::string_view text) {
  return tensor_of(reinterpret_cast<const std::uint8_t*>(text.data()), text.size());
}

/// The memory of a contiguous CPU tensor.
inline std::string_view bytes_of(const torch::Tensor& tensor) {
  return {static_cast<const char*>(tensor.const_data_ptr()), tensor.nbytes()};
}

template <class T>
using StoredAs = std::conditional_t<std::is_integral_v<T>, std::int64_t, double>;

}  // namespace detail

/// Named values that go into a checkpoint: tensors, numbers, strings, vectors of numbers, and
/// other states. Tensors are shared, not copied, and come back from a file on the CPU.
class State {
 public:
  /// Stores a value under a name. An undefined tensor is left out.
  template <class T>
  void set(const std::string& name, const T& value) {
    if constexpr (std::same_as<T, torch::Tensor>) {
      if (value.defined()) tensors_[name] = value;
    } else if constexpr (std::same_as<T, State>) {
      for (const auto& [key, tensor] : value.tensors_) tensors_[(name + '/').append(key)] = tensor;
    } else if constexpr (std::is_arithmetic_v<T>) {
      const auto wide = static_cast<detail::StoredAs<T>>(value);
      tensors_[name] = detail::tensor_of(&wide, 1);
    } else if constexpr (std::convertible_to<T, std::string_view>) {
      tensors_[name] = detail::tensor_of(value);
    } else {
      const std::vector<detail::StoredAs<typename T::value_type>> wide(value.begin(), value.end());
      tensors_[name] = detail::tensor_of(wide.data(), wide.size());
    }
  }

  /// The value under a name; a failure if there is none. A missing `State` is an empty one.
  template <class T = torch::Tensor>
  T get(const std::string& name) const {
    if constexpr (std::same_as<T, torch::Tensor>) {
      const auto entry = tensors_.find(name);
      detail::require(entry != tensors_.end(), "state: there is no \"", name, '"');
      return entry->second;
    } else if constexpr (std::same_as<T, State>) {
      return below(name + '/');
    } else if constexpr (std::is_arithmetic_v<T>) {
      const auto values = elements<detail::StoredAs<T>>(name);
      detail::require(values.size() == 1, "state: \"", name, "\" is not one number");
      return static_cast<T>(values.front());
    } else if constexpr (std::same_as<T, std::string>) {
      const auto bytes = elements<std::uint8_t>(name);
      return {bytes.begin(), bytes.end()};
    } else {
      using Element = typename T::value_type;
      T values;
      for (const auto value : elements<detail::StoredAs<Element>>(name)) {
        values.push_back(static_cast<Element>(value));
      }
      return values;
    }
  }

  /// Whether a value, or a state that is not empty, has this name.
  bool contains(const std::string& name) const {
    const auto inner = tensors_.lower_bound(name + '/');
    return tensors_.contains(name) ||
           (inner != tensors_.end() && inner->first.starts_with(name + '/'));
  }

  /// Everything as tensors. The names of an inner state follow its own and a slash.
  const std::map<std::string, torch::Tensor>& tensors() const { return tensors_; }

 private:
  State below(const std::string& prefix) const {
    State inner;
    for (auto entry = tensors_.lower_bound(prefix);
         entry != tensors_.end() && entry->first.starts_with(prefix); ++entry) {
      inner.tensors_.emplace(entry->first.substr(prefix.size()), entry->second);
    }
    return inner;
  }

  template <class T>
  std::vector<T> elements(const std::string& name) const {
    const auto tensor = get(name).to(torch::kCPU, c10::CppTypeToScalarType<T>::value).contiguous();
    const auto* first = static_cast<const T*>(tensor.const_data_ptr());
    return {first, first + tensor.numel()};
  }

  std::map<std::string, torch::Tensor> tensors_;
};

namespace detail {

/// The names that follow `prefix` and a slash.
inline std::set<std::string> names_below(const State& state, const std::string& prefix) {
  std::set<std::string> names;
  const auto inner = state.get<State>(prefix);
  for (const auto& entry : inner.tensors()) {
    names.insert(entry.first.substr(0, entry.first.find('/')));
  }
  return names;
}

inline torch::Tensor host_copy(const torch::Tensor& tensor) {
  return tensor.detach().to(torch::kCPU, /*non_blocking=*/false, /*copy=*/true);
}

/// A state that later training does not change.
inline State host_copy(const State& state) {
  State copy;
  for (const auto& [name, tensor] : state.tensors()) copy.set(name, host_copy(tensor));
  return copy;
}

}  // namespace detail

}}  // namespace torchloop::v1
