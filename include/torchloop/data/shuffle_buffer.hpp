#pragma once

#include <cstdint>
#include <cstring>
#include <torchloop/core/batch_layout.hpp>
#include <torchloop/core/batch_operations.hpp>
#include <torchloop/core/state.hpp>
#include <torchloop/device/random.hpp>
#include <utility>
#include <vector>

namespace torchloop { inline namespace v1 { namespace detail {

/// Tensors of any shapes and types as two, since a buffer may have more than a file's header can
/// list. For each, "shapes" has its type, its number of dimensions and its sizes, or only -1.
inline void pack(const std::vector<torch::Tensor>& tensors, State& state) {
  std::vector<std::int64_t> shapes;
  std::string bytes;
  for (const auto& tensor : tensors) {
    shapes.push_back(tensor.defined() ? static_cast<std::int64_t>(tensor.scalar_type()) : -1);
    if (!tensor.defined()) continue;
    shapes.push_back(tensor.dim());
    shapes.insert(shapes.end(), tensor.sizes().begin(), tensor.sizes().end());
    bytes += bytes_of(tensor.cpu().resolve_conj().resolve_neg().contiguous());
  }
  state.set("shapes", shapes);
  state.set("bytes", bytes);
}

inline std::vector<torch::Tensor> unpacked(const State& state) {
  const auto shapes = state.get<std::vector<std::int64_t>>("shapes");
  const auto bytes = state.get("bytes");
  std::vector<torch::Tensor> tensors;
  std::int64_t offset = 0;
  for (c10::IntArrayRef rest(shapes); !rest.empty();) {
    const auto type = rest.front();
    auto& tensor = tensors.emplace_back();
    if (type >= 0) {
      require(type < static_cast<std::int64_t>(torch::Dtype::Undefined),
              "checkpoint: a sample has an unknown type");
      tensor = at::empty(rest.slice(2, static_cast<std::size_t>(rest.at(1))),
                         static_cast<torch::Dtype>(type));
      const auto own = bytes.narrow(0, offset, tensor.numel() * tensor.element_size());
      if (own.numel() > 0) std::memcpy(tensor.data_ptr(), own.const_data_ptr(), own.nbytes());
      offset += own.numel();
    }
    rest = rest.slice(type < 0 ? 1 : 2 + tensor.sizes().size());
  }
  return tensors;
}

/// Format 2 has a column for each of a sample's tensors, and no layouts. Returns the samples.
inline std::vector<std::vector<torch::Tensor>> samples_in_format_2(const State& state) {
  std::vector<std::vector<torch::Tensor>> samples;
  for (std::size_t number = 0; state.contains(text_of(number)); ++number) {
    const auto column = state.get<State>(text_of(number));
    const auto shapes = column.get<std::vector<std::int64_t>>("shapes");
    std::int64_t offset = 0;
    std::size_t row = 0;
    for (c10::IntArrayRef rest(shapes); !rest.empty(); ++row) {
      const auto dimensions = rest.front();
      const auto shape =
          rest.slice(1, static_cast<std::size_t>(std::max<std::int64_t>(dimensions, 0)));
      rest = rest.slice(1 + shape.size());
      samples.resize(std::max(samples.size(), row + 1));
      auto& tensor = samples[row].emplace_back();
      if (dimensions < 0) continue;
      tensor = column.get("values")
                   .narrow(0, offset, c10::multiply_integers(shape))
                   .reshape(shape)
                   .clone();
      offset += tensor.numel();
    }
  }
  return samples;
}

/// Samples that wait to be drawn in a random order.
template <BatchLike Sample>
class ShuffleBuffer {
 public:
  std::int64_t size() const { return std::ssize(samples_); }

  /// Keeps the values, since a source may refill its own tensors.
  void add(Sample sample) {
    for_each_tensor(sample, [](torch::Tensor& tensor) {
      if (tensor.requires_grad()) tensor = tensor.detach();
      make_private(tensor);
    });
    samples_.push_back(std::move(sample));
  }

  Sample draw(std::uint64_t seed) {
    std::swap(samples_[derive_seed(seed, drawn_++) % samples_.size()], samples_.back());
    auto sample = std::move(samples_.back());
    samples_.pop_back();
    return sample;
  }

  State saved() const {
    std::vector<torch::Tensor> tensors;
    std::string layouts;
    for (auto sample : samples_) {
      layouts += LayoutWalk::write(sample).whole("StreamLoader");
      std::ranges::move(slots_of(sample), std::back_inserter(tensors));
    }
    State state;
    state.set("drawn", drawn_);
    state.set("samples", size());
    state.set("layouts", layouts);
    pack(tensors, state);
    return state;
  }

  static ShuffleBuffer loaded(const State& state) {
    ShuffleBuffer buffer;
    buffer.drawn_ = state.get<std::int64_t>("drawn");
    if (!state.contains("layouts")) {
      for (const auto& slots : samples_in_format_2(state))
        buffer.samples_.push_back(from_slots<Sample>(slots));
      return buffer;
    }
    const auto tensors = unpacked(state);
    const auto layouts = state.get<std::string>("layouts");
    std::string_view unread = layouts;
    std::size_t next = 0;
    buffer.samples_.resize(state.get<std::size_t>("samples"));
    for (auto& sample : buffer.samples_) {
      unread = LayoutWalk::read(sample, unread);
      for_each_slot(sample, [&](torch::Tensor& tensor) {
        tensor = next < tensors.size() ? tensors[next] : torch::Tensor();
        ++next;
      });
    }
    require(unread.empty() && next == tensors.size(),
            "checkpoint: it holds samples of another type than the stream's");
    return buffer;
  }

 private:
  std::vector<Sample> samples_;
  std::int64_t drawn_ = 0;
};

}}}  // namespace torchloop::v1::detail
