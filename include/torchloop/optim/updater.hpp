#pragma once

#include <torchloop/optim/descent.hpp>
#include <torchloop/optim/gradient_sum.hpp>

namespace torchloop { inline namespace v1 { namespace detail {

/// An optimizer with all that stands between a loss and its update. Its `sum` adds up weighted
/// gradients, and `update` hands their mean to its `descent`. With several processes, all call
/// `update` together, whether or not they have gradients.
class Updater {
 public:
  Updater(std::string given_name, std::shared_ptr<Replica> given_replica,
          std::shared_ptr<torch::optim::Optimizer> given)
      : name(std::move(given_name)),
        replica(std::move(given_replica)),
        optimizer(std::move(given)),
        sum(name, *replica, *optimizer, [this] { return description(); }),
        descent(name, *replica, *optimizer) {}

  Updater(const Updater&) = delete;
  Updater& operator=(const Updater&) = delete;

  bool is_sharded() const { return sum.is_sharded(); }

  /// Before an update inside a compiled step, it adds up the gradients that the step has computed.
  /// Returns whether the update can be part of the step's recording.
  bool join(ThreadMode& mode) {
    sum.is_from_plans = false;
    descent.is_part_of_a_step = true;
    const auto earlier = descent.count_in(mode);
    if (earlier == 0) {
      mode.work.assumptions.emplace_back(
          [this, was = sum.pending()] { return sum.pending() == was; });
      mode.before_each_run([this] { replica->frozen.before_update(*optimizer); });
    }
    const std::string_view reason =
        !descent.can_be_recorded() ? "does not take its rate as a tensor"
        : sum.group                ? "must meet the other processes"
        : sum.loss_scale           ? "must read on the host whether fp16 has overflowed"
        : sum.pending()            ? "has gradients from before the step"
        : earlier == Descent::most_in_a_recording ? "it has updated thousands of times"
                                                  : "";
    if (reason.empty()) mode.work.catch_up(&sum);
    else ThreadMode::catch_up(text_of("it updates optimizer \"", name, "\", which ", reason));
    return reason.empty();
  }

  /// Afterwards no gradient is pending. For `sums`, see `GradientSum::mean`.
  void update(Closure closure, std::span<const double> sums = {}) {
    const auto discard = c10::make_scope_exit([&] { sum.discard(); });
    const NoAutocast no_autocast;
    const torch::NoGradGuard no_gradients;
    std::optional<GradientSum::Stashed> own(std::in_place, sum);
    if (ThreadMode::recording() == nullptr) replica->frozen.before_update(*optimizer);
    const auto again = [&] {
      sum.drop_gradients();
      own.reset();
      sum.discard();
      run_closure(closure);
      own.emplace(sum);
      return sum.mean({});
    };
    if (const auto gradients = sum.mean(sums); !gradients.empty()) apply(gradients, again);
    if (sum.shares_parameters) sum.drop_gradients();  // while the parameters hold them
  }

  std::string description() {
    descent.rates.apply(*optimizer, descent.updates);
    auto text = plain_stream();
    text.precision(15);
    text << "optimizer " << name << ": " << kind_of(*optimizer) << " at update " << descent.updates
         << ", clipped at " << descent.clipping.max_norm << " and " << descent.clipping.max_value
         << (is_sharded() ? ", sharded\n" : "\n");
    for (auto& each : optimizer->param_groups()) {
      text << "optimizer " << name << ": lr " << each.options().get_lr() << " and the options "
           << c10::ArrayRef(fixed_options_of(each.options())) << '\n';
    }
    for (const auto& parameter : trainable_parameters(*optimizer)) {
      text << "optimizer " << name << ": a parameter of shape " << parameter.sizes() << '\n';
    }
    return text.str();
  }

  std::string name;
  std::shared_ptr<Replica> replica;
  std::shared_ptr<torch::optim::Optimizer> optimizer;
  GradientSum sum;
  Descent descent;
  /// Whether the run keeps checkpoints.
  bool must_be_saveable = false;
  /// The size of the optimizer's object, or 0 where that is unknown.
  std::size_t bytes_of_optimizer = 0;
  /// Where an update's gradients of several optimizers leave in a fixed order: see
  /// group_update.hpp.
  struct Turn {
    /// The updates in a row that it had a part in, and its place in the last one's backward passes.
    std::int64_t streak = 0;
    double place = 0;
  } turn;

 private:
  void run_closure(Closure closure) const {
    const torch::AutoGradMode with_gradients(true);
    replica->optimizers.closure_of = optimizer.get();
    const auto ended = c10::make_scope_exit([&] { replica->optimizers.closure_of = nullptr; });
    closure();
  }

  [[gnu::flatten]] static bool has_complex(const Tensors& tensors) {
    return std::ranges::any_of(tensors, [](const auto& tensor) { return tensor.is_complex(); });
  }

  /// `again` computes the gradients anew, at the weights of that moment.
  void apply(const Tensors& gradients, c10::function_ref<Tensors()> again) {
    if (has_complex(is_sharded() ? sum.parameters() : gradients)) {
      require_support_of_complex(*optimizer);
      require(descent.clipping.max_value == Clipping::off,
              "clip_value: complex gradients have no order; use clip_norm");
    }
    if (is_sharded()) {
      descent.apply_by(gradients, &replica->collectives, [&] {
        step_on_parts(*optimizer, sum.group->shards()->parts());
        sum.group->shards()->gather_weights();
      });
    } else if (sum.needs_closure) {
      descent.apply_by(gradients, nullptr, [&] { search(again); });
    } else if (sum.group && is_one_of<RuleOptimizer>(*optimizer) &&
               !std::exchange(has_tried_rule_, true)) {
      const auto before = random_state(replica->device);
      descent.apply(gradients, sum.is_from_plans);
      require_same_weights_if_drawn(before);
    } else {
      descent.apply(gradients, sum.is_from_plans);
    }
    if (must_be_saveable) require_saveable(name, *optimizer);
  }

  /// Each process has random numbers of its own, which would drive their weights apart.
  void require_same_weights_if_drawn(const State& before) const {
    const auto is_same = [&](const auto& entry) {
      return entry.second.equal(before.get(entry.first));
    };
    const auto now = random_state(replica->device);
    if (!replica->collectives.any(!std::ranges::all_of(now.tensors(), is_same))) return;
    double total = 0;
    for (const auto& parameter : sum.parameters())
      total += parameter.abs().sum(wide_float(parameter.device())).item<double>();
    require(replica->collectives.largest(total) == -replica->collectives.largest(-total),
            "optimizer: the rule of \"", name,
            "\" draws random numbers, so the processes would get different weights. Set "
            "shard_optimizers, under "
            "which one process updates each, or add the noise to the loss");
  }

  void search(c10::function_ref<Tensors()> again) {
    bool first = true;  // those gradients are there
    step_lbfgs(*optimizer, [&] {
      const torch::NoGradGuard no_gradients;
      if (const auto gradients = std::exchange(first, false) ? Tensors() : again();
          !gradients.empty())
        descent.clipping.apply(gradients);
      return sum.loss();
    });
  }

  bool has_tried_rule_ = false;
};

}}}  // namespace torchloop::v1::detail
