#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace torchloop { inline namespace v1 { namespace detail {

/// Whether an operator changes one of its arguments.
inline bool writes_to(const c10::FunctionSchema& schema, std::size_t index) {
  const auto& argument = schema.arguments()[index];
  // The norms' schemas do not say that they change their statistics.
  return (argument.alias_info() != nullptr && argument.alias_info()->isWrite()) ||
         (argument.name().starts_with("running_") && !schema.name().ends_with("backward"));
}

/// Whether a call draws random numbers. Dropout and attention do so only with some arguments.
inline bool draws_numbers(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments) {
  if (!op.hasTag(at::Tag::nondeterministic_seeded)) return false;
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    const auto& name = op.schema().arguments()[i].name();
    const bool is_switch = name == "p" || name.starts_with("dropout") || name.starts_with("train");
    if (is_switch && arguments[i].isScalar() && arguments[i].toScalar().toDouble() == 0)
      return false;
  }
  return true;
}

/// Whether a tensor is all in one piece of memory, with strides.
[[gnu::flatten]] inline bool is_plain(const at::Tensor& tensor) {
  return tensor.layout() == at::kStrided && !tensor.is_quantized() && !tensor.is_nested() &&
         tensor.has_storage();
}

template <class Visit>
void for_each_tensor_in(const c10::IValue& value, const Visit& visit) {
  if (value.isTensor()) visit(value.toTensor());
  else if (value.isList())
    for (const auto& item : value.toListRef()) for_each_tensor_in(item, visit);
}

}}}  // namespace torchloop::v1::detail
