// libFuzzer target: the safetensors and pickle readers may refuse an input, and do nothing else.

#include <torchloop/io/pickle.hpp>
#include <torchloop/io/safetensors.hpp>

extern "C" int LLVMFuzzerTestOneInput(const char* data, std::size_t size) {  // NOLINT(*-naming)
  const std::string_view bytes(data, size);
  try {
    if (bytes.starts_with("\x80\x02")) torchloop::detail::PickleReader(bytes).read();
    else torchloop::detail::decode(bytes);
  } catch (const torchloop::Failure&) {
    return 0;
  }
  return 0;
}
