#pragma once

#include <functional>
#include <locale>
#include <memory>
#include <random>
#include <sstream>
#include <string>
#include <torchloop/core/batch_layout.hpp>
#include <torchloop/core/batch_operations.hpp>
#include <torchloop/core/definitions.hpp>
#include <torchloop/core/handles.hpp>
#include <torchloop/core/state.hpp>
#include <torchloop/core/weights.hpp>
#include <torchloop/data/loader.hpp>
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
  /// Where the object lies, which shows what it is a member of.
  const void* address;
  /// Whether it is a plain value, a tensor or the like, which can be put back with no other effect.
  bool is_plain;
  /// For a loader in the middle of a pass: a number that each batch changes. Otherwise it gives 0.
  std::function<std::int64_t()> place_in_pass;
};

template <class T>
concept PlainValue =
    std::is_arithmetic_v<T> || std::same_as<T, std::string> || std::same_as<T, State> ||
    (is_instance<T, std::vector> && std::is_arithmetic_v<typename T::value_type>);

}  // namespace detail

/// What `Runtime::track` takes.
template <class T>
concept Trackable = SavesItself<T> || detail::PlainValue<T> || ModuleLike<T> || BatchLike<T> ||
                    std::same_as<T, torch::Generator> || std::uniform_random_bit_generator<T>;

namespace detail {

void load_tracked_module(const torch::nn::Module& module, const State& saved);
State saved_slots(const Tensors& slots);
/// In place where they fit. A new tensor goes to `device` if the saved one was on an accelerator.
Tensors loaded_slots(Tensors slots, const State& saved, torch::Device device);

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
  } else if constexpr (BatchLike<T> && !std::same_as<T, torch::Tensor>) {
    state = saved_slots(slots_of(object));
    state.set("layout", LayoutWalk::write(object).whole("track"));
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
void load_value(T& object, const State& outer, torch::Device device) {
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
  } else if constexpr (BatchLike<T>) {
    LayoutWalk::read(object, state.get<std::string>("layout"));
    const auto slots = loaded_slots(slots_of(object), state, device);
    auto slot = slots.begin();
    for_each_slot(object, [&](torch::Tensor& tensor) { tensor = *slot++; });
  } else {
    object = state.get<T>("value");
  }
}

template <class T>
std::int64_t place_in_pass([[maybe_unused]] const T& object) {
  if constexpr (is_loader<T> || is_instance<std::remove_const_t<T>, StreamLoader>) {
    if (const auto place = Access::state(object)->cursor.reading.lock())
      return 1 + place->batches + place->samples;
  }
  return 0;
}

template <Trackable T>
Tracked track(std::string name, const std::shared_ptr<T>& object, torch::Device device) {
  if constexpr (BatchLike<T> && !SavesItself<T> && !ModuleLike<T>)
    LayoutWalk::write(*object).whole("track");
  return {std::move(name),
          [object] { return saved_value(*object); },
          [object, device](const State& state) { load_value(*object, state, device); },
          object.get(),
          !SavesItself<T>,
          [object] { return place_in_pass(*object); }};
}

}  // namespace detail

}}  // namespace torchloop::v1

#if TORCHLOOP_DEFINITIONS

#include <torchloop/io/matching.hpp>

namespace torchloop { inline namespace v1 { namespace detail {

TORCHLOOP_INLINE State saved_slots(const Tensors& slots) {
  State state;
  std::vector<std::int64_t> on_accelerator;
  for (const auto& slot : slots) {
    state.set(text_of(on_accelerator.size()), slot);
    on_accelerator.push_back(slot.defined() && !slot.is_cpu() ? 1 : 0);
  }
  state.set("on_accelerator", on_accelerator);
  return state;
}

TORCHLOOP_INLINE Tensors loaded_slots(Tensors slots, const State& saved, torch::Device device) {
  const auto on_accelerator = saved.get<std::vector<std::int64_t>>("on_accelerator");
  require(on_accelerator.size() == slots.size(), "checkpoint: a tracked batch had ",
          on_accelerator.size(), " tensors, and has ", slots.size());
  for (std::size_t i = 0; i < slots.size(); ++i) {
    auto& slot = slots[i];
    const auto values = saved.contains(text_of(i)) ? saved.get(text_of(i)) : torch::Tensor();
    const bool is_new = !slot.defined();
    // Memory that the batch shares, as with a data set or another of its tensors, is not its own to
    // overwrite.
    const auto shares = [&](const torch::Tensor& other) { return other.is_same(slot); };
    if (!is_new && values.defined() &&
        (slot.storage().use_count() > 1 || std::ranges::count_if(slots, shares) > 1))
      slot = values.to(slot.device());
    else load_tracked_tensor(slot, values);
    if (is_new && on_accelerator[i] != 0) slot = slot.to(device);
  }
  return slots;
}

TORCHLOOP_INLINE void load_tracked_module(const torch::nn::Module& module, const State& saved) {
  match_weights(weights_of(module), as_if_stored(saved.tensors()),
                "checkpoint: a tracked module does not match")
      .run();
}

}}}  // namespace torchloop::v1::detail

#endif
