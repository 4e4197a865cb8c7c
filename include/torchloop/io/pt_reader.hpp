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

inline std::string damage_of_zip(const c10::Error& error) {
  return "its zip archive is cut short or damaged (" +
         error.msg().substr(0, error.msg().find_first_of(".\n")) + ')';
}

/// The zip archive that `torch.save` writes.
class PtArchive {
 public:
  /// Kept since several tensors may be views of one record. The shards of a model share it.
  struct LastRecord {
    const PtArchive* archive = nullptr;
    std::string name{};
    torch::Tensor bytes{};
  };

  PtArchive(const Bytes& file, std::shared_ptr<LastRecord> last)
      : zip_(file.name), size_(file.size), last_(std::move(last)) {
    *last_ = {};
  }

  bool has(const std::string& name) { return zip_.hasRecord(name); }

  std::uint64_t size_of(const std::string& name) {
    require(has(name), "it lacks the record ", name);
    const auto size = zip_.getRecordSize(name);
    require(size <= size_, "the record ", name, " claims more bytes than the file has");
    return size;
  }

  /// The record that was read last is not read again.
  torch::Tensor read(const std::string& name) {
    if (last_->archive == this && last_->name == name) return last_->bytes;
    *last_ = {};
    torch::Tensor bytes;
    try {
      bytes = at::empty({static_cast<std::int64_t>(size_of(name))}, torch::kByte);
      if (bytes.numel() > 0) zip_.getRecord(name, bytes.data_ptr(), bytes.nbytes());
    } catch (const c10::Error& error) {
      fail(damage_of_zip(error));
    }
    *last_ = {this, name, bytes};
    return bytes;
  }

 private:
  caffe2::serialize::PyTorchStreamReader zip_;
  std::uint64_t size_;
  std::shared_ptr<LastRecord> last_;
};

/// Finds the tensors in a pickled dict. The keys of an inner dict follow its own and a dot.
class PtTensors {
 public:
  explicit PtTensors(std::shared_ptr<PtArchive> archive) : archive_(std::move(archive)) {}

  /// With `any_root`, a lone tensor is "0", and those of a list or a tuple have their numbers.
  WeightFile in(const Pickled& root, bool any_root = false) {
    if (any_root && (root.kind == Kind::sequence || !function_of(root).empty())) {
      for (const auto* item : root.kind == Kind::sequence ? root.items : std::vector{&root}) {
        const auto name = std::to_string(found_.tensors.size());
        found_.tensors.push_back(
            function_of(*item).empty()
                ? unreadable(name, "item " + name + " of its list is no tensor")
                : tensor_or_problem(name, *item));
      }
      return std::move(found_);
    }
    const auto* dict = dict_in(root);
    if (dict == nullptr) {
      fail(
          "it holds a whole pickled model or another object, not a state dict. In Python, save "
          "it with torch.save(model.state_dict(), file)");
    }
    walk(*dict, "", "");
    return std::move(found_);
  }

 private:
  using Kind = Pickled::Kind;

  static constexpr std::size_t deepest = 16;

  /// A dict, or the one that an object wraps, as a `UserDict` and C++'s `pickle_save` do.
  static const Pickled* dict_in(const Pickled& value) {
    if (value.kind == Kind::dict) return &value;
    if (value.kind != Kind::call || !function_of(value).empty() || is_module(value)) return nullptr;
    const auto& arguments = value.item(1).items;
    const auto* wrapped = !arguments.empty()       ? arguments.front()
                          : value.state != nullptr ? value.state->find("data")
                                                   : nullptr;
    return wrapped != nullptr && wrapped->kind == Kind::dict ? wrapped : nullptr;
  }

  static bool is_module(const Pickled& value) {
    return value.kind == Kind::call && value.state != nullptr &&
           value.state->find("_parameters") != nullptr;
  }

  /// `inside` is as in `Stored`.
  void walk(const Pickled& dict, const std::string& prefix, const std::string& inside) {
    // Configuration objects point back to their parents.
    if (!inside.empty() && (open_.size() >= deepest || std::ranges::count(open_, &dict) > 0))
      return;
    require(open_.size() < deepest, "its dicts are nested too deeply");
    open_.push_back(&dict);
    for (std::size_t i = 0; i + 1 < dict.items.size(); i += 2) {
      const auto &key = dict.item(i), &value = dict.item(i + 1);
      const auto name = prefix + (key.kind == Kind::integer ? std::to_string(key.integer)
                                                            : std::string(key.text));
      // A dict may hold another many times over, so a small file could take for ever.
      spent_ += name.size() + 64 + (value.state != nullptr ? value.state->items.size() : 0);
      require(spent_ <= largest_header, "its keys are past the limit of ", largest_header,
              " bytes");
      if (const auto* inner = dict_in(value)) {
        const bool plain = inner == &value && !value.subclass;
        walk(*inner, name + '.', plain || !inside.empty() ? inside : name + '.');
      } else if (is_module(value)) {
        found_.advice =
            "Its key \"" + name +
            "\" holds a whole pickled module; in Python, save that module's state_dict()";
      } else if (!function_of(value).empty()) {
        found_.tensors.push_back(tensor_or_problem(name, value));
        found_.tensors.back().inside = inside;
      }
    }
    open_.pop_back();
  }

  Stored tensor_or_problem(const std::string& name, const Pickled& value) const {
    try {
      const auto *function = &value.item(0), *arguments = &value.item(1);
      // A parameter wraps its tensor, and so does a tensor that has attributes, such as a buffer.
      for (int wrappers = 0; wrappers < 4; ++wrappers) {
        if (function->text.starts_with("_rebuild_parameter")) {
          function = &arguments->item(0).item(0);
          arguments = &arguments->item(0).item(1);
        } else if (function->text.starts_with("_rebuild_from_type")) {
          function = &arguments->item(0);
          arguments = &arguments->item(2);
        }
      }
      require(function->text == "_rebuild_tensor_v2" || function->text == "_rebuild_tensor_v3", '"',
              name, "\" is not a dense tensor, but made by ", function->text);
      return tensor(name, *arguments, function->text.ends_with('3'));
    } catch (const Failure& failure) {
      return unreadable(name, failure.what());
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
  Stored tensor(const std::string& name, const Pickled& arguments, bool names_dtype) const {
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

    const auto read = [=, archive = archive_, type = *dtype] {
      if (bytes == 0) return at::empty(shape, type);
      return at::empty({0}, type).set_(archive->read(record).storage(), offset, shape, strides);
    };
    // So that a damaged record is found before any weight has changed.
    return {name, *dtype, shape, read, [archive = archive_, record] { archive->read(record); }};
  }

  std::shared_ptr<PtArchive> archive_;
  WeightFile found_;
  /// The dicts that the walk is inside.
  std::vector<const Pickled*> open_;
  std::uint64_t spent_ = 0;
};

inline WeightFile open_pt(const Bytes& file, const std::shared_ptr<PtArchive::LastRecord>& last,
                          bool any_root) {
  try {
    const auto start = file.text(0, std::min<std::uint64_t>(file.size, 2));
    require(!start.starts_with('\x80'),
            "it has the format from before PyTorch 1.6. In a newer Python, save it again with "
            "torch.save(torch.load(file), new_file)");
    require(start == "PK", file.size == 0 ? "it is empty" : "it is not a zip archive");
    const auto archive = std::make_shared<PtArchive>(file, last);
    require(!archive->has("constants.pkl"),
            "it is a TorchScript archive, as torch.jit.save and C++'s torch::save write. Open it "
            "with torch::jit::load or torch::load, or save its state_dict() in Python");
    require(!archive->has("byteorder") || bytes_of(archive->read("byteorder")) == "little",
            "it is big-endian");
    require(archive->size_of("data.pkl") <= largest_header, "its pickle is past the limit of ",
            largest_header, " bytes");
    const auto pickle = archive->read("data.pkl");
    PickleReader reader(bytes_of(pickle));
    return PtTensors(archive).in(reader.read(), any_root);
  } catch (const Failure& failure) {
    fail("cannot read ", file.name, ": ", failure.what());
  } catch (const c10::Error& error) {
    fail("cannot read ", file.name, ": ", damage_of_zip(error));
  }
}

}}}  // namespace torchloop::v1::detail
