#pragma once

#include <torch/types.h>

#include <filesystem>
#include <map>
#include <string>
#include <torchloop/core/definitions.hpp>

namespace torchloop { inline namespace v1 {

/// All tensors of a .npz, safetensors or .pt file by their names, on the CPU. That of a .npy file
/// is under the file's stem. A .npy or safetensors file is mapped and not read: it may be larger
/// than memory, and must not be written to while a tensor lives. Changing a tensor changes no file.
std::map<std::string, torch::Tensor> load_tensors(const std::filesystem::path& path);

/// The tensor of a file that has just one, such as a .npy file.
torch::Tensor load_tensor(const std::filesystem::path& path);

/// One tensor of a file, whatever else it has.
torch::Tensor load_tensor(const std::filesystem::path& path, const std::string& name);

/// Writes tensors atomically. The name's ending chooses the format: `.safetensors`, `.npz`, `.pt`,
/// `.pth` or, for one tensor, `.npy`.
void save_tensors(const std::map<std::string, torch::Tensor>& tensors,
                  const std::filesystem::path& path);

}}  // namespace torchloop::v1

#if TORCHLOOP_DEFINITIONS
#include <torchloop/io/matching.hpp>
#include <torchloop/io/npy.hpp>
#include <torchloop/io/pt_writer.hpp>
#include <torchloop/io/weight_files.hpp>
#include <torchloop/io/zip.hpp>

namespace torchloop { inline namespace v1 {

namespace detail {

/// Each name with what gives its tensor.
using TensorReaders = std::map<std::string, std::function<torch::Tensor()>>;

/// Runs `work`, and has a failure say what was being read.
template <class Work>
auto reading(const std::string& what, const Work& work) {
  try {
    return work();
  } catch (const SystemFailure&) {
    throw;
  } catch (const Failure& failure) {
    fail("cannot read ", what, ": ", failure.what());
  }
}

inline TensorReaders open_npz(const Bytes& file, const std::vector<ZipMember>& members) {
  TensorReaders readers;
  for (const auto& member : members) {
    if (!member.name.ends_with(".npy") || member.name.starts_with("__MACOSX/")) continue;
    const auto name = member.name.substr(0, member.name.size() - 4);
    readers[name] = [=] {
      return reading('"' + name + "\" in " + file.name,
                     [&] { return parse_npy(member.unpack(file)); });
    };
  }
  require(!readers.empty() || members.empty(), "cannot read ", file.name,
          ": it is a zip archive with no .npy files");
  return readers;
}

inline TensorReaders open_tensors(const std::filesystem::path& path) {
  require(!std::filesystem::is_directory(path), "cannot read ", path.string(),
          ": it is a directory");
  const auto file = map_bytes(path);
  const auto start = file.text(0, std::min<std::uint64_t>(file.size, 9));
  const auto extension = extension_of(path);
  if (!start.starts_with(npy_magic)) refuse_look_alike(file);
  const bool zip = start.starts_with("PK\3\4") || start.starts_with("PK\5\6");
  if (zip) {
    const auto members = reading(file.name, [&] { return members_of_zip(file); });
    const auto is_pickle = [](const ZipMember& member) {
      return member.name.ends_with("/data.pkl");
    };
    if (std::ranges::none_of(members, is_pickle)) return open_npz(file, members);
  } else if (start.starts_with(npy_magic) || (extension == ".npy" && !start.ends_with('{'))) {
    return {{path.stem().string(),
             [file] { return reading(file.name, [&] { return parse_npy(file); }); }}};
  }
  require(zip || start.ends_with('{') || start.starts_with('\x80') || extension == ".safetensors",
          "cannot read ", file.name, ": it is ",
          file.size == 0
              ? "empty"
              : "no .npy, .npz, safetensors or .pt file. Convert a table to one of those first");
  TensorReaders readers;
  for (const auto& stored :
       open_one_file(file, std::make_shared<PtArchive::LastRecord>(), /*any_root=*/true).tensors) {
    readers[stored.name] = [name = file.name, read = stored.read] { return reading(name, read); };
  }
  return readers;
}

inline std::string names_in(const TensorReaders& readers) {
  std::vector<std::string> names;
  for (const auto& entry : readers) names.push_back(entry.first);
  return listed("its tensors", names);
}

inline void write_numpy(const NamedTensors& tensors, const File& file, bool as_zip) {
  ZipWriter zip(file);
  for (const auto& [name, tensor] : tensors) {
    const auto header = npy_header(name, tensor);
    const auto values = as_stored(tensor);
    if (as_zip) {
      zip.add(name + ".npy", header, bytes_of(values));
    } else {
      file.write(header);
      file.write(bytes_of(values));
    }
  }
  if (as_zip) zip.finish();
}

}  // namespace detail

TORCHLOOP_INLINE std::map<std::string, torch::Tensor> load_tensors(
    const std::filesystem::path& path) {
  std::map<std::string, torch::Tensor> tensors;
  for (const auto& [name, read] : detail::open_tensors(path)) tensors[name] = read();
  return tensors;
}

TORCHLOOP_INLINE torch::Tensor load_tensor(const std::filesystem::path& path) {
  const auto readers = detail::open_tensors(path);
  detail::require(readers.size() == 1, "load_tensor: ", path.string(), " has ", readers.size(),
                  " tensors; name one, or use load_tensors", detail::names_in(readers));
  return readers.begin()->second();
}

TORCHLOOP_INLINE torch::Tensor load_tensor(const std::filesystem::path& path,
                                           const std::string& name) {
  const auto readers = detail::open_tensors(path);
  detail::require(readers.contains(name), "load_tensor: ", path.string(), " has no \"", name, '"',
                  detail::names_in(readers));
  return readers.at(name)();
}

TORCHLOOP_INLINE void save_tensors(const std::map<std::string, torch::Tensor>& tensors,
                                   const std::filesystem::path& path) {
  const auto extension = detail::extension_of(path);
  const bool numpy = extension == ".npy" || extension == ".npz",
             pt = extension == ".pt" || extension == ".pth";
  detail::require(numpy || pt || extension == ".safetensors", "save_tensors: the name ",
                  path.string(), " must end in .safetensors, .npz, .npy, .pt or .pth");
  detail::require(extension != ".npy" || tensors.size() == 1,
                  "save_tensors: a .npy file holds one tensor, and there are ", tensors.size(),
                  "; use .npz");
  for (const auto& [name, tensor] : tensors) {
    detail::require(tensor.defined(), "save_tensors: \"", name, "\" is undefined");
    detail::require(name != "__metadata__" || numpy || pt,
                    "save_tensors: safetensors reserves the name ", name);
    detail::json_string(name);  // refuses a name that is not UTF-8
  }
  const detail::NamedTensors list(tensors.begin(), tensors.end());
  detail::write_atomically(path, [&](const detail::File& file) {
    if (numpy) detail::write_numpy(list, file, extension == ".npz");
    else if (pt) detail::write_pt(list, file);
    else detail::write_safetensors(list, [&](std::string_view part) { file.write(part); });
  });
}

}}  // namespace torchloop::v1
#endif
