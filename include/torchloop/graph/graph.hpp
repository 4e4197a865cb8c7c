#pragma once

#include <ATen/ScalarOps.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <cstdint>
#include <memory>
#include <string>
#include <torchloop/device/precision.hpp>
#include <variant>
#include <vector>

namespace torchloop { inline namespace v1 { namespace detail {

/// The number of a value in its graph. Each is written once, before it is read.
using Slot = std::size_t;

/// Where an argument of a node, or an output of a graph, comes from.
struct Operand {
  enum class Kind : std::uint8_t {
    constant,
    value,
    /// The value in `slot` is a number, where the operator takes a tensor or a float.
    value_as_tensor,
    value_as_float,
    /// A list of `items`.
    list,
    /// The device that the graph runs on.
    device,
    /// The first of `items` in training mode, and the second in eval mode.
    by_mode
  };

  static Operand of(c10::IValue constant) { return {.constant = std::move(constant)}; }
  static Operand in(Slot slot) { return {.kind = Kind::value, .slot = slot}; }

  bool has_slot() const {
    return kind == Kind::value || kind == Kind::value_as_tensor || kind == Kind::value_as_float;
  }

  template <class Visit>
  void for_each_slot(const Visit& visit) const {
    if (has_slot()) visit(slot);
    for (const auto& item : items) item.for_each_slot(visit);
  }

  Kind kind = Kind::constant;
  c10::IValue constant{};
  Slot slot = 0;
  std::vector<Operand> items{};
  c10::TypePtr item_type{};
};

struct Graph;

/// A node that runs a graph of its own on the node's inputs.
struct Block {
  enum class Kind : std::uint8_t {
    with_gradients,
    without_gradients,
    autocast,
    /// Its first input is a condition, which chooses the first body or else the second.
    cond,
    /// Its `shared_body` runs under `recompute`.
    recomputed
  };

  /// The number of the node's inputs that the bodies do not get.
  std::size_t own_inputs() const { return kind == Kind::cond ? 1 : 0; }

  Kind kind;
  std::vector<Graph> bodies;
  Precision precision = Precision::fp32;
  /// In place of `bodies`, since a backward pass may outlive the graph.
  std::shared_ptr<const Graph> shared_body{};
};

/// Replaces its arguments by its results, as an operator does.
using Function = void (*)(torch::jit::Stack&);

struct Node {
  const c10::OperatorHandle* op() const { return std::get_if<c10::OperatorHandle>(&action); }

  std::variant<Function, c10::OperatorHandle, Block> action;
  /// For an operator, every argument of its schema, in order.
  std::vector<Operand> inputs{};
  /// A list of tensors takes a slot for each.
  std::vector<Slot> outputs{};
  /// The number of the module whose mode its `by_mode` operands follow.
  std::size_t module = 0;
  /// The values that nothing needs after it.
  std::vector<Slot> freed{};
};

/// A list of ATen calls, in the order in which they run. It knows no file format.
///
/// The inputs are in the first slots. Calls go through the dispatcher, so autograd, autocast and
/// devices act on them as on calls written by hand.
struct Graph {
  Slot new_slot() { return slots++; }

  std::size_t inputs = 0, slots = 0;
  std::vector<Node> nodes{};
  std::vector<Operand> outputs{};
};

/// A number in a tensor's place. Like a Python number, it does not widen the result's type.
inline torch::Tensor wrapped_number(const c10::IValue& number) {
  const auto scalar = number.toScalar();
  auto tensor = at::detail::scalar_tensor_static(scalar, scalar.type(), at::kCPU);
  tensor.unsafeGetTensorImpl()->set_wrapped_number(true);
  return tensor;
}

}}}  // namespace torchloop::v1::detail
