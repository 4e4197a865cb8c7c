#pragma once

#include <c10/core/impl/VirtualGuardImpl.h>

#include <torchloop/compile/obstacles.hpp>
#include <torchloop/compile/trace.hpp>
#include <torchloop/core/freed_memory.hpp>
#include <torchloop/hooks/tensor_changes.hpp>
#include <unordered_map>

namespace torchloop { inline namespace v1 { namespace detail {

/// Writes down each operation that reaches a device from this thread, those of backward passes too.
/// What keeps the trace from being run again goes to the thread's mode, as an obstacle.
class Tracer {
 public:
  /// Each of the `inputs` has a storage of its own.
  Tracer(Trace& trace, ThreadMode& mode, const Tensors& inputs, torch::Device device)
      : trace_(trace), mode_(mode), device_(device) {
    for (const auto& input : inputs) {
      if (input.defined()) number_of(input, Buffer::Kind::input);
    }
  }

  void watch(const std::function<void()>& work) {
    const Interception tracing(std::bind_front(&Tracer::record, this));
    work();
  }

  /// The buffer of a tensor that something is to read after each run.
  std::size_t add_output(const torch::Tensor& tensor) {
    const auto number = number_of(tensor, Buffer::Kind::external);
    keep_if_constant(number);
    return number;
  }

  /// Decides what each buffer is, by what still refers to it now that the function has returned.
  void settle(const TensorChanges& changes) {
    for (std::size_t i = 0; i < seen_.size(); ++i) {
      auto& buffer = trace_.buffers[i];
      const auto& seen = seen_[i];
      if (buffer.kind == Buffer::Kind::made && seen.has_values) {
        buffer.storage = c10::Storage(seen.weak.lock());
        buffer.is_result = static_cast<bool>(buffer.storage);
      }
      if (buffer.kind == Buffer::Kind::external && buffer.storage.device().is_cpu()) {
        if (buffer.storage.use_count() == 1 + changes.count_on(buffer.storage))
          buffer.kind = Buffer::Kind::constant;  // the function's own variable
        else if (!device_.is_cpu()) mode_.note_obstacle("it uses a tensor that is on the CPU");
      }
      if (buffer.kind != Buffer::Kind::constant) continue;
      if (buffer.is_written || !(seen.first_values.defined() || buffer.storage.resizable()))
        mode_.note_obstacle(
            "a tensor that it fills from its own memory, as by from_blob, is changed or is larger "
            "than 1 MB");
      else if (seen.first_values.defined()) buffer.storage = seen.first_values.storage();
    }
    look_for_shared_memory();
  }

  /// On an accelerator, the tensors from outside that autograd was to give a gradient.
  Tensors leaves;

 private:
  static constexpr std::size_t largest_constant = std::size_t{1} << 20U;

  /// What is known of a buffer while the work runs.
  struct Seen {
    /// It keeps the storage's address from being used again, and lets its memory go.
    c10::weak_intrusive_ptr<c10::StorageImpl> weak;
    bool has_values = true;
    /// What it held when it was first read, in case it proves to be a constant.
    torch::Tensor first_values{};
  };

  bool is_stopped() const { return !mode_.work.obstacle.empty(); }

  c10::Stream current_stream() const {
    return c10::impl::VirtualGuardImpl(device_.type()).getStream(device_);
  }

  void record(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
    if (is_stopped()) return op.callBoxed(stack);
    const auto arguments = torch::jit::last(*stack, op.schema().arguments().size()).vec();
    {
      const at::AutoDispatchBelowADInplaceOrView unseen;
      before(op, arguments);
    }
    op.callBoxed(stack);
    const at::AutoDispatchBelowADInplaceOrView unseen;
    if (!is_stopped()) after(op, arguments, torch::jit::last(*stack, op.schema().returns().size()));
  }

  static bool is_constant(const torch::Tensor& tensor) {
    return has_no_values(tensor) || tensor.unsafeGetTensorImpl()->is_wrapped_number();
  }

  void before(const c10::OperatorHandle& op, const std::vector<c10::IValue>& arguments) {
    // The read may be inside one of LibTorch's own functions, so say where it is.
    if (const auto obstacle = obstacle_in(op, arguments); !obstacle.empty())
      mode_.note_obstacle(obstacle +
                          (trace_.lines.empty() ? "" : ", after " + trace_.lines.back()));
    if (current_stream() != stream_)
      mode_.note_obstacle(op.schema().name() + " is on another stream");
    for (std::size_t i = 0; i < arguments.size(); ++i) {
      // A graph would not advance it.
      if (arguments[i].isGenerator() && !device_.is_cpu())
        mode_.note_obstacle(op.schema().name() + " is given a generator");
      for_each_tensor_in(arguments[i], [&](const torch::Tensor& tensor) {
        if (is_constant(tensor) || !can_follow(op, tensor)) return;
        const auto number = number_of(tensor, Buffer::Kind::external);
        auto& buffer = trace_.buffers[number];
        if (writes_to(op.schema(), i) && !op.hasTag(at::Tag::inplace_view))
          buffer.is_written = seen_[number].has_values = true;
        if (buffer.kind == Buffer::Kind::external && !tensor.is_cpu() && tensor.is_leaf() &&
            tensor.requires_grad() && c10::GradMode::is_enabled())
          leaves.push_back(tensor);
      });
    }
  }

  void after(const c10::OperatorHandle& op, const std::vector<c10::IValue>& arguments,
             c10::ArrayRef<c10::IValue> results) {
    const auto& schema = op.schema();
    const bool only_allocates =
        schema.name().starts_with("aten::empty") || schema.name().starts_with("aten::new_empty");
    bool acts = results.empty() || (schema.is_mutable() && !op.hasTag(at::Tag::inplace_view));
    Node node{.action = op};
    for (const auto& result : results) {
      for_each_tensor_in(result, [&](const torch::Tensor& tensor) {
        node.outputs.push_back(Trace::no_slot);
        if (has_no_values(tensor) || !can_follow(op, tensor)) return;
        const bool is_new = !numbers_.contains(tensor.storage().unsafeGetStorageImpl());
        const auto number = number_of(tensor, Buffer::Kind::made);
        trace_.buffers[number].bytes =
            tensor.storage().nbytes();  // one that was given may have grown
        if (!is_new) return;
        if (tensor.is_cpu()) note_freed(tensor.storage().nbytes());  // as most of them soon are
        // On an accelerator, the user's own kernels may fill it.
        seen_[number].has_values = !only_allocates || !tensor.is_cpu();
        if (!only_allocates) node.outputs.back() = slot_of(tensor);
        acts = acts || !only_allocates;
      });
    }
    if (!acts || is_stopped()) return;  // a view, or a question about shapes
    auto line = plain_stream();
    line.precision(17);
    line << schema.name() << '(';
    for (const auto& argument : arguments) {
      line << (node.inputs.empty() ? "" : ", ");
      node.inputs.push_back(operand_of(argument, line));
    }
    // Such as `zeros_like`, which takes only its argument's shape.
    if (!schema.name().ends_with("_like") && !schema.name().starts_with("aten::new_")) {
      trace_.for_each_use(node, [&](const View& view, bool) { keep_if_constant(view.buffer); });
    }
    auto& actions = mode_.work.after;
    for (auto late = actions.rbegin(); late != actions.rend() && late->position == SIZE_MAX; ++late)
      late->position = trace_.graph.nodes.size();
    trace_.graph.nodes.push_back(std::move(node));
    trace_.with_gradients.push_back(c10::GradMode::is_enabled());
    trace_.lines.push_back(line.str() + ')');
  }

  Operand operand_of(const c10::IValue& value, std::ostream& line) {
    if (value.isList()) {
      Operand list{.kind = Operand::Kind::list, .item_type = value.toList().elementType()};
      line << '[';
      for (const auto& item : value.toListRef()) {
        line << (list.items.empty() ? "" : ", ");
        list.items.push_back(operand_of(item, line));
      }
      line << ']';
      return list;
    }
    if (value.isGenerator()) {
      line << "the generator at " << value.toGenerator().unsafeGetGeneratorImpl();
    } else if (value.isDouble()) {
      line << value.toDouble();
    } else if (!value.isTensor()) {
      line << value;
    } else if (const auto& tensor = value.toTensor(); is_constant(tensor)) {
      has_no_values(tensor) ? line << "None" : line << tensor.item();
    } else {
      const auto slot = slot_of(tensor);
      line << '%' << trace_.views[slot].buffer << ": " << tensor.scalar_type() << tensor.sizes();
      if (!tensor.is_contiguous() || tensor.storage_offset() != 0)
        line << " by " << tensor.strides() << " from " << tensor.storage_offset();
      return Operand::in(slot);
    }
    return Operand::of(value);
  }

  Slot slot_of(const torch::Tensor& tensor) {
    trace_.views.push_back({number_of(tensor, Buffer::Kind::external), tensor.scalar_type(),
                            tensor.storage_offset(), c10::DimVector(tensor.sizes()),
                            c10::DimVector(tensor.strides()), tensor.is_conj(), tensor.is_neg()});
    return trace_.graph.new_slot();
  }

  bool can_follow(const c10::OperatorHandle& op, const torch::Tensor& tensor) {
    const auto& name = op.schema().name();
    // An accelerator's kernel takes a number on the host as an argument, and attention returns one.
    const auto is_argument = [&] {
      return tensor.is_cpu() && tensor.dim() == 0 && name.find("copy") == std::string::npos &&
             (!op.hasTag(at::Tag::nondeterministic_seeded) ||
              name.find("attention") != std::string::npos);
    };
    if (!is_plain(tensor))
      mode_.note_obstacle(name + " works on a sparse, nested or quantized tensor");
    else if (tensor.device().type() != device_.type() && !is_argument())
      mode_.note_obstacle(name + " works on another device");
    return !is_stopped();
  }

  /// `kind` is for a storage that is seen for the first time.
  std::size_t number_of(const torch::Tensor& tensor, Buffer::Kind kind) {
    const auto& storage = tensor.storage();
    const auto [entry, is_new] = numbers_.try_emplace(storage.unsafeGetStorageImpl(), seen_.size());
    if (is_new) {
      seen_.push_back({storage.getWeakStorageImpl()});
      trace_.buffers.push_back(
          {kind, storage.nbytes(), kind == Buffer::Kind::made ? c10::Storage() : storage});
    }
    return entry->second;
  }

  /// Memory that no operation has filled may be gone, or hold something else, when the work ends.
  void keep_if_constant(std::size_t number) {
    auto& seen = seen_[number];
    auto& buffer = trace_.buffers[number];
    const c10::Storage storage(seen.weak.lock());
    const bool borrowed = buffer.kind == Buffer::Kind::external && !storage.resizable() &&
                          storage.device().is_cpu() && buffer.bytes <= largest_constant;
    if (seen.first_values.defined() || (seen.has_values && !borrowed)) return;
    seen.first_values = bytes_in(storage).clone();
    if (!borrowed) buffer.kind = Buffer::Kind::constant;
  }

  /// A plan assumes that two buffers share no memory, and may change the order of what it does to
  /// them.
  void look_for_shared_memory() {
    std::vector<std::pair<Extent, bool>> extents;
    for (const auto& buffer : trace_.buffers) {
      if (buffer.kind == Buffer::Kind::external && buffer.bytes > 0)
        extents.emplace_back(Extent::of(buffer.storage), buffer.is_written);
    }
    std::ranges::sort(extents, {}, [](const auto& entry) { return entry.first.start; });
    std::uintptr_t end_of_any = 0, end_of_written = 0;
    for (const auto& [extent, is_written] : extents) {
      if (extent.start < (is_written ? end_of_any : end_of_written))
        mode_.note_obstacle("it changes a tensor that shares memory with another, as by from_blob");
      end_of_any = std::max(end_of_any, extent.end);
      if (is_written) end_of_written = std::max(end_of_written, extent.end);
    }
  }

  Trace& trace_;
  ThreadMode& mode_;
  torch::Device device_;
  c10::Stream stream_ = current_stream();
  std::unordered_map<const c10::StorageImpl*, std::size_t> numbers_;
  std::vector<Seen> seen_;
};

}}}  // namespace torchloop::v1::detail
