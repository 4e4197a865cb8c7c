#pragma once

#include <algorithm>
#include <map>
#include <memory>
#include <string>
#include <torchloop/checkpoint/saveable.hpp>
#include <torchloop/data/batch_stream.hpp>
#include <vector>

namespace torchloop { inline namespace v1 { namespace detail {

/// The feeds that a runtime's trainers have trained on, as a part of its checkpoints. Each is known
/// by the lowest number that no living one had at its first fit.
class Feeds final : public Saveable {
 public:
  /// A new one gets what a loaded checkpoint had under its number.
  void add(const std::shared_ptr<Feed>& feed) {
    if (!feed || std::ranges::count(list_, feed, &std::weak_ptr<Feed>::lock) > 0) return;
    const auto number = static_cast<std::size_t>(
        std::ranges::find_if(list_, &std::weak_ptr<Feed>::expired) - list_.begin());
    if (const auto saved = unclaimed_.extract(number)) load_if_alike(*feed, saved.mapped());
    list_.resize(std::max(list_.size(), number + 1));
    list_[number] = feed;
  }

  void save(State&, State& own) const override {
    for (std::size_t i = 0; i < list_.size(); ++i) {
      if (const auto feed = list_[i].lock()) own.set(text_of(i), feed->saved());
    }
  }

  void load(const SavedPart& saved, Transaction& transaction) override {
    std::map<std::size_t, State> unclaimed;
    // A process that the saved run lacked would otherwise repeat another's samples.
    for (const auto& entry : saved.own.tensors()) {
      const auto name = entry.first.substr(0, entry.first.find('/'));
      if (saved.new_rank || entry.first != name + "/kind") continue;
      const std::size_t number = std::stoul(name);
      const auto feed = number < list_.size() ? list_[number].lock() : nullptr;
      if (!feed) {
        unclaimed[number] = saved.own.get<State>(name);
        continue;
      }
      transaction.on_roll_back([feed, before = host_copy(feed->saved())] { feed->load(before); });
      load_if_alike(*feed, saved.own.get<State>(name));
    }
    transaction.on_commit([this, unclaimed] { unclaimed_ = unclaimed; });
  }

 private:
  /// The program may have been given another source since.
  static void load_if_alike(Feed& feed, const State& state) {
    if (feed.saved().get<std::string>("kind") == state.get<std::string>("kind")) feed.load(state);
  }

  std::vector<std::weak_ptr<Feed>> list_;
  std::map<std::size_t, State> unclaimed_;
};

}}}  // namespace torchloop::v1::detail
