#pragma once

#include <string>
#include <torchloop/checkpoint/set_aside.hpp>
#include <torchloop/distributed/sharding.hpp>
#include <vector>

namespace torchloop { inline namespace v1 { namespace detail {

/// How one parameter's optimizer state is spread over processes.
struct StateLayout {
  static StateLayout loaded(const std::vector<std::int64_t>& numbers, const std::string& title) {
    require(numbers.size() >= 2 && numbers.size() % 2 == 0 && std::ranges::min(numbers) >= 0, title,
            ": its sharding is damaged");
    const auto middle = numbers.begin() + 1 + std::ssize(numbers) / 2;
    return {{numbers[0], numbers[1]}, {numbers.begin() + 2, middle}, {middle, numbers.end()}};
  }

  std::vector<std::int64_t> saved() const {
    std::vector numbers{sharding.share, sharding.owner};
    numbers.insert(numbers.end(), sizes.begin(), sizes.end());
    numbers.insert(numbers.end(), strides.begin(), strides.end());
    return numbers;
  }

  Sharding sharding{};
  /// The parameter's. They give the order of its elements in memory, which the shares follow.
  std::vector<std::int64_t> sizes{}, strides{};
};

/// One parameter's saved state, from which a process reads its part under any other sharding. It
/// holds one whole tensor at most, and reads only the shares that it needs.
class SavedShares {
 public:
  /// `shares` are by rank, and may be unread. `title` starts a message.
  SavedShares(std::vector<State> shares, StateLayout layout, torch::Tensor parameter,
              std::string title)
      : shares_(std::move(shares)),
        layout_(std::move(layout)),
        parameter_(std::move(parameter)),
        title_(std::move(title)) {
    require(layout_.sizes.empty() || layout_.sizes == parameter_.sizes(), title_, " had the shape ",
            c10::IntArrayRef(layout_.sizes), ", and has ", parameter_.sizes());
  }

  /// It is empty where the process has no part, or the parameter no state.
  State part_for(const Sharding& wanted, std::int64_t rank) const {
    const auto& saved = layout_.sharding;
    if (wanted.count(rank, elements_) == 0) return {};
    if (saved.is_whole(elements_)) return from_whole(share_of(saved.owner), wanted, rank);
    if (saved == wanted && layout_.strides == parameter_.strides())
      return values_of(share_of(rank));
    State part;
    for (const auto& [field, first] : share_of(0).tensors())
      part.set(field, first.sizes() == c10::IntArrayRef{saved.share} ? joined(field, wanted, rank)
                                                                     : common(field));
    return part;
  }

 private:
  const State& share_of(std::int64_t rank) const {
    require(rank < std::ssize(shares_), title_, " has its state in more parts than there are");
    return shares_[static_cast<std::size_t>(rank)];
  }

  State from_whole(const State& whole, const Sharding& wanted, std::int64_t rank) const {
    if (wanted.is_whole(elements_)) return values_of(whole);
    State part;
    for (const auto& [field, tensor] : whole.tensors()) {
      if (tensor.sizes() == parameter_.sizes())
        part.set(field, copy_of_part(values_of(tensor), parameter_, wanted, rank));
      else if (tensor.numel() == 1) part.set(field, values_of(tensor));
      else
        fail(title_, " has the shape ", parameter_.sizes(), ", and its ", field, " ",
             tensor.sizes(), ", which cannot be sharded with it");
    }
    return part;
  }

  /// The elements from `first` on, in the saved order.
  torch::Tensor range_of(const std::string& field, std::int64_t first, std::int64_t count) const {
    const auto& saved = layout_.sharding;
    auto range = at::empty({count}, share_of(0).get(field).scalar_type());
    for (auto rank = first / saved.share; rank * saved.share < first + count; ++rank) {
      const auto start = rank * saved.share, from = std::max(first, start),
                 to = std::min(first + count, start + saved.share);
      const auto share = share_of(rank).get(field);
      require(share.sizes() == c10::IntArrayRef{saved.count(rank, elements_)}, title_,
              " has a share of its ", field, " with another shape");
      range.slice(0, from - first, to - first)
          .copy_(values_of(share).slice(0, from - start, to - start));
    }
    return range;
  }

  torch::Tensor joined(const std::string& field, const Sharding& wanted, std::int64_t rank) const {
    const bool is_whole = wanted.is_whole(elements_);
    if (!is_whole && layout_.strides == parameter_.strides())
      return range_of(field, wanted.first(rank, elements_), wanted.count(rank, elements_));
    const auto whole = range_of(field, 0, elements_).as_strided(layout_.sizes, layout_.strides);
    return is_whole ? whole : copy_of_part(whole, parameter_, wanted, rank);
  }

  /// Such as a count of steps. The first share and the last stand for all.
  torch::Tensor common(const std::string& field) const {
    const auto first = share_of(0).get(field);
    require(same_bits(first, share_of((elements_ - 1) / layout_.sharding.share).get(field)), title_,
            " has another ", field,
            " on each process, so its rule is not elementwise. Resume it on as many processes as "
            "before");
    return values_of(first);
  }

  std::vector<State> shares_;
  StateLayout layout_;
  torch::Tensor parameter_;
  std::string title_;
  std::int64_t elements_ = parameter_.numel();
};

}}}  // namespace torchloop::v1::detail
