#pragma once

#include <c10/util/ScopeExit.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <torchloop/distributed/bucket_reducer.hpp>
#include <torchloop/distributed/replica.hpp>
#include <torchloop/optim/clipping.hpp>
#include <torchloop/optim/coverage.hpp>
#include <torchloop/optim/gradients.hpp>
#include <torchloop/optim/kinds.hpp>
#include <torchloop/optim/lbfgs.hpp>
#include <torchloop/optim/loss_scale.hpp>
#include <torchloop/optim/rates.hpp>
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
    if (replica->collectives.several()) {
      reducer_ = std::make_unique<BucketReducer>(replica->collectives);
    }
    rates.notice_changes(*optimizer);
  }

  bool pending() const { return gradients_.pending(); }
  torch::Tensor scale() const { return loss_scale ? loss_scale->scale() : torch::Tensor(); }

  /// With `overlap`, gradients go to the other processes as they arrive.
  void backward(const torch::Tensor& loss, const Weight& weight, bool retain_graph, bool overlap) {
    if (is_in_anothers_closure()) return;
    const bool counts = !adds_nothing(weight.count);
    if (counts) require_loss(loss);
    if (needs_closure) loss_.add(loss, weight);
    last_unit_ = weight.unit;
    try {
      const Stashed own(*this);
      const BackwardPass pass(counts ? loss : at::zeros({}), *replica);
      WeightedGradients::Arrived arrived;
      if (overlap && !pass.may_nest() && replica->collectives.several() && !reducer_->started()) {
        prepare_reducer();
        arrived = [this](std::size_t index, const torch::Tensor& gradient) {
          reducer_->on_gradient(index, gradient, factor_to_send());
        };
      }
      gradients_.backward(pass, weight, scale(), retain_graph, arrived);
      if (counts) coverage.run(*replica, name, gradients_.parameters(), loss);
      if (arrived) reducer_->start(factor_to_send());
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
    const bool counts = !adds_nothing(weight.count);
    last_unit_ = weight.unit;
    const Stashed own(*this);
    gradients_.accept(gradients, weight, lent);
    if (counts) coverage.run(*replica, name, gradients_.parameters(), {});
  }

  /// Before the memory of the gradients that `accept` was lent is used again.
  void give_back_gradients() {
    if (!gradients_.borrows()) return;
    const Stashed own(*this);
    gradients_.give_back();
  }

  /// Sums across processes, divides, checks for overflow, clips, updates and clears.
  void update(Closure closure) {
    try {
      const NoAutocast no_autocast;
      const torch::NoGradGuard no_gradients;
      std::optional<Stashed> own(std::in_place, *this);
      replica->before_update(*optimizer);
      const auto buffers = replica->collectives.several() ? replica->buffers() : Tensors();
      const auto again = [&] {
        gradients_.drop_gradients();
        own.reset();
        discard();
        run_closure(closure);
        own.emplace(*this);
        return averaged(buffers);
      };
      if (const auto gradients = averaged(buffers); !gradients.empty()) apply(gradients, again);
      gradients_.drop_gradients();
      replica->collectives.broadcast(buffers);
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
    if (reducer_) reducer_->abandon();
  }

  std::string description() {
    rates.apply(*optimizer, updates);
    auto text = plain_stream();
    text.precision(15);
    text << "optimizer " << name << ": " << kind_of(*optimizer) << " at update " << updates
         << ", clipped at " << clipping.max_norm << " and " << clipping.max_value << '\n';
    for (auto& group : optimizer->param_groups()) {
      text << "optimizer " << name << ": lr " << group.options().get_lr() << " and the options "
           << c10::ArrayRef(fixed_options_of(group.options())) << '\n';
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
  Rates rates;
  Clipping clipping;
  std::optional<LossScale> loss_scale;
  std::int64_t updates = 0;
  torch::Tensor gradient_norm;
  /// The `Weight::unit` in which several processes add up their weights, or 0 before they have
  /// agreed on one. It decides how the sums round, so checkpoints keep it.
  double group_unit = 0;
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

  void prepare_reducer() {
    replica->align_once();
    if (group_unit == 0) group_unit = replica->collectives.largest(last_unit_ > 0 ? last_unit_ : 1);
    if (!reducer_->set_parameters(gradients_.parameters())) return;
    replica->collectives.require_same(description());
    // `align` covers the models, but an optimizer may also train tensors that are in none.
    replica->collectives.broadcast(gradients_.parameters());
  }

  double to_group_units() const {
    return gradients_.unit() == 0 ? 1 : gradients_.unit() / group_unit;
  }

  /// Turns this process's gradients into its part of sum(w g), with w in the group's units.
  double factor_to_send() const { return gradients_.reference() * to_group_units(); }

  /// Leaves the whole group's mean in the parameters, and returns the sum of its weights.
  double average_over_group(const Tensors& buffers) {
    if (!reducer_->started()) prepare_reducer();
    const auto own = gradients_.total();
    const double layout = Replica::layout_of(buffers);
    const auto sums = reducer_->finish(
        factor_to_send(), {own.count.value() * to_group_units(), own.shortfall.defined() ? 1. : 0.,
                           own.summed ? 1. : 0., layout});
    // A forward pass may have resized a buffer, and a transport would then write past its end.
    if (sums[3] != layout * static_cast<double>(replica->collectives.size()))
      replica->require_same();
    TotalWeight all{.count = sums[0], .summed = sums[2] > 0};
    if (sums[1] > 0) {
      all.shortfall = own.shortfall.defined()
                          ? own.shortfall * to_group_units()
                          : Number(0).to(replica->device, wide_float(replica->device));
      replica->collectives.start_all_reduce(all.shortfall)();
    }
    if (sums[0] > 0) reducer_->hand_back(all.factor(1, sums[0]));
    return sums[0];
  }

  /// The gradients of this update, or none where it is skipped.
  Tensors averaged(const Tensors& buffers) {
    const bool several = replica->collectives.several();
    const auto weight = several ? TotalWeight{average_over_group(buffers)} : gradients_.total();
    auto gradients = gradients_.list();
    if (gradients.empty()) return {};

    const auto overflow = loss_scale ? loss_scale->unscale(gradients) : torch::Tensor();
    const auto [count, overflowed] = read_together(weight.count, overflow);
    require_not_negative("backward", "the sum of the weights", count);
    if (count == 0) return {};
    if (loss_scale) loss_scale->adapt(overflow, overflowed);
    if (overflowed) return {};
    if (!several) detail::scale(gradients, weight.factor(gradients_.reference(), count));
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
    if (std::ranges::any_of(gradients, &torch::Tensor::is_complex)) {
      require_support_of_complex(*optimizer);
      require(clipping.max_value == Clipping::off,
              "clip_value: complex gradients have no order; use clip_norm");
    }
    rates.apply(*optimizer, updates);
    const bool recorded = capturer && gradients.front().device() == replica->device;
    auto* fused = recorded ? dynamic_cast<FusedOptimizer*>(optimizer.get()) : nullptr;
    if (fused != nullptr) {
      gradient_norm = graph_.run(*capturer, *fused, clipping, gradients);
    } else {
      gradient_norm = clipping.apply(gradients);
      if (needs_closure) search(again);
      else if (direct_step == nullptr || !direct_step(*optimizer)) optimizer->step();
    }
    ++updates;
    if (must_be_saveable) require_saveable(name, *optimizer);
    if (clipping.max_norm == Clipping::off) return;
    // The product is NaN, and so not 0, unless the norm is finite.
    replica->warnings.give_if(gradient_norm * 0,
                              "clip_norm: optimizer \"" + name +
                                  "\" had a gradient that is infinite or NaN, and took that update "
                                  "with all its gradients set to 0");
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
  std::unique_ptr<GradientReducer> reducer_;  // with several processes
  UpdateGraph graph_;
  double last_unit_ = 0;
};

}}}  // namespace torchloop::v1::detail
