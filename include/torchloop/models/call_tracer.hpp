#pragma once

#include <torch/nn/modules/activation.h>

#include <map>
#include <string>
#include <torchloop/core/model_function.hpp>
#include <torchloop/graph/graph.hpp>
#include <torchloop/hooks/interception.hpp>
#include <torchloop/hooks/schemas.hpp>
#include <unordered_map>
#include <unordered_set>

namespace torchloop { inline namespace v1 { namespace detail {

/// A model does something that no graph can hold, whatever its inputs' sizes.
struct Untraceable : Failure {
  using Failure::Failure;
};

/// One forward pass, as the calls that the model's own code makes: `linear`, and not what LibTorch
/// turns that into on some device.
struct CallTrace {
  struct Value {
    torch::Dtype dtype = at::kLong;
    /// Nothing for an integer.
    std::optional<std::vector<std::int64_t>> sizes{};
    /// Of an integer.
    std::int64_t number = 0;
  };

  Slot add(Value value) {
    values.push_back(std::move(value));
    return graph.new_slot();
  }

  /// The weights are in its first slots, and then come the inputs.
  Graph graph;
  std::vector<Value> values{};
  /// The tensors that were neither given nor computed.
  std::map<Slot, torch::Tensor> constants{};
  Tensors results{};
  std::size_t bytes = 0;
  bool draws = false;
};

/// Outside LibTorch's operations, each tensor that the pass has made stands on a storage that
/// throws when it is read. So no value can reach C++ unnoticed, and steer the pass from there.
class CallTracer {
 public:
  static CallTrace trace(const ModelFunction& forward, const torch::nn::Module& module,
                         Tensors inputs) {
    require(Interception::is_available(),
            "another library has taken the dispatch key that tracing needs");
    const at::AutoDispatchBelowADInplaceOrView whole_calls;
    CallTracer tracer;
    tracer.has_attention_ = has_attention(module);
    for (const auto& weight : weights_of(module)) tracer.add_outside(weight.second);
    for (auto& input : inputs) {
      input = input.clone(at::MemoryFormat::Contiguous);
      tracer.hide(input, tracer.slot_for(input));
    }
    auto& trace = tracer.trace_;
    trace.graph.inputs = trace.graph.slots;
    try {
      const Interception tracing(std::bind_front(&CallTracer::record, &tracer));
      trace.results = forward(inputs);
    } catch (const c10::Error& error) {
      if (error.msg().find(hidden_message) != std::string::npos)
        refuse_read("data_ptr or an accessor");
      throw;
    }
    for (const auto& result : trace.results)
      trace.graph.outputs.push_back(tracer.operand_of(result));
    return std::move(trace);
  }

  ~CallTracer() {
    for (const auto& entry : hidden_) {
      if (const auto alive = entry.second.tensor.lock())
        alive->set_storage_keep_dtype(entry.second.memory);
    }
  }
  CallTracer(const CallTracer&) = delete;
  CallTracer& operator=(const CallTracer&) = delete;

 private:
  static constexpr auto hidden_message = "this tensor is being traced";

  struct Hidden {
    /// Weak, since `torch::zeros_like` and its kind copy a tensor that has a second owner.
    c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> tensor;
    c10::Storage memory, cover;
    Slot slot;
  };

  /// A tensor made from nothing, which C++ may go on to fill, as `torch::tensor` does.
  struct Fresh {
    c10::Storage memory;
    torch::Tensor first_values;
    Node node;
  };

  CallTracer() = default;

  static bool has_attention(const torch::nn::Module& module) {
    return module.as<torch::nn::MultiheadAttention>() != nullptr ||
           std::ranges::any_of(module.children(),
                               [](const auto& child) { return has_attention(*child); });
  }

  [[noreturn]] static void refuse_read(const std::string& how) {
    throw Untraceable(
        text_of("it reads a tensor on the host, by ", how,
                ", and a graph would keep what it read. Compute with tensors, as by torch::where, "
                "and pad sequences in place of packing them"));
  }

  static void put_on(const torch::Tensor& tensor, const c10::Storage& storage) {
    tensor.unsafeGetTensorImpl()->set_storage_keep_dtype(storage);
  }

  static const void* memory_of(const torch::Tensor& tensor) {
    return tensor.storage().unsafeGetStorageImpl();
  }

  Slot slot_for(const torch::Tensor& tensor) {
    if (!is_plain(tensor)) throw Untraceable("it has a sparse, nested or quantized tensor");
    return trace_.add({tensor.scalar_type(), tensor.sizes().vec()});
  }

  Slot add_outside(const torch::Tensor& tensor) {
    const auto slot = slot_for(tensor);
    outside_.try_emplace(identity_of(tensor), slot, tensor);
    outside_memory_.insert(memory_of(tensor));
    return slot;
  }

  void hide(const torch::Tensor& tensor, Slot slot) {
    c10::Storage cover(c10::Storage::use_byte_size_t(), tensor.storage().nbytes(),
                       c10::DataPtr(nullptr, tensor.device()));
    cover.unsafeGetStorageImpl()->release_data_and_set_meta_custom_data_ptr_error_msg_(
        hidden_message);
    hidden_.emplace(
        cover.unsafeGetStorageImpl(),
        Hidden{decltype(Hidden::tensor)(tensor.getIntrusivePtr()), tensor.storage(), cover, slot});
    trace_.bytes += tensor.nbytes();
    put_on(tensor, cover);
  }

  Slot slot_of(const torch::Tensor& tensor) {
    if (!is_plain(tensor)) return slot_for(tensor);  // which refuses it
    if (auto fresh = fresh_.extract(memory_of(tensor))) settle(tensor, std::move(fresh.mapped()));
    if (const auto found = hidden_.find(memory_of(tensor)); found != hidden_.end())
      return found->second.slot;
    if (const auto found = outside_.find(identity_of(tensor)); found != outside_.end())
      return found->second.first;
    const auto slot = add_outside(tensor);
    trace_.constants[slot] = tensor.clone(at::MemoryFormat::Contiguous);
    return slot;
  }

  void settle(const torch::Tensor& tensor, Fresh fresh) {
    const auto called = [](const char* name, std::vector<Operand> inputs) {
      return Node{c10::Dispatcher::singleton().findSchemaOrThrow(name, ""), std::move(inputs)};
    };
    const auto add = [&](Node node) {
      node.outputs = {slot_for(tensor)};
      return trace_.graph.nodes.emplace_back(std::move(node)).outputs[0];
    };
    const bool only_allocates = fresh.node.op()->schema().name().starts_with("aten::empty");
    Slot slot = 0;
    if (tensor.equal(fresh.first_values)) {
      slot = add(std::move(fresh.node));
      if (only_allocates) slot = add(called("aten::zero_", {Operand::in(slot)}));
    } else {
      slot = add(called("aten::clone", {Operand::in(slot_of(tensor.clone())), {}}));
    }
    hide(tensor, slot);
  }

  Operand operand_of(const c10::IValue& value) {
    if (value.isDevice()) return {.kind = Operand::Kind::device};
    if (value.isGenerator()) throw Untraceable("it draws from a generator of its own");
    if (value.isList()) {
      Operand list{.kind = Operand::Kind::list, .item_type = value.toList().elementType()};
      for (const auto& item : value.toListRef()) list.items.push_back(operand_of(item));
      return list;
    }
    if (!value.isTensor()) return Operand::of(value);
    const auto& tensor = value.toTensor();
    if (!tensor.defined()) return {};
    return tensor.unsafeGetTensorImpl()->is_wrapped_number() ? Operand::of(tensor.item())
                                                             : Operand::in(slot_of(tensor));
  }

  static bool gives_tensors(const c10::FunctionSchema& schema) {
    return !schema.returns().empty() &&
           std::ranges::all_of(schema.returns(), [](const auto& result) {
             return result.type()->isSubtypeOf(*c10::TensorType::get()) ||
                    result.type()->isSubtypeOf(*c10::ListType::ofTensors());
           });
  }

  void record(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
    const auto& schema = op.schema();
    const auto arguments = torch::jit::last(*stack, schema.arguments().size()).vec();
    if (!gives_tensors(schema)) return ask(op, stack);
    Node node{.action = op};
    for (const auto& argument : arguments) node.inputs.push_back(operand_of(argument));
    const bool draws = draws_numbers(op, arguments);
    trace_.draws |= draws;

    std::vector<std::pair<torch::Tensor, Hidden*>> shown;
    const auto hide_again = c10::make_scope_exit([&] {
      for (const auto& [tensor, entry] : shown) {
        entry->memory = tensor.storage();
        put_on(tensor, entry->cover);
      }
    });
    std::unordered_set<const void*> passed;
    for (std::size_t i = 0; i < arguments.size(); ++i) {
      for_each_tensor_in(arguments[i], [&](const torch::Tensor& tensor) {
        if (!tensor.defined()) return;
        passed.insert(tensor.unsafeGetTensorImpl());
        if (const auto found = hidden_.find(memory_of(tensor)); found != hidden_.end()) {
          shown.emplace_back(tensor, &found->second);
          put_on(tensor, found->second.memory);
        }
        if (changes(schema, arguments, i) && outside_memory_.contains(memory_of(tensor)))
          throw Untraceable(text_of("in eval mode, ", schema.name(),
                                    " changes a weight, a buffer or another tensor that the "
                                    "model keeps. Make that state an input and an output, or turn "
                                    "off what changes it, such as max_norm"));
      });
    }
    op.callBoxed(stack);

    const auto results = torch::jit::last(*stack, schema.returns().size());
    if (passed.empty() && !draws && results.size() == 1 && results[0].isTensor()) {
      const auto& tensor = results[0].toTensor();
      if (schema.name().starts_with("aten::empty")) tensor.zero_();
      fresh_.insert_or_assign(memory_of(tensor),
                              Fresh{tensor.storage(), tensor.clone(), std::move(node)});
      return;
    }
    for (const auto& result : results) {
      for_each_tensor_in(result, [&](const torch::Tensor& tensor) {
        const auto slot =
            node.outputs.emplace_back(tensor.defined() ? slot_for(tensor) : trace_.add({}));
        if (!tensor.defined()) return;
        const auto given =
            std::ranges::find_if(shown, [&](const auto& one) { return one.first.is_same(tensor); });
        // A weight that comes back stays as it is, but a slice of all of it is a new value.
        if (given != shown.end()) given->second->slot = slot;
        else if (!passed.contains(tensor.unsafeGetTensorImpl())) hide(tensor, slot);
      });
    }
    trace_.graph.nodes.push_back(std::move(node));
  }

  static bool changes(const c10::FunctionSchema& schema, const std::vector<c10::IValue>& arguments,
                      std::size_t i) {
    if (!schema.arguments()[i].name().starts_with("running_")) return writes_to(schema, i);
    const auto mode = schema.argumentIndexWithName(
        schema.name() == "aten::instance_norm" ? "use_input_stats" : "training");
    return mode && arguments[static_cast<std::size_t>(*mode)].toBool();
  }

  /// An operation that gives no tensor. It may look at shapes, and at nothing that is hidden.
  void ask(const c10::OperatorHandle& op, torch::jit::Stack* stack) const {
    const auto& schema = op.schema();
    // LibTorch's attention asks this only to save a product where it was given one tensor twice.
    if (schema.name() == "aten::equal" && has_attention_ && stack->back().toTensor().dim() == 3) {
      const auto second = torch::jit::pop(*stack), first = torch::jit::pop(*stack);
      return torch::jit::push(*stack, first.toTensor().is_same(second.toTensor()));
    }
    if (schema.name().starts_with("aten::_assert"))
      return torch::jit::drop(*stack, schema.arguments().size());
    if (schema.is_mutable())
      throw Untraceable(text_of("it calls ", schema.name(), ", which returns no tensor"));
    try {
      op.callBoxed(stack);
    } catch (const c10::Error& error) {
      if (error.msg().find(hidden_message) != std::string::npos) refuse_read(schema.name());
      throw;
    }
  }

  CallTrace trace_;
  bool has_attention_ = false;
  /// By their covers, and by their memory.
  std::unordered_map<const void*, Hidden> hidden_;
  std::unordered_map<const void*, Fresh> fresh_;
  /// Weights and constants, by `identity_of`.
  std::unordered_map<std::string, std::pair<Slot, torch::Tensor>> outside_;
  std::unordered_set<const void*> outside_memory_;
};

}}}  // namespace torchloop::v1::detail
