#pragma once

#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include <algorithm>
#include <string_view>
#include <torchloop/core/weights.hpp>
#include <torchloop/distributed/group_statistics.hpp>
#include <torchloop/metrics/squared_error.hpp>
#include <typeinfo>
#include <unordered_set>

// What can be told of a loss from its graph, before the backward pass.

namespace torchloop { inline namespace v1 { namespace detail {

using AutogradNode = torch::autograd::Node;

/// Whether `test` holds for `root` or a node that it leads to. No node is tested twice.
template <class Test>
bool any_node(AutogradNode* root, const Test& test) {
  c10::SmallVector<AutogradNode*, 32> open;
  std::unordered_set<const AutogradNode*> seen;
  if (root != nullptr) open.push_back(root);
  while (!open.empty()) {
    auto* node = open.pop_back_val();
    if (test(*node)) return true;
    for (const auto& edge : node->next_edges()) {
      // A node with one owner cannot be reached again, which spares most of them the set.
      if (edge.function &&
          (edge.function.use_count() == 1 || seen.insert(edge.function.get()).second)) {
        open.push_back(edge.function.get());
      }
    }
  }
  return false;
}

/// The tensor whose gradient this node adds up, or an undefined one.
inline torch::Tensor leaf_of(const AutogradNode& node) {
  const auto* sink = dynamic_cast<const torch::autograd::AccumulateGrad*>(&node);
  return sink != nullptr ? sink->variable : torch::Tensor();
}

/// The tensors that `loss.backward()` would give a gradient, as far as the graph shows them.
inline Tensors leaves_of(const torch::Tensor& loss) {
  Tensors leaves;
  any_node(loss.grad_fn().get(), [&](const AutogradNode& node) {
    if (const auto leaf = leaf_of(node); leaf.defined()) leaves.push_back(leaf);
    return false;
  });
  return leaves;
}

/// Those that are the weights of linear, convolutional and embedding layers, and so no inputs.
inline Tensors layer_weights_of(const torch::Tensor& loss) {
  Tensors weights;
  any_node(loss.grad_fn().get(), [&](const AutogradNode& node) {
    const auto name = node.name();
    const bool is_product = name == "AddmmBackward0" || name == "MmBackward0";
    if (!is_product && name != "ConvolutionBackward0" && name != "EmbeddingBackward0") return false;
    const std::size_t slot = name == "AddmmBackward0" ? 2 : name == "EmbeddingBackward0" ? 0 : 1;
    // Past a transposition, and autocast's conversion.
    const auto leaf_at = [&](std::size_t index, bool transposed) {
      const auto* next = node.next_edge(index).function.get();
      if (transposed && (next == nullptr || next->name() != "TBackward0")) return torch::Tensor();
      while (next != nullptr && (next->name() == "TBackward0" || next->name() == "ToCopyBackward0"))
        next = next->next_edge(0).function.get();
      return next != nullptr ? leaf_of(*next) : torch::Tensor();
    };
    // Of two leaves in one product, either may be the input.
    if (const auto leaf = leaf_at(slot, is_product);
        leaf.defined() && !(is_product && leaf_at(slot - 1, false).defined()))
      weights.push_back(leaf);
    return false;
  });
  return weights;
}

inline bool is_group_sum(const AutogradNode& node) {
  return typeid(node) == typeid(torch::autograd::CppNode<GroupSum>);
}

/// For a process whose loss counts for nothing, and may be NaN. Its rows have still shaped the
/// others' BatchNorm statistics: this is a loss of 0 that leads to each of those sums. It is
/// undefined where the graph has none.
inline torch::Tensor zero_through_group_sums(const torch::Tensor& loss) {
  torch::Tensor zero;
  any_node(loss.defined() ? loss.grad_fn().get() : nullptr, [&](const AutogradNode& node) {
    for (const auto& edge : node.next_edges()) {
      if (!edge.function || !is_group_sum(*edge.function)) continue;
      const auto stand_in = edge.function->input_metadata(0).zeros_like();
      torch::autograd::impl::set_gradient_edge(stand_in, edge);
      zero = zero.defined() ? zero + stand_in.sum() : stand_in.sum();
    }
    return false;
  });
  return zero.defined() ? zero * 0 : zero;
}

/// Whether a node's backward is the user's code. That may run a backward pass of its own, to
/// parameters that the graph does not show, as activation checkpointing does.
inline bool is_users_function(const AutogradNode& node) {
  const std::string_view mangled = typeid(node).name();
  return !mangled.starts_with("N5torch") ||
         (mangled.starts_with("N5torch8autograd7CppNode") &&
          typeid(node) != typeid(torch::autograd::CppNode<SquaredError>) && !is_group_sum(node));
}

/// What a backward pass needs to know of a loss's graph, from one walk over it.
struct GraphOutline {
  explicit GraphOutline(const torch::Tensor& loss) {
    has_users_function = any_node(loss.grad_fn().get(), [&](const AutogradNode& node) {
      if (node.num_outputs() > 0) return is_users_function(node);
      leaves.push_back(leaf_of(node).unsafeGetTensorImpl());
      return false;
    });
  }

  /// Whether the graph leads to no other tensor, and so nothing of it needs leaving out.
  bool leads_only_to(const Tensors& parameters) const {
    Addresses own;
    for (const auto& parameter : parameters) own.push_back(parameter.unsafeGetTensorImpl());
    std::ranges::sort(own);
    return !leaves.empty() && std::ranges::all_of(leaves, [&](const void* leaf) {
      return std::ranges::binary_search(own, leaf);
    });
  }

  using Addresses = c10::SmallVector<const void*, 32>;
  /// Incomplete where there is a user's function.
  Addresses leaves;
  bool has_users_function;
};

}}}  // namespace torchloop::v1::detail
