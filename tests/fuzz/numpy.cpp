// libFuzzer target: the readers of .npy and .npz files may refuse an input, and do nothing else.

#include <torchloop/io/npy.hpp>
#include <torchloop/io/zip.hpp>

extern "C" int LLVMFuzzerTestOneInput(const char* data, std::size_t size) {  // NOLINT(*-naming)
  namespace io = torchloop::detail;
  auto file = io::bytes_in_memory({data, size});
  // As if it were mapped, so that ASan sees a tensor that reaches past the file.
  const auto copy = std::make_shared<std::vector<char>>(data, data + size);
  file.mapped = {copy, copy->data()};
  const auto read = [](const io::Bytes& bytes) {
    io::zip_crc(io::bytes_of(io::as_stored(io::parse_npy(bytes))));
  };
  try {
    if (size == 0 || data[0] != 'P') read(file);
    else
      for (const auto& member : io::members_of_zip(file)) read(member.unpack(file));
  } catch (const torchloop::Failure&) {
    return 0;
  }
  return 0;
}
