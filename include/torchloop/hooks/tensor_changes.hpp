#pragma once

#include <algorithm>
#include <functional>
#include <torchloop/core/weights.hpp>
#include <torchloop/hooks/interception.hpp>
#include <torchloop/hooks/schemas.hpp>
#include <unordered_map>
#include <unordered_set>

namespace torchloop { inline namespace v1 { namespace detail {

/// What one run of a function wrote through LibTorch to tensors that were there before it, such as
/// BatchNorm's statistics, so that this can be taken back.
class TensorChanges {
 public:
  void watch(const std::function<void()>& work) {
    const Interception watching(std::bind_front(&TensorChanges::call, this));
    work();
    needs_no_copy_ = {};
  }

  bool has_drawn() const { return has_drawn_; }
  /// Whether a changed tensor is part of an autograd graph, which a second run would rewrite.
  bool changed_a_graph() const { return changed_a_graph_; }
  const Tensors& changed() const { return changed_; }

  /// How many of the `changed` tensors lie on a storage.
  std::size_t count_on(const c10::Storage& storage) const {
    const auto found = counts_.find(storage.unsafeGetStorageImpl());
    return found == counts_.end() ? 0 : found->second;
  }

  bool include(const torch::Tensor& tensor) const {
    return tensor.has_storage() && count_on(tensor.storage()) > 0;
  }

  /// The last change first, since two tensors may overlap.
  void take_back() const {
    for (auto i = changed_.size(); i-- > 0;) changed_[i].copy_(before_[i]);
  }

  Tensors present_values() const {
    Tensors values;
    for (const auto& tensor : changed_) values.push_back(tensor.clone());
    return values;
  }

  /// Runs `work` on what the watched run began with, and then puts the present values back.
  void rewound(const std::function<void()>& work) const {
    const auto values = present_values();
    const auto put_back = [&] {
      for (std::size_t i = 0; i < values.size(); ++i) changed_[i].copy_(values[i]);
    };
    try {
      take_back();
      work();
    } catch (...) {
      put_back();
      throw;
    }
    put_back();
  }

 private:
  void call(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
    const auto arguments = torch::jit::last(*stack, op.schema().arguments().size());
    c10::SmallVector<const void*, 8> given;
    bool extends_graph = false;
    for_each_plain_tensor(arguments, [&](const torch::Tensor& tensor, const void* memory) {
      given.push_back(memory);
      extends_graph = extends_graph || (tensor.requires_grad() && c10::GradMode::is_enabled());
    });
    has_drawn_ = has_drawn_ || draws_numbers(op, arguments);
    for (std::size_t i = 0; i < arguments.size(); ++i) {
      if (!writes_to(op.schema(), i) || op.hasTag(at::Tag::inplace_view)) continue;
      const bool joins_graph =
          extends_graph && op.schema().is_mutable({c10::SchemaArgType::input, i});
      for_each_plain_tensor(arguments.slice(i, 1), [&](const auto& tensor, const void* memory) {
        if (!needs_no_copy_.contains(memory)) keep(tensor, memory, joins_graph);
      });
    }
    op.callBoxed(stack);
    for_each_plain_tensor(torch::jit::last(*stack, op.schema().returns().size()),
                          [&](const torch::Tensor&, const void* memory) {
                            if (std::ranges::count(given, memory) == 0)
                              needs_no_copy_.insert(memory);
                          });
  }

  static void for_each_plain_tensor(c10::ArrayRef<c10::IValue> values, const auto& visit) {
    for (const auto& value : values) {
      for_each_tensor_in(value, [&](const torch::Tensor& tensor) {
        if (tensor.defined() && is_plain(tensor))
          visit(tensor, tensor.storage().unsafeGetStorageImpl());
      });
    }
  }

  void keep(const torch::Tensor& tensor, const void* memory, bool joins_graph) {
    const at::AutoDispatchBelowADInplaceOrView unseen;
    changed_a_graph_ = changed_a_graph_ || joins_graph || !tensor.is_leaf();
    // A handle of its own, with which autograd does not see the writes that take this back.
    before_.push_back(changed_.emplace_back(unexpanded(tensor, tensor).variable_data()).clone());
    ++counts_[memory];
    if (tensor.is_non_overlapping_and_dense() && tensor.nbytes() == tensor.storage().nbytes())
      needs_no_copy_.insert(memory);
  }

  /// The storages that the function has made, and those that are already copied whole.
  std::unordered_set<const void*> needs_no_copy_;
  std::unordered_map<const void*, std::size_t> counts_;
  Tensors changed_, before_;
  bool has_drawn_ = false, changed_a_graph_ = false;
};

}}}  // namespace torchloop::v1::detail
