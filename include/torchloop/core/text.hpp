#pragma once

#include <locale>
#include <sstream>
#include <string>

namespace torchloop { inline namespace v1 { namespace detail {

/// A stream that writes numbers alike under every global locale.
inline std::ostringstream plain_stream() {
  std::ostringstream text;
  text.imbue(std::locale::classic());
  return text;
}

/// The parts, written one after the other. Unlike `c10::str`, it never groups digits, so it is fit
/// for keys and files.
template <class... Parts>
std::string text_of(const Parts&... parts) {
  auto text = plain_stream();
  (text << ... << parts);
  return text.str();
}

}}}  // namespace torchloop::v1::detail
