#pragma once

#include <cstdint>
#include <functional>
#include <torchloop/core/state.hpp>
#include <vector>

namespace torchloop { inline namespace v1 { namespace detail {

/// One part of a checkpoint, as one process is to load it.
struct SavedPart {
  /// What was the same on every process.
  State shared{};
  /// What the process of this rank had. A rank that the saved run lacked gets another's. The
  /// partial sums in it are those of `inherited`.
  State own{};
  /// The `own` states that fall to this process when each goes to exactly one, as partial sums
  /// must.
  std::vector<State> inherited{};
  /// Whether the saved run had no process of this rank.
  bool new_rank = false;
  /// What each process of the saved run alone had, by rank. A snapshot in memory has only this
  /// process's.
  std::vector<State> shards{};
};

/// Makes a load change everything or nothing.
class Transaction {
 public:
  /// For a change that has been checked, and can wait until all parts have been.
  void on_commit(std::function<void()> change) { changes_.push_back(std::move(change)); }
  /// For a change that can only be checked by making it, such as a user's `load`.
  void on_roll_back(std::function<void()> undo) { undos_.push_back(std::move(undo)); }

  void commit() const {
    for (const auto& change : changes_) change();
  }
  void roll_back() const {
    for (auto undo = undos_.rbegin(); undo != undos_.rend(); ++undo) (*undo)();
  }

 private:
  std::vector<std::function<void()>> changes_, undos_;
};

/// Anything that is in a checkpoint: a model, an optimizer, the generators, a tracked object or a
/// trainer.
class Saveable {
 public:
  virtual ~Saveable() = default;
  /// `shared` is the same on every process and is stored once; `own` is stored for each process.
  /// Tensors are not copied.
  virtual void save(State& shared, State& own) const = 0;
  /// What only this process has, and is too large to gather.
  virtual void save_shard(State&) const {}
  /// Throws where `saved` does not fit.
  virtual void load(const SavedPart& saved, Transaction& transaction) = 0;
};

}}}  // namespace torchloop::v1::detail
