#pragma once

#include <sys/ioctl.h>
#include <unistd.h>

#include <cstddef>
#include <optional>

#ifdef __x86_64__
#include <cpuid.h>
#endif

// Every call to the operating system or the processor is in this file.

namespace torchloop::inline v1::detail {

/// The width of standard output, or nothing where it is not a terminal.
inline std::optional<std::size_t> terminal_columns() {
  winsize size{};
  if (ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) != 0) return std::nullopt;
  return size.ws_col > 0 ? size.ws_col : 80;
}

/// Which 16-bit floats the CPU is known to have no arithmetic for.
struct EmulatedFloats {
  bool bf16 = false;
  bool fp16 = false;
};

inline EmulatedFloats cpu_emulated_floats() {
#ifdef __x86_64__
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  const bool avx512_bf16 = __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && (eax >> 5U & 1U);
  const bool avx512_fp16 = __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && (edx >> 23U & 1U);
  return {.bf16 = !avx512_bf16, .fp16 = !avx512_fp16};
#else
  return {};
#endif
}

}  // namespace torchloop::inline v1::detail
