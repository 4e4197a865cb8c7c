#pragma once

#include <cstdlib>
#include <torchloop/core/failure.hpp>

namespace torchloop { inline namespace v1 { namespace detail {

/// The values of the environment variable `TORCHLOOP_COMPILE`.
enum class CompileSwitch : std::uint8_t { unset, off, check, explain };

inline CompileSwitch compile_switch() {
  const char* given = std::getenv("TORCHLOOP_COMPILE");
  const std::string_view value = given != nullptr ? given : "";
  if (value == "off") return CompileSwitch::off;
  if (value == "check") return CompileSwitch::check;
  if (value == "explain") return CompileSwitch::explain;
  require(value.empty(), "TORCHLOOP_COMPILE must be off, check or explain, got \"", value, '"');
  return CompileSwitch::unset;
}

}}}  // namespace torchloop::v1::detail
