#pragma once

#include <algorithm>
#include <memory>
#include <span>
#include <torchloop/optim/updater.hpp>
#include <vector>

namespace torchloop { inline namespace v1 { namespace detail {

using Updaters = std::vector<std::shared_ptr<Updater>>;

/// The optimizers whose gradients every process sends in the next update, whether or not it has
/// any, in the order in which they leave. A lone one always is. One of several is once it has had a
/// part in so many updates in a row that it probably will again.
inline std::vector<Updater*> expected_among(const Updaters& all) {
  constexpr std::int64_t trusted_streak = 8;
  std::vector<Updater*> expected;
  for (const auto& updater : all) {
    if (all.size() == 1 || updater->turn.streak >= trusted_streak)
      expected.push_back(updater.get());
  }
  std::ranges::stable_sort(expected, {},
                           [](const Updater* updater) { return updater->turn.place; });
  return expected;
}

/// Whether this optimizer's buckets may leave during its backward pass, as all before them have.
inline bool is_next_to_send(const Updaters& all, const Updater& updater) {
  if (!updater.sum.group || updater.replica->synced_norms) return false;
  const auto expected = expected_among(all);
  const auto next = std::ranges::find_if(
      expected, [](const Updater* other) { return !other->sum.group->reducer().started(); });
  return next != expected.end() && *next == &updater;
}

/// One update of several processes. A single small message sums the weights and flags of all
/// `expected` optimizers, and tells which others have gradients and which buffers have changed.
class GroupUpdate {
 public:
  GroupUpdate(Replica& replica, Updaters all, const std::vector<Updater*>& expected)
      : replica_(replica),
        all_(std::move(all)),
        buffers_(replica.models.buffers()),
        starts_(all_.size()) {
    for (const auto& updater : all_) {
      const auto is_earlier = [&](const auto& other) {
        return other->sum.pending() && other->sum.first_pass < updater->sum.first_pass;
      };
      sums_.push_back(updater->sum.pending()
                          ? static_cast<double>(1 + std::ranges::count_if(all_, is_earlier))
                          : 0);
    }
    for (auto* updater : expected) {
      starts_[static_cast<std::size_t>(
          std::ranges::find(all_, updater, &std::shared_ptr<Updater>::get) - all_.begin())] =
          sums_.size();
      updater->sum.start_update(sums_);
    }
    buffers_start_ = sums_.size();
    // An expected optimizer's first number is this process's weight.
    bool has_samples = false;
    for (std::size_t i = 0; i < all_.size(); ++i)
      has_samples = has_samples || sums_[starts_[i] > 0 ? starts_[i] : i] > 0;
    replica.alignment.buffer_watch.append_flags(buffers_, has_samples, replica.collectives, sums_);
    sums_ = replica.collectives.all_reduce(std::move(sums_));
    if (!BufferWatch::have_one_layout(buffers_, from(buffers_start_), replica.collectives.size()))
      replica.require_same();
  }

  /// Notes which optimizers took part, for `expected_among`.
  void note_turns() const {
    // L-BFGS sends gradients again in the middle of the update.
    const bool can_expect =
        std::ranges::none_of(all_, [](const auto& updater) { return updater->sum.needs_closure; });
    for (std::size_t i = 0; i < all_.size(); ++i)
      all_[i]->turn = {can_expect && sums_[i] > 0 ? all_[i]->turn.streak + 1 : 0, sums_[i]};
  }

  void run(Closure closure) const {
    // Those with a closure go first, while the other weights are as its first run saw them.
    for (const bool with_closure : {true, false}) {
      for (std::size_t i = 0; i < all_.size(); ++i) {
        if (all_[i]->sum.needs_closure != with_closure) continue;
        if (starts_[i] > 0) all_[i]->update(closure, from(starts_[i]));
        else if (sums_[i] > 0) all_[i]->update(closure);
      }
    }
    replica_.alignment.buffer_watch.send(buffers_, from(buffers_start_), replica_.collectives);
  }

 private:
  std::span<const double> from(std::size_t start) const { return std::span(sums_).subspan(start); }

  Replica& replica_;
  Updaters all_;
  Tensors buffers_;
  /// First, for each optimizer, its place in the order of the backward passes, or 0 if it had none.
  std::vector<double> sums_;
  /// Where an expected optimizer's numbers begin.
  std::vector<std::size_t> starts_;
  std::size_t buffers_start_ = 0;
};

/// For an update that the program takes by itself. Inside a step, some processes may have begun to
/// send other optimizers' gradients, and all must have before this one's follow.
inline void update_one(const std::shared_ptr<Updater>& updater, const Updaters& others_in_step,
                       Closure closure) {
  if (!updater->sum.group) return updater->update(closure);
  try {
    std::vector<double> unused;
    for (auto* other : expected_among(others_in_step)) other->sum.start_update(unused);
    for (const auto& other : others_in_step) other->turn.streak = 0;
    GroupUpdate(*updater->replica, {updater}, {updater.get()}).run(closure);
  } catch (...) {
    updater->sum.discard();
    throw;
  }
}

}}}  // namespace torchloop::v1::detail
