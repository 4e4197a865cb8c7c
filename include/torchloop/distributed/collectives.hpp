#pragma once

#include <cstdint>
#include <exception>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <torchloop/distributed/group.hpp>
#include <torchloop/io/safetensors.hpp>
#include <torchloop/optim/fused.hpp>
#include <utility>
#include <vector>

namespace torchloop { inline namespace v1 { namespace detail {

/// What the processes of a group do together, all built on the engine's one sum. Every process
/// makes the same calls in the same order. In a group of one they cost nothing.
class Peers {
 public:
  Peers(const Place& place, std::shared_ptr<Engine> engine)
      : place_(place), engine_(std::move(engine)) {}

  std::int64_t rank() const { return place_.rank; }
  std::int64_t size() const { return place_.size; }
  bool several() const { return place_.size > 1; }

  Engine::Wait start_sum(const torch::Tensor& tensor) const {
    return engine_->start_sum(as_real(tensor));
  }

  std::vector<double> sum(std::vector<double> values) const {
    if (several()) start_sum(at::from_blob(values.data(), {std::ssize(values)}, torch::kDouble))();
    return values;
  }

  bool any(bool flag) const { return several() ? sum({flag ? 1. : 0.})[0] > 0 : flag; }

  /// Each process's text, by rank.
  std::vector<std::string> gather(const std::string& own) const {
    if (!several()) return {own};
    const auto me = static_cast<std::size_t>(rank());
    std::vector<double> sizes(static_cast<std::size_t>(size()));
    sizes[me] = static_cast<double>(own.size());
    std::vector<std::size_t> starts{0};
    for (const double each : sum(sizes)) {
      starts.push_back(starts.back() + static_cast<std::size_t>(each));
    }
    std::string all(starts.back(), '\0');
    all.replace(starts[me], own.size(), own);
    if (!all.empty()) start_sum(at::from_blob(all.data(), {std::ssize(all)}, torch::kByte))();
    std::vector<std::string> parts;
    parts.reserve(sizes.size());
    for (std::size_t i = 0; i < sizes.size(); ++i) {
      parts.push_back(all.substr(starts[i], starts[i + 1] - starts[i]));
    }
    return parts;
  }

  std::vector<State> gather(const State& own) const {
    if (!several()) return {own};
    std::vector<State> states;
    for (const auto& bytes : gather(encode(own))) states.push_back(decode(bytes));
    return states;
  }

  /// Gives every process the exact values of rank 0.
  void broadcast(const Tensors& tensors) const {
    if (!several()) return;
    constexpr std::size_t most_bytes = std::size_t{64} << 20U;
    std::map<torch::Dtype, std::pair<Tensors, std::size_t>> packs;
    for (const auto& tensor : tensors) {
      auto& [pack, bytes] = packs[tensor.scalar_type()];
      if (tensor.numel() == 0) continue;
      pack.push_back(tensor.variable_data());
      bytes += tensor.nbytes();
      if (bytes < most_bytes) continue;
      broadcast_pack(std::exchange(pack, {}));
      bytes = 0;
    }
    for (const auto& entry : packs) broadcast_pack(entry.second.first);
  }

  /// Fails on every process, with the first line that differs, unless all give the same text.
  void require_same(const std::string& description) const {
    const auto all = gather(description);
    for (std::size_t rank = 1; rank < all.size(); ++rank) {
      if (all[rank] == all[0]) continue;
      const auto same = std::ranges::mismatch(all[0], all[rank]).in1 - all[0].begin();
      const auto start = all[0].substr(0, static_cast<std::size_t>(same)).rfind('\n') + 1;
      const auto line = [&](const std::string& text) {
        const auto found = text.substr(start, text.find('\n', start) - start);
        return found.empty() ? "nothing more" : found;
      };
      fail("group: the processes differ. Rank 0 has ", line(all[0]), ", but rank ", rank, " has ",
           line(all[rank]));
    }
  }

  /// Runs `work` here. If it throws on any process, this throws on all.
  void together(const std::function<void()>& work) const {
    std::exception_ptr error;
    std::string message;
    try {
      work();
    } catch (const std::exception& caught) {
      error = std::current_exception();
      message = c10::str("rank ", rank(), ": ", caught.what());
    }
    const auto messages = gather(message);
    if (error) std::rethrow_exception(error);
    for (const auto& other : messages) require(other.empty(), other);
  }

  void on_first(const std::function<void()>& work) const {
    together(rank() == 0 ? work : [] {});
  }

 private:
  /// A sum of bytes with zeros from all others changes no bit.
  void broadcast_pack(const Tensors& pack) const {
    if (pack.empty()) return;
    Tensors rows;
    std::vector<std::int64_t> lengths;
    for (const auto& tensor : pack) {
      rows.push_back(tensor.reshape(-1));
      lengths.push_back(tensor.numel());
    }
    const auto flat = at::cat(rows);
    if (rank() != 0) flat.zero_();
    start_sum(flat.view(torch::kByte))();
    if (rank() == 0) return;
    const auto parts = flat.split_with_sizes(lengths);
    for (std::size_t i = 0; i < pack.size(); ++i) pack[i].copy_(parts[i].view(pack[i].sizes()));
  }

  Place place_;
  std::shared_ptr<Engine> engine_;
};

}}}  // namespace torchloop::v1::detail
