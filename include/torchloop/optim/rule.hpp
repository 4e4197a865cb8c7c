#pragma once

#include <torch/optim/optimizer.h>

#include <concepts>
#include <memory>
#include <torchloop/core/optimizer_state.hpp>
#include <torchloop/core/scaling.hpp>
#include <torchloop/core/state.hpp>
#include <torchloop/optim/groups.hpp>
#include <typeinfo>
#include <vector>

namespace torchloop { inline namespace v1 {

namespace detail {

template <class Rule, class Rate>
concept TakesRateAs =
    requires(const Rule& rule, torch::Tensor& weight, State& state, const Rate& rate) {
      rule.update(weight, std::as_const(weight), state, rate);
    };

}  // namespace detail

/// An optimizer as a struct with a `double lr` and `update(weight, gradient, state, rate) const`,
/// which changes one weight in place. Its `rate` is a double or, so that the update can be
/// compiled, a tensor. It may have a `double weight_decay`, which groups can set, and
/// `check(weight) const`, which sees each weight when the optimizer is made. With `static constexpr
/// bool elementwise = true`, `shard_optimizers` may give it a flat part of a weight.
template <class Rule>
concept UpdateRule = std::copyable<Rule> && requires(const Rule& rule) {
  { rule.lr } -> std::convertible_to<double>;
} && (detail::TakesRateAs<Rule, double> || detail::TakesRateAs<Rule, torch::Tensor>);

namespace detail {

/// A group's copy of a rule.
struct RuleOptions : torch::optim::OptimizerOptions {
  virtual void update(torch::Tensor& weight, const torch::Tensor& gradient, State& state,
                      const Number& lr) const = 0;
  virtual bool takes_rate_as_tensor() const = 0;
  virtual const std::type_info& type() const = 0;
  virtual bool is_elementwise() const = 0;
  double get_lr() const override { return rate; }
  void set_lr(double lr) override { rate = lr; }

  double rate = 0;
};

template <UpdateRule Rule>
struct RuleOptionsOf final : RuleOptions {
  explicit RuleOptionsOf(Rule given) : rule(std::move(given)) { rate = rule.lr; }
  std::unique_ptr<OptimizerOptions> clone() const override {
    return std::make_unique<RuleOptionsOf>(*this);
  }
  void update(torch::Tensor& weight, const torch::Tensor& gradient, State& state,
              const Number& lr) const override {
    if constexpr (TakesRateAs<Rule, double>) rule.update(weight, gradient, state, lr.value());
    else rule.update(weight, gradient, state, lr.to(weight.device(), arithmetic_type_of({weight})));
  }
  bool takes_rate_as_tensor() const override { return !TakesRateAs<Rule, double>; }
  const std::type_info& type() const override { return typeid(Rule); }
  bool is_elementwise() const override {
    if constexpr (requires { rule.elementwise; }) return rule.elementwise;
    else return false;
  }

  Rule rule;
};

/// Applies a rule to each parameter that has a gradient, and keeps its state.
class RuleOptimizer final : public OwnOptimizer {
 public:
  using OwnOptimizer::OwnOptimizer;

  const std::type_info& rule_type() const {
    return dynamic_cast<const RuleOptions&>(defaults()).type();
  }

 private:
  void update_group(torch::optim::OptimizerParamGroup& group, const Number& rate,
                    const torch::Tensor& skip) override {
    for (const auto& parameter : group.params()) {
      if (!parameter.grad().defined()) continue;
      auto& slot = state_[parameter.unsafeGetTensorImpl()];
      if (!slot) slot = std::make_unique<RuleState>(parameter.scalar_type());
      std::vector<std::pair<torch::Tensor, torch::Tensor>> before;
      const auto keep = [&](const torch::Tensor& tensor) {
        if (skip.defined() && tensor.device() == skip.device())
          before.emplace_back(tensor, tensor.clone());
      };
      keep(parameter);
      for (const auto& entry : static_cast<RuleState&>(*slot).values.tensors()) keep(entry.second);
      update(dynamic_cast<const RuleOptions&>(group.options()), parameter,
             static_cast<RuleState&>(*slot).values, rate);
      for (const auto& [tensor, values] : before)
        tensor.copy_(at::where(skip != 0, values, tensor));
    }
  }

  bool takes_rate_as_tensor() const override {
    return static_cast<const RuleOptions&>(defaults()).takes_rate_as_tensor();
  }

  std::uint64_t places_of(const torch::optim::OptimizerParamState& state) const override {
    std::uint64_t checksum = 0;
    for (const auto& entry : static_cast<const RuleState&>(state).values.tensors())
      add_place(checksum, entry.second);
    return checksum;
  }

  static void update(const RuleOptions& rule, const torch::Tensor& parameter, State& state,
                     const Number& rate) {
    auto weight = parameter;
    rule.update(weight, parameter.grad(), state, rate);
    // `weight = weight - ...` changes only the handle.
    if (!weight.is_same(parameter)) parameter.copy_(weight);
    for (const auto& [name, tensor] : state.tensors()) {
      // The next update overwrites both.
      if (tensor.is_alias_of(parameter.grad()) || tensor.is_alias_of(parameter))
        state.set(name, tensor.clone());
    }
  }
};

template <UpdateRule Rule>
std::shared_ptr<torch::optim::Optimizer> make_rule_optimizer(const ParameterGroups& trained,
                                                             const Rule& rule) {
  auto optimizer = std::make_shared<RuleOptimizer>(for_libtorch(trained.groups),
                                                   std::make_unique<RuleOptionsOf<Rule>>(rule));
  for (std::size_t i = 0; i < trained.groups.size(); ++i) {
    const auto& options = trained.groups[i].options();
    auto& group = optimizer->param_groups()[i];
    auto own = rule;
    if (options.lr) own.lr = static_cast<decltype(own.lr)>(*options.lr);
    if constexpr (requires { own.weight_decay = 0; }) {
      if (options.weight_decay)
        own.weight_decay = static_cast<decltype(own.weight_decay)>(*options.weight_decay);
    } else {
      require(!options.weight_decay, "optimizer: ", c10::demangle_type<Rule>(),
              " has no weight_decay");
    }
    if constexpr (requires(const torch::Tensor& weight) { own.check(weight); }) {
      for (const auto& parameter : group.params()) own.check(parameter);
    }
    group.set_options(std::make_unique<RuleOptionsOf<Rule>>(std::move(own)));
  }
  return optimizer;
}

}  // namespace detail

}}  // namespace torchloop::v1
