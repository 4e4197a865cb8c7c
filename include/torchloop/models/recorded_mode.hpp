#pragma once

#include <ATen/core/function_schema.h>

#include <functional>
#include <optional>
#include <string>
#include <torchloop/core/failure.hpp>

namespace torchloop { inline namespace v1 { namespace detail {

/// An argument with which a recording wrote its module's mode into a call.
struct ModeArgument {
  std::size_t index;
  bool training;
  c10::IValue in_evaluation;
};

/// The argument that holds the mode, if the mode makes a difference to this call. `constant_at`
/// gives an argument's value where that is a constant.
inline std::optional<ModeArgument> mode_argument(
    const c10::FunctionSchema& schema,
    const std::function<std::optional<c10::IValue>(std::size_t)>& constant_at) {
  const auto has = [&](const char* name) { return schema.argumentIndexWithName(name).has_value(); };
  const auto index_of = [&](const char* name) {
    return static_cast<std::size_t>(schema.argumentIndexWithName(name).value_or(0));
  };
  const auto is = [&](const char* name, const c10::IValue& value) {
    const auto given = has(name) ? constant_at(index_of(name)) : std::nullopt;
    return given && given->tagKind() == value.tagKind() && *given == value;
  };
  const bool norm_without_statistics =
      has("momentum") && (!has("running_mean") || is("running_mean", {}));
  if (norm_without_statistics || is("p", 0.0) || is("dropout_p", 0.0)) return std::nullopt;
  if (has("dropout_p")) return ModeArgument{index_of("dropout_p"), true, 0.0};
  for (const auto* name : {"train", "training", "use_input_stats"}) {
    if (is(name, true)) return ModeArgument{index_of(name), true, false};
    if (is(name, false) && !is("dropout", 0.0)) return ModeArgument{index_of(name), false, false};
  }
  return std::nullopt;
}

}}}  // namespace torchloop::v1::detail
