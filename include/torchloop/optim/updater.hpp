#pragma once

#include <c10/util/ScopeExit.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <torchloop/distributed/replica.hpp>
#include <torchloop/optim/clipping.hpp>
#include <torchloop/optim/coverage.hpp>
#include <torchloop/optim/gradients.hpp>
#include <torchloop/optim/group_average.hpp>
#include <torchloop/optim/kinds.hpp>
#include <torchloop/optim/lbfgs.hpp>
#include <torchloop/optim/loss_scale.hpp>
#include <torchloop/optim/rates.hpp>
#include <torchloop/optim/skipped_updates.hpp>
#include <torchloop/optim/update_graph.hpp>

namespace torchloop { inline namespace v1 { namespace detail {

/// An optimizer with all that stands between a loss and its update.
///
/// `backward` adds weighted gradients, any number of times, and `update` applies their weighted
/// mean. After `update`, after `discard` and after any exception, no gradient is pending. With
/// several processes, all call `update` together, whether or not they have gradients.
class Updater {
 public:
  Updater(std::string given_name, std::shared_ptr<Replica> given_replica,
          std::shared_ptr<torch::optim::Optimizer> given)
      : name(std::move(given_name)),
        replica(std::move(given_replica)),
        optimizer(std::move(given)),
        coverage(*replica),
        needs_closure(is_one_of<torch::optim::LBFGS>(*optimizer)),
        gradients_(!replica->collectives.several()) {
    require(
        !needs_closure || replica->precision != Precision::fp16,
        "optimizer: LBFGS cannot search along gradients that overflow in fp16; use fp32 or bf16");
    if (replica->precision == Precision::fp16) loss_scale.emplace(replica->device);
    if (replica->shards_optimizers) require_shardable(name, *optimizer);
    if (replica->collectives.several())
      group = std::make_unique<GroupAverage>(*replica, *optimizer, gradients_,
                                             [this] { return description(); });
    rates.notice_changes(*optimizer);
  }

  Updater(const Updater&) = delete;
  Updater& operator=(const Updater&) = delete;

  bool pending() const { return gradients_.pending(); }
  bool is_sharded() const { return group && group->shards() != nullptr; }
  torch::Tensor scale() const { return loss_scale ? loss_scale->scale() : torch::Tensor(); }

  /// With `overlap`, gradients go to the other processes as they arrive.
  void backward(const torch::Tensor& loss, const Weight& weight, bool retain_graph, bool overlap) {
    if (is_in_anothers_closure()) return;
    const bool counts = !adds_nothing(weight.count);
    if (counts) require_loss(loss);
    if (needs_closure) loss_.add(loss, weight);
    if (group) group->last_unit = weight.unit;
    try {
      const Stashed own(*this);
      require_parameters();
      if (replica->synced_norms && backward_through_norms(loss, weight, retain_graph)) return;
      const BackwardPass pass(counts ? loss : at::zeros({}), *replica);
      WeightedGradients::Arrived arrived;
      if (overlap && !pass.may_nest() && group && !group->reducer().started()) {
        group->prepare();
        arrived = [this](std::size_t index) {
          group->reducer().on_gradient(index, group->factor());
        };
      }
      gradients_.backward(pass, weight, scale(), retain_graph, arrived);
      if (arrived) group->reducer().start(group->factor());
      if (counts) check_coverage(loss);
    } catch (...) {
      discard();  // some parameters have this batch's gradient, and some do not
      throw;
    }
  }

  /// The same for gradients that a captured step has computed.
  void accept(const torch::Tensor& loss, const Tensors& gradients, const Weight& weight,
              bool lent) {
    if (is_in_anothers_closure()) return;
    if (needs_closure) loss_.add(loss, weight);
    if (weight.count.on_host()) require_not_negative("backward", "weight", weight.count.value());
    if (group) group->last_unit = weight.unit;
    const Stashed own(*this);
    require_parameters();
    gradients_.accept(gradients, weight, lent);
  }

  /// Before the memory of the gradients that `accept` was lent is used again.
  void give_back_gradients() {
    if (!gradients_.borrows()) return;
    const Stashed own(*this);
    gradients_.give_back();
  }

  /// With several processes: sends the gradients off, and appends what `update` needs the sums of.
  void start_update(std::vector<double>& numbers) {
    const NoAutocast no_autocast;
    const torch::NoGradGuard no_gradients;
    const Stashed own(*this);
    group->start(numbers);
  }

  /// Sums across processes, divides, checks for overflow, clips, updates and clears. Without the
  /// `sums` of `start_update`, several processes exchange them here.
  void update(Closure closure, std::span<const double> sums = {}) {
    try {
      const NoAutocast no_autocast;
      const torch::NoGradGuard no_gradients;
      std::optional<Stashed> own(std::in_place, *this);
      replica->before_update(*optimizer);
      const auto again = [&] {
        gradients_.drop_gradients();
        own.reset();
        discard();
        run_closure(closure);
        own.emplace(*this);
        return averaged({});
      };
      if (const auto gradients = averaged(sums); !gradients.empty()) apply(gradients, again);
      gradients_.drop_gradients();
    } catch (...) {
      discard();
      throw;
    }
    discard();
  }

  void discard() {
    gradients_.clear();
    loss_ = {};
    direct_step = nullptr;
    if (group) group->reducer().reset();
  }

  std::string description() {
    rates.apply(*optimizer, updates);
    auto text = plain_stream();
    text.precision(15);
    text << "optimizer " << name << ": " << kind_of(*optimizer) << " at update " << updates
         << ", clipped at " << clipping.max_norm << " and " << clipping.max_value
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
  CoverageCheck coverage;
  /// Whether it computes the loss several times in one update.
  bool needs_closure;
  /// Whether the run keeps checkpoints.
  bool must_be_saveable = false;
  /// The size of the optimizer's object, or 0 where that is unknown.
  std::size_t bytes_of_optimizer = 0;
  Rates rates;
  Clipping clipping;
  SkippedUpdates skipped{name};
  std::optional<LossScale> loss_scale;
  std::int64_t updates = 0;
  torch::Tensor gradient_norm;
  /// With several processes.
  std::unique_ptr<GroupAverage> group;
  /// Where an update's gradients of several optimizers leave in a fixed order: see
  /// group_update.hpp.
  struct Turn {
    /// The updates in a row that it had a part in, and its place in the last one's backward passes.
    std::int64_t streak = 0;
    double place = 0;
  } turn;
  /// The runtime's count of backward passes at its first one of this update.
  std::int64_t first_pass = 0;
  /// Whether another optimizer trains one of these parameters too.
  bool shares_parameters = false;
  /// Set by a captured step, and never unset: a recorded update reads its rate in fp32, so going
  /// back to plain updates would round differently from a resumed run or another process.
  std::shared_ptr<Capturer> capturer;
  /// Set by a compiled step for one update: a faster `step`, which returns false where it does not
  /// apply.
  bool (*direct_step)(torch::optim::Optimizer&) = nullptr;

 private:
  /// A scope in which the parameters hold this optimizer's gradients.
  class Stashed {
   public:
    explicit Stashed(Updater& updater) : updater_(updater) {
      if (updater_.group && !updater_.pending())
        updater_.first_pass = ++updater_.replica->backward_passes;
      updater_.gradients_.begin(*updater_.optimizer);
      swap();
    }
    ~Stashed() { swap(); }
    Stashed(const Stashed&) = delete;
    Stashed& operator=(const Stashed&) = delete;

   private:
    void swap() const {
      if (updater_.shares_parameters) updater_.gradients_.swap_with_stash();
    }
    Updater& updater_;
  };

  /// Whether the weight is known to be 0. A negative one is a failure.
  static bool adds_nothing(const Number& weight) {
    if (weight.on_host()) require_not_negative("backward", "weight", weight.value());
    return weight.on_host() && weight.value() == 0;
  }

  /// What a step then gives to the other optimizers, they have had already.
  bool is_in_anothers_closure() const {
    return replica->closure_of != nullptr && replica->closure_of != optimizer.get();
  }

  void run_closure(Closure closure) const {
    const torch::AutoGradMode with_gradients(true);
    replica->closure_of = optimizer.get();
    const auto ended = c10::make_scope_exit([&] { replica->closure_of = nullptr; });
    closure();
  }

  void require_parameters() const {
    require(!gradients_.parameters().empty(),
            "backward: none of the optimizer's parameters needs a gradient");
  }

  void check_coverage(const torch::Tensor& loss) {
    const auto& parameters = gradients_.parameters();
    const bool has_sent = group && group->reducer().started();
    Tensors unused;
    for (std::size_t i = 0; i < parameters.size(); ++i) {
      if (has_sent ? !group->reducer().has_gradient(i) : !parameters[i].grad().defined())
        unused.push_back(parameters[i]);
    }
    coverage.run(*replica, name, parameters, unused, loss);
  }

  /// Returns false for a loss that depends on no other process. Otherwise the processes' gradients
  /// meet inside the pass, so each must run it, and must have its weight in them from the start.
  bool backward_through_norms(const torch::Tensor& loss, Weight weight, bool retain_graph) {
    const auto zero = zero_through_group_sums(loss);
    if (!zero.defined()) return false;
    group->prepare();
    auto& factor = replica->synced_norms->group().factor;
    factor = [this] { return group->factor(); };
    const auto ended = c10::make_scope_exit([&] { factor = nullptr; });
    weight.count = weight.count.value();
    if (adds_nothing(weight.count)) {
      gradients_.follow(BackwardPass(zero, *replica), weight, retain_graph);
      return true;
    }
    gradients_.backward(BackwardPass(loss, *replica), weight, scale(), retain_graph, {});
    check_coverage(loss);
    return true;
  }

  /// The gradients of this update, or none where it is skipped.
  Tensors averaged(std::span<const double> sums) {
    std::vector<double> numbers;
    if (group && sums.empty()) {
      group->start(numbers);
      sums = numbers = replica->collectives.all_reduce(std::move(numbers));
    }
    const auto weight = group ? TotalWeight{sums[0]} : gradients_.total();
    auto gradients = group ? group->finish(sums) : gradients_.list();
    if (gradients.empty()) return {};

    const auto overflow = loss_scale ? loss_scale->unscale(gradients) : torch::Tensor();
    if (loss_scale && is_sharded()) replica->collectives.start_all_reduce(overflow)();
    const auto [count, overflowed] = read_together(weight.count, overflow);
    require_not_negative("backward", "the sum of the weights", count);
    if (count == 0) return {};
    if (loss_scale) loss_scale->adapt(overflow, overflowed);
    if (overflowed) return {};
    if (group) return gradients;
    if (const auto counted = gradients_.counted(count); counted.defined())
      replica->checks.add({counted,
                           "supervised: all targets of an update were padding. A CPU leaves such "
                           "an update out, but an accelerator cannot without a wait. "
                           "Drop such batches, or have the loss return tl::WeightedMean{value, "
                           "count}, which does wait"});
    detail::scale(gradients, weight.factor(gradients_.reference(), count));
    return gradients;
  }

  /// Reads the weight and the overflow flag, with one wait for the device at most.
  static std::pair<double, bool> read_together(const Number& weight, const torch::Tensor& flag) {
    if (!flag.defined()) return {weight.value(), false};
    if (weight.on_host()) return {weight.value(), flag.item<float>() != 0};
    const auto both = at::stack({weight.tensor(), flag.to(weight.tensor().options())}).cpu();
    return {both[0].item<double>(), both[1].item<double>() != 0};
  }

  /// `again` computes the gradients anew, at the weights of that moment.
  void apply(const Tensors& gradients, c10::function_ref<Tensors()> again) {
    require(!rates.schedule_is_lost, "checkpoint: optimizer \"", name,
            "\" was given a new schedule while the run trained, and a checkpoint cannot hold a "
            "function. "
            "Set that schedule again in on_fit_begin, or use one schedule for the whole fit");
    if (std::ranges::any_of(is_sharded() ? gradients_.parameters() : gradients,
                            &torch::Tensor::is_complex)) {
      require_support_of_complex(*optimizer);
      require(clipping.max_value == Clipping::off,
              "clip_value: complex gradients have no order; use clip_norm");
    }
    rates.apply(*optimizer, updates);
    const bool recorded = capturer && gradients.front().device() == replica->device;
    auto* fused = recorded ? dynamic_cast<FusedOptimizer*>(optimizer.get()) : nullptr;
    // On an accelerator, our own kernels can leave an update out without a wait for the norm.
    const bool device_decides = clipping.max_norm != Clipping::off && !is_sharded() &&
                                !gradients.front().is_cpu() &&
                                is_one_of<FusedOptimizer>(*optimizer);
    if (fused != nullptr && !is_sharded()) {
      gradient_norm = graph_.run(*capturer, *fused, clipping, gradients);
    } else {
      gradient_norm = clipping.apply(gradients, is_sharded() ? &replica->collectives : nullptr);
      if (clipping.max_norm != Clipping::off && !device_decides) {
        const bool is_finite = std::isfinite(gradient_norm.item<double>());
        skipped.note(!is_finite, /*has_trained=*/updates > 0);
        if (!is_finite) return;
      }
      step_optimizer(device_decides, again);
    }
    ++updates;
    rates.keeps_origin = false;
    if (device_decides) skipped.note(clipping.skip_flag(gradient_norm), replica->checks);
    if (must_be_saveable) require_saveable(name, *optimizer);
  }

  void step_optimizer(bool device_decides, c10::function_ref<Tensors()> again) {
    if (is_sharded()) {
      step_on_parts(*optimizer, group->shards()->parts());
      group->shards()->gather_weights();
    } else if (device_decides) {
      dynamic_cast<FusedOptimizer&>(*optimizer)
          .update_all(/*recorded=*/false, clipping.skip_flag(gradient_norm));
    } else if (needs_closure) {
      search(again);
    } else if (direct_step == nullptr || !direct_step(*optimizer)) {
      optimizer->step();
    }
  }

  void search(c10::function_ref<Tensors()> again) {
    bool first = true;  // those gradients are there
    step_lbfgs(*optimizer, [&] {
      const torch::NoGradGuard no_gradients;
      if (const auto gradients = std::exchange(first, false) ? Tensors() : again();
          !gradients.empty())
        clipping.apply(gradients);
      return loss_.over(replica->collectives);
    });
  }

  WeightedGradients gradients_;
  UpdateLoss loss_;

  UpdateGraph graph_;
};

}}}  // namespace torchloop::v1::detail
