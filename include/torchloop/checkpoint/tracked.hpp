#pragma once

#include <functional>
#include <locale>
#include <memory>
#include <random>
#include <sstream>
#include <string>
#include <torchloop/core/definitions.hpp>
#include <torchloop/core/handles.hpp>
#include <torchloop/core/state.hpp>
#include <torchloop/core/weights.hpp>
#include <utility>

namespace torchloop { inline namespace v1 {

/// Has `save(State&)` and `load(const State&)`.
template <class T>
concept SavesItself = requires(T& object, State& state) {
  object.save(state);
  object.load(std::as_const(state));
};

namespace detail {

/// A user's object in a checkpoint.
struct Tracked {
  std::string name;
  std::function<State()> save;
  std::function<void(const State&)> load;
};

template <class T>
concept PlainValue =
    std::is_arithmetic_v<T> || std::same_as<T, std::string> || std::same_as<T, State> ||
    (is_instance<T, std::vector> && std::is_arithmetic_v<typename T::value_type>);

}  // namespace detail

/// What `Runtime::track` takes.
template <class T>
concept Trackable =
    SavesItself<T> || detail::PlainValue<T> || ModuleLike<T> || std::same_as<T, torch::Tensor> ||
    std::same_as<T, torch::Generator> || std::uniform_random_bit_generator<T>;

namespace detail {

void load_tracked_module(const torch::nn::Module& module, const State& saved);

template <Trackable T>
State saved_value(T& object) {
  State state;
  if constexpr (SavesItself<T>) {
    object.save(state);
  } else if constexpr (ModuleLike<T>) {
    for (const auto& [key, tensor] : without_ties(weights_of(pointee(object)))) {
      state.set(key, tensor);
    }
  } else if constexpr (std::same_as<T, torch::Generator>) {
    state.set("value", object.get_state());
  } else if constexpr (std::uniform_random_bit_generator<T>) {
    state.set("value", text_of(object));
  } else {
    state.set("value", object);
  }
  // So that an empty object still shows that it was tracked.
  State outer;
  outer.set("tracked", true);
  outer.set("state", state);
  return outer;
}

/// In place where it fits, so that whatever shares the tensor sees it.
inline void load_tracked_tensor(torch::Tensor& tensor, const torch::Tensor& saved) {
  if (!tensor.defined() || !saved.defined()) {
    tensor = saved;
  } else if (tensor.sizes() == saved.sizes() && tensor.dtype() == saved.dtype()) {
    overwrite(tensor, saved);
  } else {
    tensor = saved.to(tensor.device());
  }
}

template <Trackable T>
void load_value(T& object, const State& outer) {
  const auto state = outer.get<State>("state");
  if constexpr (SavesItself<T>) {
    object.load(state);
  } else if constexpr (ModuleLike<T>) {
    load_tracked_module(pointee(object), state);
  } else if constexpr (std::same_as<T, torch::Generator>) {
    object.set_state(state.get("value"));
  } else if constexpr (std::uniform_random_bit_generator<T>) {
    std::istringstream text(state.get<std::string>("value"));
    text.imbue(std::locale::classic());
    require(!(text >> object).fail(), "checkpoint: a tracked random engine is of another kind");
  } else if constexpr (std::same_as<T, torch::Tensor>) {
    load_tracked_tensor(object, state.contains("value") ? state.get("value") : torch::Tensor());
  } else {
    object = state.get<T>("value");
  }
}

template <Trackable T>
Tracked track(std::string name, const std::shared_ptr<T>& object) {
  return {std::move(name), [object] { return saved_value(*object); },
          [object](const State& state) { load_value(*object, state); }};
}

}  // namespace detail

}}  // namespace torchloop::v1

#if TORCHLOOP_DEFINITIONS

#include <torchloop/io/matching.hpp>

namespace torchloop { inline namespace v1 { namespace detail {

TORCHLOOP_INLINE void load_tracked_module(const torch::nn::Module& module, const State& saved) {
  match_weights(weights_of(module), as_if_stored(saved.tensors()),
                "checkpoint: a tracked module does not match")
      .run();
}

}}}  // namespace torchloop::v1::detail

#endif
