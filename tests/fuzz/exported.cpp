// libFuzzer target: the reader of .pt2 archives may refuse an input, and do nothing else. A zip's
// checksums stop nearly every mutation, so an input may also be the bare records, between NULs.

#include <torchloop/models/mode_checks.hpp>

namespace {

namespace io = torchloop::detail;

/// The graph, the two lists of tensors, and the bytes that every tensor has.
io::ReadRecord bare_records(std::string_view input) {
  return [input](const std::string& name) {
    auto rest = input;
    for (const auto* ending : {"model.json", "weights_config.json", "constants_config.json"}) {
      const auto end = std::min(rest.find('\0'), rest.size());
      if (name.ends_with(ending)) return io::tensor_of(rest.substr(0, end));
      rest.remove_prefix(std::min(end + 1, rest.size()));
    }
    return io::tensor_of(rest);
  };
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const char* data, std::size_t size) {  // NOLINT(*-naming)
  const std::string_view input(data, size);
  try {
    io::reading_archive("input", [&] {
      io::LoadedModule root;
      const auto archive = input.starts_with("PK") ? io::open_pt2(io::bytes_in_memory(input))
                                                   : io::Archive{bare_records(input)};
      io::ModelLoader loader(root);
      const auto model =
          archive.is_checked ? loader.checked(archive.read) : loader.plain(archive.read, true);
      io::ModeRules::of_pair(model, model.for_evaluation.value_or(model.program));
      // So that ASan sees a tensor that reaches past its record.
      for (const auto& source : model.program.sources) {
        if (source.is_stored() && source.tensor.numel() < 10'000)
          io::zip_crc(io::bytes_of(io::as_stored(source.tensor)));
      }
    });
  } catch (const torchloop::Failure&) {
    return 0;
  }
  return 0;
}
