#pragma once

#include <map>
#include <string>
#include <torchloop/core/state.hpp>
#include <torchloop/core/weights.hpp>
#include <torchloop/io/crc.hpp>
#include <torchloop/io/stored.hpp>
#include <unordered_map>

namespace torchloop { inline namespace v1 { namespace detail {

/// The CRC-32C of a tensor's type, shape and values, on whichever device and in whichever layout.
inline std::int64_t checksum_of(const torch::Tensor& tensor) {
  return crc32c(bytes_of(as_stored(tensor)), crc32c(text_of(tensor.scalar_type(), tensor.sizes())));
}

/// What weights held when training began, for the models whose checkpoints leave frozen ones out.
///
/// A parameter's original costs no memory while the parameter keeps its values: it is a second
/// tensor on the same memory. Before an optimizer or a checkpoint changes the parameter, `release`
/// turns that tensor into a copy, in place, so whoever holds it goes on seeing the old values.
class OriginalWeights {
 public:
  struct Original {
    std::int64_t checksum;
    /// Undefined once the weight was changed without a `release`.
    torch::Tensor values;
  };

  /// Buffers change with no optimizer, so they are copied at once.
  void add(const std::string& name, const torch::Tensor& weight, bool is_parameter) {
    const bool shares = is_parameter && weight.has_storage() && !weight.is_inference();
    originals_[name] = {checksum_of(weight), shares ? weight.detach() : host_copy(weight)};
    if (shares) shared_.emplace(memory_of(weight), Shared{name, weight, weight._version()});
  }

  const Original* find(const std::string& name) const {
    const auto found = originals_.find(name);
    return found == originals_.end() ? nullptr : &found->second;
  }

  bool shares_any() const { return !shared_.empty(); }

  /// The originals that still share their parameters' memory.
  std::map<std::string, torch::Tensor> shared() {
    notice_changes();
    std::map<std::string, torch::Tensor> named;
    for (const auto& [memory, one] : shared_) named[one.name] = originals_.at(one.name).values;
    return named;
  }

  /// Before `weight` changes.
  void release(const torch::Tensor& weight) {
    if (!weight.has_storage()) return;
    while (const auto one = shared_.extract(memory_of(weight))) {
      const auto& values = originals_.at(one.mapped().name).values;
      values.set_data(host_copy(values));
    }
  }

  /// Gives up the originals of parameters that the program has changed by itself.
  void notice_changes() {
    std::string lost;
    for (auto entry = shared_.begin(); entry != shared_.end();) {
      auto& [name, parameter, version] = entry->second;
      auto& [checksum, values] = originals_.at(name);
      const bool moved = !values.is_alias_of(parameter);
      const bool written = std::exchange(version, parameter._version()) != parameter._version() &&
                           checksum_of(values) != checksum;
      if (written && values.use_count() > 1) lost = name;
      if (moved || written) values.set_data(host_copy(values));
      if (written) values.reset();
      entry = moved || written ? shared_.erase(entry) : std::next(entry);
    }
    require(lost.empty(), "save_frozen: the program changed ", lost,
            " with no optimizer of the runtime, so a callback has lost its "
            "copy of the old values. Leave save_frozen on for this model");
  }

 private:
  struct Shared {
    std::string name;
    torch::Tensor parameter;
    /// LibTorch's count of the writes to it.
    std::int64_t version;
  };

  static const void* memory_of(const torch::Tensor& tensor) {
    return tensor.storage().unsafeGetStorageImpl();
  }

  std::map<std::string, Original> originals_;
  std::unordered_multimap<const void*, Shared> shared_;
};

}}}  // namespace torchloop::v1::detail
