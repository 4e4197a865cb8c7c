#pragma once

#include <algorithm>
#include <functional>
#include <torchloop/core/weights.hpp>
#include <torchloop/hooks/interception.hpp>
#include <torchloop/hooks/schemas.hpp>
#include <unordered_set>

namespace torchloop { inline namespace v1 { namespace detail {

/// What one run of a function changed through LibTorch besides what it made: tensors that were
/// there before, such as BatchNorm's statistics, and the generators that it named.
class SideEffects {
 public:
  /// Runs `work`, and keeps what each of those held before.
  void watch(const std::function<void()>& work) {
    const Interception watching(std::bind_front(&SideEffects::call, this));
    work();
    made_ = {};
  }

  bool has_drawn() const { return has_drawn_; }
  /// Whether a changed tensor is part of an autograd graph, which a second run would rewrite.
  bool changed_a_graph() const {
    return std::ranges::any_of(changes_,
                               [](const Change& change) { return !change.tensor.is_leaf(); });
  }
  bool changed(const torch::Tensor& tensor) const {
    return tensor.has_storage() && std::ranges::any_of(changes_, [&](const Change& change) {
             return change.tensor.is_alias_of(tensor);
           });
  }

  /// Runs `work` on what the watched run began with, and then puts the present values back.
  void rewound(const std::function<void()>& work) const {
    Tensors values, states;
    for (const auto& change : changes_) values.push_back(change.tensor.variable_data().clone());
    for (const auto& entry : generators_) states.push_back(entry.first.get_state());
    const auto put_back = [&] {
      for (std::size_t i = 0; i < values.size(); ++i)
        changes_[i].tensor.variable_data().copy_(values[i]);
      for (std::size_t i = 0; i < states.size(); ++i)
        at::Generator(generators_[i].first).set_state(states[i]);
    };
    try {
      for (auto change = changes_.rbegin(); change != changes_.rend(); ++change)
        change->tensor.variable_data().copy_(change->before);
      for (auto [generator, state] : generators_) generator.set_state(state);
      work();
    } catch (...) {
      put_back();
      throw;
    }
    put_back();
  }

 private:
  struct Change {
    torch::Tensor tensor, before;
  };

  void call(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
    const auto arguments = torch::jit::last(*stack, op.schema().arguments().size());
    before(op, arguments);
    c10::SmallVector<const void*, 8> given;
    for_each_memory(arguments, [&](const void* memory) { given.push_back(memory); });
    op.callBoxed(stack);
    for_each_memory(torch::jit::last(*stack, op.schema().returns().size()),
                    [&](const void* memory) {
                      if (std::ranges::count(given, memory) == 0) made_.insert(memory);
                    });
  }

  static void for_each_memory(const auto& values, const auto& visit) {
    for (const auto& value : values) {
      for_each_tensor_in(value, [&](const torch::Tensor& tensor) {
        if (tensor.has_storage()) visit(tensor.storage().unsafeGetStorageImpl());
      });
    }
  }

  void before(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments) {
    const at::AutoDispatchBelowADInplaceOrView unseen;
    has_drawn_ = has_drawn_ || draws_numbers(op, arguments);
    for (std::size_t i = 0; i < arguments.size(); ++i) {
      if (arguments[i].isGenerator()) keep_state(arguments[i].toGenerator());
      if (!writes_to(op.schema(), i) || op.hasTag(at::Tag::inplace_view)) continue;
      for_each_tensor_in(arguments[i], [&](const torch::Tensor& tensor) {
        if (tensor.has_storage() && !made_.contains(tensor.storage().unsafeGetStorageImpl()))
          changes_.push_back({tensor, tensor.variable_data().clone()});
      });
    }
  }

  void keep_state(const at::Generator& generator) {
    if (std::ranges::count(generators_, generator, &decltype(generators_)::value_type::first) == 0)
      generators_.emplace_back(generator, generator.get_state());
  }

  /// The storages that the function has made.
  std::unordered_set<const void*> made_;
  std::vector<Change> changes_;
  std::vector<std::pair<at::Generator, torch::Tensor>> generators_;

  bool has_drawn_ = false;
};

}}}  // namespace torchloop::v1::detail
