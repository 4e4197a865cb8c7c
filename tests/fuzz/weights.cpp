// libFuzzer target: the readers of safetensors, indices and pickles may refuse an input, and do
// nothing else.

#include <unistd.h>

#include <torchloop/io/pt_writer.hpp>
#include <torchloop/io/weight_files.hpp>

namespace {

namespace io = torchloop::detail;

/// Has the record "data/0", of six floats, for the pickles to refer to.
std::shared_ptr<io::PtArchive> small_archive() {
  const auto path = std::filesystem::temp_directory_path() / ("fuzz-" + std::to_string(getpid()));
  io::write_pt({{"a", at::ones({2, 3})}}, io::File::to_write(path));
  auto archive = std::make_shared<io::PtArchive>(io::open_bytes(path),
                                                 std::make_shared<io::PtArchive::LastRecord>());
  std::filesystem::remove(path);
  return archive;
}

void read_pickle(std::string_view bytes) {
  static const auto archive = small_archive();
  io::PickleReader reader(bytes);
  for (const auto& stored : io::PtTensors(archive).in(reader.read()).tensors) {
    // A view may repeat its few elements any number of times.
    if (const auto tensor = stored.read(); tensor.numel() < 1000) tensor.clone();
  }
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const char* data, std::size_t size) {  // NOLINT(*-naming)
  const std::string_view bytes(data, size);
  try {
    if (bytes.starts_with("\x80\x02")) read_pickle(bytes);
    else if (bytes.starts_with("{\"")) io::read_index(io::bytes_in_memory(bytes));
    else io::decode(bytes);
  } catch (const torchloop::Failure&) {
    return 0;
  }
  return 0;
}
