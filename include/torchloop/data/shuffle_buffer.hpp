#pragma once

#include <cstdint>
#include <cstring>
#include <torchloop/core/batch_operations.hpp>
#include <torchloop/core/state.hpp>
#include <torchloop/device/random.hpp>
#include <utility>
#include <vector>

namespace torchloop { inline namespace v1 { namespace detail {

/// Tensors of any shapes as two, since a buffer may have more than a file's header can list.
inline State packed(const std::vector<torch::Tensor>& tensors) {
  std::vector<std::int64_t> shapes;
  std::vector<torch::Tensor> values;
  for (const auto& tensor : tensors) {
    shapes.push_back(tensor.defined() ? tensor.dim() : -1);
    if (!tensor.defined()) continue;
    shapes.insert(shapes.end(), tensor.sizes().begin(), tensor.sizes().end());
    values.push_back(tensor.flatten().cpu());
  }
  State state;
  state.set("shapes", shapes);
  if (!values.empty()) state.set("values", at::cat(values));
  return state;
}

inline std::vector<torch::Tensor> unpacked(const State& state) {
  const auto shapes = state.get<std::vector<std::int64_t>>("shapes");
  std::vector<torch::Tensor> tensors;
  std::int64_t offset = 0;
  for (c10::IntArrayRef rest(shapes); !rest.empty();) {
    const auto dimensions = rest.front();
    const auto shape =
        rest.slice(1, static_cast<std::size_t>(std::max<std::int64_t>(dimensions, 0)));
    rest = rest.slice(1 + shape.size());
    auto& tensor = tensors.emplace_back();
    if (dimensions < 0) continue;
    tensor =
        state.get("values").narrow(0, offset, c10::multiply_integers(shape)).reshape(shape).clone();
    offset += tensor.numel();
  }
  return tensors;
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
    std::vector<std::vector<torch::Tensor>> columns;
    for (auto sample : samples_) {
      const auto slots = slots_of(sample);
      if (columns.empty()) columns.resize(slots.size());
      require(slots.size() == columns.size(), "StreamLoader: cannot save samples of ",
              columns.size(), " and of ", slots.size(), " tensors");
      for (std::size_t i = 0; i < slots.size(); ++i) columns[i].push_back(slots[i]);
    }
    State state;
    state.set("drawn", drawn_);
    for (std::size_t i = 0; i < columns.size(); ++i) state.set(text_of(i), packed(columns[i]));
    return state;
  }

  static ShuffleBuffer loaded(const State& state) {
    std::vector<std::vector<torch::Tensor>> rows;
    for (std::size_t column = 0; state.contains(text_of(column)); ++column) {
      const auto tensors = unpacked(state.get<State>(text_of(column)));
      rows.resize(tensors.size());
      for (std::size_t i = 0; i < rows.size(); ++i) rows[i].push_back(tensors[i]);
    }
    ShuffleBuffer buffer;
    buffer.drawn_ = state.get<std::int64_t>("drawn");
    for (const auto& slots : rows) buffer.samples_.push_back(from_slots<Sample>(slots));
    return buffer;
  }

 private:
  std::vector<Sample> samples_;
  std::int64_t drawn_ = 0;
};

}}}  // namespace torchloop::v1::detail
