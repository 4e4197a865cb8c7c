#pragma once

#include <functional>
#include <map>
#include <string>
#include <torchloop/io/look_alikes.hpp>
#include <torchloop/io/zip.hpp>
#include <torchloop/models/codes.hpp>

namespace torchloop { inline namespace v1 { namespace detail {

/// Reads the record with a name such as "models/model.json", as a tensor of bytes.
using ReadRecord = std::function<torch::Tensor(const std::string&)>;

/// What `torchloop.export` says of its check.
inline constexpr auto check_record = "extra/torchloop.json";

struct Archive {
  ReadRecord read;
  /// Whether `torchloop.export` wrote it. Then its model is the one for evaluation, and the folder
  /// "training" holds a second archive with no weights.
  bool is_checked = false;
};

/// The records of the zip file that `torch.export.save` writes. They all lie in one folder, which
/// is named after the file.
inline Archive open_pt2(const Bytes& file) {
  require(file.size >= 2 && file.text(0, 2) == "PK",
          file.size == 0 ? "it is empty" : "it is not a zip archive, as torchloop.export writes");
  std::map<std::string, ZipMember> members;
  for (const auto& member : members_of_zip(file))
    members.emplace(member.name.substr(member.name.find('/') + 1), member);
  require(!members.contains("constants.pkl"),
          "it is a TorchScript module. Load that with <torchloop/script.hpp>");
  require(!members.contains("data.pkl"),
          "torch.save wrote it, so it has no graph. Write it with torchloop.export, or read its "
          "weights with load_weights");
  require(
      !members.contains("serialized_exported_program.json") &&
          !members.contains("data/weights/model.pt"),
      "an old PyTorch wrote it, with pickled weights. Export the model again with 2.10 or later");
  require(members.contains("models/model.json"),
          "it has no models/model.json. Write it with torchloop.export");
  auto read = [file, members](const std::string& name) {
    const auto found = members.find(name);
    require(found != members.end(), "it is damaged: the record ", name, " is missing");
    require(!name.ends_with(".json") || found->second.size <= largest_header, name,
            " is past the limit of ", largest_header, " bytes");
    try {
      return found->second.content(file);
    } catch (const Failure& failure) {
      fail("in the record ", name, ", ", failure.what());
    }
  };
  require(!members.contains("byteorder") || bytes_of(read("byteorder")) == "little",
          "a big-endian machine wrote it");
  return {read, members.contains(check_record)};
}

inline Json json_record(const ReadRecord& read, const std::string& name) {
  const auto bytes = read(name);
  auto json = Json::parse(bytes_of(bytes), nullptr, /*allow_exceptions=*/false);
  require(json.is_object(), "it is damaged: ", name, " is no JSON object");
  return json;
}

/// A parameter, buffer or constant, whose values have not been read yet.
struct StoredWeight {
  std::string record;
  torch::Dtype dtype;
  std::vector<std::int64_t> shape, strides;
  std::int64_t offset;
  bool trainable;
};

/// The tensors of an archive by their names. Those that are tied come back as one tensor.
class ArchiveTensors {
 public:
  explicit ArchiveTensors(ReadRecord read, bool with_weights = true) : read_(std::move(read)) {
    if (with_weights) list("data/weights/", "model_weights_config.json");
    list("data/constants/", "model_constants_config.json");
  }

  const StoredWeight& stored(const std::string& name) const {
    const auto found = stored_.find(name);
    require(found != stored_.end(), "it is damaged: the tensor ", name, " is missing");
    return found->second;
  }

  torch::Tensor read(const std::string& name) {
    const auto& [record, dtype, shape, strides, offset, trainable] = stored(name);
    auto& tensor = tensors_[text_of(record, ' ', dtype, c10::IntArrayRef(shape),
                                    c10::IntArrayRef(strides), offset)];
    if (tensor.defined()) return tensor;
    if (c10::multiply_integers(shape) == 0) {
      tensor = at::empty(shape, dtype);
    } else {
      auto& bytes = records_[record];
      if (!bytes.defined()) bytes = read_(record);
      require(bytes.numel() > 0, "the tensor ", name, " has no values, as on the meta device");
      require(lies_within(stored(name), bytes.numel()), "it is damaged: the tensor ", name,
              " reaches past its record");
      tensor = at::empty({0}, dtype).set_(bytes.storage(), offset, shape, strides);
    }
    return tensor.requires_grad_(trainable && (tensor.is_floating_point() || tensor.is_complex()));
  }

 private:
  void list(const std::string& folder, const std::string& file) {
    const auto config = json_record(read_, folder + file);
    for (const auto& [name, entry] : config.at("config").get_ref<const Json::object_t&>()) {
      require(!entry.at("use_pickle").get<bool>(), name,
              " is pickled, as a tensor subclass or a custom object is, and torchloop unpickles "
              "nothing");
      const auto& about = entry.at("tensor_meta");
      require(layout_in(about.at("layout")) == at::kStrided, "the tensor ", name, " is sparse");
      const auto integers = [&](const char* key) {
        std::vector<std::int64_t> numbers;
        for (const auto& item : array_in(about.at(key)))
          numbers.push_back(integer_in(item.at("as_int")));
        return numbers;
      };
      StoredWeight weight{
          folder + string_in(entry.at("path_name")),
          dtype_in(about.at("dtype")),
          integers("sizes"),
          integers("strides"),
          integer_in(about.at("storage_offset").at("as_int")),
          entry.at("is_param").get<bool>() && about.at("requires_grad").get<bool>()};
      require(
          bytes_needed(weight.shape, weight.dtype) && weight.strides.size() == weight.shape.size(),
          "it is damaged: no tensor can have the shape of ", name);
      stored_.emplace(name, std::move(weight));
    }
  }

  static bool lies_within(const StoredWeight& weight, std::int64_t bytes) {
    auto room = bytes / static_cast<std::int64_t>(c10::elementSize(weight.dtype)) - 1;
    if (weight.offset < 0 || weight.offset > room) return false;
    room -= weight.offset;
    for (std::size_t i = 0; i < weight.shape.size(); ++i) {
      std::int64_t reach = 0;
      if (weight.strides[i] < 0 ||
          c10::mul_overflows(weight.shape[i] - 1, weight.strides[i], &reach) || reach > room)
        return false;
      room -= reach;
    }
    return true;
  }

  ReadRecord read_;
  std::map<std::string, StoredWeight> stored_;
  std::map<std::string, torch::Tensor> records_, tensors_;
};

}}}  // namespace torchloop::v1::detail
