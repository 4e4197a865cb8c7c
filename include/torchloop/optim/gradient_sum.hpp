#pragma once

#include <c10/util/ScopeExit.h>

#include <torchloop/optim/coverage.hpp>
#include <torchloop/optim/group_average.hpp>
#include <torchloop/optim/lbfgs.hpp>
#include <torchloop/optim/loss_scale.hpp>

namespace torchloop { inline namespace v1 { namespace detail {

/// Turns the losses of one update into its gradients: their weighted mean over all batches and
/// processes. After `discard`, and after any exception, none is pending.
class GradientSum {
 public:
  /// A scope in which the parameters hold this optimizer's gradients.
  class Stashed {
   public:
    explicit Stashed(GradientSum& sum) : sum_(sum) {
      if (sum_.group && !sum_.pending())
        sum_.first_pass = ++sum_.replica_.optimizers.backward_passes;
      sum_.gradients_.begin(sum_.optimizer_);
      swap();
    }
    ~Stashed() { swap(); }
    Stashed(const Stashed&) = delete;
    Stashed& operator=(const Stashed&) = delete;

   private:
    void swap() const {
      if (sum_.shares_parameters) sum_.gradients_.swap_with_stash();
    }
    GradientSum& sum_;
  };

  /// `describe` gives what must be the same of the optimizer on all processes.
  GradientSum(std::string name, Replica& replica, torch::optim::Optimizer& optimizer,
              std::function<std::string()> describe)
      : coverage(replica),
        needs_closure(is_one_of<torch::optim::LBFGS>(optimizer)),
        name_(std::move(name)),
        replica_(replica),
        optimizer_(optimizer),
        gradients_(!replica.collectives.several()) {
    require(
        !needs_closure || replica.precision != Precision::fp16,
        "optimizer: LBFGS cannot search along gradients that overflow in fp16; use fp32 or bf16");
    if (replica.precision == Precision::fp16) loss_scale.emplace(replica.device);
    if (replica.shards_optimizers) require_shardable(name_, optimizer);
    if (replica.collectives.several())
      group = std::make_unique<GroupAverage>(replica, optimizer, gradients_, std::move(describe));
  }

  bool pending() const { return gradients_.pending(); }
  bool is_sharded() const { return group && group->shards() != nullptr; }
  const Tensors& parameters() const { return gradients_.parameters(); }

  /// With `overlap`, gradients go to the other processes as they arrive.
  void backward(const torch::Tensor& loss, const Weight& weight, bool retain_graph, bool overlap) {
    require(
        ThreadMode::recording() == nullptr,
        "backward: a compiled step must call step.minimize(opt, loss), and not opt.backward(loss)");
    if (is_in_anothers_closure()) return;
    has_ordinary_pass_ = true;
    const bool counts = !adds_nothing(weight.count);
    if (counts) require_loss(loss);
    if (needs_closure) loss_.add(loss, weight);
    if (group) group->last_unit = weight.unit;
    try {
      const Stashed own(*this);
      require_parameters();
      if (replica_.synced_norms && backward_through_norms(loss, weight, retain_graph)) return;
      const BackwardPass pass(counts ? loss : at::zeros({}), replica_);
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

  /// In a compiled step: the gradients that `accept` is to add after each run.
  Tensors gradients_of(const torch::Tensor& loss, bool retain_graph) {
    require_loss(loss);
    const BackwardPass pass(loss, replica_);
    const auto trained = trainable_parameters(optimizer_);
    auto gradients =
        pass.gradients_of(trained, backward_seed(pass.loss(), 1, scale()), retain_graph);
    const torch::NoGradGuard no_gradients;
    Tensors unused;
    for (std::size_t i = 0; auto& gradient : gradients) {
      const auto& parameter = trained[i++];
      if (!gradient.defined()) {
        unused.push_back(parameter);
        continue;
      }
      // An update changes it in place, and wants it laid out as its parameter is.
      gradient = plain_gradient(gradient).variable_data();
      const bool fits = gradient.storage().use_count() == 1 &&
                        gradient.storage().nbytes() == gradient.nbytes() &&
                        gradient.strides() == parameter.strides();
      if (!fits) gradient = at::empty_like(parameter).copy_(gradient);
    }
    coverage.run(replica_, name_, trained, unused, loss);
    return gradients;
  }

  /// The `loss` is needed only where the optimizer `needs_closure`.
  void accept(const torch::Tensor& loss, const Tensors& gradients, const Weight& weight,
              bool lent) {
    if (is_in_anothers_closure()) return;
    if (needs_closure) loss_.add(loss, weight);
    if (weight.count.on_host()) require_not_negative("backward", "weight", weight.count.value());
    if (group) group->last_unit = weight.unit;
    const NoAutocast no_autocast;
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

  /// With several processes: sends the gradients off, and appends what `mean` needs the sums of.
  void start_update(std::vector<double>& numbers) {
    const NoAutocast no_autocast;
    const torch::NoGradGuard no_gradients;
    const Stashed own(*this);
    group->start(numbers, has_lasting_memory());
  }

  /// Inside a `Stashed`: the gradients of this update, or none where it is skipped. Without the
  /// `sums` of `start_update`, several processes exchange them here.
  Tensors mean(std::span<const double> sums) {
    std::vector<double> numbers;
    if (group && sums.empty()) {
      group->start(numbers, has_lasting_memory());
      sums = numbers = replica_.collectives.all_reduce(std::move(numbers));
    }
    is_from_plans = group ? GroupAverage::are_all_from_plans(sums) : has_lasting_memory();
    const auto weight = group ? TotalWeight{sums[0]} : gradients_.total();
    auto gradients = group ? group->finish(sums) : gradients_.list();
    if (gradients.empty()) return {};

    const auto overflow = loss_scale ? loss_scale->unscale(gradients) : torch::Tensor();
    if (loss_scale && is_sharded()) replica_.collectives.start_all_reduce(overflow)();
    const auto [count, overflowed] = read_together(weight.count, overflow);
    require_not_negative("backward", "the sum of the weights", count);
    if (count == 0) return {};
    if (loss_scale) loss_scale->adapt(overflow, overflowed);
    if (overflowed) return {};
    if (group) return gradients;
    if (const auto counted = gradients_.counted(count); counted.defined())
      add_check({counted,
                 "supervised: all targets of an update were padding. A CPU leaves such "
                 "an update out, but an accelerator cannot without a wait. "
                 "Drop such batches, or have the loss return tl::WeightedMean{value, "
                 "count}, which does wait"});
    detail::scale(gradients, weight.factor(gradients_.reference(), count));
    return gradients;
  }

  /// For L-BFGS.
  double loss() const { return loss_.over(replica_.collectives); }

  void drop_gradients() { gradients_.drop_gradients(); }

  void discard() {
    gradients_.clear();
    loss_ = {};
    is_from_plans = has_ordinary_pass_ = false;
    if (group) group->reducer().reset();
  }

  CoverageCheck coverage;
  /// Whether the optimizer computes the loss several times in one update.
  bool needs_closure;
  std::optional<LossScale> loss_scale;
  /// With several processes.
  std::unique_ptr<GroupAverage> group;
  /// The runtime's count of backward passes at its first one of this update.
  std::int64_t first_pass = 0;
  /// Whether another optimizer trains one of these parameters too.
  bool shares_parameters = false;
  /// Set by a compiled step for one update, and corrected by `mean`. The gradients then have the
  /// same memory each time, so that the update can be compiled too.
  bool is_from_plans = false;

 private:
  torch::Tensor scale() const { return loss_scale ? loss_scale->scale() : torch::Tensor(); }

  void add_check(const ValueCheck& check) const {
    ThreadMode::recording() != nullptr ? DeferredChecks::add(check) : replica_.checks.add(check);
  }

  /// A group sends gradients of 16 bits as floats, and makes them anew from those.
  bool has_lasting_memory() const {
    const auto is_narrow = [](const torch::Tensor& parameter) {
      return parameter.element_size() < 4;
    };
    return is_from_plans && !has_ordinary_pass_ &&
           !(group && std::ranges::any_of(parameters(), is_narrow));
  }

  /// Whether the weight is known to be 0. A negative one is a failure.
  static bool adds_nothing(const Number& weight) {
    if (weight.on_host()) require_not_negative("backward", "weight", weight.value());
    return weight.on_host() && weight.value() == 0;
  }

  /// While L-BFGS repeats a step, the other optimizers already have their gradients from its first
  /// run.
  bool is_in_anothers_closure() const {
    return replica_.optimizers.closure_of != nullptr &&
           replica_.optimizers.closure_of != &optimizer_;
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
    coverage.run(replica_, name_, parameters, unused, loss);
  }

  /// Returns false for a loss that depends on no other process. Otherwise the processes' gradients
  /// meet inside the pass, so each must run it, and must have its weight in them from the start.
  bool backward_through_norms(const torch::Tensor& loss, Weight weight, bool retain_graph) {
    const auto zero = zero_through_group_sums(loss);
    if (!zero.defined()) return false;
    group->prepare();
    auto& factor = replica_.synced_norms->group().factor;
    factor = [this] { return group->factor(); };
    const auto ended = c10::make_scope_exit([&] { factor = nullptr; });
    weight.count = weight.count.value();
    if (adds_nothing(weight.count)) {
      gradients_.follow(BackwardPass(zero, replica_), weight, retain_graph);
      return true;
    }
    gradients_.backward(BackwardPass(loss, replica_), weight, scale(), retain_graph, {});
    check_coverage(loss);
    return true;
  }

  /// Reads the weight and the overflow flag, with one wait for the device at most.
  static std::pair<double, bool> read_together(const Number& weight, const torch::Tensor& flag) {
    if (!flag.defined()) return {weight.value(), false};
    if (weight.on_host()) return {weight.value(), flag.item<float>() != 0};
    const auto both = at::stack({weight.tensor(), flag.to(weight.tensor().options())}).cpu();
    return {both[0].item<double>(), both[1].item<double>() != 0};
  }

  std::string name_;
  Replica& replica_;
  torch::optim::Optimizer& optimizer_;
  WeightedGradients gradients_;
  UpdateLoss loss_;
  bool has_ordinary_pass_ = false;
};

}}}  // namespace torchloop::v1::detail
