#pragma once

#include <string_view>

namespace torchloop { inline namespace v1 {

/// The library's version, as "major.minor.patch".
inline constexpr std::string_view version = "0.2.0";

}}  // namespace torchloop::v1
