#pragma once

#include <cmath>
#include <functional>
#include <memory>
#include <optional>
#include <torchloop/core/state.hpp>
#include <torchloop/core/weights.hpp>
#include <vector>

namespace torchloop { inline namespace v1 { namespace detail {

/// How a metric of a whole set is computed. Each batch is reduced to a few tensors, on its device
/// and with no wait for it. Those of all batches and processes are merged, and then give the value.
struct SetMethod {
  /// The numbers are part of a checkpoint.
  enum class Merge : std::uint8_t {
    counts = 0,
    /// For each column: the count, the mean, the squared deviations from it, and one plain sum.
    moments = 1,
    rows = 2
  };

  Merge merge;
  Tensors (*summarize)(const torch::Tensor& output, const torch::Tensor& target);
  /// Gets the merged tensors, on the CPU.
  std::function<double(const Tensors&)> finish;
};

/// Chan's update. Plain sums of squares would cancel where the mean is far from 0.
inline Tensors merged_moments(const Tensors& a, const Tensors& b) {
  const auto count = a[0] + b[0];
  const auto share = b[0] / count.clamp_min(1);
  const auto shift = b[1] - a[1];
  return {count, a[1] + shift * share, a[2] + b[2] + shift * (shift * (a[0] * share)), a[3] + b[3]};
}

/// What a metric of a whole set has seen so far. A copy is a snapshot, and is cheap.
class SetSummary {
 public:
  void add(const std::string& name, std::shared_ptr<const SetMethod> given, const Tensors& part) {
    merge_in(name, given->merge, part);
    method = std::move(given);
  }

  double value() const { return method ? method->finish(merged()) : saved_value.value_or(NAN); }

  State saved() const {
    State state;
    state.set("merge", static_cast<int>(merge_));
    if (saved_value) state.set("value", *saved_value);
    const auto tensors = merged();
    for (std::size_t i = 0; i < tensors.size(); ++i) state.set(text_of(i), tensors[i]);
    return state;
  }

  void add_saved(const std::string& name, const State& state) {
    Tensors part;
    while (state.contains(text_of(part.size()))) part.push_back(state.get(text_of(part.size())));
    merge_in(name, static_cast<Merge>(state.get<int>("merge")), part);
    if (state.contains("value")) saved_value = state.get<double>("value");
  }

  /// A checkpoint holds no function, so after a resume this is null until a step reports again.
  std::shared_ptr<const SetMethod> method;
  /// For that time: the value over all processes at the save.
  std::optional<double> saved_value;

 private:
  using Merge = SetMethod::Merge;

  void merge_in(const std::string& name, Merge merge, Tensors part) {
    if (count_ > 0 && merge == Merge::counts) fill_in_last_count(part);
    if (count_ > 0) require_like_earlier(name, merge, part);
    merge_ = merge;
    if (merge == Merge::rows || count_ == 0) {
      // A range may refill a batch's memory, and a replay its results.
      for (auto& tensor : part) tensor = tensor.clone();
      if (!parts_) parts_ = std::make_shared<std::vector<Tensors>>();
      if (parts_->size() != count_)
        (parts_ = std::make_shared<std::vector<Tensors>>(*parts_))->resize(count_);
      parts_->push_back(std::move(part));
      ++count_;
      return;
    }
    auto total = parts_->front();
    for (std::size_t i = 0; i < total.size(); ++i) {
      total[i] = total[i].to(part[i].options());
      if (merge == Merge::counts) total[i] = total[i] + part[i];
    }
    parts_ = std::make_shared<std::vector<Tensors>>(
        1, merge == Merge::counts ? total : merged_moments(total, part));
  }

  /// What a checkpoint of format 2 holds lacks the last of the counts.
  void fill_in_last_count(Tensors& part) {
    auto total = parts_->front();
    if (part.size() + 1 == total.size()) part.push_back(at::zeros_like(total.back()));
    if (total.size() + 1 != part.size()) return;
    total.push_back(at::zeros_like(part.back()));
    parts_ = std::make_shared<std::vector<Tensors>>(1, total);
  }

  void require_like_earlier(const std::string& name, Merge merge, const Tensors& part) const {
    const auto& first = parts_->front();
    require(merge == merge_ && part.size() == first.size(), "metric: \"", name,
            "\" is reported in two different ways");
    const std::size_t from = merge == Merge::rows ? 1 : 0;
    for (std::size_t i = 0; i < part.size(); ++i) {
      require(part[i].sizes().slice(from) == first[i].sizes().slice(from),
              "metric: the batches of \"", name, "\" cannot be joined, as they give the shapes ",
              first[i].sizes(), " and ", part[i].sizes(),
              ". Flatten the dimensions that vary into the first");
    }
  }

  Tensors merged() const {
    Tensors all;
    for (std::size_t i = 0; i < parts_->front().size(); ++i) {
      Tensors column;
      for (std::size_t part = 0; part < count_; ++part) column.push_back((*parts_)[part][i]);
      const auto device = column.back().device();  // a loaded part is on the CPU
      for (auto& tensor : column) tensor = tensor.to(device);
      all.push_back(at::cat(column).cpu());
    }
    return all;
  }

  Merge merge_ = Merge::counts;
  /// Copies share the list, and each has its first `count_` parts.
  std::shared_ptr<std::vector<Tensors>> parts_;
  std::size_t count_ = 0;
};

}}}  // namespace torchloop::v1::detail
