#pragma once

#include <c10/core/AutogradState.h>
#include <c10/util/ScopeExit.h>

#include <functional>
#include <string>
#include <torchloop/compile/obstacles.hpp>
#include <torchloop/compile/trace.hpp>
#include <torchloop/device/random.hpp>
#include <torchloop/hooks/interception.hpp>
#include <unordered_map>

namespace torchloop { inline namespace v1 { namespace detail {

/// Runs a function once, and writes down each operation that reaches a device from this thread,
/// those of backward passes too. It can then take back what they changed.
class Recorder {
 public:
  using Tensors = std::vector<torch::Tensor>;

  /// `work` gets tensors on the memory of `inputs`.
  Recorder(const Tensors& inputs, torch::Device device,
           const std::function<void(const Tensors&)>& work)
      : device_(device), random_(random_state(device)) {
    Tensors given;
    for (const auto& input : inputs) given.push_back(add_input(input));
    // Otherwise an accelerator's backward pass would run on another thread.
    auto& autograd = c10::AutogradState::get_tls_state();
    const auto ended = c10::make_scope_exit([&, threaded = autograd.get_multithreading_enabled()] {
      autograd.set_multithreading_enabled(threaded);
    });
    autograd.set_multithreading_enabled(false);

    {
      const Interception recording(std::bind_front(&Recorder::record, this));
      work(given);
    }
    settle_kinds();
  }

  Trace& trace() { return trace_; }
  /// Why the trace cannot be run again, or nothing.
  const std::string& obstacle() const { return obstacle_; }

  /// The buffer of a tensor that the work has used or made.
  std::optional<std::size_t> buffer_of(const torch::Tensor& tensor) const {
    const auto found = numbers_.find(tensor.storage().unsafeGetStorageImpl());
    return found == numbers_.end() ? std::nullopt : std::optional(found->second);
  }

  bool wrote_to_input() const { return wrote_to_input_; }

  /// Puts the generators, and the tensors that were there before, back as they were.
  void undo() {
    for (const auto& [storage, before] : backups_) bytes_in(storage).copy_(before);
    for (auto& [generator, state] : generators_) generator.set_state(state);
    set_random_state(device_, random_);
  }

 private:
  static constexpr std::size_t largest_constant = std::size_t{1} << 20U;

  /// What is known of a buffer while the work runs.
  struct Seen {
    /// It keeps the storage's address from being used again, and lets its memory go.
    c10::weak_intrusive_ptr<c10::StorageImpl> weak;
    bool has_values = true, is_written = false;
    /// What it held when it was first read, in case it proves to be a constant.
    torch::Tensor first_values{};
  };

  void record(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
    if (!obstacle_.empty()) return op.callBoxed(stack);
    const auto arguments = torch::jit::last(*stack, op.schema().arguments().size()).vec();
    {
      const at::AutoDispatchBelowADInplaceOrView unseen;
      before(op, arguments);
    }
    op.callBoxed(stack);
    const at::AutoDispatchBelowADInplaceOrView unseen;
    if (obstacle_.empty())
      after(op, arguments, torch::jit::last(*stack, op.schema().returns().size()));
  }

  static bool is_constant(const torch::Tensor& tensor) {
    return has_no_values(tensor) || tensor.unsafeGetTensorImpl()->is_wrapped_number();
  }

  void before(const c10::OperatorHandle& op, const std::vector<c10::IValue>& arguments) {
    obstacle_ = obstacle_in(op, arguments);
    // The read may be inside one of LibTorch's own functions, so say where it is.
    if (!obstacle_.empty() && !trace_.lines.empty()) obstacle_ += ", after " + trace_.lines.back();
    for (std::size_t i = 0; i < arguments.size(); ++i) {
      if (arguments[i].isGenerator()) keep_state(arguments[i].toGenerator());
      for_each_tensor_in(arguments[i], [&](const torch::Tensor& tensor) {
        if (is_constant(tensor) || !require_plain(op, tensor)) return;
        const auto number = number_of(tensor, Buffer::Kind::external);
        if (writes_to(op.schema(), i) && !op.hasTag(at::Tag::inplace_view))
          before_writing(number, tensor.storage());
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
        if (has_no_values(tensor) || !require_plain(op, tensor)) return;
        const bool is_new = !buffer_of(tensor);
        const auto number = number_of(tensor, Buffer::Kind::made);
        trace_.buffers[number].bytes =
            tensor.storage().nbytes();  // a result that was given may have grown
        if (!is_new) return;
        seen_[number].has_values = !only_allocates;
        if (!only_allocates) node.outputs.back() = slot_of(tensor);
        acts = acts || !only_allocates;
      });
    }
    if (!acts || !obstacle_.empty()) return;  // a view, or a question about shapes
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

  bool require_plain(const c10::OperatorHandle& op, const torch::Tensor& tensor) {
    if (!is_plain(tensor))
      obstacle_ = op.schema().name() + " works on a sparse, nested or quantized tensor";
    else if (device_.is_cpu() && !tensor.is_cpu())
      obstacle_ = op.schema().name() + " works on another device";
    return obstacle_.empty();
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

  /// Each gets a storage of its own, even where they are slices of one data set.
  torch::Tensor add_input(const torch::Tensor& input) {
    if (!input.defined()) return input;
    if (!is_plain(input) || input.grad_fn() != nullptr) {
      obstacle_ =
          "the batch has a sparse, nested or quantized tensor, or one with an autograd graph";
      return input;
    }
    auto own = on_own_storage(input, /*copies=*/false);
    number_of(own, Buffer::Kind::input);
    return own;
  }

  void before_writing(std::size_t number, const c10::Storage& storage) {
    auto& seen = seen_[number];
    seen.has_values = true;
    wrote_to_input_ = wrote_to_input_ || trace_.buffers[number].kind == Buffer::Kind::input;
    if (std::exchange(seen.is_written, true) || trace_.buffers[number].kind == Buffer::Kind::made)
      return;
    backups_.emplace_back(storage, bytes_in(storage).clone());
  }

  void keep_state(const at::Generator& generator) {
    if (std::ranges::count(generators_, generator, &decltype(generators_)::value_type::first) ==
        0) {
      generators_.emplace_back(generator, generator.get_state());
    }
  }

  /// Memory that no operation has filled may be gone, or hold something else, when the work ends.
  void keep_if_constant(std::size_t number) {
    auto& seen = seen_[number];
    auto& buffer = trace_.buffers[number];
    const c10::Storage storage(seen.weak.lock());
    const bool borrowed = buffer.kind == Buffer::Kind::external && !storage.resizable() &&
                          buffer.bytes <= largest_constant;
    if (seen.first_values.defined() || (seen.has_values && !borrowed)) return;
    seen.first_values = bytes_in(storage).clone();
    if (!borrowed) buffer.kind = Buffer::Kind::constant;
  }

  void settle_kinds() {
    for (std::size_t i = 0; i < seen_.size(); ++i) {
      auto& [kind, bytes, storage] = trace_.buffers[i];
      const auto& seen = seen_[i];
      if (kind == Buffer::Kind::made) storage = c10::Storage(seen.weak.lock());
      // The step's own variable, unless a backup is what still refers to it.
      const bool is_gone =
          kind == Buffer::Kind::external && storage.use_count() == (seen.is_written ? 2 : 1);
      if (is_gone) kind = Buffer::Kind::constant;
      if (kind != Buffer::Kind::constant) continue;
      if (seen.is_written || !(seen.first_values.defined() || storage.resizable())) {
        if (obstacle_.empty())
          obstacle_ =
              "a tensor that the step fills from its own memory, as by from_blob, is changed or is "
              "larger than 1 MB";
      } else if (seen.first_values.defined()) {
        storage = seen.first_values.storage();
      }
    }
  }

  torch::Device device_;
  State random_;
  Trace trace_;
  std::string obstacle_;
  bool wrote_to_input_ = false;
  std::unordered_map<const c10::StorageImpl*, std::size_t> numbers_;
  std::vector<Seen> seen_;
  std::vector<std::pair<c10::Storage, torch::Tensor>> backups_;
  std::vector<std::pair<at::Generator, torch::Tensor>> generators_;
};

}}}  // namespace torchloop::v1::detail
