#pragma once

#include <string>
#include <torchloop/compile/trace.hpp>
#include <torchloop/executors/cpu/tuned_calls.hpp>
#include <vector>

namespace torchloop { inline namespace v1 { namespace detail {

/// A call of LibTorch whose arguments are made once. They lie on the plan's storages, and so follow
/// those to wherever their memory is.
class Call {
 public:
  Call(const Node& node, const Trace& trace, const std::vector<c10::Storage>& storages, bool tuned)
      : op_(*node.op()),
        function_(tuned ? tuned_function(node, trace) : nullptr),
        with_gradients_(
            trace.with_gradients[static_cast<std::size_t>(&node - trace.graph.nodes.data())]) {
    for (const auto& operand : node.inputs)
      arguments_.push_back(value_of(operand, trace, storages));
    for (const auto slot : node.outputs)
      results_.push_back(slot == Trace::no_slot ? std::nullopt : std::optional(trace.views[slot]));
  }

  bool is_tuned() const { return function_ != nullptr; }

  /// Points the storages of its results, and their `bases`, at the memory that LibTorch gave them.
  void run(const std::vector<c10::Storage>& storages, void** bases,
           torch::jit::Stack& stack) const {
    const at::AutoDispatchBelowADInplaceOrView no_autograd;
    const NoAutocast no_autocast;
    const c10::AutoGradMode as_recorded(with_gradients_);
    stack.assign(arguments_.begin(), arguments_.end());
    function_ != nullptr ? function_(stack) : op_.callBoxed(stack);
    auto expected = results_.begin();
    const auto keep = [&](const c10::IValue& result) {
      if (!result.isTensor()) return;
      require(expected != results_.end(), "compiled: ", op_.schema().name(),
              " gives a number of tensors that depends on the data");
      const auto& view = *expected++;
      if (!view) return;
      point_at(storages[view->buffer],
               laid_out(result.toTensor(), *view, storages[view->buffer].nbytes()), 0);
      bases[view->buffer] = storages[view->buffer].data_ptr().get();
    };
    for (const auto& result : stack) {
      if (result.isList()) std::ranges::for_each(result.toListRef(), keep);
      else keep(result);
    }
    stack.clear();
  }

 private:
  static c10::IValue value_of(const Operand& operand, const Trace& trace,
                              const std::vector<c10::Storage>& storages) {
    if (operand.kind == Operand::Kind::constant) return operand.constant;
    if (operand.kind == Operand::Kind::value)
      return tensor_at(trace.views[operand.slot], storages[trace.views[operand.slot].buffer]);
    c10::impl::GenericList list(operand.item_type);
    for (const auto& item : operand.items) list.push_back(value_of(item, trace, storages));
    return list;
  }

  /// The memory of a result, in the layout that it was recorded with.
  c10::Storage laid_out(const torch::Tensor& result, const View& view, std::size_t bytes) const {
    require(result.defined() && result.sizes() == c10::IntArrayRef(view.sizes),
            "compiled: ", op_.schema().name(), " gives a shape that depends on the data");
    if (result.strides() == c10::IntArrayRef(view.strides) &&
        result.storage_offset() == view.offset && result.storage().nbytes() >= bytes)
      return result.storage();
    return tensor_at(view, at::empty({static_cast<std::int64_t>(bytes)}, at::kByte).storage())
        .copy_(result)
        .storage();
  }

  c10::OperatorHandle op_;
  Function function_;
  bool with_gradients_;
  torch::jit::Stack arguments_;
  std::vector<std::optional<View>> results_;
};

}}}  // namespace torchloop::v1::detail
