#pragma once

#include <caffe2/serialize/inline_container.h>

#include <exception>
#include <string>
#include <torchloop/core/state.hpp>
#include <torchloop/core/weights.hpp>
#include <torchloop/io/files.hpp>
#include <torchloop/io/stored.hpp>
#include <unordered_map>

namespace torchloop { inline namespace v1 { namespace detail {

using WriteRecord = std::function<void(const std::string& name, std::string_view bytes)>;

/// The zip file that `.pt` and `.pt2` files are.
inline void write_torch_zip(const File& file, const std::function<void(const WriteRecord&)>& fill) {
  // Held back, because LibTorch's writer throws from its destructor after an error.
  std::exception_ptr error;
  caffe2::serialize::PyTorchStreamWriter zip([&](const void* data, std::size_t count) {
    try {
      if (!error) file.write({static_cast<const char*>(data), count});
    } catch (...) {
      error = std::current_exception();
    }
    return count;
  });
  const WriteRecord write = [&](const std::string& name, std::string_view bytes) {
    if (!error) zip.writeRecord(name, bytes.data(), bytes.size());
  };
  fill(write);
  write("byteorder", "little");
  zip.writeEndOfFile();
  if (error) std::rethrow_exception(error);
}

/// The pickle, in protocol 2, of the call that rebuilds a contiguous tensor from a record.
inline std::string pickled_entry(const std::string& name, const torch::Tensor& tensor,
                                 const std::string& record) {
  const auto text = [](const std::string& value) {
    return 'X' + little_endian(static_cast<std::uint32_t>(value.size())) + value;
  };
  const auto integer = [](std::int64_t value) { return "\x8a\x08" + little_endian(value); };
  const auto global = [](std::string_view module, std::string_view member) {
    return text_of('c', module, '\n', member, '\n');
  };
  std::string shape;
  std::string strides;
  std::int64_t stride = 1;
  for (auto dimension = tensor.dim(); dimension-- > 0;) {
    shape.insert(0, integer(tensor.size(dimension)));
    strides.insert(0, integer(stride));
    stride *= std::max<std::int64_t>(tensor.size(dimension), 1);
  }
  // Newer types have no storage class: their storage counts bytes, and the type comes last.
  const auto& names = names_of(tensor.scalar_type());
  const bool typed = !names.storage.empty();
  const auto storage =
      text_of('(', text("storage"),
              typed ? global("torch", names.storage) : global("torch.storage", "UntypedStorage"),
              text(record), text("cpu"),
              integer(tensor.numel() * (typed ? 1 : tensor.element_size())), "tQ");
  return text_of(
      text(name), global("torch._utils", typed ? "_rebuild_tensor_v2" : "_rebuild_tensor_v3"), '(',
      storage, integer(0), '(', shape, "t(", strides, "t\x89", global("collections", "OrderedDict"),
      ")R", typed ? "" : global("torch", names.python), "tRs");
}

/// Writes what `torch.load(file, weights_only=True)` reads. Tied weights share a record.
inline void write_pt(const NamedTensors& tensors, const File& file) {
  std::string pickle =
      "\x80\x02"
      "ccollections\nOrderedDict\n)R";
  std::unordered_map<std::string, std::size_t> record_of;
  std::vector<torch::Tensor> records;
  for (const auto& [name, tensor] : tensors) {
    const auto [record, fresh] = record_of.try_emplace(identity_of(tensor), records.size());
    if (fresh) records.push_back(tensor);
    pickle += pickled_entry(name, tensor, std::to_string(record->second));
  }
  pickle += '.';

  write_torch_zip(file, [&](const WriteRecord& write) {
    write("data.pkl", pickle);
    for (std::size_t i = 0; i < records.size(); ++i)
      write(text_of("data/", i), bytes_of(as_stored(records[i])));
  });
}

}}}  // namespace torchloop::v1::detail
