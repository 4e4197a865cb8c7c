#pragma once

#include <memory>
#include <span>
#include <torchloop/distributed/bucket_reducer.hpp>
#include <torchloop/optim/gradients.hpp>
#include <torchloop/optim/sharded.hpp>

namespace torchloop { inline namespace v1 { namespace detail {

/// Turns the weighted gradients that each process has added up into the whole group's mean.
class GroupAverage {
 public:
  /// `describe` gives what must be the same of the optimizer on all processes.
  GroupAverage(Replica& replica, torch::optim::Optimizer& optimizer,
               const WeightedGradients& gradients, std::function<std::string()> describe)
      : replica_(replica), gradients_(gradients), describe_(std::move(describe)) {
    const auto& group = replica.collectives;
    if (!replica.shards_optimizers) {
      reducer_ = std::make_unique<BucketReducer>(group);
      return;
    }
    keep_own_state(optimizer, group);
    reducer_ = std::make_unique<ShardReducer>(
        group, [&optimizer, size = group.size()] { return shardings_of(optimizer, size); });
  }

  GradientReducer& reducer() const { return *reducer_; }
  /// Null unless the optimizer is sharded.
  ShardReducer* shards() const { return dynamic_cast<ShardReducer*>(reducer_.get()); }

  /// All processes call this before an update's first bucket leaves.
  void prepare() {
    if (reducer_->started()) return;
    replica_.align_once();
    if (unit == 0) unit = replica_.collectives.largest(last_unit > 0 ? last_unit : 1);
    if (!reducer_->set_parameters(gradients_.parameters())) return;
    replica_.collectives.require_same(describe_());
    // `align` covers the models, but an optimizer may also train tensors that are in none.
    replica_.collectives.broadcast(gradients_.parameters());
  }

  /// Turns this process's gradients into its part of sum(w g), with w in the group's units.
  double factor() const { return gradients_.reference() * to_group_units(); }

  /// Sends all gradients off, and appends the numbers that the processes must sum up for `finish`.
  void start(std::vector<double>& numbers, bool is_from_plans) {
    prepare();
    reducer_->start(factor());
    const auto own = gradients_.total();
    numbers.push_back(own.count.value() * to_group_units());
    numbers.push_back(own.shortfall.defined() ? own.shortfall.item<double>() * to_group_units()
                                              : 0);
    numbers.push_back(own.summed ? 1 : 0);
    numbers.push_back(is_from_plans ? 0 : 1);
    reducer_->append_flags(numbers);
  }

  /// A compiled update rounds otherwise, so all processes must take it, or none.
  static bool are_all_from_plans(std::span<const double> sums) { return sums[3] == 0; }

  /// The gradients that this process applies, or none where the group's weights are not above 0.
  Tensors finish(std::span<const double> sums) {
    reducer_->finish(factor(), sums.subspan(4));
    const double weight = sums[0] - sums[1];
    if (!(weight > 0)) return {};
    return reducer_->hand_back(sums[2] > 0 ? 1 : 1 / weight);
  }

  /// The `Weight::unit` in which the processes add up their weights, or 0 before they have agreed
  /// on one, and that of this process's last loss.
  double unit = 0, last_unit = 0;

 private:
  double to_group_units() const { return gradients_.unit() == 0 ? 1 : gradients_.unit() / unit; }

  Replica& replica_;
  const WeightedGradients& gradients_;
  std::function<std::string()> describe_;
  std::unique_ptr<GradientReducer> reducer_;
};

}}}  // namespace torchloop::v1::detail
