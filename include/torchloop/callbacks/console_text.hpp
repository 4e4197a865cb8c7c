#pragma once

#include <algorithm>
#include <cstdint>
#include <iomanip>
#include <sstream>
#include <string>

namespace torchloop { inline namespace v1 { namespace detail {

inline std::string as_duration(double seconds) {
  auto text = plain_stream();
  const auto whole = static_cast<std::int64_t>(std::min(seconds, 1e15));
  if (seconds < 60) text << std::fixed << std::setprecision(seconds < 1 ? 2 : 1) << seconds << " s";
  else if (seconds < 3600) text << whole / 60 << " min " << whole % 60 << " s";
  else text << whole / 3600 << " h " << whole / 60 % 60 << " min";
  return text.str();
}

/// Control characters in the name become spaces, so that they cannot move the cursor.
inline std::string metric_text(std::string name, double value) {
  std::ranges::replace_if(
      name, [](unsigned char letter) { return letter < ' ' || letter == 127; }, ' ');
  auto text = plain_stream();
  text << "  " << name << ' ' << std::showpoint << std::setprecision(4) << value;
  return text.str();
}

}}}  // namespace torchloop::v1::detail
