#pragma once

#include <caffe2/serialize/inline_container.h>

#include <memory>
#include <string>
#include <torchloop/core/state.hpp>
#include <torchloop/io/files.hpp>
#include <torchloop/io/pickle.hpp>
#include <torchloop/io/stored.hpp>
#include <vector>

namespace torchloop { inline namespace v1 { namespace detail {

/// The zip archive that `torch.save` writes.
class PtArchive {
 public:
  PtArchive(const std::string& path, std::uint64_t size) : zip_(path), size_(size) {}

  bool has(const std::string& name) { return zip_.hasRecord(name); }

  std::uint64_t size_of(const std::string& name) {
    require(has(name), "it lacks the record ", name);
    const auto size = zip_.getRecordSize(name);
    require(size <= size_, "the record ", name, " claims more bytes than the file has");
    return size;
  }

  /// The last record is kept, since several tensors may be views of it.
  const torch::Tensor& read(const std::string& name) {
    if (name == last_name_) return last_;
    last_name_.clear();
    last_.reset();
    last_ = at::empty({static_cast<std::int64_t>(size_of(name))}, torch::kByte);
    if (last_.numel() > 0) zip_.getRecord(name, last_.data_ptr(), last_.nbytes());
    last_name_ = name;
    return last_;
  }

 private:
  caffe2::serialize::PyTorchStreamReader zip_;
  std::uint64_t size_;
  std::string last_name_;
  torch::Tensor last_;
};

/// Finds the tensors in a pickled dict. The keys of an inner dict follow its own and a dot.
class PtTensors {
 public:
  explicit PtTensors(std::shared_ptr<PtArchive> archive) : archive_(std::move(archive)) {}

  std::vector<Stored> in(const Pickled& root) {
    require(root.kind == Kind::dict,
            "it holds a whole pickled model or another object, not a state dict. In Python, save "
            "it with torch.save(model.state_dict(), file)");
    walk(root, "", 0);
    return std::move(found_);
  }

 private:
  using Kind = Pickled::Kind;

  void walk(const Pickled& dict, const std::string& prefix, int depth) {
    require(depth < 16, "its dicts are nested too deeply");
    for (std::size_t i = 0; i + 1 < dict.items.size(); i += 2) {
      const auto& key = dict.item(i);
      const auto name = prefix + (key.kind == Kind::integer ? std::to_string(key.integer)
                                                            : std::string(key.text));
      // A dict may hold another many times over, so a small file could take for ever.
      spent_ += name.size() + 64;
      require(spent_ <= largest_header, "its keys are past the limit of ", largest_header,
              " bytes");
      const auto* value = &dict.item(i + 1);
      if (value->kind == Kind::dict) walk(*value, name + '.', depth + 1);
      if (function_of(*value).starts_with("_rebuild_parameter")) value = &value->item(1).item(0);
      const auto function = function_of(*value);
      if (function == "_rebuild_tensor_v2" || function == "_rebuild_tensor_v3") {
        add_tensor(name, value->item(1), function.ends_with('3'));
      } else {
        require(function.empty(), '"', name, "\" is not a dense tensor, but made by ", function);
      }
    }
  }

  static std::string_view function_of(const Pickled& value) {
    const bool rebuilds = value.kind == Kind::call && value.item(0).module.starts_with("torch._") &&
                          value.item(0).text.starts_with("_rebuild");
    return rebuilds ? value.item(0).text : "";
  }

  static std::vector<std::int64_t> lengths(const Pickled& tuple) {
    require(tuple.items.size() <= most_dimensions, "a tensor has too many dimensions");
    std::vector<std::int64_t> result;
    for (const auto* item : tuple.items) {
      require(item->kind == Kind::integer && item->integer >= 0, "a tensor has a bad shape");
      result.push_back(item->integer);
    }
    return result;
  }

  // The arguments: storage, offset, shape, strides, requires_grad, hooks and, in version 3, dtype.
  void add_tensor(const std::string& name, const Pickled& arguments, bool names_dtype) {
    const auto& storage = arguments.item(0).item(0);
    const auto dtype = names_dtype ? dtype_named(&DtypeNames::python, arguments.item(6).text)
                                   : dtype_named(&DtypeNames::storage, storage.item(1).text);
    if (!dtype) fail('"', name, "\" has an unknown dtype");
    const std::size_t flags = names_dtype ? 7 : 6;
    require(arguments.items.size() <= flags || arguments.item(flags).items.empty(), '"', name,
            "\" is a lazily conjugated or negated view; save a .clone() of it");
    const auto record = "data/" + std::string(storage.item(2).text);
    const auto offset = arguments.item(1).integer;
    const auto shape = lengths(arguments.item(2));
    const auto strides = lengths(arguments.item(3));
    const auto bytes = bytes_needed(shape, *dtype);
    require(bytes && offset >= 0 && shape.size() == strides.size(), '"', name,
            "\" has a bad shape");

    auto last = static_cast<long double>(offset);  // which cannot overflow
    for (std::size_t i = 0; i < shape.size(); ++i) {
      last += static_cast<long double>(shape[i] - 1) * static_cast<long double>(strides[i]);
    }
    const auto elements = archive_->size_of(record) / c10::elementSize(*dtype);
    require(bytes == 0 || last < static_cast<long double>(elements), '"', name,
            "\" reaches past its data");
    archive_->read(record);  // so that a damaged record is found before any weight has changed

    const auto read = [=, archive = archive_, type = *dtype] {
      if (bytes == 0) return at::empty(shape, type);
      return at::empty({0}, type).set_(archive->read(record).storage(), offset, shape, strides);
    };
    found_.push_back({name, *dtype, shape, read});
  }

  std::shared_ptr<PtArchive> archive_;
  std::vector<Stored> found_;
  std::uint64_t spent_ = 0;
};

inline std::vector<Stored> open_pt(const Bytes& file) {
  try {
    const auto start = file.text(0, std::min<std::uint64_t>(file.size, 2));
    require(!start.starts_with('\x80'),
            "it has the format from before PyTorch 1.6. In a newer Python, save it again with "
            "torch.save(torch.load(file), new_file)");
    require(start == "PK", file.size == 0 ? "it is empty" : "it is not a zip archive");
    const auto archive = std::make_shared<PtArchive>(file.name, file.size);
    require(!archive->has("constants.pkl"),
            "it is a TorchScript archive, as torch.jit.save and C++'s torch::save write. Open it "
            "with torch::jit::load or torch::load, or save its state_dict() in Python");
    require(!archive->has("byteorder") || bytes_of(archive->read("byteorder")) == "little",
            "it is big-endian");
    require(archive->size_of("data.pkl") <= largest_header, "its pickle is past the limit of ",
            largest_header, " bytes");
    const auto pickle = archive->read("data.pkl");
    PickleReader reader(bytes_of(pickle));
    return PtTensors(archive).in(reader.read());
  } catch (const Failure& failure) {
    fail("cannot read ", file.name, ": ", failure.what());
  } catch (const c10::Error& error) {
    fail("cannot read ", file.name, ": its zip archive is cut short or damaged (",
         error.msg().substr(0, error.msg().find_first_of(".\n")), ")");
  }
}

}}}  // namespace torchloop::v1::detail
