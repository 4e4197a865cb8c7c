#pragma once

#include <ATen/Context.h>
#include <torch/types.h>

#include <cstdint>
#include <mutex>
#include <torchloop/core/state.hpp>

namespace torchloop { inline namespace v1 { namespace detail {

/// Derives an unrelated seed from a seed and a number, with SplitMix64's mixing function.
inline std::uint64_t derive_seed(std::uint64_t seed, std::int64_t number) {
  const auto mix = [](std::uint64_t bits) {
    bits += 0x9e3779b97f4a7c15U;
    bits = (bits ^ (bits >> 30U)) * 0xbf58476d1ce4e5b9U;
    bits = (bits ^ (bits >> 27U)) * 0x94d049bb133111ebU;
    return bits ^ (bits >> 31U);
  };
  return mix(mix(seed) ^ static_cast<std::uint64_t>(number));
}

/// Visits the default generators that training on `device` draws from, with their device's type.
template <class Visit>
void for_each_generator(torch::Device device, const Visit& visit) {
  const auto one = [&](torch::Device owner) {
    auto generator = at::globalContext().defaultGenerator(owner);
    const std::scoped_lock lock(generator.mutex());
    visit(c10::DeviceTypeName(owner.type(), /*lower_case=*/true), generator);
  };
  one(torch::kCPU);
  if (!device.is_cpu()) one(device);
}

inline State random_state(torch::Device device) {
  State state;
  for_each_generator(device, [&](const std::string& type, const at::Generator& generator) {
    state.set(type, generator.get_state());
  });
  return state;
}

/// A generator of a device type that the state does not have stays as it is.
inline void set_random_state(torch::Device device, const State& state) {
  for_each_generator(device, [&](const std::string& type, at::Generator& generator) {
    if (state.contains(type)) generator.set_state(state.get(type));
  });
}

/// Takes back what is drawn from the CPU's generator while it lives.
class UndoneDraws {
 public:
  UndoneDraws() = default;
  UndoneDraws(const UndoneDraws&) = delete;
  UndoneDraws& operator=(const UndoneDraws&) = delete;
  ~UndoneDraws() {  // NOLINT(bugprone-exception-escape): the state came from this generator
    if (any()) set_random_state(torch::kCPU, before_);
  }

  bool any() const { return !before_.get("cpu").equal(random_state(torch::kCPU).get("cpu")); }

 private:
  State before_ = random_state(torch::kCPU);
};

/// Gives this process random numbers of its own.
inline void fork_random_state(torch::Device device, std::int64_t rank) {
  const auto drawn = at::empty({}, torch::kLong).random_().item<std::int64_t>();
  for_each_generator(device, [&](const std::string&, at::Generator& generator) {
    generator.set_current_seed(derive_seed(static_cast<std::uint64_t>(drawn), rank));
  });
}

}}}  // namespace torchloop::v1::detail
