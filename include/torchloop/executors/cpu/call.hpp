#pragma once

#include <string>
#include <torchloop/compile/program.hpp>
#include <torchloop/compile/traced_call.hpp>
#include <torchloop/hooks/offered_memory.hpp>
#include <torchloop/hooks/tuned_products.hpp>
#include <vector>

namespace torchloop { inline namespace v1 { namespace detail {

/// A call of LibTorch whose arguments are made once. They lie on the plan's storages, and so follow
/// those to wherever their memory is.
class Call {
 public:
  /// How its results come to lie in their places in the workspace.
  enum class Placing : std::uint8_t { none, by_copying, by_out_argument, by_offer };

  static Placing placing_of(const TracedCall& call) {
    const auto name = call.name();
    std::size_t bytes = 0;
    for (std::size_t i = 0; i < call.node().outputs.size(); ++i) {
      if (const auto* view = call.result(i))
        bytes += static_cast<std::size_t>(view->numel()) * c10::elementSize(view->dtype);
    }
    // The C library keeps small blocks at hand, and some draws depend on how they are asked for.
    if (bytes < 1U << 15U || name.empty()) return Placing::none;
    if (name.starts_with("convolution") || name.find("_norm") != name.npos ||
        name.find("attention") != name.npos || tuned_product(call) != nullptr)
      return Placing::by_offer;
    if (name == "clone" || name == "_to_copy") return Placing::by_copying;
    return !call.node().op()->hasTag(at::Tag::nondeterministic_seeded) && with_out_arguments(call)
               ? Placing::by_out_argument
               : Placing::none;
  }

  /// Without `is_tuned` it is the recorded call, as it was.
  Call(const Program& program, const Stage& stage, const std::vector<c10::Storage>& storages,
       bool is_tuned)
      : op_(*stage.call->op()), with_gradients_(program.trace.with_gradients[stage.position]) {
    const TracedCall call(program.trace, *stage.call);
    for (const auto& operand : stage.call->inputs)
      arguments_.push_back(value_of(operand, program.trace, storages));
    placing_ = is_tuned ? placing_of(call) : Placing::none;
    function_ = is_tuned && (placing_ != Placing::by_out_argument) ? tuned_product(call) : nullptr;
    if (placing_ == Placing::by_out_argument) op_ = with_out_arguments(call).value_or(op_);
    if (placing_ == Placing::by_copying) {
      arguments_.resize(1);
      function_ = [](torch::jit::Stack& stack) {
        stack = {stack[1].toTensor().copy_(stack[0].toTensor())};
      };
    }
    for (std::size_t i = 0; i < stage.call->outputs.size(); ++i) {
      const auto* view = call.result(i);
      results_.push_back(view != nullptr ? std::optional(*view) : std::nullopt);
      if (view == nullptr || placing_ == Placing::none) continue;
      places_.emplace_back(view->buffer, program.lives[view->buffer].place.value_or(0));
      if (placing_ != Placing::by_offer)
        arguments_.emplace_back(tensor_at(*view, storages[view->buffer]));
    }
    offers_.resize(places_.size());
  }

  /// Points the storages of its results, and their `bases`, at the memory that they end up in.
  void run(const std::vector<c10::Storage>& storages, void** bases, const c10::Storage& workspace,
           torch::jit::Stack& stack) {
    const at::AutoDispatchBelowADInplaceOrView no_autograd;
    const NoAutocast no_autocast;
    const c10::AutoGradMode as_recorded(with_gradients_);
    for (auto offer = offers_.begin(); const auto& [buffer, place] : places_) {
      point_at(storages[buffer], workspace, static_cast<std::size_t>(place));
      *offer++ = {storages[buffer].data_ptr().get(), storages[buffer].nbytes()};
    }
    const auto cleared = c10::make_scope_exit([&] { stack.clear(); });
    stack.assign(arguments_.begin(), arguments_.end());
    const auto call = [&] { function_ != nullptr ? function_(stack) : op_.callBoxed(stack); };
    placing_ == Placing::by_offer ? OfferedMemory::during(offers_, call) : call();
    auto expected = results_.begin();
    const auto keep = [&](const c10::IValue& result) {
      if (!result.isTensor()) return;
      require(expected != results_.end(), "compiled: ", op_.schema().name(),
              " gives a number of tensors that depends on the data");
      const auto& view = *expected++;
      if (!view) return;
      take(result.toTensor(), *view, storages[view->buffer]);
      bases[view->buffer] = storages[view->buffer].data_ptr().get();
    };
    for (const auto& result : stack) {
      if (result.isList()) std::ranges::for_each(result.toListRef(), keep);
      else keep(result);
    }
  }

 private:
  /// The operator's form that takes a tensor for each result, unless that only copies the results.
  static std::optional<c10::OperatorHandle> with_out_arguments(const TracedCall& call) {
    const auto& schema = call.schema();
    const auto count = schema.returns().size();
    for (std::size_t i = 0; i < count; ++i) {
      if (call.result(i) == nullptr || call.node().outputs.size() != count ||
          schema.returns()[i].type()->kind() != c10::TypeKind::TensorType)
        return std::nullopt;
    }
    const auto are_alike = [](const c10::Argument& a, const c10::Argument& b) {
      return a.name() == b.name() && *a.type() == *b.type();
    };
    for (const auto& overload : {schema.overload_name() + "_out", std::string("out"),
                                 std::string("grad_input"), std::string("IntList_out")}) {
      const auto op = c10::Dispatcher::singleton().findSchema({schema.name(), overload});
      if (op && !op->hasTag(at::Tag::generated) &&
          op->schema().arguments().size() == call.arguments() + count &&
          std::equal(schema.arguments().begin(), schema.arguments().end(),
                     op->schema().arguments().begin(), are_alike))
        return op;
    }
    return std::nullopt;
  }

  /// What does a product faster than LibTorch's BLAS on this processor, or null.
  static Function tuned_product(const TracedCall& call) {
    using torch::jit::Stack;
    static constexpr c10::DispatchKeySet cpu(c10::DispatchKey::CPU);
    const bool adds = call.name() == "addmm";
    if ((!adds && call.name() != "mm") || call.is_in_place() ||
        !call.schema().overload_name().empty() || !blas_has_slow_paths)
      return nullptr;
    if (!adds)
      return [](Stack& s) { s = {CpuProducts::mm(cpu, s[0].toTensor(), s[1].toTensor())}; };
    return [](Stack& s) {
      s = {CpuProducts::addmm(cpu, s[0].toTensor(), s[1].toTensor(), s[2].toTensor(),
                              s[3].toScalar(), s[4].toScalar())};
    };
  }

  static c10::IValue value_of(const Operand& operand, const Trace& trace,
                              const std::vector<c10::Storage>& storages) {
    if (operand.kind == Operand::Kind::constant) return operand.constant;
    if (operand.kind == Operand::Kind::value)
      return tensor_at(trace.views[operand.slot], storages[trace.views[operand.slot].buffer]);
    c10::impl::GenericList list(operand.item_type);
    for (const auto& item : operand.items) list.push_back(value_of(item, trace, storages));
    return list;
  }

  /// Has `storage` hold a result, in the layout that the plan has for it.
  void take(const torch::Tensor& result, const View& view, const c10::Storage& storage) const {
    require(result.defined() && result.sizes() == c10::IntArrayRef(view.sizes),
            "compiled: ", op_.schema().name(), " gives a shape that depends on the data");
    const bool is_laid_out = result.storage_offset() == view.offset &&
                             result.storage().nbytes() >= storage.nbytes() &&
                             view.has_strides(result.strides());
    const auto* memory = result.storage().data();
    const auto is_at = [&](const OfferedMemory::Offer& offer) { return offer.data == memory; };
    const bool is_in_workspace = std::ranges::any_of(offers_, is_at);
    if (is_laid_out && is_in_workspace && memory == storage.data()) return;
    if (is_laid_out && !is_in_workspace) return point_at(storage, result.storage(), 0);
    // Its place serves, unless another result or this one is there.
    const auto own = std::ranges::find(offers_, storage.data(), &OfferedMemory::Offer::data);
    if (own != offers_.end() && !own->is_taken && !is_in_workspace)
      return void(tensor_at(view, storage).copy_(result));
    const auto fresh =
        at::empty({static_cast<std::int64_t>(storage.nbytes())}, at::kByte).storage();
    point_at(storage, tensor_at(view, fresh).copy_(result).storage(), 0);
  }

  c10::OperatorHandle op_;
  bool with_gradients_;
  Placing placing_;
  Function function_;
  torch::jit::Stack arguments_;
  std::vector<std::optional<View>> results_;
  /// The buffers of the results that have places, with those, and their memory.
  std::vector<std::pair<std::size_t, std::int64_t>> places_;
  std::vector<OfferedMemory::Offer> offers_;
};

}}}  // namespace torchloop::v1::detail
