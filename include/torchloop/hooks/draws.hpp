#pragma once

#include <ATen/CPUGeneratorImpl.h>

#include <map>
#include <torchloop/device/random.hpp>
#include <torchloop/hooks/interception.hpp>
#include <torchloop/hooks/packed_mask.hpp>
#include <torchloop/hooks/schemas.hpp>
#include <unordered_set>

namespace torchloop { inline namespace v1 { namespace detail {

/// The random numbers that one run of a function drew, so that they can be drawn again or taken
/// back. Other threads may draw from the same generators meanwhile, and never get a number twice.
class Draws {
 public:
  /// An `earlier` run of the same function tells which generators and states to look out for.
  void watch(torch::Device device, const std::function<void()>& work,
             const Draws* earlier = nullptr) {
    earlier_ = earlier;
    look_at(at::detail::getDefaultCPUGenerator());
    look_at(at::globalContext().defaultGenerator(device));
    for (const auto& entry : earlier != nullptr ? earlier->watched_ : decltype(watched_)())
      look_at(entry.second.generator);
    const Interception watching(std::bind_front(&Draws::draw, this));
    work();
    for (const auto& entry : watched_) look_at(entry.second.generator);
    earlier_ = nullptr;
  }

  /// Whether the function seeded a generator or set it back, which no operation shows.
  bool were_steered() const { return were_steered_; }

  /// It leaves a generator alone that another thread has used, since no run with that can repeat.
  void take_back() {
    for (auto& [address, each] : watched_) {
      if (!each.is_shared) replace(each.generator, each.latest, each.first);
    }
  }

  /// Runs `work`, whose operations draw the same numbers again. The generators stay as they are.
  void repeat(const std::function<void()>& work) const {
    if (draws_.empty() && !were_steered_) return work();
    std::vector<std::pair<at::Generator, torch::Tensor>> present;
    present.reserve(watched_.size());
    for (const auto& [address, each] : watched_)
      present.emplace_back(each.generator, state_of(each.generator));
    auto next = draws_.begin();
    const Interception repeating([&](const c10::OperatorHandle& op, torch::jit::Stack* stack) {
      if (next != draws_.end() && draws_numbers(op, arguments_of(op, *stack)))
        draw_again(*next++, op, stack);
      else op.callBoxed(stack);
    });
    work();
    for (const auto& [generator, state] : present) {
      if (const auto now = state_of(generator); was_set(generator, now))
        replace(generator, now, state);
    }
  }

 private:
  struct Watched {
    at::Generator generator;
    torch::Tensor first, latest;
    bool is_shared = false;
  };

  struct Draw {
    at::Generator generator;
    torch::Tensor before;
    /// Only on an accelerator.
    torch::Tensor after{};
    std::optional<PackedMask> mask{};
  };

  static torch::Tensor state_of(at::Generator generator) {
    const std::scoped_lock lock(generator.mutex());
    return generator.get_state();
  }

  static std::string_view bytes_of(const torch::Tensor& state) {
    return {static_cast<const char*>(state.const_data_ptr()), state.nbytes()};
  }

  static std::size_t hash_of(const torch::Tensor& state) {
    return std::hash<std::string_view>()(bytes_of(state));
  }

  /// False, with nothing done, where the generator is no longer at `expected`.
  static bool replace(at::Generator generator, const torch::Tensor& expected,
                      const torch::Tensor& state) {
    const std::scoped_lock lock(generator.mutex());
    if (bytes_of(generator.get_state()) != bytes_of(expected)) return false;
    generator.set_state(state);
    return true;
  }

  static at::Generator private_generator(const torch::Tensor& state) {
    auto generator = at::detail::createCPUGenerator();
    generator.set_state(state);
    return generator;
  }

  static c10::ArrayRef<c10::IValue> arguments_of(const c10::OperatorHandle& op,
                                                 const torch::jit::Stack& stack) {
    return torch::jit::last(stack, op.schema().arguments().size());
  }

  /// The generator that a call draws from, and whether the call runs on the CPU.
  static std::pair<at::Generator, bool> source_of(c10::ArrayRef<c10::IValue> arguments) {
    auto generator =
        Interception::stand_in() != nullptr ? *Interception::stand_in() : at::Generator();
    torch::Device device = torch::kCPU;
    for (const auto& argument : arguments) {
      if (argument.isGenerator() && !generator.defined()) generator = argument.toGenerator();
      else if (argument.isDevice()) device = argument.toDevice();
      else if (argument.isTensor() && argument.toTensor().defined() && device.is_cpu())
        device = argument.toTensor().device();
    }
    if (device.is_meta()) device = torch::kCPU;
    return {generator.defined() ? generator : at::globalContext().defaultGenerator(device),
            device.is_cpu()};
  }

  /// Whether drawing cannot have led to this state: it is a seed's first, or was there before.
  bool was_set(const at::Generator& generator, const torch::Tensor& state) const {
    auto seeded = generator.clone();
    seeded.set_current_seed(seeded.current_seed());
    const auto hash = hash_of(state);
    return hash == hash_of(seeded.get_state()) || states_.contains(hash) ||
           (earlier_ != nullptr && earlier_->states_.contains(hash));
  }

  Watched& look_at(const at::Generator& generator) {
    const auto now = state_of(generator);
    auto& watched =
        watched_.try_emplace(generator.unsafeGetGeneratorImpl(), Watched{generator, now, now})
            .first->second;
    if (bytes_of(now) != bytes_of(watched.latest))
      (was_set(generator, now) ? were_steered_ : watched.is_shared) = true;
    states_.insert(hash_of(watched.latest = now));
    return watched;
  }

  void draw(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
    if (!draws_numbers(op, arguments_of(op, *stack))) return op.callBoxed(stack);
    auto [generator, is_on_cpu] = source_of(arguments_of(op, *stack));
    auto& watched = look_at(generator);
    auto& noted = draws_.emplace_back(Draw{generator, watched.latest});
    if (!is_on_cpu) {  // where a kernel may take no generator
      op.callBoxed(stack);
      watched.latest = noted.after = state_of(generator);
      return;
    }
    const auto own = private_generator(noted.before);
    Interception::call_with(own, op, stack);
    watched.latest = own.get_state();
    if (!replace(generator, noted.before, watched.latest)) {
      // Another thread has drawn meanwhile. From a new seed on, neither gets the other's numbers.
      watched.is_shared = true;
      const std::scoped_lock lock(generator.mutex());
      generator.set_current_seed(own.get<at::CPUGeneratorImpl>()->random64());
      generator.get<at::CPUGeneratorImpl>()->random();
    }
    const at::AutoDispatchBelowADInplaceOrView unseen;
    if (op.schema().name() == "aten::bernoulli_" && stack->back().toTensor().numel() >= 1 << 15)
      noted.mask.emplace(stack->back().toTensor());
  }

  static void draw_again(const Draw& draw, const c10::OperatorHandle& op,
                         torch::jit::Stack* stack) {
    if (draw.mask && op.schema().name() == "aten::bernoulli_") {
      const at::AutoDispatchBelowADInplaceOrView unseen;
      // The arguments are the mask, a probability and a generator.
      if (draw.mask->unpack((stack->end() - 3)->toTensor())) return torch::jit::drop(*stack, 2);
    }
    if (!draw.after.defined())
      return Interception::call_with(private_generator(draw.before), op, stack);
    const auto present = state_of(draw.generator);
    const bool is_set_back = replace(draw.generator, present, draw.before);
    op.callBoxed(stack);
    require(is_set_back && replace(draw.generator, draw.after, present),
            "recompute: the function's random numbers cannot be drawn again, since another thread "
            "draws from this device's generator. Give that thread a generator of its own");
  }

  std::map<const void*, Watched> watched_;
  std::vector<Draw> draws_;
  /// Hashes of the states that the generators were seen in.
  std::unordered_set<std::size_t> states_;
  const Draws* earlier_ = nullptr;
  bool were_steered_ = false;
};

}}}  // namespace torchloop::v1::detail
