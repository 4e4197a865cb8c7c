#pragma once

#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <cstdint>
#include <exception>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <torchloop/distributed/communicator.hpp>
#include <torchloop/distributed/group.hpp>
#include <torchloop/io/safetensors.hpp>
#include <utility>
#include <vector>

namespace torchloop { inline namespace v1 { namespace detail {

/// What the processes of a group do together, on numbers, texts, states and lists of tensors.
///
/// Every process must make the same calls in the same order. A group of one has no communicator,
/// and each call returns its own input at no cost.
class Collectives {
 public:
  Collectives(const Place& place, std::shared_ptr<Communicator> communicator)
      : place_(place), communicator_(std::move(communicator)) {}

  std::int64_t rank() const { return place_.rank; }
  std::int64_t size() const { return place_.size; }
  bool several() const { return place_.size > 1; }

  /// Only for several processes: starts to sum a contiguous tensor in place.
  Communicator::Wait start_all_reduce(const torch::Tensor& tensor) const {
    return communicator().all_reduce(as_real(tensor));
  }

  /// Only for several processes.
  Communicator& communicator() const {
    require_together("a synced BatchNorm in training mode, or another call of the group");
    return *communicator_;
  }

  void require_together(std::string_view operation) const {
    require(!several() || !*is_alone_, operation,
            ": all processes must run it together, so not inside on_rank_zero");
  }

  /// Only for several processes: their tensors of one shape and type, as the rows of a matrix.
  torch::Tensor all_gather_rows(const torch::Tensor& own) const {
    auto all = at::empty({size(), own.numel()}, own.options());
    communicator().all_gather(all, own.contiguous().view(-1))();
    return all;
  }

  /// The sums of the processes' values.
  std::vector<double> all_reduce(std::vector<double> values) const {
    if (several()) {
      start_all_reduce(at::from_blob(values.data(), {std::ssize(values)}, torch::kDouble))();
    }
    return values;
  }

  bool any(bool flag) const { return several() ? all_reduce({flag ? 1. : 0.})[0] > 0 : flag; }

  double largest(double own) const {
    std::vector<double> values(static_cast<std::size_t>(size()));
    values[static_cast<std::size_t>(rank())] = own;
    return std::ranges::max(all_reduce(std::move(values)));
  }

  /// Each process's text, by rank.
  std::vector<std::string> all_gather(const std::string& own) const {
    if (!several()) return {own};
    const auto lengths = at::empty({size(), 1}, torch::kLong);
    communicator().all_gather(lengths, at::full({1}, std::ssize(own), torch::kLong))();
    const auto longest = lengths.max().item<std::int64_t>();
    const auto padded = at::constant_pad_nd(tensor_of(own), {0, longest - std::ssize(own)});
    std::vector<std::string> texts(static_cast<std::size_t>(size()));
    for (std::int64_t first = 0; first < longest; first += bytes_at_once) {
      const auto piece = padded.slice(0, first, first + bytes_at_once);
      const auto pieces = at::empty({size(), piece.numel()}, torch::kByte);
      communicator().all_gather(pieces, piece)();
      for (std::int64_t from = 0; from < size(); ++from) {
        const auto left = std::max<std::int64_t>(lengths[from].item<std::int64_t>() - first, 0);
        texts[static_cast<std::size_t>(from)] += bytes_of(pieces[from].slice(0, 0, left));
      }
    }
    return texts;
  }

  /// Each process's state, by rank.
  std::vector<State> all_gather(const State& own) const {
    if (!several()) return {own};
    std::vector<State> states;
    for (const auto& bytes : all_gather(encode(own))) states.push_back(decode(bytes));
    return states;
  }

  /// Overwrites the tensors with those of the process `root`.
  void broadcast(const Tensors& tensors, std::int64_t root = 0) const {
    if (!several()) return;
    // Small tensors of one type travel together.
    std::map<torch::Dtype, std::pair<Tensors, std::int64_t>> packs;
    for (const auto& tensor : tensors) {
      auto& [pack, bytes] = packs[tensor.scalar_type()];
      if (tensor.numel() == 0) continue;
      pack.push_back(tensor.variable_data());
      bytes += tensor.numel() * tensor.element_size();
      if (bytes < bytes_at_once) continue;
      broadcast_pack(std::exchange(pack, {}), root);
      bytes = 0;
    }
    for (const auto& entry : packs) broadcast_pack(entry.second.first, root);
  }

  /// Fails on every process, with the first line that differs, unless all give the same text.
  void require_same(const std::string& description) const {
    const auto all = all_gather(description);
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

  /// A transport would read past the end of a tensor that is smaller on one process.
  void require_same_shape(const std::string& operation, const torch::Tensor& tensor) const {
    if (several()) {
      require_same(tensor.defined()
                       ? text_of("a ", operation, " of ", tensor.scalar_type(), tensor.sizes())
                       : "an undefined tensor");
    }
    require(tensor.defined(), operation, ": the tensor is undefined");
  }

  /// Runs `work` on every process. If it throws on any, this throws on all.
  void on_all(const std::function<void()>& work) const {
    std::exception_ptr error;
    std::string message;
    try {
      work();
    } catch (const std::exception& caught) {
      error = std::current_exception();
      message = text_of("rank ", rank(), ": ", caught.what());
    }
    const auto messages = all_gather(message);
    if (error) std::rethrow_exception(error);
    for (const auto& other : messages) require(other.empty(), other);
  }

  /// Runs `work` on rank 0 while the others wait. If it throws, this throws on all.
  void on_rank_zero(const std::function<void()>& work) const {
    on_all([&] {
      const auto ended =
          c10::make_scope_exit([&, was = std::exchange(*is_alone_, true)] { *is_alone_ = was; });
      if (rank() == 0) work();
    });
  }

 private:
  static constexpr std::int64_t bytes_at_once = std::int64_t{64} << 20;

  void broadcast_pack(const Tensors& pack, std::int64_t root) const {
    if (pack.empty()) return;
    Tensors rows;
    std::vector<std::int64_t> lengths;
    for (const auto& tensor : pack) {
      rows.push_back(tensor.reshape(-1));
      lengths.push_back(tensor.numel());
    }
    const auto flat = at::cat(rows);
    communicator().broadcast(flat.view(torch::kByte), root)();
    if (rank() == root) return;
    const auto parts = flat.split_with_sizes(lengths);
    for (std::size_t i = 0; i < pack.size(); ++i) {
      unexpanded(pack[i], pack[i]).copy_(unexpanded(parts[i].view(pack[i].sizes()), pack[i]));
    }
  }

  Place place_;
  std::shared_ptr<Communicator> communicator_;
  /// During `on_rank_zero`. Copies share it.
  std::shared_ptr<bool> is_alone_ = std::make_shared<bool>();
};

}}}  // namespace torchloop::v1::detail
