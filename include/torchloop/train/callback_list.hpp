#pragma once

#include <exception>
#include <functional>
#include <memory>
#include <string>
#include <torchloop/optim/kinds.hpp>
#include <torchloop/train/hooks.hpp>
#include <vector>

namespace torchloop { inline namespace v1 { namespace detail {

/// A trainer's callbacks, in the order in which they were added.
///
/// A checkpoint knows each by its class and its number among those of that class, so that a resumed
/// program may add, drop and reorder callbacks.
class CallbackList {
 public:
  using Hook = void (Callback::*)(Run&);

  bool empty() const { return list_.empty(); }

  /// One that a loaded checkpoint has state for gets that state.
  void add(std::shared_ptr<Callback> callback) {
    require(callback != nullptr, "add: the callback is null");
    const auto& object = *callback;
    const auto kind = class_name(typeid(object)) + '/';
    const auto earlier = std::ranges::count_if(
        list_, [&](const Entry& entry) { return entry.key.starts_with(kind); });
    Entry entry{kind + std::to_string(earlier), std::move(callback)};
    load(entry);
    list_.push_back(std::move(entry));
  }

  void notify(Hook hook, Run& run) const {
    // By index, since a hook may add a callback.
    for (std::size_t i = 0; i < list_.size(); ++i) (list_[i].callback.get()->*hook)(run);
  }

  /// For a hook that undoes an earlier one: runs them in reverse, and all of them. The first
  /// exception is thrown once the last has run.
  void undo(Hook hook, Run& run) const {
    std::exception_ptr first;
    for (auto i = list_.size(); i-- > 0;) {
      try {
        (list_[i].callback.get()->*hook)(run);
      } catch (...) {
        if (!first) first = std::current_exception();
      }
    }
    if (first) std::rethrow_exception(first);
  }

  State saved() const {
    State all;
    for (const auto& [key, callback] : list_) {
      State own;
      callback->save(own);
      all.set(key, own);
    }
    return all;
  }

  void load(State state) {
    loaded_ = std::move(state);
    for (const auto& entry : list_) load(entry);
  }

  /// Runs `work` with the callbacks in a saved state, and then gives them their own back.
  void with_state(const State& state, const std::function<void()>& work) {
    const auto own = host_copy(saved());
    const auto give_back = [&] {
      load(own);
      forget_loaded();
    };
    try {
      load(state);
      work();
    } catch (...) {
      give_back();
      throw;
    }
    give_back();
  }

  /// No callback added from now on is one that the loaded checkpoint knew.
  void forget_loaded() { loaded_ = {}; }

 private:
  struct Entry {
    std::string key;
    std::shared_ptr<Callback> callback;
  };

  void load(const Entry& entry) const {
    if (loaded_.contains(entry.key)) entry.callback->load(loaded_.get<State>(entry.key));
  }

  std::vector<Entry> list_;
  State loaded_;
};

}}}  // namespace torchloop::v1::detail
