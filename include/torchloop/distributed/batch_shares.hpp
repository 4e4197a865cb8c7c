#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <optional>
#include <torchloop/core/any_batch.hpp>
#include <torchloop/core/failure.hpp>
#include <torchloop/core/number.hpp>
#include <vector>

namespace torchloop { inline namespace v1 { namespace detail {

/// Finds this process's share of the batch that a loss came from, in a loop of one's own.
///
/// `Optimizer::backward` is not given the batch. It is the newest of `Runtime::batches`, unless the
/// program holds on to others that have had no backward pass. That only matters where they are
/// split among the processes in other proportions, and is then a failure. All processes decide
/// alike.
class BatchShares {
 public:
  explicit BatchShares(std::int64_t processes) : processes_(processes) {}

  /// Returns the number of a new pass over some data.
  std::int64_t open() { return ++opened_; }

  /// Before a pass moves on or ends.
  void leave_batch(std::int64_t pass) noexcept {
    const auto own = std::ranges::find_if(
        batches_, [&](const Held& held) { return held.pass == pass && held.current; });
    if (own == batches_.end()) return;
    own->current = false;
    // A pass inside another ends before the outer one moves on.
    is_wrong_ = is_wrong_ ||
                (own->passed_over && std::any_of(own, batches_.end(), std::mem_fn(&Held::current)));
  }

  void close(std::int64_t pass) noexcept {
    leave_batch(pass);
    for (auto& held : batches_) held.pass_is_open = held.pass_is_open && held.pass != pass;
  }

  /// The pass has handed out a batch. `tensor` is one of its tensors, and shows how long it is
  /// held.
  void add(std::int64_t pass, const BatchInfo& info, const torch::Tensor& tensor, bool sharded) {
    if (processes_ == 1) return;
    const auto split = !sharded                               ? info.proportions
                       : info.group_samples % processes_ != 0 ? info.group_samples
                                                              : 0;
    const bool reads_ahead = std::ranges::any_of(
        batches_, [&](const Held& held) { return held.pass == pass && held.waits(); });
    std::erase_if(batches_, [&](const Held& held) {
      return !held.current && (!held.waits() || (held.pass == pass && held.split == split));
    });
    const double share = info.samples == 0
                             ? 0
                             : info.relative_size * static_cast<double>(info.samples) /
                                   static_cast<double>(info.group_samples);
    batches_.push_back({.pass = pass,
                        .split = split,
                        .share = share,
                        .tensor = WeakTensor(tensor.getIntrusivePtr()),
                        .for_training = torch::GradMode::is_enabled(),
                        .reads_ahead = reads_ahead});
  }

  /// The weight of a backward pass. A filler's is 0, whatever was `given`.
  Number weight(const std::optional<Number>& given) {
    const auto newest = std::ranges::find(batches_.rbegin(), batches_.rend(), true, &Held::current);
    if (newest == batches_.rend()) return given ? *given : share_of_collected();
    newest->had_backward = !newest->reads_ahead;
    bool certain = true;
    for (auto& other : batches_) {
      if (!other.waits() || !other.pass_is_open || other.split == newest->split) continue;
      certain = false;
      if (given) continue;
      // It is the batch of an outer pass, or the two passes will turn out to be interleaved.
      require_known(other.current && other.pass < newest->pass);
      other.passed_over = true;
    }
    return given && (newest->share > 0 || !certain) ? *given : newest->share;
  }

  /// Also fails if an earlier backward pass has turned out to have had the wrong weight.
  void require_known(bool known = true) {
    require(!std::exchange(is_wrong_, false) && known,
            "backward: the program holds several batches of rt.batches, which are split among the "
            "processes in different proportions, so this loss's share is unknown. "
            "Give backward a .weight, such as the batch's rows, or use drop_last and a batch_size "
            "that the processes divide");
  }

 private:
  using WeakTensor = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;

  /// Stands for all batches of its pass that are split alike.
  struct Held {
    bool waits() const { return for_training && !had_backward && !tensor.expired(); }

    std::int64_t pass;
    /// 0 where the shares are equal, and otherwise a number that stands for their proportions.
    std::int64_t split;
    double share;
    WeakTensor tensor;
    bool for_training;
    /// Whether an earlier batch of its pass still waited, whose turn the next backward pass may be.
    bool reads_ahead;
    bool current = true, pass_is_open = true, had_backward = false;
    /// Whether a backward pass was given another batch's share while this one waited.
    bool passed_over = false;
  };

  /// Outside any pass.
  double share_of_collected() {
    const auto waiting = std::ranges::find_if(batches_, &Held::waits);
    if (waiting != batches_.end()) {
      require_known(std::ranges::all_of(batches_, [&](const Held& held) {
        return !held.waits() || held.split == waiting->split;
      }));
      return waiting->split == 0 ? 1 : waiting->share;
    }
    require(std::ranges::none_of(batches_,
                                 [](const Held& held) {
                                   return held.for_training && !held.had_backward &&
                                          held.split != 0;
                                 }),
            "backward: this loss may be of a copy of a batch of rt.batches, of which the processes "
            "had unequal shares. "
            "Give backward a .weight: the batch's rows, or 1 if all processes are to count alike");
    return 1;
  }

  std::int64_t processes_;
  std::int64_t opened_ = 0;
  std::vector<Held> batches_;
  bool is_wrong_ = false;
};

}}}  // namespace torchloop::v1::detail
