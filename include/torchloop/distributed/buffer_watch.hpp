#pragma once

#include <span>
#include <torchloop/device/random.hpp>
#include <torchloop/distributed/collectives.hpp>
#include <vector>

namespace torchloop { inline namespace v1 { namespace detail {

/// Keeps the models' buffers equal to those of the first process that had samples, and sends only
/// those that some process has changed.
class BufferWatch {
 public:
  /// What the processes must sum up for `send`. Its length is the same on all.
  void append_flags(const Tensors& buffers, bool has_samples, const Collectives& collectives,
                    std::vector<double>& numbers) {
    has_samples_ = has_samples;
    numbers.push_back(layout_of(buffers));
    numbers.push_back(collectives.rank() == 0 && !has_samples ? 1 : 0);
    const auto flags = numbers.size();
    numbers.resize(flags + known_.size(), 1);
    if (buffers.size() != known_.size()) return;
    Tensors differences;
    std::vector<std::size_t> unread;
    for (std::size_t i = 0; i < buffers.size(); ++i) {
      const auto& known = known_[i];
      if (!known.sum.defined() || known.identity != identity_of_values(buffers[i])) continue;
      const auto differs = sum_of_bits(buffers[i]) != known.sum;
      if (differs.is_cpu()) numbers[flags + i] = differs.item<bool>() ? 1 : 0;
      else unread.push_back(i), differences.push_back(differs);
    }
    const auto read = differences.empty() ? torch::Tensor() : at::stack(differences).cpu();
    for (std::size_t i = 0; i < unread.size(); ++i)
      numbers[flags + unread[i]] = read[static_cast<std::int64_t>(i)].item<bool>() ? 1 : 0;
  }

  /// A forward pass may have resized a buffer, and a transport would then write past its end.
  static bool have_one_layout(const Tensors& buffers, std::span<const double> sums,
                              std::int64_t processes) {
    return sums[0] == layout_of(buffers) * static_cast<double>(processes);
  }

  void send(const Tensors& buffers, std::span<const double> sums, const Collectives& collectives) {
    const bool is_first = buffers.size() != known_.size();
    const auto is_sent = [&](std::size_t i) { return is_first || sums[2 + i] > 0; };
    known_.resize(buffers.size());
    Tensors changed;
    for (std::size_t i = 0; i < buffers.size(); ++i) {
      if (is_sent(i)) changed.push_back(buffers[i]);
    }
    collectives.broadcast(changed,
                          sums[1] > 0 && !changed.empty() ? first_with_samples(collectives) : 0);
    for (std::size_t i = 0; i < buffers.size(); ++i) {
      if (!is_sent(i)) continue;
      auto& known = known_[i];
      known.sendings = is_first ? 0 : known.sendings + 1;
      // Sending a small one that keeps changing costs less than looking at it.
      const bool always = !buffers[i].has_storage() || buffers[i].is_inference() ||
                          (known.sendings > 2 && buffers[i].nbytes() <= 65536);
      known.sum = always ? torch::Tensor() : sum_of_bits(buffers[i]);
      if (!always) known.identity = identity_of_values(buffers[i]);
    }
  }

 private:
  using Identity = std::tuple<const void*, std::int64_t, std::int64_t>;

  /// A buffer as it was last sent.
  struct Known {
    Identity identity{};
    /// Undefined for one that is sent each time.
    torch::Tensor sum{};
    std::int64_t sendings = 0;
  };

  /// Rank 0 where none had any.
  std::int64_t first_with_samples(const Collectives& collectives) const {
    const auto from_end = has_samples_ ? collectives.size() - collectives.rank() : 0;
    const auto most = static_cast<std::int64_t>(collectives.largest(static_cast<double>(from_end)));
    return (collectives.size() - most) % collectives.size();
  }

  /// A number that is the same on processes whose buffers can be sent to each other. It has 36
  /// bits, so that a sum of many in double is exact.
  static double layout_of(const Tensors& buffers) {
    std::uint64_t hash = 0;
    for (const auto& buffer : buffers) {
      hash = derive_seed(hash, -1 - static_cast<std::int64_t>(buffer.scalar_type()));
      for (const auto length : buffer.sizes()) hash = derive_seed(hash, length);
    }
    return static_cast<double>(hash >> 28U);
  }

  static Identity identity_of_values(const torch::Tensor& buffer) {
    if (!buffer.has_storage() || buffer.is_inference()) return {};
    return {buffer.const_data_ptr(), buffer.numel(), buffer._version()};
  }

  /// It shows the writes that LibTorch does not count: BatchNorm's, a replay's, and those through
  /// `data()`.
  static torch::Tensor sum_of_bits(const torch::Tensor& buffer) {
    const auto flat = unexpanded(buffer.variable_data(), buffer)
                          .resolve_conj()
                          .resolve_neg()
                          .contiguous()
                          .view(-1);
    if (flat.element_size() >= 4) return flat.view(torch::kInt).sum(torch::kInt);
    return flat.view(torch::kByte).sum(torch::kInt);
  }

  std::vector<Known> known_;
  bool has_samples_ = true;
};

}}}  // namespace torchloop::v1::detail
